"""The whole derivative by finite differences, for a solver that runs under `no_grad`.

Implicit differentiation gives the derivative of the solution, to the solver's tolerance.
Differentiating the solver's own iterations need not.
"""

import torch

from ...frameworks.plain import Tensor
from ...replay.tape import Tap
from .comparison import Comparison, dot, length
from .replay import StepReplay

STEP = 1e-4
"""Relative to each parameter."""
DIRECTIONS = 4


def distance_from_whole(comparison: Comparison) -> float:
    """Of the formula, in norm and relatively. Each parameter counts alike in a random direction."""
    gaps = {x: gap for x, gap in comparison.gaps.items() if x.origins and length(gap.formula)}
    graph, generator = comparison.graph, torch.Generator().manual_seed(0)
    dys = {y: comparison.replay.values_at[dy] for y, dy in graph.losses}
    values = StepReplay(graph, comparison.reading, [x.origins[0] for x in gaps]).values_at
    least = min(
        (length(gap.formula) * _size(values[x.origins[0]]) for x, gap in gaps.items()), default=0.0
    )

    def loss(shifts: dict[Tap, Tensor], step: float) -> float:
        moved = {tap: step * shift for tap, shift in shifts.items()}
        found = StepReplay(graph, comparison.reading, dys, shifts=moved).values_at
        return sum(dot(found[y], dy) for y, dy in dys.items())

    errors = []
    for _ in range(DIRECTIONS):
        shifts, claimed = {}, 0.0
        for x, gap in gaps.items():
            direction = torch.randn(gap.formula.shape, generator=generator, dtype=torch.float64)
            direction *= least / length(gap.formula)
            shifts[x.origins[0]], claimed = direction, claimed + dot(gap.formula, direction)
        errors.append((loss(shifts, STEP) - loss(shifts, -STEP)) / (2 * STEP) - claimed)
    return float(2 * max(map(abs, errors)) / least) if least else float("inf")


def _size(values: Tensor) -> float:
    return float(values.abs().mean()) or 1.0
