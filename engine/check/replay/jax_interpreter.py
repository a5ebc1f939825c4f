"""Reading a jaxpr, and evaluating it with some of its equations changed."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax._src import source_info_util
from jax.extend import core

from ....kernels.errors import is_ours
from ..frameworks.plain import Tensor
from .base import place

CALLS = "jit", "pjit", "closed_call", "core_call", "call", "eval_jaxpr", "checkpoint", "remat2"
CUSTOM = "custom_jvp_call", "custom_vjp_call"
OPAQUE = "pure_callback", "io_callback", "ffi_call", "pallas_call"
DRAWS = ("random_gamma",)
"""Drawn by rejection, with the derivative of their distribution and not of that draw."""


class Interpreter:
    """Calls are inlined, and control flow is traced anew, so that `apply` sees every equation."""

    def __call__(self, closed: Any, *arguments: Tensor) -> list[Tensor]:
        jaxpr, constants = parts(closed)
        values = dict(zip(jaxpr.constvars, map(self.constant, constants)))
        values |= zip(jaxpr.invars, arguments, strict=True)

        def read(atom: Any) -> Tensor:
            return self.literal(atom) if isinstance(atom, core.Literal) else values[atom]

        for equation in jaxpr.eqns:
            with as_written(equation.source_info):
                results = self.apply(equation, list(map(read, equation.invars)))
            values |= zip(equation.outvars, results)
        return list(map(read, jaxpr.outvars))

    def constant(self, value: Any) -> Tensor:
        return value

    def literal(self, atom: Any) -> Tensor:
        return atom.val

    def apply(self, equation: Any, operands: list[Tensor]) -> Sequence[Tensor]:
        name, params = equation.primitive.name, equation.params
        if name in CALLS:
            return self(inner(equation)[0], *operands)
        if name.startswith("debug_"):
            return []
        if name == "cond":
            branches = [partial(self, branch) for branch in params["branches"]]
            if platforms := params.get("branches_platforms"):
                here = next(k for k, x in enumerate(platforms) if x is None or "cpu" in x)
                return branches[here](*operands[1:])
            return list(jax.lax.switch(operands[0], branches, *operands[1:]))
        rule = {"scan": self.scan, "while": self.loop, "shard_map": self.shard_map}.get(name)
        return (rule or self.bind)(equation, operands)

    def bind(self, equation: Any, operands: list[Tensor]) -> Sequence[Tensor]:
        return bound(equation, *operands)

    def scan(self, equation: Any, operands: list[Tensor]) -> Sequence[Tensor]:
        params, (fixed, carried) = equation.params, scan_counts(equation)

        def step(carry: list[Tensor], rows: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
            results = self(params["jaxpr"], *operands[:fixed], *carry, *rows)
            return results[:carried], results[carried:]

        start, rows = operands[fixed : fixed + carried], operands[fixed + carried :]
        carry, stacked = jax.lax.scan(step, start, rows, params["length"], params["reverse"])
        return [*carry, *stacked]

    def loop(self, equation: Any, operands: list[Tensor]) -> Sequence[Tensor]:
        return list(jax.lax.while_loop(*self.loop_parts(equation, operands)))

    def loop_parts(self, equation: Any, operands: list[Tensor]) -> tuple[Any, Any, list[Tensor]]:
        """Under `vmap` each example has a condition of its own."""
        params = equation.params
        first, fixed = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]

        def going(carry: list[Tensor]) -> Tensor:
            return self(params["cond_jaxpr"], *operands[:first], *carry)[0]

        def body(carry: list[Tensor]) -> list[Tensor]:
            results = self.loop_body(equation, operands, carry)
            if not (rank := params["cond_jaxpr"].out_avals[0].ndim):
                return results
            where = partial(
                jax.lax.broadcast_in_dim, going(carry), broadcast_dimensions=range(rank)
            )
            return [jax.lax.select(where(x.shape), y, x) for x, y in zip(carry, results)]

        return lambda carry: jnp.any(going(carry)), body, operands[fixed:]

    def loop_body(self, equation: Any, operands: list[Tensor], carry: list[Tensor]) -> list[Tensor]:
        constants = operands[equation.params["cond_nconsts"] : len(operands) - len(carry)]
        return self(equation.params["body_jaxpr"], *constants, *carry)

    def shard_map(self, equation: Any, operands: list[Tensor]) -> Sequence[Tensor]:
        params = equation.params
        mapped = jax.shard_map(
            lambda *xs: tuple(self(params["jaxpr"], *xs)),
            mesh=self.mesh(params["mesh"]),
            in_specs=tuple(params["in_specs"]),
            out_specs=tuple(params["out_specs"]),
            axis_names=params.get("newly_manual_axes") or params["manual_axes"],
            check_vma=params["check_vma"],
        )
        return list(mapped(*operands))

    def mesh(self, mesh: Any) -> Any:
        return mesh


def bound(equation: Any, *operands: Tensor) -> list[Tensor]:
    """The equation as it is, with its derivative rules."""
    primitive = equation.primitive
    given = primitive.get_bind_params(equation.params)
    functions, params = given if isinstance(given, tuple) else ((), given)  # the first until 0.9
    results = primitive.bind(*functions, *operands, **params)
    return list(results) if primitive.multiple_results else [results]


def as_written(source: Any) -> AbstractContextManager[None]:
    stack = source_info_util.current_name_stack() + source.name_stack
    context: AbstractContextManager[None] = source_info_util.user_context(
        source.traceback, name_stack=stack
    )
    return context


def parts(jaxpr: Any) -> tuple[Any, list[Any]]:
    return getattr(jaxpr, "jaxpr", jaxpr), list(getattr(jaxpr, "consts", ()))


def is_jaxpr(value: object) -> bool:
    return isinstance(value, core.Jaxpr | core.ClosedJaxpr)


def jaxprs_among(params: Any) -> list[Any]:
    spread = (x if isinstance(x, tuple) else [x] for x in params.values())
    return [x for values in spread for x in values if is_jaxpr(x)]


def inner(equation: Any) -> list[Any]:
    """A scatter's is only a name for how it combines."""
    return [] if equation.primitive.name.startswith("scatter") else jaxprs_among(equation.params)


