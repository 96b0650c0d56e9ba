"""Sandbox a job's process before it reads an upload: CPU affinity, a memory limit, Landlock and seccomp.

Landlock restricts file access, and seccomp blocks sockets. Each applies only where the Linux kernel offers it.
"""

import contextlib
import ctypes
import errno
import functools
import os
import pkgutil
import platform
import re
import resource
import socket
import struct
import sys
import sysconfig
import tempfile
from importlib.machinery import all_suffixes
from pathlib import Path

from swishpress_worker.messages import JobRequest

_LIBRARY_PATHS = (
    "/usr/lib",
    "/usr/lib64",
    "/lib",
    "/lib64",
    "/usr/local/cuda",
    "/usr/local/nvidia",
    "/etc/ld.so.cache",
)
# Not all of /proc, where root can read other processes' environments.
_PROC_ENTRIES = ("self", "cpuinfo", "meminfo", "stat", "devices", "modules", "driver", "sys/vm")
_SYSTEM_INFO_PATHS = (*(f"/proc/{name}" for name in _PROC_ENTRIES), "/sys", "/usr/share/zoneinfo", "/dev/urandom")
_OWN_PACKAGES = ("swishpress", "swishpress_worker")

# For each `platform.machine()`: its seccomp audit architecture, and the system call number of socket().
_SOCKET_SYSCALLS = {"x86_64": (0xC000003E, 41), "aarch64": (0xC00000B7, 198)}
# Constants from the kernel's headers, under their own names.
_SYS_IO_URING_SETUP = 425
_X32_SYSCALL_BIT = 0x40000000
_PR_SET_SECCOMP = 22
_PR_SET_NO_NEW_PRIVS = 38
_SECCOMP_MODE_FILTER = 2
_SECCOMP_RET_ALLOW = 0x7FFF0000
_SECCOMP_RET_ERRNO = 0x00050000
# Classic BPF opcodes.
_BPF_LOAD = 0x20
_BPF_JUMP_IF_EQUAL = 0x15
_BPF_JUMP_IF_GREATER_OR_EQUAL = 0x35
_BPF_RETURN = 0x06
# Byte offsets in `struct seccomp_data`.
_SYSCALL_NUMBER_OFFSET = 0
_ARCHITECTURE_OFFSET = 4
_FIRST_ARGUMENT_OFFSET = 16


class SandboxUnavailableError(Exception):
    """The operating system does not offer, or does not permit, an isolation mechanism."""


def apply_sandbox(request: JobRequest) -> None:
    """Must run before any thread starts, because the kernel restricts only the calling thread and its descendants."""
    os.chdir(request.working_directory)
    tempfile.tempdir = str(request.working_directory)
    os.environ.update(TMPDIR=tempfile.tempdir, TORCHINDUCTOR_CACHE_DIR=tempfile.tempdir)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if sys.platform != "linux":
        return
    os.sched_setaffinity(0, request.cpus)
    if request.memory_limit_bytes is not None:
        _limit_memory(request.memory_limit_bytes)
    uses_gpu = request.gpu_index is not None
    # `probe_sandbox` has reported these failures when the worker started.
    with contextlib.suppress(SandboxUnavailableError):
        _apply_landlock(request.working_directory, uses_gpu=uses_gpu)
    with contextlib.suppress(SandboxUnavailableError):
        # CUDA needs Unix sockets.
        _apply_seccomp(allow_unix_sockets=uses_gpu)


def probe_sandbox() -> list[str]:
    """Apply Landlock and seccomp to this process, and return a warning for each that is not available."""
    warnings = []
    try:
        _apply_landlock(Path(tempfile.gettempdir()), uses_gpu=False)
    except SandboxUnavailableError as error:
        warnings.append(f"Jobs run without Landlock, so they can access every file that the worker can: {error}")
    try:
        _apply_seccomp(allow_unix_sockets=False)
    except SandboxUnavailableError as error:
        warnings.append(f"Jobs run without seccomp, so they can open sockets: {error}")
    return warnings


def list_gpu_device_files() -> list[Path]:
    """WSL 2 has only /dev/dxg."""
    return _filter_existing(*Path("/dev").glob("nvidia*"), "/dev/dxg")


@functools.cache
def find_importable_paths() -> list[Path]:
    """Return the paths that imports need to read.

    A directory that pip installed into is included whole. Any other directory on `sys.path`, such as a checkout, may
    contain the data directory, so only its modules are included.
    """
    stdlib_directory = Path(sysconfig.get_path("stdlib"))
    paths = [stdlib_directory, *(Path(str(sys.modules[name].__file__)).parent for name in _OWN_PACKAGES)]
    for entry in _list_sys_path_entries():
        if entry.is_file() or any(entry.glob("*.dist-info")):
            paths.append(entry)
        elif not entry.is_relative_to(stdlib_directory):
            for module in pkgutil.iter_modules([str(entry)]):
                suffixes = [""] if module.ispkg else all_suffixes()
                paths += [entry / (module.name + suffix) for suffix in suffixes]
    return paths


