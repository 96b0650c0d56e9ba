"""Divide a machine's cores, GPUs and memory among the workers of one service that run on it.

Each job runs in a slot. A slot is held by a file lock, so the slots of a killed worker are released automatically.
"""

import hashlib
import itertools
import os
import shutil
import tempfile
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from swishpress.jobs.settings import Settings
from swishpress_worker import cgroups

# The fraction of the memory that jobs may use.
_JOB_MEMORY_FRACTION = 0.8
_CPU_TOPOLOGY_DIRECTORY = Path("/sys/devices/system/cpu")


@dataclass(frozen=True)
class WorkerSlot:
    lock_path: Path
    gpu_index: int | None

    @property
    def working_directory(self) -> Path:
        return self.lock_path.with_suffix(".files")


@dataclass(frozen=True)
class ResourceAllocation:
    """The resources of one slot. Its CPUs are exclusive, so that no job disturbs another's latency measurements."""

    cpus: list[int]
    thread_count: int
    memory_bytes: int


class SlotManager:
    """Acquires one slot for each free GPU, or `settings.concurrency` CPU slots if there is none.

    `gpu_uuids` is in CUDA's device order. Slots are named by UUID, because indices differ between containers.
    """

    def __init__(self, settings: Settings, gpu_uuids: Sequence[str]) -> None:
        self._directory = _create_slot_directory(settings)
        self._held_locks: list[FileLock] = []
        self._cgroup_limits = list(cgroups.read_limits())
        self.clear_free_slots()
        gpu_slots = (self._try_acquire_slot(f"gpu-{uuid}", index) for index, uuid in enumerate(gpu_uuids))
        self.slots = [slot for slot in gpu_slots if slot]
        if not self.slots:
            cpu_slots = (self._try_acquire_slot(f"cpu-{number}", None) for number in itertools.count())
            self.slots = list(itertools.islice(filter(None, cpu_slots), settings.concurrency))

    def clear_free_slots(self) -> None:
        """Delete the working directories that killed workers left behind, since they contain user data."""
        with self._lock_directory():
            for working_directory in self._directory.glob("*.files"):
                if not _is_locked(working_directory.with_suffix(".slot")):
                    shutil.rmtree(working_directory, ignore_errors=True)

    def allocate_resources(self, slot: WorkerSlot) -> ResourceAllocation:
        """Divide the machine among all held slots, and each cgroup's limit among the slots inside that cgroup."""
        with self._lock_directory():
            held_paths = sorted({slot.lock_path, *filter(_is_locked, self._directory.glob("*.slot"))})
            foreign_paths = set(held_paths) - {own_slot.lock_path for own_slot in self.slots}
            # The number of other workers' slots in each cgroup.
            foreign_slot_counts = Counter(
                group_id
                for path in self._directory.glob("*.groups")
                if path.with_suffix(".slot") in foreign_paths
                for group_id in path.read_text().split()
            )
        cores = _select_cores(held_paths.index(slot.lock_path), len(held_paths))
        total_memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        amounts = {"cpu": len(cores), "memory": total_memory / len(held_paths)}
        for limit in self._cgroup_limits:
            slot_count = len(self.slots) + foreign_slot_counts[limit.group_id]
            amounts[limit.resource] = min(amounts[limit.resource], limit.amount / slot_count)
        return ResourceAllocation(
            cpus=sorted(cpu for core in cores for cpu in core),
            thread_count=max(1, int(amounts["cpu"])),
            memory_bytes=int(_JOB_MEMORY_FRACTION * amounts["memory"]),
        )

    def _lock_directory(self) -> FileLock:
        return FileLock(self._directory / "slots.lock")

    def _try_acquire_slot(self, name: str, gpu_index: int | None) -> WorkerSlot | None:
        slot = WorkerSlot(self._directory / f"{name}.slot", gpu_index)
        with self._lock_directory():
            if _is_locked(slot.lock_path):
                return None
            lock = FileLock(slot.lock_path, thread_local=False)
            lock.acquire()
            self._held_locks.append(lock)
            group_ids = " ".join(limit.group_id for limit in self._cgroup_limits)
            slot.lock_path.with_suffix(".groups").write_text(group_ids)
        return slot


def _create_slot_directory(settings: Settings) -> Path:
    """Workers share this directory if they have the same user, database and CPU affinity."""
    database_address = (settings.database_url or str(settings.data_dir.resolve())).rpartition("@")[2]
    digest = hashlib.sha256(repr((database_address, _list_available_cpus())).encode()).hexdigest()
    directory = Path(tempfile.gettempdir()) / f"swishpress-{os.getuid()}-{digest[:16]}"
    directory.mkdir(mode=0o700, exist_ok=True)
    if directory.lstat().st_uid != os.getuid():
        raise PermissionError(f"{directory} belongs to another user; remove it, or set TMPDIR")
    return directory


def _is_locked(path: Path) -> bool:
    try:
        with FileLock(path, blocking=False):
            return False
    except Timeout:
        return True


def _select_cores(slot_index: int, slot_count: int) -> list[list[int]]:
    """Return the slot's cores, each as its logical CPUs. With too few physical cores, hyperthreads count as cores."""
    cores = _list_physical_cores()
    if len(cores) < slot_count:
        cores = [[cpu] for core in cores for cpu in core]
    start = len(cores) * slot_index // slot_count
    end = len(cores) * (slot_index + 1) // slot_count
    return cores[start : max(end, start + 1)]


def _list_available_cpus() -> list[int]:
    return sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else list(range(os.cpu_count() or 1))


def _list_physical_cores() -> list[list[int]]:
    """Return the logical CPUs of each physical core. Sibling hyperthreads are rarely numbered consecutively."""
    cpus_by_core: dict[str, list[int]] = {}
    for cpu in _list_available_cpus():
        siblings_path = _CPU_TOPOLOGY_DIRECTORY / f"cpu{cpu}/topology/thread_siblings_list"
        core_id = siblings_path.read_text() if siblings_path.exists() else str(cpu)
        cpus_by_core.setdefault(core_id, []).append(cpu)
    return list(cpus_by_core.values())
