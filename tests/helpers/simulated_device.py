"""A second torch device, whose tensors keep their values in CPU memory, for finding device errors without a GPU.

It enforces CUDA's rules: an operator may not mix devices, except for CPU scalars and indices, and `.numpy()` needs
`.cpu()` first. It has no kernels, streams, CUDA graphs or autocast.
"""

import contextlib
import threading
import weakref
from dataclasses import dataclass, field

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_map_only

# torch needs a registered device type. This is the only one that every build has besides the CPU.
SIMULATED_DEVICE = torch.device("meta")
_aten = torch.ops.aten
_INDEXING_OPERATORS = {_aten.index, _aten.index_put, _aten.index_put_, _aten._index_put_impl_}
# On CUDA, these read a value or a data-dependent shape back to the host.
_SYNCHRONIZING_OPERATORS = {
    _aten._local_scalar_dense,
    _aten._linalg_check_errors,
    _aten._linalg_eigh,
    _aten._unique2,
    _aten.equal,
    _aten.masked_select,
    _aten.nonzero,
}


@dataclass
class OperatorLog:
    """`synchronizations` has the operators that wait for the device, which a CUDA graph cannot capture."""

    operator_count: int = 0
    synchronizations: list[str] = field(default_factory=list)
    bytes_to_host: int = 0


class MemoryCounter:
    """Counts the bytes of the live tensors on the device. Views share one storage, which counts once."""

    def __init__(self):
        self.live_bytes = 0
        self.peak_bytes = 0
        self._storages = weakref.WeakSet()

    def add_storage(self, storage):
        if storage not in self._storages:
            self._storages.add(storage)
            self._add_bytes(storage.nbytes())
            weakref.finalize(storage, self._add_bytes, -storage.nbytes())

    def _add_bytes(self, byte_count):
        self.live_bytes += byte_count
        self.peak_bytes = max(self.peak_bytes, self.live_bytes)


_thread_state = threading.local()
_memory_counters = []


@contextlib.contextmanager
def count_device_memory():
    """Yield a `MemoryCounter` of the tensors that any thread creates."""
    _memory_counters.append(MemoryCounter())
    try:
        yield _memory_counters[-1]
    finally:
        _memory_counters.pop()


@contextlib.contextmanager
def record_operators():
    """Yield the `OperatorLog` of this thread's operators on the device."""
    _thread_state.log = OperatorLog()
    try:
        yield _thread_state.log
    finally:
        del _thread_state.log


class SimulatedTensor(torch.Tensor):
    """torch discards the values of a list or array that it converts for the meta device, hence the overrides."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, host_tensor):
        tensor = torch.Tensor._make_wrapper_subclass(
            cls,
            host_tensor.shape,
            strides=host_tensor.stride(),
            storage_offset=host_tensor.storage_offset(),
            dtype=host_tensor.dtype,
            device=SIMULATED_DEVICE,
        )
        tensor.host_tensor = host_tensor
        for counter in _memory_counters:
            counter.add_storage(host_tensor.untyped_storage())
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return _dispatch_operator(operator, args, kwargs or {})

    def __repr__(self):
        return f"SimulatedTensor({self.host_tensor})"

    def __getitem__(self, index):
        return super().__getitem__(_convert_index(index))

    def __setitem__(self, index, value):
        if not isinstance(value, torch.Tensor):
            value = self.new_full((), value)
        super().__setitem__(_convert_index(index), value)

    def new_tensor(self, values):
        return torch.tensor(values, dtype=self.dtype).to(SIMULATED_DEVICE)

    def tolist(self):
        return self.cpu().tolist()


class _SimulatedDeviceMode(TorchDispatchMode):
    """Intercepts the operators that create a tensor on the device, which have no `SimulatedTensor` argument."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return _dispatch_operator(operator, args, kwargs or {})


class _HostGenerator(torch.Generator):
    def __new__(cls, device="cpu"):
        return super().__new__(cls)


@contextlib.contextmanager
def simulate_device(monkeypatch):
    """Make `SIMULATED_DEVICE` usable in this thread and in each new one, and make every job select it."""
    run_thread = threading.Thread.run
    autocast = torch.autocast

    def run_thread_in_mode(thread):
        with _SimulatedDeviceMode():
            run_thread(thread)

    monkeypatch.setattr(threading.Thread, "run", run_thread_in_mode)
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: autocast("cpu", enabled=False))
    monkeypatch.setattr(torch, "Generator", _HostGenerator)
    monkeypatch.setattr("swishpress.pipeline.select_device", lambda _: SIMULATED_DEVICE)
    with _SimulatedDeviceMode():
        yield


def _convert_index(index):
    if isinstance(index, tuple):
        return tuple(map(_convert_index, index))
    return torch.tensor(np.array(index)) if isinstance(index, list | np.ndarray) else index


def _dispatch_operator(operator, args, kwargs):
    tensors = _list_tensors([*args, *kwargs.values()])
    reads_device = any(isinstance(tensor, SimulatedTensor) for tensor in tensors)
    writes_device = kwargs["device"] == SIMULATED_DEVICE if kwargs.get("device") else reads_device
    if not reads_device and not writes_device:
        return operator(*args, **kwargs)

    packet = operator.overloadpacket
    host_arrays = [tensor for tensor in tensors if not isinstance(tensor, SimulatedTensor) and tensor.ndim]
    is_synchronizing = packet in _SYNCHRONIZING_OPERATORS or bool(host_arrays)
    if packet is _aten.copy_:
        writes_device = isinstance(args[0], SimulatedTensor)
    elif packet in _INDEXING_OPERATORS:
        _require_device_tensors(operator, [args[0], *args[2:3]])
        is_synchronizing |= any(index is not None and index.dtype == torch.bool for index in args[1])
    elif reads_device:
        _require_device_tensors(operator, tensors)
    is_synchronizing |= packet in (_aten.copy_, _aten._to_copy) and reads_device != writes_device

    host_kwargs = {name: _to_host(value) for name, value in kwargs.items()}
    if host_kwargs.get("device"):
        host_kwargs["device"] = torch.device("cpu")
    outputs = operator(*_to_host(args), **host_kwargs)
    if log := getattr(_thread_state, "log", None):
        log.operator_count += 1
        log.synchronizations += [str(operator)] if is_synchronizing else []
        log.bytes_to_host += 0 if writes_device else outputs.nbytes
    if outputs is None or not writes_device:
        return outputs
    if isinstance(outputs, torch.Tensor) and operator._schema.returns[0].alias_info is None:
        return SimulatedTensor(outputs)
    return return_and_correct_aliasing(operator, args, kwargs, tree_map_only(torch.Tensor, SimulatedTensor, outputs))


def _list_tensors(arguments):
    """This and `_to_host` run for every operator, where torch's pytree functions would take most of the time."""
    groups = (argument if isinstance(argument, list | tuple) else [argument] for argument in arguments)
    return [value for group in groups for value in group if isinstance(value, torch.Tensor)]


def _to_host(argument):
    if isinstance(argument, list | tuple):
        return list(map(_to_host, argument))
    return argument.host_tensor if isinstance(argument, SimulatedTensor) else argument


def _require_device_tensors(operator, tensors):
    """This is not a `RuntimeError`, which the parity check would take for an unsupported operator."""
    if any(not isinstance(tensor, SimulatedTensor) and (tensor.ndim or not tensor.is_cpu) for tensor in tensors):
        raise AssertionError(f"{operator} has arguments on different devices")
