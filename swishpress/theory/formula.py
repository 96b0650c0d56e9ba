"""Compile a formula in x1 ... xd to a torch function. The syntax tree is interpreted; `eval` is never called."""

import ast
import math
import operator
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from swishpress.api.errors import Code, SwishpressError, format_names

# Maps points of shape [n, d] to values of shape [n].
TensorFunction = Callable[[Tensor], Tensor]

_MAX_FORMULA_LENGTH = 2000
_MAX_NESTING_DEPTH = 200
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    # Pass a constant exponent as a Python number. As a tensor, it makes higher derivatives 0 * inf instead of 0.
    ast.Pow: lambda base, exponent: base ** (exponent if exponent.ndim else exponent.item()),
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}
_FUNCTION_NAMES = ("sin", "cos", "tan", "atan", "sinh", "cosh", "tanh", "exp", "log", "sqrt", "abs", "erf", "sigmoid")
_CONSTANTS = {"pi": math.pi, "e": math.e}


def _create_parse_error(fragment: str) -> SwishpressError:
    return SwishpressError(
        Code.INVALID_REQUEST,
        f"The formula cannot be parsed at {format_names([fragment])}. Use x1, x2, ..., numbers, pi, e, + - * / ^ and "
        f"{', '.join(_FUNCTION_NAMES)}. The limits are {_MAX_FORMULA_LENGTH} characters and a nesting depth of "
        f"{_MAX_NESTING_DEPTH}.",
    )


def parse_formula(formula: str) -> tuple[TensorFunction, int]:
    """Return the formula's function and its dimension, which is the highest variable number in `formula`."""
    source = formula.strip().replace("^", "**")
    variable_numbers = [1]

    def compile_node(node: ast.expr, depth: int) -> TensorFunction:
        def compile_call(operation: Callable[..., Any], *operands: ast.expr) -> TensorFunction:
            operand_functions = [compile_node(operand, depth + 1) for operand in operands]
            return lambda x: operation(*(function(x) for function in operand_functions))

        if depth < _MAX_NESTING_DEPTH:
            match node:
                case ast.Constant(int() | float() as number) if abs(number) < 1e300:
                    return lambda x: x.new_tensor(float(number))
                case ast.Name(name) if name in _CONSTANTS:
                    return lambda x: x.new_tensor(_CONSTANTS[name])
                case ast.Name(name) if re.fullmatch(r"x[1-9]\d?", name):
                    variable_number = int(name[1:])
                    variable_numbers.append(variable_number)
                    return lambda x: x[:, variable_number - 1]
                case ast.BinOp(left, operator_node, right) if type(operator_node) in _OPERATORS:
                    return compile_call(_OPERATORS[type(operator_node)], left, right)
                case ast.UnaryOp(operator_node, operand) if type(operator_node) in _OPERATORS:
                    return compile_call(_OPERATORS[type(operator_node)], operand)
                case ast.Call(ast.Name(name), [operand], []) if name in _FUNCTION_NAMES:
                    return compile_call(getattr(torch, name), operand)
        raise _create_parse_error(ast.get_source_segment(source, node) or formula)

    if len(source) > _MAX_FORMULA_LENGTH:
        raise _create_parse_error(formula)
    try:
        root_function = compile_node(ast.parse(source, mode="eval").body, 0)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise _create_parse_error(formula) from None
    # A formula without variables evaluates to a scalar, so broadcast it over the rows.
    return lambda x: root_function(x).expand(len(x)), max(variable_numbers)
