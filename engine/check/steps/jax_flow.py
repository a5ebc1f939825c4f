"""By which kinds of path the inputs of a jaxpr reach its outputs."""

from collections.abc import Iterable, Sequence
from functools import reduce
from operator import or_
from typing import Any, NamedTuple

from jax._src.state.types import AbstractRef
from jax.extend import core

from ..replay.jax_interpreter import CALLS, CUSTOM, inner, is_inexact, parts, scan_counts

SEARCH = 8
"""This many decisions, each of which waits for the last, can close in on a smooth function."""
_STAIRS = "round", "floor", "ceil", "sign"
_PEAKS = "reduce_max", "reduce_min"


class Reach(NamedTuple):
    """Sets of inputs, as bits."""

    smooth: int = 0
    peak: int = 0
    """Through a maximum, as a quantizer's scale is."""
    stepped: int = 0
    """Through a rounding, a comparison or an index."""
    cut: int = 0
    """Through `stop_gradient`."""
    decisions: int = 0
    """The most on any one path."""

    @property
    def moving(self) -> int:
        return self.smooth | self.peak

    @property
    def at_all(self) -> int:
        return self.moving | self.stepped | self.cut

    @classmethod
    def joined(cls, reaches: Iterable["Reach"]) -> "Reach":
        *sets, decisions = zip(cls(), *reaches)
        return cls._make([*(reduce(or_, each) for each in sets), max(decisions)])


class Dataflow:
    """It looks through `stop_gradient` and custom rules."""

    def from_first(self, count: int, closed: Any) -> Reach:
        total = len(parts(closed)[0].invars)
        outputs = self(closed, [Reach((k < count) << k) for k in range(total)])
        each = zip(outputs, parts(closed)[0].outvars)
        return Reach.joined(reach for reach, y in each if is_inexact(y.aval))

    def __call__(self, closed: Any, inputs: Sequence[Reach]) -> list[Reach]:
        jaxpr = parts(closed)[0]
        known = dict(zip(jaxpr.invars, inputs))

        def read(atom: Any) -> Reach:
            return Reach() if isinstance(atom, core.Literal) else known.get(atom, Reach())

        for equation in jaxpr.eqns:
            operands = list(map(read, equation.invars))
            if any(x.at_all for x in operands):
                known |= zip(equation.outvars, self.apply(equation, operands))
                written = (x for x in equation.invars if isinstance(x.aval, AbstractRef))
                known |= dict.fromkeys(written, Reach.joined(operands))
        return list(map(read, jaxpr.outvars))

    def apply(self, equation: Any, operands: list[Reach]) -> list[Reach]:
        name, params = equation.primitive.name, equation.params
        if name in (*CALLS, *CUSTOM, "shard_map"):
            return self(inner(equation)[0], operands)
        if name == "cond":
            branches = (self(branch, operands[1:]) for branch in params["branches"])
            return [Reach.joined([operands[0], *each]) for each in zip(*branches)]
        if name == "scan":
            return self._looped(params["jaxpr"], operands, *scan_counts(equation))
        if name == "while":
            operands, fixed = operands[params["cond_nconsts"] :], params["body_nconsts"]
            return self._looped(params["body_jaxpr"], operands, fixed, len(operands) - fixed)
        joined = Reach.joined(operands)
        if name in _PEAKS:
            joined = joined._replace(smooth=0, peak=joined.moving)
        decisions = joined.decisions + any(is_inexact(x.aval) for x in equation.invars)
        stepped = Reach(stepped=joined.at_all, decisions=decisions)
        is_stair = name in _STAIRS
        return [
            joined if is_inexact(y.aval) and not is_stair else stepped for y in equation.outvars
        ]

    def _looped(
        self, body: Any, operands: list[Reach], fixed: int, carry_count: int
    ) -> list[Reach]:
        carry = operands[fixed : fixed + carry_count]
        while True:
            results = self(body, [*operands[:fixed], *carry, *operands[fixed + carry_count :]])
            grown = [Reach.joined(pair) for pair in zip(carry, results)]
            grown = [x._replace(decisions=SEARCH * bool(x.stepped)) for x in grown]
            if grown == carry:
                return [*carry, *results[carry_count:]]
            carry = grown
