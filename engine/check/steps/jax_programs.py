"""The programs that check a step: its backward, its true derivative and its differences.

Each is first made in the script's own types, where its rules run as they did, and then widened.
"""

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import cache, cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import batching

from ..definitions import Definition
from ..frameworks.plain import Tensor
from ..functions.formula import FLOOR
from ..replay.base import Unreplayable
from ..replay.jax_interpreter import (
    CUSTOM,
    Interpreter,
    bound,
    equations,
    implementation,
    inner,
    is_foreign,
    is_inexact,
    iterates,
)
from ..replay.jax_wide import Compiler, JaxProgram
from .declarations import Declarations
from .jax_differences import length
from .jax_functions import Mark, definition_of_primitive
from .jax_sites import CallSite, CallSites, Cut

_base_p = Primitive("at_base")
"""Among points that are evaluated together, the value at the first."""
_base_p.def_abstract_eval(lambda x: x)
batching.primitive_batchers[_base_p] = lambda xs, axes: (
    jax.lax.index_in_dim(xs[0], 0, axes[0], keepdims=False),
    None,
)


class Programs:
    """`forward` takes `count` parameters and then constants. Each program is made when needed,
    and is an `Unreplayable` if it cannot be."""

    def __init__(
        self, forward: Any, count: int, compiler: Compiler, declarations: Declarations
    ) -> None:
        self.forward, self.count, self._compiler = forward, count, compiler
        with compiler.tracing():
            self.sites = CallSites(forward, count, declarations)
            self.taken = [site for site in self.sites.all if site.taken]
        self.formula, self.true = cache(self._formula), cache(self._true)
        self.differences, self.is_wrong_alone = (
            cache(self._differences),
            cache(self._is_wrong_alone),
        )
        self.is_linearized = True
        """Whether the differences follow every rule that is taken at its word."""

    @cached_property
    def backward(self) -> Any:
        """Takes the inputs and the dys, and gives the outputs and the gradients."""
        return self._traced_backward(jax.extend.core.jaxpr_as_fun(self.forward))

    def differentiated(self) -> set[Definition]:
        """Also those that only a rule calls."""
        found: set[Definition | None] = {site.definition for site in self.sites.all}
        for equation in equations(self.backward):
            found |= {
                equation.params.get("definition"),
                definition_of_primitive(equation.primitive),
            }
        return set(filter(None, found))

    def _is_wrong_alone(self, site: CallSite) -> bool:
        """At made-up values, which is a hint and no more."""
        rng, wanted = np.random.default_rng(0), sorted(site.moving)
        with suppress(Exception):
            with self._compiler.tracing():
                pullbacks = [site.pullback(wanted, has_rule) for has_rule in (False, True)]
            if any(iterates(x) for closed in pullbacks for x in equations(closed)):
                return False
            avals = pullbacks[0].in_avals
            xs = [(rng.random(x.shape) * is_inexact(x)).astype(x.dtype) for x in avals]
            plain, ruled = (JaxProgram(closed, self._compiler).run(*xs) for closed in pullbacks)
            return any(length(a - b) > FLOOR * length(a) for a, b in zip(plain, ruled))
        return False

    def _formula(self, is_wide: bool, prolonged: int) -> JaxProgram | Unreplayable:
        return self._made("backward", lambda: self.backward, is_wide, prolonged)

    def _true(self, trusted: CallSite | None) -> JaxProgram | Unreplayable:
        if not (self.sites.all and any(site.moving - site.taken for site in self.sites.all)):
            return self.formula(True, 1)
        forward = partial(_WithoutRules(self.sites, trusted), self.forward)
        return self._made("derivative", lambda: self._traced_backward(forward))

    def _differences(self, trusted: CallSite | None, prolonged: int) -> JaxProgram | Unreplayable:
        """From the inputs, a move and which cuts hold, to the outputs here, behind and ahead."""
        sites, avals = self.sites, self.forward.in_avals

        def outputs(inputs: list[Tensor], move: list[Tensor], holds: Tensor) -> list[Tensor]:
            frozen = _Frozen(sites, trusted, dict(zip(sites.cuts, holds)), prolonged)
            points = [jnp.stack([x, x - dx, x + dx]) for x, dx in zip(inputs, move)]
            mapped = jax.vmap if sites.cuts or self.taken or trusted else _one_by_one
            ys = mapped(lambda xs: frozen(self.forward, *xs, *inputs[self.count :]))(points)
            self.is_linearized &= frozen.is_linearized or bool(trusted)
            return list(ys)

        holds = jax.ShapeDtypeStruct((len(sites.cuts),), bool)
        trace = partial(jax.make_jaxpr(outputs), avals, avals[: self.count], holds)
        return self._made("forward", trace)

    def _traced_backward(self, forward: Callable[..., list[Tensor]]) -> Any:
        def backward(inputs: list[Tensor], dys: list[Tensor]) -> list[Tensor]:
            parameters, constants = inputs[: self.count], inputs[self.count :]
            ys, pull = jax.vjp(lambda *xs: forward(*xs, *constants), *parameters)
            return [*ys, *pull(dys)]

        with self._compiler.tracing():
            return jax.make_jaxpr(backward)(self.forward.in_avals, self.forward.out_avals)

    def _made(
        self, what: str, trace: Callable[[], Any], is_wide: bool = True, prolonged: int = 1
    ) -> JaxProgram | Unreplayable:
        try:
            with self._compiler.tracing():
                closed = trace()
            return JaxProgram(closed, self._compiler, is_wide, prolonged)
        except Unreplayable as error:
            return error
        except Exception as error:
            return unreplayable(f"its {what}", error)


