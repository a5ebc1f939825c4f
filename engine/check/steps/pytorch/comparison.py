"""Each parameter's three gradients, side by side: shipped, formula and true."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from statistics import median_high

import torch

from ...frameworks.plain import Tensor
from ...precision import SINGLE
from ...reductions import ratio
from ...replay.tape import Tap
from .graph import Graph
from .record import Node, Parameter
from .replay import Interpretation, StepReplay
from .replicas import Replicas

FLOOR = 1e-5
"""Less than this share of an element, plus a typical one, is constants typed to six digits."""
NOTHING = 1e-12
"""A gradient this far below the step's largest is what float64 leaves of zero."""
CANCELLED = 1e-6
"""And this far below it, what float32 constants may leave."""


@dataclass
class Discrepancy:
    """Between a gradient's formula and the truth."""

    formula: Tensor
    true: Tensor
    slack: float = 0.0
    """What each element is allowed beside its share."""
    share: float = FLOOR

    @cached_property
    def error(self) -> float:
        return float(torch.dist(self.formula, self.true))

    @cached_property
    def size(self) -> float:
        return length(self.true)

    @property
    def typical(self) -> float:
        return self.size / math.sqrt(self.true.numel() or 1)

    @property
    def disagreement(self) -> float:
        return ratio(self.error, self.size or self.error) if self.error else 0.0

    @property
    def allowed(self) -> float:
        """In norm."""
        return 2 * self.share * self.size + self.slack * math.sqrt(self.true.numel())

    @property
    def wrong(self) -> Tensor:
        allowed = self.share * (self.true.abs() + self.typical) + self.slack
        return ~((self.formula - self.true).abs() <= allowed)

    @property
    def is_wrong(self) -> bool:
        return not self.error <= self.share * self.typical + self.slack and bool(self.wrong.any())

    @property
    def factor(self) -> float | None:
        """If the formula is a multiple of the truth."""
        if not self.size:
            return None
        factor = dot(self.formula, self.true) / self.size**2
        left = length(self.formula - factor * self.true)
        return factor if left <= abs(factor) * self.allowed else None


@dataclass
class Comparison:
    graph: Graph
    reading: Interpretation
    replicas: Replicas
    accept: float = 0.0
    gaps: dict[Parameter, Discrepancy] = field(default_factory=dict)
    rounding: dict[Parameter, float] = field(default_factory=dict)
    """In norm, and not relative."""
    word_gaps: dict[Tap, Discrepancy] = field(default_factory=dict)
    """Of the dys of what is taken at its word. Nothing before that would show them wrong."""

    def __post_init__(self) -> None:
        graph, parameters = self.graph, self.graph.step.parameters
        words = [(node, *item) for node in self._checked_words for item in node.outputs.items()]
        values = [x.gradient for x in parameters if x.gradient]
        values += (twin.formula for twin in graph.twins)
        adjoints = [tap for x in parameters for tap in (*x.origins, *x.retired)]
        self.replay = StepReplay(graph, self.reading, values, [*adjoints, *(y for *_, y in words)])
        formulas = {x: self._formula_of(x) for x in parameters}
        own = {x: self.adjoint_of(x.origins, formulas[x]) for x in parameters}
        self.factor, self.assumptions, pairs = self.replicas.paired(formulas, own)
        self.gaps = {x: Discrepancy(*pairs[x], share=FLOOR + self.accept) for x in parameters}
        self.largest = max((gap.typical for gap in self.gaps.values()), default=0.0)
        for parameter, gap in self.gaps.items():
            self.rounding[parameter] = self._rounding_of(parameter, formulas[parameter])
            as_single = self.rounding[parameter] * min(1.0, SINGLE.eps / graph.eps)
            noise = 4 * as_single / math.sqrt(gap.true.numel() or 1)
            gap.slack = NOTHING * self.largest + min(CANCELLED * self.largest, noise)
        for node, slot, tap in words:
            if gap_of_dy := self.gap_of(self.replay, node, slot):
                self.word_gaps[tap] = gap_of_dy

    @property
    def wrong(self) -> list[Parameter]:
        return [parameter for parameter, gap in self.gaps.items() if gap.is_wrong]

    @property
    def agrees(self) -> bool:
        return not any(gap.is_wrong for gap in self._all)

    @property
    def distance(self) -> float:
        return sum(gap.disagreement for gap in self._all if gap.is_wrong)

    @cached_property
    def usual_factor(self) -> float | None:
        """By which the script scaled most gradients before the optimizer got them."""
        held = (x for x, gap in self.gaps.items() if x.is_held and gap.size and not x.is_edited)
        factors = [x.factor for x in held if x.shipped is not None]
        return median_high([x for x in factors if x] or factors) if factors else None

    def allow_for(self, nudged: "Comparison") -> None:
        """Forward and backward may have constants that were rounded apart, such as c and 1/c."""
        for gap, other in zip(self._all, nudged._all):
            if gap.is_wrong:
                moved = (other.formula - other.true - (gap.formula - gap.true)).nan_to_num()
                gap.slack += float(moved.abs().max())

    def adjoint_of(self, taps: Iterable[Tap], like: Tensor) -> Tensor:
        found = (self.replay.adjoints_at[tap] for tap in taps)
        parts = [
            x.reshape(like.shape) for x in found if x is not None and x.numel() == like.numel()
        ]
        return sum(parts[1:], parts[0]) if parts else torch.zeros_like(like)

    def gap_of(self, replay: StepReplay, node: Node, slot: int) -> Discrepancy | None:
        """Of a node's dy. None where the two cannot be set side by side."""
        true, dy = replay.adjoints_at[node.outputs[slot]], replay.total(self.graph.dys(node), slot)
        if true is None and dy is None:
            return None
        true = torch.zeros_like(dy) if true is None else true
        dy = torch.zeros_like(true) if dy is None else dy
        if dy.shape != true.shape:
            return None
        if self.graph.step.ranks > 1 and (size := length(true)) and dy.any():
            true = true * dot(dy, true) / size**2
        return Discrepancy(dy, true, NOTHING * self.largest, FLOOR + self.accept)

    @property
    def _checked_words(self) -> list[Node]:
        words = self.reading.words - self.reading.pins
        return [node for node in self.graph.nodes if node in words]

    @property
    def _all(self) -> Sequence[Discrepancy]:
        return [*self.gaps.values(), *self.word_gaps.values()]

    def _formula_of(self, parameter: Parameter) -> Tensor:
        if not parameter.gradient:
            like = parameter.origins[0].view.shape if parameter.origins else parameter.shape
            return torch.zeros(like, dtype=torch.float64)
        formula = self.replay.values_at[parameter.gradient]
        return formula if parameter.before is None else formula - parameter.before

    def _rounding_of(self, parameter: Parameter, formula: Tensor) -> float:
        if parameter.shipped is None:
            return 0.0
        shipped = parameter.shipped.double()
        shipped = shipped if parameter.before is None else shipped - parameter.before
        return float(torch.dist(shipped, formula))


def length(tensor: Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor))


def dot(a: Tensor, b: Tensor) -> float:
    return float(torch.dot(a.reshape(-1), b.reshape(-1)))
