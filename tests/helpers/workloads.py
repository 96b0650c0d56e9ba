"""Workloads that are saved as files, for use as a job's inputs."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from bench.workloads import TrainedWorkload, write_mlp_onnx


def save_npz(directory, name="data.npz", **arrays):
    np.savez(directory / name, **arrays)
    return directory / name


@dataclass(frozen=True, kw_only=True)
class ExampleWorkload(TrainedWorkload):
    """A trained workload with the paths of its ONNX `model` and its `dataset`."""

    model: Path
    dataset: Path

    @classmethod
    def from_workload(cls, workload, directory):
        model = write_mlp_onnx(workload.network, directory / "model.onnx")
        return cls(**vars(workload), model=model, dataset=save_npz(directory, x=workload.x, y=workload.y))
