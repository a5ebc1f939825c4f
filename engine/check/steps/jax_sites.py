"""The custom rules and the cuts in a step's forward, and which rules are taken at their word."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import jax
from jax.extend.core import jaxpr_as_fun

from ..definitions import Definition
from ..frameworks.plain import Tensor
from ..replay.jax_interpreter import (
    CUSTOM,
    DRAWS,
    OPAQUE,
    bound,
    equations,
    implementation,
    inner,
    is_foreign,
    is_inexact,
    line_of,
)
from .declarations import Declarations
from .jax_flow import SEARCH, Dataflow, Reach
from .jax_functions import Mark, definition_among, definition_of_primitive, scopes_of

_LIBRARY = tuple(
    str(Path(jax.__path__[0], "_src", x)) for x in ("lax", "nn", "ops", "scipy", "numpy")
)


class Cut(NamedTuple):
    """A line that calls `stop_gradient`."""

    line: str
    is_in_rule: bool
    """In the forward of a custom function, where it has no effect of its own."""

    @classmethod
    def at(cls, equation: Any, is_in_rule: bool) -> "Cut | None":
        """None for JAX's own, as in softmax, which change no derivative."""
        traceback = equation.source_info.traceback
        codes = traceback.raw_frames()[0] if traceback else []
        callers = (b for a, b in pairwise(codes) if a.co_name == "stop_gradient")
        is_own = any(code.co_filename.startswith(_LIBRARY) for code in callers)
        return None if is_own else cls(line_of(equation), is_in_rule)


@dataclass(eq=False)
class CallSite:
    """A call of a user's custom function or primitive."""

    equation: Any
    definition: Definition
    forward: Any | None
    module: str
    outer: "CallSite | None"
    is_declared: bool
    moving: set[int] = field(default_factory=set)
    """The operands that the parameters reach."""

    @cached_property
    def is_opaque(self) -> bool:
        if not self.forward:
            return True
        operands = range(len(self.equation.invars))
        (search := _OpaqueSearch())(self.forward, [Reach(k in self.moving) for k in operands])
        return search.has_found

    @cached_property
    def is_surrogate(self) -> bool:
        if self.is_opaque or self._reach.decisions >= SEARCH:
            return False
        return any(map(self._has_gradient, self._among(self._reach.stepped & ~self._reach.smooth)))

    @cached_property
    def taken(self) -> frozenset[int]:
        """The operands for which its rule is taken at its word."""
        if self.is_declared or self.is_opaque:
            return frozenset(self.moving)
        return self._among(self._reach.stepped if self.is_surrogate else 0)

    @property
    def carries_gradient(self) -> bool:
        """Whether its rule gives one to an operand that its forward never reads."""
        return any(map(self._has_gradient, self._among(~self._reach.at_all)))

    @property
    def is_solver(self) -> bool:
        return bool(self.forward) and any(
            x.primitive.name == "while" for x in equations(self.forward)
        )

    @property
    def is_checked(self) -> bool:
        """Whether the true derivative goes through its forward, and those that hold it."""
        return not self.taken and (not self.outer or self.outer.is_checked)

    def ruled(self, operands: Sequence[Tensor], moved: dict[int, Tensor]) -> list[Tensor]:
        """Its inexact results."""
        results = bound(self.equation, *(moved.get(k, x) for k, x in enumerate(operands)))
        return list(filter(is_inexact, results))

    def pullback(self, wanted: Sequence[int], has_rule: bool = True) -> Any:
        """A jaxpr from the dys and the operands to some operands' gradients."""

        def pulled(dys: list[Tensor], xs: list[Tensor]) -> Tensor:
            def results(*chosen: Tensor) -> list[Tensor]:
                moved = dict(zip(wanted, chosen))
                if has_rule:
                    return self.ruled(xs, moved)
                ys = jaxpr_as_fun(self.forward)(*(moved.get(k, x) for k, x in enumerate(xs)))
                return list(filter(is_inexact, ys))

            return jax.vjp(results, *(xs[k] for k in wanted))[1](dys)

        dys = [y.aval for y in self.equation.outvars if is_inexact(y.aval)]
        return jax.make_jaxpr(pulled)(dys, [x.aval for x in self.equation.invars])

    @cached_property
    def _reach(self) -> Reach:
        return Dataflow().from_first(len(self.equation.invars), self.forward)

    def _among(self, bits: int) -> frozenset[int]:
        return frozenset(k for k in self.moving if bits >> k & 1)

    def _has_gradient(self, k: int) -> bool:
        try:
            closed = self.pullback([k])
        except Exception:  # as when it needs a mapped axis
            return True
        count = len(closed.in_avals) - len(self.equation.invars)
        return bool(Dataflow().from_first(count, closed).at_all)


class _OpaqueSearch(Dataflow):
    """For a call outside JAX that the parameters reach, and that has no rule of its own."""

    has_found = False

    def apply(self, equation: Any, operands: list[Reach]) -> list[Reach]:
        if equation.primitive.name in CUSTOM:
            return [Reach.joined(operands)] * len(equation.outvars)
        if equation.primitive.name in OPAQUE and Reach.joined(operands).moving:
            self.has_found = True
        return super().apply(equation, operands)


class CallSites(Dataflow):
    """Those that the first `count` inputs reach. They are in the order of the backward."""

    def __init__(self, forward: Any, count: int, declarations: Declarations) -> None:
        self._declarations, self._sites = declarations, dict[int, CallSite]()
        self._outer: CallSite | None = None
        self._scopes: list[str] = []
        self.cuts: dict[Cut, None] = {}
        self.reach = self.from_first(count, forward)
        self.all = list(self._sites.values())[::-1]

    def at(self, equation: Any) -> CallSite | None:
        return self._sites.get(id(equation))

    def apply(self, equation: Any, operands: list[Reach]) -> list[Reach]:
        joined = Reach.joined(operands)
        is_stop = equation.primitive.name == "stop_gradient" and joined.moving | joined.cut
        if is_stop and (cut := Cut.at(equation, bool(self._outer))):
            self.cuts[cut] = None
            if not self._outer:
                return [Reach(stepped=joined.stepped, cut=joined.moving | joined.cut)]
        outer, scopes = self._outer, self._scopes
        self._scopes = scopes + scopes_of(equation.source_info.name_stack)
        if site := self._site(equation) if joined.moving else None:
            site.moving.update(k for k, x in enumerate(operands) if x.moving)
            self._outer = site
        results = super().apply(equation, operands)
        self._outer, self._scopes = outer, scopes
        if not site:
            return results
        each = zip(results, equation.outvars)  # a rule may pass on what its forward does not
        return [x._replace(smooth=joined.moving) if is_inexact(y.aval) else x for x, y in each]

    def _site(self, equation: Any) -> CallSite | None:
        primitive = equation.primitive
        if site := self.at(equation):
            return site
        if primitive.name in DRAWS:
            draw = CallSite(
                equation, Definition(primitive.name, "", 0), None, "", self._outer, True
            )
            return self._sites.setdefault(id(equation), draw)
        if primitive.name in CUSTOM:
            definition = Mark.on(equation).definition
        else:
            own = definition_of_primitive(primitive) if is_foreign(primitive) else None
            definition = own or definition_among(equation.params)
        if not (definition and any(is_inexact(y.aval) for y in equation.outvars)):
            return None
        forward = inner(equation)[0] if primitive.name in CUSTOM else implementation(equation)
        module, is_declared = ".".join(self._scopes), self._declarations.trusts(definition)
        site = CallSite(equation, definition, forward, module, self._outer, is_declared)
        return self._sites.setdefault(id(equation), site)
