"""Hold one copy of each of the original's constant matrices on the device, however many students read it."""

import torch
from torch import Tensor

from swishpress.graph.model import ModelGraph


class DeviceConstants:
    """Graphs that are derived from `model` share the host memory of its initializers, which identifies them here."""

    def __init__(self, model: ModelGraph, device: torch.device) -> None:
        self._device = device
        # The references keep each address from being reused.
        self._host_matrices = {tensor.data_ptr(): tensor for tensor in model.constants.values() if tensor.ndim == 2}
        self._device_matrices: dict[object, Tensor] = {}

    def load_tensor(self, tensor: Tensor) -> Tensor:
        """Return `tensor` on the device. A matrix and its transpose, as in a tied embedding, share their memory."""
        if tensor.ndim != 2 or tensor.data_ptr() not in self._host_matrices:
            return tensor.to(self._device)
        if tensor.stride(0) < tensor.stride(1):
            return self.load_tensor(tensor.T).T
        key = (tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype)
        if key not in self._device_matrices:
            self._device_matrices[key] = tensor.to(self._device)
        return self._device_matrices[key]
