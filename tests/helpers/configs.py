"""Override the tuning constants of a module."""

import importlib
from dataclasses import replace


def replace_config(monkeypatch, module_name, **values):
    """Replace fields of the frozen `CONFIG` of `swishpress.<module_name>` for one test."""
    module = importlib.import_module(f"swishpress.{module_name}")
    monkeypatch.setattr(module, "CONFIG", replace(module.CONFIG, **values))


def use_small_storage(monkeypatch, max_resident_bytes):
    """Make a small dataset span many blocks and chunks, and exceed the size of an array in memory."""
    replace_config(
        monkeypatch, "data.storage", max_resident_bytes=max_resident_bytes, chunk_bytes=max_resident_bytes // 4
    )
    replace_config(monkeypatch, "importers.tables.table", values_per_block=max_resident_bytes // 8)
