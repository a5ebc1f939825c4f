"""A kernel's source as Python that means what Triton's compiler takes it to mean."""

import ast
import builtins
import inspect
import textwrap
from collections.abc import Callable, Iterator
from functools import lru_cache, partial, reduce
from types import FunctionType
from typing import Any

import triton.language as tl
from triton.runtime.interpreter import interpreter_semantic as semantic

from . import libdevice


@lru_cache(1024)
def runnable(function: FunctionType) -> Callable[..., Any]:
    """With globals of its own, so that the user's module stays as it is."""
    lines, first = inspect.getsourcelines(function)
    tree = ast.parse(textwrap.dedent("".join(lines)))
    definition = tree.body[0]
    assert isinstance(definition, ast.FunctionDef)
    definition.decorator_list, definition.returns = [], None
    parameters = definition.args
    parameters.defaults, parameters.kw_defaults = [], [None] * len(parameters.kwonlyargs)
    for parameter in (node for node in ast.walk(parameters) if isinstance(node, ast.arg)):
        parameter.annotation = None
    tree = ast.increment_lineno(ast.fix_missing_locations(_Rewriter().visit(tree)), first - 1)

    visible = {**function.__globals__, **inspect.getclosurevars(function).nonlocals}
    namespace = {**_BUILTINS, **{name: _bound(value) for name, value in visible.items()}}
    made: dict[str, Any] = {}
    exec(compile(tree, function.__code__.co_filename, "exec"), namespace, made)
    result: FunctionType = made[definition.name]
    result.__defaults__, result.__kwdefaults__ = function.__defaults__, function.__kwdefaults__
    return result


def loop(*bounds: Any, step: Any = None, **_: Any) -> Iterator[Any]:
    """Its index is a tensor, which kernels cast and compare."""
    given = [semantic.to_tensor(x) for x in (*bounds, step) if x is not None]
    dtype = reduce(semantic.integer_promote_impl, (x.dtype for x in given), tl.int32)
    numbers = [x.handle.data.item() for x in given]
    numbers = [0, *numbers] if step is not None and len(bounds) == 1 else numbers
    return (semantic.scalar_constant(index, dtype) for index in range(*numbers))


class _Rewriter(ast.NodeTransformer):
    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        self.generic_visit(node)
        node.value = _call("_as_tensors", node.value)
        return node

    def visit_If(self, node: ast.If | ast.IfExp) -> ast.AST:
        self.generic_visit(node)
        node.test = _call("_truth", node.test)
        return node

    visit_IfExp = visit_If

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        self.generic_visit(node)
        nothing = ast.arguments([], [], None, [], [], None, [])
        operands = (ast.Lambda(nothing, value) for value in node.values)
        return _call("_logical", ast.Constant(isinstance(node.op, ast.And)), *operands)

    def visit_Compare(self, node: ast.Compare) -> Any:
        if len(node.ops) == 1:
            return self.generic_visit(node)
        links = zip([node.left, *node.comparators], node.ops, node.comparators)
        each: list[ast.expr] = [ast.Compare(left, [op], [right]) for left, op, right in links]
        return self.visit(ast.BoolOp(ast.And(), each))

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        self.generic_visit(node)
        return _call("_negated", node.operand) if isinstance(node.op, ast.Not) else node


def _call(name: str, *arguments: ast.expr) -> ast.Call:
    return ast.copy_location(
        ast.Call(ast.Name(name, ast.Load()), list(arguments), []), arguments[-1]
    )


def _bound(value: Any) -> Any:
    """A builtin that was imported by name is out of the interpreter's reach."""
    if not inspect.isfunction(value):
        return value
    if value.__module__ in libdevice.MODULES:
        return partial(libdevice.call, value.__name__)
    return partial(value, _semantic=semantic) if tl.core.is_builtin(value) else value


def _as_tensors(value: Any) -> Any:
    if type(value) is tuple:  # a shape stays constant
        return tuple(semantic.to_tensor(x) if type(x) is float else x for x in value)
    return semantic.to_tensor(value, False)


def _logical(is_and: bool, *operands: Callable[[], Any]) -> Any:
    """Constants cut it short, and tensors combine element by element."""
    tensors = []
    for operand in operands:
        if isinstance(value := operand(), tl.tensor):
            tensors.append(value)
        elif bool(value) != is_and:
            return value
    combine = semantic.logical_and if is_and else semantic.logical_or
    return reduce(combine, tensors) if tensors else value


def _truth(value: Any) -> bool:
    """A reduction's function is written for scalars, and here gets whole blocks."""
    if isinstance(value, tl.tensor) and value.handle.data.size > 1:
        semantic.builder.refuse("a branch for each element")
    return bool(value)


def _negated(value: Any) -> Any:
    return semantic.not_(value) if isinstance(value, tl.tensor) else not value


def _extreme(name: str, *values: Any) -> Any:
    if any(isinstance(value, tl.tensor) for value in values):
        return reduce(getattr(tl, f"{name}imum"), values)
    return getattr(builtins, name)(*values)


_BUILTINS = {
    **{helper.__name__: helper for helper in (_as_tensors, _logical, _negated, _truth)},
    **{name: partial(_extreme, name) for name in ("min", "max")},
    "range": loop,
}
