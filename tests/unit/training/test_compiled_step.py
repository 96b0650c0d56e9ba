import torch

from swishpress.training.compiled_step import compile_step


def test_step_with_unsupported_operator_runs_eagerly():
    def add_sorted_input(state, inputs):
        return [state[0] + inputs[0].sort()[0]]

    state, run_step = compile_step(add_sorted_input, [torch.zeros(2)], [torch.ones(2)], step_count=1000)
    for values in ([2.0, 1.0], [10.0, 20.0]):
        run_step([torch.tensor(values)])
    assert state[0].tolist() == [11, 22]


def test_step_with_other_input_shape_runs_eagerly():
    def add_input_mean(state, inputs):
        return [state[0] + inputs[0].mean()]

    state, run_step = compile_step(add_input_mean, [torch.zeros(1)], [torch.ones(2)], step_count=1000)
    for values in ([1.0, 3.0], [10.0, 20.0, 30.0], [100.0, 300.0]):
        run_step([torch.tensor(values)])
    assert state[0].tolist() == [222]
