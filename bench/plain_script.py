"""A baseline script that a user might write instead of using Swishpress: SVD, ten epochs of Adam, export and timing.

Usage: plain_script.py WEIGHTS.pt DATA.npz OUT.onnx. Like such a script, it imports nothing from this project.
"""

import os
import sys
import time

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime
import torch
from torch import nn


def factorize_with_svd(state_dict: dict[str, torch.Tensor], rank_divisor: int = 3) -> nn.Sequential:
    """Build a Swish MLP from `state_dict`, truncating each hidden matrix's SVD to 1 / `rank_divisor` of its rank."""
    tensors = list(state_dict.values())
    layer_count = len(tensors) // 2
    modules: list[nn.Module] = []
    for layer_index, (weight, bias) in enumerate(zip(tensors[::2], tensors[1::2], strict=True)):
        if 0 < layer_index < layer_count - 1:
            rank = min(weight.shape) // rank_divisor
            u, s, vh = torch.linalg.svd(weight, full_matrices=False)
            projection = nn.Linear(weight.shape[1], rank, bias=False)
            projection.load_state_dict({"weight": s[:rank, None].sqrt() * vh[:rank]})
            modules.append(projection)
            weight = u[:, :rank] * s[:rank].sqrt()
        linear = nn.Linear(weight.shape[1], len(weight))
        linear.load_state_dict({"weight": weight, "bias": bias})
        modules += [linear, nn.SiLU()]
    return nn.Sequential(*modules[:-1])


def main(weights_path: str, dataset_path: str, output_path: str) -> None:
    torch.manual_seed(0)
    network = factorize_with_svd(torch.load(weights_path))
    dataset = np.load(dataset_path)
    x = torch.from_numpy(dataset["x"])
    y = torch.from_numpy(dataset["y"])
    loss_function = nn.MSELoss() if y.is_floating_point() else nn.CrossEntropyLoss()
    optimizer = torch.optim.Adam(network.parameters(), 1e-4)
    for _ in range(10):
        for row_indices in torch.randperm(len(x)).split(256):
            optimizer.zero_grad()
            loss_function(network(x[row_indices]).squeeze(1), y[row_indices]).backward()
            optimizer.step()
    torch.onnx.export(network.eval(), (x[:2],), output_path, dynamic_shapes=({0: "batch"},), external_data=False)

    session = onnxruntime.InferenceSession(output_path)
    for batch_size in (1, 32, 1024):
        inputs = {session.get_inputs()[0].name: x[:batch_size].numpy()}
        start_time = time.perf_counter()
        for _ in range(20):
            session.run(None, inputs)
        print(batch_size, (time.perf_counter() - start_time) / 20)


if __name__ == "__main__":
    main(*sys.argv[1:])
