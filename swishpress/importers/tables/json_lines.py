"""Read UTF-8 JSON Lines files, gzipped or not: one object per row, whose values are scalars or lists.

Lines are parsed by `json`. Arrow's reader fixes each column's type in the first block, and reports no line numbers.
"""

import io
import itertools
import json
import math
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from swishpress.api.errors import SwishpressError
from swishpress.files import File
from swishpress.importers.tables.cells import ArrowBlock, Shapes
from swishpress.importers.tables.encoding import open_decompressed
from swishpress.importers.tables.layout import is_pandas_index
from swishpress.importers.tables.number_format import NumberParser
from swishpress.importers.tables.table import (
    MAX_COLUMNS,
    MAX_UNPACKED_BYTES,
    Block,
    Table,
    make_cell_error,
    make_dataset_error,
    require_within_limit,
)

# After any comment lines: the start of an object, of an array of objects or arrays, or of an array of numbers.
# A CSV header may be `[m],[s]`.
_JSON_START = re.compile(r"""((#|//|```).*\n)*\s*(\{\s*["'}]|\[\s*[\[{]|\[[-\d][^\]\n]*,)""")
_PREFIX_CHARACTER_COUNT = 4096
# The lines of a block are held as Python objects. The first block defines the columns.
_BLOCK_CHARACTER_COUNT = 2**22
_MAX_LINE_CHARACTER_COUNT = 2**28
_FORMAT_ADVICE = "Write one JSON object per line, as frame.to_json(path, orient='records', lines=True) does."

Record = dict[str, Any]


def is_json(file: File) -> bool:
    with _open_text(file) as stream:
        return _JSON_START.match(stream.read(_PREFIX_CHARACTER_COUNT)) is not None


def read_json_lines(file: File) -> Table:
    sample = list(next(_iterate_records(file)).values())
    # Spark omits the keys of null values, so the record with the most keys gives the order.
    key_orders = list(dict.fromkeys(map(tuple, sample)))
    longest_order = max(key_orders, key=len)
    keys = dict.fromkeys(itertools.chain(longest_order, *key_orders))
    require_within_limit("columns", len(keys), MAX_COLUMNS)
    shapes = {key: _infer_row_shape([record.get(key) for record in sample]) for key in keys if not is_pandas_index(key)}
    positions = {key: position for position, key in enumerate(keys)}
    has_consistent_order = len(keys) == len(longest_order) and all(
        list(order) == sorted(order, key=positions.__getitem__) for order in key_orders
    )

    def read_blocks(names: list[str]) -> Iterator[Block]:
        number_parser = NumberParser()
        for records in _iterate_records(file):
            batch = pa.record_batch([_build_column(records, name, shapes) for name in names], names=names)
            yield ArrowBlock.from_batch(batch, names, np.array(list(records)), shapes, number_parser)
        number_parser.require_unambiguous_numbers()

    return Table(shapes, read_blocks, unordered_columns=frozenset(() if has_consistent_order else shapes))


def _open_text(file: File) -> io.TextIOWrapper:
    return io.TextIOWrapper(open_decompressed(file), encoding="utf-8-sig")


def _iterate_records(file: File) -> Iterator[dict[int, Record]]:
    """Yield blocks of records by line number. Blank lines are skipped."""
    records: dict[int, Record] = {}
    character_count = 0
    block_start = 0
    with _open_text(file) as stream:
        for line_number, line in enumerate(iter(lambda: stream.readline(_MAX_LINE_CHARACTER_COUNT + 1), ""), 1):
            character_count += len(line)
            require_within_limit("characters in one line", len(line), _MAX_LINE_CHARACTER_COUNT)
            require_within_limit("bytes unpacked", character_count, 2 * MAX_UNPACKED_BYTES)
            if line.isspace():
                continue
            records[line_number] = _parse_record(line, line_number)
            if character_count - block_start >= _BLOCK_CHARACTER_COUNT:
                yield records
                records = {}
                block_start = character_count
    if records:
        yield records


def _parse_record(line: str, line_number: int) -> Record:
    try:
        record = json.loads(line)
    except json.JSONDecodeError as error:
        raise _make_line_error(line_number, f"is not valid JSON ({error.msg}, at character {error.pos + 1})") from None
    if not isinstance(record, dict):
        raise _make_line_error(line_number, "is not a JSON object")
    return _flatten_record(record)


def _make_line_error(line_number: int, problem: str) -> SwishpressError:
    return make_dataset_error(f"Line {line_number} {problem}. {_FORMAT_ADVICE}")


def _flatten_record(record: Record) -> Record:
    """Replace a nested object by its values, under the keys `outer.inner`."""
    if dict not in map(type, record.values()):
        return record
    flat_record: Record = {}
    for key, value in record.items():
        if isinstance(value, dict):
            flat_record |= {f"{key}.{inner_key}": item for inner_key, item in _flatten_record(value).items()}
        else:
            flat_record[key] = value
    return flat_record


def _infer_row_shape(values: list[Any]) -> tuple[int, ...]:
    """Return the shape of the first of `values` that is not null."""
    value = next((value for value in values if value is not None), None)
    return (len(value), *_infer_row_shape(value)) if isinstance(value, list) else ()


def _build_column(records: dict[int, Record], name: str, shapes: Shapes) -> pa.Array:
    """Return the values of `name`. If their types differ they become text, which is parsed as in a CSV file."""
    values = [record.get(name) for record in records.values()]
    for line_number, value in zip(records, values, strict=True):
        if value is not None and isinstance(value, list) != bool(shapes[name]):
            expected = f"A list of {math.prod(shapes[name])} values" if shapes[name] else "One value"
            raise make_cell_error(line_number, name, value, f"{expected} is needed there, as in the first row.")
    try:
        return pa.array(values)
    except (pa.ArrowInvalid, pa.ArrowTypeError, OverflowError):
        return pa.array([_convert_to_text(value) for value in values])


def _convert_to_text(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_convert_to_text, value))
    if isinstance(value, float):
        # With an exponent, the point of 1.125 cannot be taken for a thousands separator.
        return np.format_float_scientific(value)
    return value if value is None or isinstance(value, str) else json.dumps(value)
