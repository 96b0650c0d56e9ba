"""An Einsum or a convolution that is a dense layer is converted to one, with the same outputs."""

import numpy as np
import pytest
from onnx import helper

from tests.helpers.contractions import build_model_bytes, list_verified_layers, sample_normal

AXIS_SIZES = {"b": 2, "i": 3, "j": 4, "k": 5, "o": 6, "p": 2}


@pytest.mark.parametrize(
    ("equation", "input_axes", "weight_axes", "expected_shape"),
    [
        ("bi,io->bo", "bi", "io", (3, 6)),
        ("oi, bi -> bo", "bi", "oi", (3, 6)),
        ("...i,oi->...o", "bji", "oi", (3, 6)),
        ("...i,io", "bji", "io", (3, 6)),
        ("bi,ia", "bi", "io", (3, 6)),
        ("bi...,oi->bo...", "bijk", "oi", (3, 6)),
        ("bjki,kio->bjo", "bjki", "kio", (15, 6)),
        ("bji,oip->bpjo", "bji", "oip", (3, 12)),
        ("bi,i->b", "bi", "i", (3, 1)),
        ("bji,jio->bjo", "bji", "jio", None),
        ("bji,io->bo", "bji", "io", None),
        ("bi,io->b", "bi", "io", None),
        ("bi,o->bio", "bi", "o", None),
    ],
)
def test_convert_einsum_finds_only_dense_layers(equation, input_axes, weight_axes, expected_shape):
    x = sample_normal(*map(AXIS_SIZES.get, input_axes))
    w = sample_normal(*map(AXIS_SIZES.get, weight_axes))
    operands = {"x": x, "w": w} if equation[0] in "b." else {"w": w, "x": x}
    node = helper.make_node("Einsum", list(operands), ["y"], equation=equation)
    model_bytes = build_model_bytes([node], x.shape, np.einsum(equation, *operands.values()).ndim, w=w)
    assert list_verified_layers(model_bytes, x) == ([("w", expected_shape)] if expected_shape else [])


@pytest.mark.parametrize(
    ("spatial_shape", "kernel_shape", "attributes", "expected_input_size"),
    [
        ([1, 1], [1, 1], {}, 4),
        ([1], [1], {"strides": [2]}, 4),
        ([5], [1], {"auto_pad": "SAME_UPPER"}, 4),
        ([2, 3], [1, 1], {}, 4),
        ([2, 3], [2, 3], {}, 24),
        ([3], [3], {"auto_pad": "SAME_UPPER"}, None),
        ([5], [3], {}, None),
        ([5], [1], {"strides": [2]}, None),
        ([1], [1], {"pads": [1, 1]}, None),
        ([1], [1], {"group": 2}, None),
    ],
)
def test_convert_convolution_finds_only_dense_layers(spatial_shape, kernel_shape, attributes, expected_input_size):
    x = sample_normal(2, 4, *spatial_shape)
    w = sample_normal(6, 4 // attributes.get("group", 1), *kernel_shape)
    node = helper.make_node("Conv", ["x", "w", "b"], ["y"], **attributes)
    model_bytes = build_model_bytes([node], ["batch", *x.shape[1:]], x.ndim, w=w, b=sample_normal(6))
    assert list_verified_layers(model_bytes, x) == ([("w", (expected_input_size, 6))] if expected_input_size else [])
