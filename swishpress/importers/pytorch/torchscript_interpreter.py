"""Interpret the syntax tree of TorchScript code, statement by statement.

A branch or loop is supported if sizes and stored values decide it. One that depends on the input's values is refused,
unless it only raises an error or prints.
"""

import ast
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from swishpress.api.errors import SwishpressError, format_names
from swishpress.importers.pytorch.aten import AtenDispatcher
from swishpress.importers.pytorch.errors import create_unsupported_model_error, create_unsupported_operation_error
from swishpress.importers.pytorch.primitives import AttributeDict, AttributeList, call_operation
from swishpress.importers.pytorch.tensors import call_eagerly, is_concrete
from swishpress.importers.pytorch.torchscript_code import ScriptCode

_RAISE_FUNCTION = "ops.prim.RaiseException"
_SCALAR_CASTS: dict[str, Callable[[Any], Any]] = {
    "bool": lambda number: number if isinstance(number, bool | torch.SymBool) else number != 0,
    "int": torch.sym_int,
    "float": lambda number: float(number) if isinstance(number, str) else torch.sym_float(number),
    "number": lambda number: number,
}
_FLOAT_LITERALS = {"inf": float("inf"), "nan": float("nan")}

Scope = dict[str, Any]


@dataclass(frozen=True)
class _GlobalName:
    """A dotted name that is not a local variable, such as `torch.linear`."""

    path: str


@dataclass(frozen=True)
class TensorReference:
    """Refers to the stored tensor called `name`."""

    name: str


@dataclass(frozen=True, eq=False)
class ScriptObject:
    class_name: str
    attributes: dict[str, Any]


@dataclass(frozen=True)
class _BoundMethod:
    instance: ScriptObject
    definition: ast.FunctionDef


def map_leaves(tree: Any, transform: Callable[[Any, str], Any], path: str = "") -> Any:
    """Return a read-only copy of `tree` with `transform(leaf, leaf_path)` for each leaf. A path ends in a dot."""
    if isinstance(tree, list | tuple):
        return AttributeList(map_leaves(item, transform, f"{path}{index}.") for index, item in enumerate(tree))
    if isinstance(tree, dict):
        return AttributeDict({key: map_leaves(item, transform, f"{path}{key}.") for key, item in tree.items()})
    return transform(tree, path)


def _create_unsupported_code_error(node: ast.AST, problem: str) -> SwishpressError:
    first_line = ast.unparse(node).partition("\n")[0]
    return create_unsupported_model_error(f"The TorchScript forward {problem}, at {format_names([first_line])}.")


def _is_call_to(statement: ast.stmt, *function_names: str) -> bool:
    match statement:
        case ast.Expr(ast.Call(callee)):
            return ast.unparse(callee) in function_names
    return False


def _contains_raise(statements: list[ast.stmt]) -> bool:
    return any(_is_call_to(statement, _RAISE_FUNCTION) for statement in statements)


def _is_logging_only(statements: list[ast.stmt]) -> bool:
    return all(
        isinstance(statement, ast.Pass) or _is_call_to(statement, "print", "torch.warn") for statement in statements
    )


def _resolve_condition(condition: Any, statement: ast.stmt) -> bool:
    """Return the truth value of `condition`, which must be the same for every value of the symbolic sizes."""
    if is_concrete(condition):
        return bool(condition)
    # Imported on first use, since it loads sympy.
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    if statically_known_true(condition) == statically_known_true(torch.sym_not(condition)):
        raise _create_unsupported_code_error(statement, "takes a path that depends on its input")
    return statically_known_true(condition)