def equations(closed: Any, stop_at: Sequence[str] = ()) -> Iterator[Any]:
    """At any depth, each once."""
    pending, seen = [closed], set()
    while pending:
        if id(jaxpr := parts(pending.pop())[0]) not in seen:
            seen.add(id(jaxpr))
            yield from jaxpr.eqns
            pending += (x for e in jaxpr.eqns if e.primitive.name not in stop_at for x in inner(e))


def scan_counts(equation: Any) -> tuple[int, int]:
    """Of its constants and its carries, which releases record in different ways."""
    body = parts(equation.params["jaxpr"])[0]

    def whole(outside: Sequence[Any], inside: Sequence[Any]) -> int:
        ranks = [[getattr(x.aval, "ndim", 0) for x in side] for side in (outside, inside)]
        return sum(a == b for a, b in zip(*ranks))

    carried = whole(equation.outvars, body.outvars)
    return whole(equation.invars, body.invars) - carried, carried


def iterates(equation: Any) -> bool:
    """Whether it is a loop that takes no rows and gives none, as a solver's is."""
    if equation.primitive.name != "scan":
        return bool(equation.primitive.name == "while")
    fixed, carried = scan_counts(equation)
    return (fixed + carried, carried) == (len(equation.invars), len(equation.outvars))


def is_foreign(primitive: Any) -> bool:
    evaluate = primitive.abstract_eval
    closure = (cell.cell_contents for cell in getattr(evaluate, "__closure__", None) or ())
    files = [x.__code__.co_filename for x in (evaluate, *closure) if hasattr(x, "__code__")]
    return not all(file.startswith(jax.__path__[0]) for file in files)


def implementation(equation: Any) -> Any | None:
    """What a primitive computes, as a jaxpr, if that is written in JAX."""
    primitive, avals = equation.primitive, [x.aval for x in equation.invars]
    with suppress(Exception):
        closed = jax.make_jaxpr(lambda *xs: primitive.impl(*xs, **equation.params))(*avals)
        if not any(x.primitive is primitive and x.params == equation.params for x in closed.eqns):
            return closed
    return None


def is_inexact(typed: Any) -> bool:
    dtype = getattr(typed, "dtype", None)
    return dtype is not None and bool(jnp.issubdtype(dtype, jnp.inexact))


def line_of(equation: Any) -> str:
    frames = source_info_util.user_frames(equation.source_info.traceback)
    frame = next((x for x in frames if not is_ours(x.file_name)), None)
    return place(frame.file_name, frame.start_line) if frame else "an unknown line"
