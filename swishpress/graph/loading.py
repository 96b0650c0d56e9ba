"""Build a `ModelGraph` from an ONNX graph: canonicalize the graph, then analyze it."""

import onnx_ir as ir
from onnx import load_model_from_string

from swishpress.api.errors import Code, translate_errors
from swishpress.files import ModelFile
from swishpress.graph.analysis.dense_layers import find_dense_layers
from swishpress.graph.attention import find_attention_nodes
from swishpress.graph.constants import fold_constants
from swishpress.graph.model import ModelGraph
from swishpress.graph.passes.canonicalize_matmuls import canonicalize_matmuls
from swishpress.graph.passes.expand_fused_attention import expand_fused_attention
from swishpress.graph.passes.hoist_branches import hoist_branches
from swishpress.graph.passes.slices_to_split import convert_slices_to_split
from swishpress.graph.passes.tie_embedding_copies import tie_embedding_copies
from swishpress.graph.protos import InferredTypes, from_proto
from swishpress.graph.signature import infer_signature

_CANONICALIZATION_PASSES = (expand_fused_attention, canonicalize_matmuls, convert_slices_to_split, tie_embedding_copies)


def analyze_model(onnx: ir.Model) -> ModelGraph:
    """Take ownership of `onnx`, which the canonicalization passes modify in place."""
    with translate_errors(Code.INVALID_MODEL, "The model's graph is damaged or inconsistent. Export it again."):
        hoist_branches(onnx.graph)
        signature = infer_signature(onnx)
        constants = fold_constants(onnx)
        types = InferredTypes(onnx)
        for run_pass in _CANONICALIZATION_PASSES:
            if run_pass(onnx, constants, types):
                constants = fold_constants(onnx)
                types = InferredTypes(onnx)
        layers = find_dense_layers(onnx.graph, constants, types)
        attention = find_attention_nodes(onnx.graph)
        model = ModelGraph(onnx, signature, constants, types, [], layers, attention, heads=[], decisions=[])
        return model.freeze_layers_except({layer.key for layer in layers})


def load_model(file: bytes | ModelFile) -> ModelGraph:
    """Parse and analyze a file that this library wrote or has already validated."""
    file = ModelFile.from_bytes(file)
    onnx = from_proto(load_model_from_string(file.skeleton))
    for name, array in file.arrays.items():
        onnx.graph.initializers[name].const_value = ir.Tensor(array, name=name)
    return analyze_model(onnx)
