"""How workers divide a machine, with synthetic CPU topology and cgroup files."""

import sys

import pytest

from swishpress.jobs.settings import Settings
from swishpress_worker import cgroups, slots
from tests.helpers.files import write_text_files

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="cgroups and CPU affinity need Linux")


@pytest.fixture
def create_manager(tmp_path, monkeypatch):
    """A factory of slot managers on one machine with four cores, whose hyperthreads are 0 and 4, 1 and 5, and so on."""
    topology = {f"cpu{cpu}/topology/thread_siblings_list": f"{cpu % 4},{cpu % 4 + 4}" for cpu in range(8)}
    write_text_files(tmp_path, topology)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr(slots, "_list_available_cpus", lambda: list(range(8)))
    monkeypatch.setattr(slots, "_CPU_TOPOLOGY_DIRECTORY", tmp_path)
    monkeypatch.setattr(cgroups, "_CGROUP_ROOT", tmp_path / "groups")
    monkeypatch.setattr(cgroups, "_MEMBERSHIP_PATH", tmp_path / "membership")

    def create_slot_manager(gpu_uuids=(), membership="0::/", **settings):
        write_text_files(tmp_path, {"membership": membership})
        return slots.SlotManager(Settings(data_dir=tmp_path, **settings), gpu_uuids)

    return create_slot_manager


def list_allocations(*managers):
    return [manager.allocate_resources(slot) for manager in managers for slot in manager.slots]


def list_threads_and_memory(*managers):
    return [(allocation.thread_count, allocation.memory_bytes) for allocation in list_allocations(*managers)]


def test_allocate_resources_uses_physical_cores_until_slots_outnumber_them(create_manager):
    first_manager = create_manager(concurrency=2)
    allocations = list_allocations(first_manager)
    assert [allocation.cpus for allocation in allocations] == [[0, 1, 4, 5], [2, 3, 6, 7]]
    assert [allocation.thread_count for allocation in allocations] == [2, 2]
    allocations = list_allocations(first_manager, create_manager(concurrency=6))
    assert sorted(allocation.cpus for allocation in allocations) == [[cpu] for cpu in range(8)]


def test_slot_manager_with_gpu_under_another_index_does_not_acquire_it_twice(create_manager):
    managers = [create_manager(["a"]), create_manager(["b", "a", "c"]), create_manager(["c"], concurrency=2)]
    assert [[slot.gpu_index for slot in manager.slots] for manager in managers] == [[0], [0, 2], [None, None]]


def test_allocate_resources_in_two_containers_divides_only_the_parent_limit(create_manager, tmp_path):
    limits = {
        "pod/cpu.max": "max 100000",
        "pod/a/cpu.max": "100000 100000",
        "pod/b/cpu.max": "200000 100000",
        "pod/memory.max": 8000,
        "pod/a/memory.max": 1000,
        "pod/b/memory.max": "max",
    }
    write_text_files(tmp_path / "groups", limits)
    managers = [create_manager(membership="0::/pod/a"), create_manager(membership="0::/pod/b")]
    assert list_threads_and_memory(*managers) == [(1, 800), (2, 3200)]


def test_allocate_resources_with_cgroup_v1_mounted_at_root_applies_its_limits(create_manager, tmp_path):
    limits = {"cpu/cpu.cfs_quota_us": 200_000, "cpu/cpu.cfs_period_us": 100_000, "memory/memory.limit_in_bytes": 5000}
    write_text_files(tmp_path / "groups", limits)
    manager = create_manager(membership="4:memory:/docker/a\n2:cpu,cpuacct:/docker/a\n0::/", concurrency=2)
    assert list_threads_and_memory(manager) == [(1, 2000)] * 2