def _list_sys_path_entries() -> list[Path]:
    return [Path(entry) for entry in sys.path if Path(entry).is_absolute()]


def _filter_existing(*paths: str | Path) -> list[Path]:
    return [Path(path) for path in paths if Path(path).exists()]


def _limit_memory(limit_bytes: int) -> None:
    """Allow `limit_bytes` in addition to the data segment that was inherited from the forkserver."""
    match = re.search(r"VmData:\s*(\d+)", Path("/proc/self/status").read_text())
    inherited_bytes = 1024 * int(match[1]) if match else 0
    total_bytes = inherited_bytes + limit_bytes
    resource.setrlimit(resource.RLIMIT_DATA, (total_bytes, total_bytes))


def _apply_landlock(working_directory: Path, *, uses_gpu: bool) -> None:
    """Allow reading code and system information, and writing only in `working_directory`."""
    if sys.platform != "linux":
        raise SandboxUnavailableError(f"the platform is {sys.platform}")
    from py_landlock import AccessFs, Landlock, LandlockError

    readable_paths = _filter_existing(
        *find_importable_paths(), Path(sys.base_prefix) / "lib", *_LIBRARY_PATHS, *_SYSTEM_INFO_PATHS
    )
    device_paths = _filter_existing("/dev/null", *(list_gpu_device_files() if uses_gpu else ()))
    read_write = AccessFs.READ_FILE | AccessFs.WRITE_FILE
    # Creating symbolic links is not allowed, because the worker would follow them when it uploads the results.
    directory_access = read_write | AccessFs.READ_DIR | AccessFs.MAKE_REG | AccessFs.MAKE_DIR | AccessFs.TRUNCATE
    directory_access |= AccessFs.REMOVE_FILE | AccessFs.REMOVE_DIR | AccessFs.REFER
    try:
        rules = Landlock(strict=False)
        for path in readable_paths:
            rules.add_path_rule(path, access=AccessFs.READ_FILE | (AccessFs.READ_DIR if path.is_dir() else AccessFs(0)))
        # An import lists each directory on `sys.path`.
        for directory in filter(Path.is_dir, _list_sys_path_entries()):
            rules.add_path_rule(directory, access=AccessFs.READ_DIR)
        rules.add_path_rule(*device_paths, access=read_write | AccessFs.IOCTL_DEV)
        if uses_gpu:
            # The CUDA driver writes its thread names there.
            rules.add_path_rule("/proc/self/task", access=read_write | AccessFs.TRUNCATE)
        rules.add_path_rule(working_directory, access=directory_access).apply()
    except LandlockError as error:
        raise SandboxUnavailableError(str(error)) from error


def _apply_seccomp(*, allow_unix_sockets: bool) -> None:
    """Make socket() fail with EACCES. Landlock covers only TCP, and this also covers UDP and the broker's socket."""
    if sys.platform != "linux" or platform.machine() not in _SOCKET_SYSCALLS:
        raise SandboxUnavailableError(f"there is no filter for {sys.platform} on {platform.machine()}")
    architecture, socket_syscall = _SOCKET_SYSCALLS[platform.machine()]
    # Each instruction is an opcode, the number of instructions to skip if true and if false, and an operand.
    instructions = [
        # Deny other architectures, the x32 ABI and io_uring, each of which could bypass the socket() check.
        (_BPF_LOAD, 0, 0, _ARCHITECTURE_OFFSET),
        (_BPF_JUMP_IF_EQUAL, 0, 7, architecture),
        (_BPF_LOAD, 0, 0, _SYSCALL_NUMBER_OFFSET),
        (_BPF_JUMP_IF_GREATER_OR_EQUAL, 5, 0, _X32_SYSCALL_BIT),
        (_BPF_JUMP_IF_EQUAL, 4, 0, _SYS_IO_URING_SETUP),
        # Allow every other system call except socket(), whose first argument is the address family.
        (_BPF_JUMP_IF_EQUAL, 0, 2, socket_syscall),
        (_BPF_LOAD, 0, 0, _FIRST_ARGUMENT_OFFSET),
        (_BPF_JUMP_IF_EQUAL, 0 if allow_unix_sockets else 1, 1, socket.AF_UNIX),
        (_BPF_RETURN, 0, 0, _SECCOMP_RET_ALLOW),
        (_BPF_RETURN, 0, 0, _SECCOMP_RET_ERRNO | errno.EACCES),
    ]
    bytecode = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *instruction) for instruction in instructions))
    program = struct.pack("HP", len(instructions), ctypes.addressof(bytecode))
    prctl = ctypes.CDLL(None, use_errno=True).prctl
    prctl(_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    if prctl(_PR_SET_SECCOMP, _SECCOMP_MODE_FILTER, program, 0, 0) != 0:
        raise SandboxUnavailableError(os.strerror(ctypes.get_errno()))
