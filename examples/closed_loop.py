"""`python -m examples.closed_loop`: compress a control policy, and accept only a result that stays stable.

The policy balances a ball on a hilltop, where the slope increases with distance from the top. The dataset has only
states near the top, so a candidate can match it and still fail after a large disturbance. The `accept` callback
simulates such disturbances.
"""

from typing import Any

import numpy as np
import onnxruntime
import torch
from numpy.typing import NDArray

import swishpress
from bench.workloads import build_swish_mlp, train_network

_TIME_STEP_SECONDS = 0.02
_STEP_COUNT = 300
# The policy must return the ball to the top from each of these positions.
_INITIAL_POSITIONS = np.linspace(-1.8, 1.8, 10)


def compute_downhill_force(position: Any) -> Any:
    return position + position**3


def train_policy() -> torch.nn.Module:
    """Train an MLP that maps (position, velocity) to the force that cancels the slope and recentres the ball."""
    states = np.random.default_rng(0).uniform(-2, 2, (8000, 2)).astype(np.float32)
    position, velocity = states.T
    target_force = -compute_downhill_force(position) - 2 * position - 2 * velocity
    torch.manual_seed(0)
    policy = build_swish_mlp(2, 48, 48, 1)
    train_network(policy, states, target_force, epochs=15, learning_rate=0.02)
    return policy


def is_stable(model: bytes) -> bool:
    """Simulate the ONNX policy `model`, and return whether the ball settles at the top from every initial position."""
    session = onnxruntime.InferenceSession(model)
    position = _INITIAL_POSITIONS.copy()
    velocity = np.zeros_like(position)
    for _ in range(_STEP_COUNT):
        (force,) = session.run(None, {"input": np.stack([position, velocity], 1).astype(np.float32)})
        velocity += _TIME_STEP_SECONDS * (compute_downhill_force(position) + force[:, 0])
        position += _TIME_STEP_SECONDS * velocity
        if np.abs(position).max() > 2:
            return False
    return bool(np.abs(position).max() < 0.1)


def generate_steady_state_rows() -> NDArray[np.float32]:
    return np.random.default_rng(1).normal(0, 0.15, (2000, 2)).astype(np.float32)


def main() -> None:
    policy = train_policy()
    for label, accept in (("without accept", None), ("with accept", is_stable)):
        result = swishpress.compress(
            policy, generate_steady_state_rows(), goal="smallest", tolerance=0.1, step_budget=600, accept=accept
        )
        outcome = "balances" if is_stable(result.model) else "falls"
        print(f"{label}: {result.report.compressed.multiplications} multiplications, and the ball {outcome}")


if __name__ == "__main__":
    main()
