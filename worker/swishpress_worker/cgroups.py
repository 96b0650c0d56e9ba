"""Read the CPU and memory limits that Linux control groups, v1 or v2, put on this process."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

_CGROUP_ROOT = Path("/sys/fs/cgroup")
_MEMBERSHIP_PATH = Path("/proc/self/cgroup")

Resource = Literal["cpu", "memory"]


@dataclass(frozen=True)
class CgroupLimit:
    """`amount` is in CPUs or bytes. `group_id` is the same in every container that can see the group."""

    resource: Resource
    amount: float
    group_id: str


def read_limits() -> Iterator[CgroupLimit]:
    """Yield the limits of this process's groups and of their ancestors, all of which apply."""
    if not _MEMBERSHIP_PATH.exists():
        return
    for line in _MEMBERSHIP_PATH.read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        # v2 lists no controllers, and has a single hierarchy for all resources.
        is_v2 = not controllers
        for resource in ("cpu", "memory"):
            if is_v2 or resource in controllers.split(","):
                yield from _read_ancestor_limits(Path(path.lstrip("/")), resource, is_v2=is_v2)


def _read_ancestor_limits(group_path: Path, resource: Resource, *, is_v2: bool) -> Iterator[CgroupLimit]:
    """A container may have its own group mounted at the root, so the root is read too."""
    hierarchy_root = _CGROUP_ROOT if is_v2 else _CGROUP_ROOT / resource
    for path in (group_path, *group_path.parents):
        directory = hierarchy_root / path
        # Where there is no limit, the file is absent, or holds "max" or -1.
        with contextlib.suppress(OSError, ValueError):
            amount = _read_amount(directory, resource, is_v2=is_v2)
            if amount > 0:
                yield CgroupLimit(resource, amount, f"{resource}-{directory.stat().st_ino}")


def _read_amount(directory: Path, resource: Resource, *, is_v2: bool) -> float:
    if resource == "memory":
        return int((directory / ("memory.max" if is_v2 else "memory.limit_in_bytes")).read_text())
    file_names = ["cpu.max"] if is_v2 else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
    quota, period = (int(token) for name in file_names for token in (directory / name).read_text().split())
    return quota / period
