"""Reading a jaxpr, and evaluating it with some of its equations changed."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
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
MOST_ITERATIONS = 10**6
"""A loop that ended in the script need not end at another point."""
_is_ours = cache(is_ours)


class Interpreter:
    """Calls are inlined, and control flow is traced anew, so that `apply` sees every equation."""

    def __init__(self, prolonged: int = 1) -> None:
        """Solvers run `prolonged` times as long as they would."""
        self._prolonged = prolonged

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
        params, (fixed, carry_count) = equation.params, scan_counts(equation)

        def step(carry: list[Tensor], rows: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
            results = self(params["jaxpr"], *operands[:fixed], *carry, *rows)
            return results[:carry_count], results[carry_count:]

        start, rows = operands[fixed : fixed + carry_count], operands[fixed + carry_count :]
        if self._prolonged > 1 and iterates(equation):
            with self._prolonging() as factor:
                return _repeated(factor * params["length"], lambda x: step(x, [])[0], start)
        carry, stacked = jax.lax.scan(step, start, rows, params["length"], params["reverse"])
        return [*carry, *stacked]

    def loop(self, equation: Any, operands: list[Tensor]) -> Sequence[Tensor]:
        """Under `vmap` each example has a condition of its own."""
        params = equation.params
        first, fixed = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]

        def going(carry: list[Tensor]) -> Tensor:
            return self(params["cond_jaxpr"], *operands[:first], *carry)[0]

        def body(carry: list[Tensor]) -> list[Tensor]:
            return self(params["body_jaxpr"], *operands[first:fixed], *carry)

        def step(carry: list[Tensor]) -> list[Tensor]:
            if not params["cond_jaxpr"].out_avals[0].ndim:
                return body(carry)
            return list(map(partial(_where, going(carry)), body(carry), carry))

        with self._prolonging() if _is_search(equation) else nullcontext(1) as factor:
            count, carry = jax.lax.while_loop(
                lambda state: jnp.any(going(state[1])) & (state[0] < MOST_ITERATIONS),
                lambda state: (state[0] + 1, step(state[1])),
                (np.int32(0), operands[fixed:]),
            )
            return _repeated((factor - 1) * (count + 1), body, carry) if factor > 1 else list(carry)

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

    @contextmanager
    def _prolonging(self) -> Iterator[int]:
        """A loop inside a solver, such as a line search, ends where it should."""
        factor, self._prolonged = self._prolonged, 1
        yield factor
        self._prolonged = factor


def _repeated(count: Tensor, body: Callable[..., Any], start: list[Tensor]) -> list[Tensor]:
    """A solver that has converged may go on to divide zero by zero."""

    def step(_: Tensor, old: list[Tensor]) -> list[Tensor]:
        new = body(old)
        floats = [pair for pair in zip(old, new) if is_inexact(pair[0])]
        is_spoilt = jnp.array([(jnp.isfinite(a) > jnp.isfinite(b)).any() for a, b in floats]).any()
        return list(map(partial(jax.lax.select, is_spoilt), old, new))

    return list(jax.lax.fori_loop(0, count, step, start))


def _where(leading: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return jax.lax.select(jax.lax.broadcast_in_dim(leading, a.shape, range(leading.ndim)), a, b)


def _is_search(loop: Any) -> bool:
    """Whether more than a count ends it."""
    atoms = (x for equation in equations(loop.params["cond_jaxpr"]) for x in equation.invars)
    return any(is_inexact(x.aval) or x.aval.dtype == bool for x in atoms)


def bound(equation: Any, *operands: Tensor) -> list[Tensor]:
    """The equation as it is, with its derivative rules."""
    primitive = equation.primitive
    given = primitive.get_bind_params(equation.params)
    functions, params = given if isinstance(given, tuple) else ((), given)  # the first until 0.9
    results = primitive.bind(*functions, *operands, **params)
    return list(results) if primitive.multiple_results else [results]


def as_written(source: Any) -> AbstractContextManager[None]:
    """The code of a library's `jit` has no frame of a user's, and takes its caller's."""
    stack = source_info_util.current_name_stack() + source.name_stack
    traceback = source.traceback if _users_frame(source.traceback) else None
    context: AbstractContextManager[None] = source_info_util.user_context(
        traceback, name_stack=stack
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

    carry_count = whole(equation.outvars, body.outvars)
    return whole(equation.invars, body.invars) - carry_count, carry_count


def iterates(equation: Any) -> bool:
    """Whether it is a loop that takes no rows and gives none, as a solver's is."""
    if equation.primitive.name != "scan":
        return bool(equation.primitive.name == "while")
    fixed, carry_count = scan_counts(equation)
    return (fixed + carry_count, carry_count) == (len(equation.invars), len(equation.outvars))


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
    frame = _users_frame(equation.source_info.traceback)
    return place(frame.file_name, frame.start_line) if frame else "an unknown line"


def _users_frame(traceback: Any) -> Any:
    frames = source_info_util.user_frames(traceback)
    return next((x for x in frames if not _is_ours(x.file_name)), None)
