"""Optimize a graph from torch's exporter, using only rewrites that preserve its values up to rounding.

onnxscript's default optimizer matches constants with a tolerance. It removes `x + 1e-9` and `x * 1.000001`.
"""

import operator
from collections.abc import Callable
from typing import Any

import onnx_ir as ir
from onnx_ir.passes import common as passes
from onnxscript.optimizer import fold_constants
from onnxscript.rewriter import pattern, rewrite
from onnxscript.rewriter.rules import common as rules

# A rewrite can expose more constants to fold.
_ITERATION_COUNT = 2
_EXACT_RULES = (
    rules.dropout_zero_rule,
    rules.dropout_inference_rule,
    rules.two_reshapes_matmul_reshape_rule,
    rules.one_reshape_matmul_reshape_rule,
    rules.cast_constant_of_shape_rule,
    rules.cast_constant_of_shape_without_value_rule,
    rules.collapse_slice_rule,
    rules.collapse_slice2_rule,
    rules.materialize_reshape_shape_rule,
    rules.min_min_rule,
    rules.max_max_rule,
    rules.min_max_rule,
    rules.max_min_rule,
    rules.successive_clip_relu_rule,
    rules.successive_relu_clip_rule,
    rules.successive_relu_rule,
    rules.successive_clip_rule,
    rules.cast_cast_rule,
    rules.no_op_cast_rule,
    rules.no_op_expand_rule,
    rules.flatten_to_reshape_rule,
    rules.reshape_reshape_rule,
    rules.slice_split_rule,
    rules.no_op_transpose_rule,
    rules.transpose_transpose_rule,
    rules.unsqueeze_unsqueeze_rule,
    rules.squeeze_reshape_1d_rule,
    rules.no_op_static_scatter_nd_rule,
    rules.no_op_dynamic_scatter_nd_rule,
    rules.normalize_pad_format_conv_rule,
    rules.fuse_pad_into_conv_rule,
    rules.fuse_batchnorm_into_conv_rule,
    rules.fuse_batchnorm_into_conv_transpose_rule,
    rules.fuse_batchnorm_into_gemm_rule,
    rules.remove_optional_bias_from_conv_rule,
    rules.remove_optional_bias_from_conv_transpose_rule,
    rules.remove_optional_bias_from_gemm_rule,
)


def optimize_exported_graph(model: ir.Model) -> None:
    """Run the passes of torch.onnx.export(optimize=True) in place, with exact matching of constants."""
    identity_rules = [
        *_build_identity_rule(operator.add, 0).commute(),
        *_build_identity_rule(operator.mul, 1).commute(),
        _build_identity_rule(operator.sub, 0),
        _build_identity_rule(operator.truediv, 1),
    ]
    passes.InlinePass()(model)
    for _ in range(_ITERATION_COUNT):
        fold_constants(model, onnx_shape_inference=True)
        rewrite(model, [*identity_rules, *_EXACT_RULES])
    for graph_pass in (
        passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
        passes.LiftSubgraphInitializersToMainGraphPass(),
        passes.DeduplicateInitializersPass(),
        passes.CommonSubexpressionEliminationPass(),
        passes.OutputFixPass(),
        passes.NameFixPass(),
    ):
        graph_pass(model)


def _build_identity_rule(operation: Callable[[Any, Any], Any], neutral_element: int) -> pattern.RewriteRule:
    """Return a rule that replaces `operation(x, c)` by `x` if the scalar `c` equals `neutral_element` exactly."""
    return pattern.RewriteRule(
        lambda op, x: operation(x, pattern.Constant(neutral_element, rel_tol=0, abs_tol=0)),
        lambda op, x: op.Identity(x),
    )
