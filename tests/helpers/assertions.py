"""Assertions and accessors for the results of compression jobs."""

import base64

import numpy as np
import onnx
import pytest

import swishpress
from swishpress import SwishpressError


def assert_compress_raises(code, model, dataset, **options):
    """Assert that the job fails with the error `code`, and return the error."""
    with pytest.raises(SwishpressError) as error_info:
        swishpress.compress(model, dataset, **options)
    assert error_info.value.code == code, error_info.value.detail
    return error_info.value


def decode_test_mask(mask, row_count):
    """Decode a report's `held_out_mask` to a Boolean array that is true for the test rows."""
    return np.unpackbits(np.frombuffer(base64.b64decode(mask), np.uint8), count=row_count).astype(bool)


def describe_model_interface(model_bytes):
    """Return what a drop-in replacement must preserve: inputs and outputs, metadata, opsets and model properties."""
    model = onnx.load_model_from_string(model_bytes, format="protobuf")
    initializer_names = {tensor.name for tensor in model.graph.initializer}
    values = [value for value in (*model.graph.input, *model.graph.output) if value.name not in initializer_names]

    def get_shape(value):
        return [dim.dim_param or dim.dim_value for dim in value.type.tensor_type.shape.dim]

    return (
        [
            (value.name, value.type.WhichOneof("value"), value.type.tensor_type.elem_type, get_shape(value))
            for value in values
        ],
        {entry.key: entry.value for entry in model.metadata_props if entry.key != "swishpress.source_sha256"},
        {entry.domain: entry.version for entry in model.opset_import},
        (model.producer_name, model.producer_version, model.doc_string, model.model_version, model.graph.name),
    )