def unreplayable(what: str, error: Exception) -> Unreplayable:
    first_line = str(error).strip().partition("\n")[0][:120]
    found = Unreplayable(f"{what} cannot be replayed ({type(error).__name__}: {first_line})")
    found.__cause__ = error
    return found


class _WithoutRules(Interpreter):
    """The forward, with no rule of a user's but those that are taken at their word."""

    def __init__(self, sites: CallSites, trusted: CallSite | None, prolonged: int = 1) -> None:
        super().__init__(prolonged)
        self._sites, self._trusted, self._is_in_rule = sites, trusted, False

    def bind(self, equation: Any, operands: list[Tensor]) -> Sequence[Tensor]:
        name = equation.primitive.name
        if site := self._sites.at(equation):
            taken = sorted(site.moving if site is self._trusted else site.taken)
            return self.at_its_word(site, taken, operands) if taken else self.inside(site, operands)
        if name == "stop_gradient" and (cut := Cut.at(equation, self._is_in_rule)):
            return [self.cut(cut, operands[0])]
        if name in CUSTOM and Mark.on(equation).is_tap:
            return self(inner(equation)[0], *operands)
        if _is_guard(equation):
            return self(implementation(equation), *operands)
        if name == "custom_lin":
            return [jnp.zeros(y.aval.shape, y.aval.dtype) for y in equation.outvars]
        return bound(equation, *operands) if equation.outvars or name != "send_values" else []

    def inside(self, site: CallSite, operands: Sequence[Tensor]) -> list[Tensor]:
        if not site.forward:
            return bound(site.equation, *operands)
        was_in_rule, self._is_in_rule = self._is_in_rule, True
        try:
            return self(site.forward, *operands)
        finally:
            self._is_in_rule = was_in_rule

    def cut(self, cut: Cut, x: Tensor) -> Tensor:
        return x if cut.is_in_rule else jax.lax.stop_gradient(x)

    def at_its_word(self, site: CallSite, taken: list[int], operands: list[Tensor]) -> list[Tensor]:
        if site.moving == set(taken):
            return bound(site.equation, *operands)
        stop = jax.lax.stop_gradient
        ruled = site.ruled(stop(operands), {k: operands[k] for k in taken})
        return _plus(self.inside(site, _with(stop, operands, taken)), [y - stop(y) for y in ruled])


class _Frozen(_WithoutRules):
    """The forward at several points. What is cut stays as it is at the first, and what is taken
    at its word moves as its rule says."""

    def __init__(
        self, sites: CallSites, trusted: CallSite | None, holds: dict[Cut, Tensor], prolonged: int
    ) -> None:
        super().__init__(sites, trusted, prolonged)
        self._holds, self.is_linearized = holds, True

    def bind(self, equation: Any, operands: list[Tensor]) -> Sequence[Tensor]:
        if equation.primitive.name in CUSTOM and not self._sites.at(equation):
            return self(inner(equation)[0], *operands)
        if equation.primitive.name == "custom_linear_solve" and (solve := implementation(equation)):
            return self(solve, *operands)
        return super().bind(equation, operands)

    def cut(self, cut: Cut, x: Tensor) -> Tensor:
        is_cut = cut in self._holds and is_inexact(x)
        return jnp.where(self._holds[cut], _base_p.bind(x), x) if is_cut else x

    def at_its_word(self, site: CallSite, taken: list[int], operands: list[Tensor]) -> list[Tensor]:
        base = list(map(_base_p.bind, operands))
        start, move = [base[k] for k in taken], [operands[k] - base[k] for k in taken]

        def ruled(*xs: Tensor) -> list[Tensor]:
            return site.ruled(base, dict(zip(taken, xs)))

        def change(move: list[Tensor]) -> list[Tensor]:
            if site.equation.primitive.name != "custom_vjp_call":
                return list(jax.jvp(ruled, start, move)[1])
            ys, pull = jax.vjp(ruled, *start)
            return list(jax.linear_transpose(pull, ys)(tuple(move))[0])

        try:
            jax.eval_shape(change, move)
        except Exception:  # its backward is a callback, or is not linear
            self.is_linearized = False
            return self.inside(site, operands)
        at_base = [base[k] if k in taken else x for k, x in enumerate(operands)]
        return _plus(self.inside(site, at_base), change(move))


def _is_guard(equation: Any) -> bool:
    """A library's identity, which is there to refuse transformations that it does not expect."""
    seen = equation.outvars and is_foreign(equation.primitive) and implementation(equation)
    return bool(seen and not seen.eqns)


def _with(change: Callable[..., Tensor], xs: list[Tensor], where: Collection[int]) -> list[Tensor]:
    return [change(x) if k in where else x for k, x in enumerate(xs)]


def _plus(results: list[Tensor], changes: list[Tensor]) -> list[Tensor]:
    each = iter(changes)
    return [y + next(each) if is_inexact(y) else y for y in results]


def _one_by_one(function: Callable[..., Any]) -> Callable[..., Any]:
    return partial(jax.lax.map, function)