class Interpreter:
    """The state of one call of a TorchScript model."""

    def __init__(self, code: ScriptCode, constants: list[Any], dispatcher: AtenDispatcher) -> None:
        self._code = code
        self._constants = constants
        self._dispatcher = dispatcher
        self._read_attributes: set[tuple[ScriptObject, str]] = set()
        self._assigned_attributes: dict[tuple[ScriptObject, str], Any] = {}
        # Whether a tensor was converted to a scalar since the last branch.
        self._has_extracted_scalar = False

    def call_function(self, function: ast.FunctionDef, args: list[Any], kwargs: Scope) -> Any:
        parameter_names = [parameter.arg for parameter in function.args.args]
        defaults = zip(reversed(parameter_names), reversed(function.args.defaults), strict=False)
        scope = {name: self._evaluate_expression(default, {}) for name, default in defaults}
        scope |= dict(zip(parameter_names, args, strict=False)) | kwargs
        self._execute_block(function.body, scope)
        return scope.get("return")

    def _execute_block(self, statements: list[ast.stmt], scope: Scope) -> None:
        """torch serializes a function with a single return at its end, and with no break or continue."""
        for statement in statements:
            self._code.count_step()
            match statement:
                case ast.Assign([target], value) | ast.AnnAssign(target, _, ast.expr() as value):
                    self._assign_target(target, self._evaluate_expression(value, scope), scope)
                case ast.Return(ast.expr() as value):
                    scope["return"] = self._evaluate_expression(value, scope)
                case ast.Expr(value):
                    self._evaluate_expression(value, scope)
                case ast.If():
                    self._execute_block(self._select_branch(statement, scope), scope)
                case ast.While(condition, body):
                    while _resolve_condition(self._evaluate_expression(condition, scope), statement):
                        self._execute_block(body, scope)
                case ast.For(target, ast.Call(ast.Name("range"), [count]), body):
                    for index in range(self._evaluate_expression(count, scope)):
                        self._assign_target(target, index, scope)
                        self._execute_block(body, scope)
                case ast.With([item], body) if self._is_torch_context(item, scope):
                    self._execute_block(body, scope)
                case ast.Pass():
                    pass
                case _:
                    raise _create_unsupported_code_error(statement, "has a statement that is not supported")

    def _is_torch_context(self, item: ast.withitem, scope: Scope) -> bool:
        """Return whether the context manager is one of torch's own, such as no_grad or autocast."""
        context: ScriptObject = self._evaluate_expression(item.context_expr, scope)
        return context.class_name.startswith("__torch__.torch.")

    def _select_branch(self, statement: ast.If, scope: Scope) -> list[ast.stmt]:
        condition = self._evaluate_expression(statement.test, scope)
        is_data_dependent = self._has_extracted_scalar or not is_concrete(condition)
        self._has_extracted_scalar = False
        # Assertions on sizes are kept, since they guide shape inference. Those on values may fail on random inputs.
        body_raises = _contains_raise(statement.body)
        if is_data_dependent and body_raises != _contains_raise(statement.orelse):
            return statement.orelse if body_raises else statement.body
        if not is_concrete(condition) and _is_logging_only([*statement.body, *statement.orelse]):
            return []
        return statement.body if _resolve_condition(condition, statement) else statement.orelse

    def _assign_target(self, target: ast.expr, value: Any, scope: Scope) -> None:
        match target:
            case ast.Name(name):
                scope[name] = value
            case ast.Tuple(targets):
                for item_target, item in zip(targets, value, strict=True):
                    self._assign_target(item_target, item, scope)
            case ast.Attribute():
                self._assign_attribute(target, value, scope)
            case _:
                raise _create_unsupported_code_error(target, "has a statement that is not supported")

    def _assign_attribute(self, target: ast.Attribute, value: Any, scope: Scope) -> None:
        instance = self._evaluate_expression(target.value, scope)
        if (instance, target.attr) not in self._read_attributes:
            self._assigned_attributes[instance, target.attr] = value
            return
        # The attribute was read first, so the next call would see the new value: it is state.
        reference = instance.attributes[target.attr]
        if not isinstance(reference, TensorReference):
            problem = "keeps something other than a tensor from one call to the next"
            raise _create_unsupported_code_error(target, problem)
        self._dispatcher.tensors[reference.name] = value
        self._dispatcher.reassigned_names.add(reference.name)

    def _resolve_references(self, value: Any) -> Any:
        tensors = self._dispatcher.tensors
        return map_leaves(value, lambda leaf, _: tensors[leaf.name] if isinstance(leaf, TensorReference) else leaf)

    def _get_attribute(self, instance: object, name: str) -> Any:
        if isinstance(instance, _GlobalName):
            if instance.path == "CONSTANTS":
                # As in CONSTANTS.c0.
                return self._resolve_references(self._constants[int(name[1:])])
            return _GlobalName(f"{instance.path}.{name}")
        if isinstance(instance, ScriptObject):
            if (instance, name) in self._assigned_attributes:
                return self._assigned_attributes[instance, name]
            if name in instance.attributes:
                self._read_attributes.add((instance, name))
                return False if name == "training" else self._resolve_references(instance.attributes[name])
            member = self._code.get_members(instance.class_name).get(name)
            if isinstance(member, ast.FunctionDef):
                return _BoundMethod(instance, member)
        raise create_unsupported_operation_error(name)

    def _convert_to_scalar(self, type_name: str, value: Any) -> Any:
        if isinstance(value, Tensor):
            self._has_extracted_scalar = True
            value = call_eagerly(value.item) if is_concrete(value) else value.item()
        return _SCALAR_CASTS[type_name](value)

    def _dispatch_call(self, callee: object, args: list[Any], kwargs: Scope) -> Any:
        if isinstance(callee, _BoundMethod):
            return self.call_function(callee.definition, [callee.instance, *args], kwargs)
        path = callee.path if isinstance(callee, _GlobalName) else repr(callee)
        if path == "getattr":
            return self._get_attribute(*args)
        if path == _RAISE_FUNCTION:
            raise RuntimeError(args[0])
        if path in _SCALAR_CASTS:
            return self._convert_to_scalar(path, *args)
        if path == "torch.item":
            return self._convert_to_scalar("number", *args)
        if path.startswith("__torch__."):
            if path.endswith(".__new__"):
                return ScriptObject(path.removesuffix(".__new__"), {})
            definition = self._code.get_definition(path)
            # The only classes that are called directly are named tuples.
            return self.call_function(definition, args, kwargs) if isinstance(definition, ast.FunctionDef) else args
        return call_operation(self._dispatcher, path.removeprefix("torch.").removeprefix("ops.prim."), args, kwargs)

    def _evaluate_expression(self, node: ast.expr, scope: Scope) -> Any:
        self._code.count_step()
        match node:
            case ast.Constant(value):
                return value
            case ast.UnaryOp(ast.USub(), operand):
                number = self._evaluate_expression(operand, scope)
                if isinstance(number, int | float):
                    return -number
            case ast.Name(name):
                return scope.get(name, _FLOAT_LITERALS.get(name, _GlobalName(name)))
            case ast.List(items) | ast.Tuple(items):
                return [self._evaluate_expression(item, scope) for item in items]
            case ast.Dict(keys, items):
                return {
                    key and self._evaluate_expression(key, scope): self._evaluate_expression(item, scope)
                    for key, item in zip(keys, items, strict=True)
                }
            case ast.Attribute(instance, name):
                return self._get_attribute(self._evaluate_expression(instance, scope), name)
            case ast.Subscript(operand, index):
                container = self._evaluate_expression(operand, scope)
                if isinstance(container, list | dict):
                    return container[self._evaluate_expression(index, scope)]
            case ast.Call(ast.Name("uninitialized")):
                return None
            case ast.Call(ast.Name("annotate"), [ast.Name(type_name), operand]) if type_name in _SCALAR_CASTS:
                return self._convert_to_scalar(type_name, self._evaluate_expression(operand, scope))
            case ast.Call(ast.Name("annotate" | "unchecked_cast"), [_, operand]):
                return self._evaluate_expression(operand, scope)
            case ast.Call(function, arguments, keywords):
                callee = self._evaluate_expression(function, scope)
                args = [self._evaluate_expression(argument, scope) for argument in arguments]
                kwargs = {str(keyword.arg): self._evaluate_expression(keyword.value, scope) for keyword in keywords}
                return self._dispatch_call(callee, args, kwargs)
        raise _create_unsupported_code_error(node, "has an expression that is not supported")
