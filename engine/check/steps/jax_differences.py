"""Finite differences of a step's replay, against the slopes that a gradient claims."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from ....kernels.arrays import Array
from ..functions.formula import FLOOR
from ..reductions import ratio

Move = Mapping[int, Array]
"""Of some parameters, by their position."""
Changes = Callable[[Move], tuple[float, float]]
"""How far the loss moves, behind and ahead."""

STEPS = 1e-6, 1e-7, 1e-8, 1e-5, 1e-4, 1e-3, 3e-3, 1e-2
"""In the order of trying. Short ones avoid kinks, and long ones span a bisection's stairs."""
DIRECTIONS = 3
CHANCE = 10
"""That many random directions all shrink an error by this factor about once in a thousand times."""
COARSEST = 2e-2
"""Differences with more noise than this settle nothing."""
WEAKEST = 1e-3
"""Parameters count alike in a joint direction, down to this share of the strongest."""


@dataclass(frozen=True)
class Measure:
    """`gap` and `noise` are relative to the norm of the gradient."""

    gap: float
    noise: float
    error: float = 0.0
    """The gap, relative to the larger of the two slopes."""
    slope: float = math.nan
    is_kink: bool = False
    is_staircase: bool = False

    @property
    def differs(self) -> bool:
        return self.gap > FLOOR + 4 * self.noise

    @property
    def agrees(self) -> bool:
        return not self.differs and self.noise <= COARSEST

    @property
    def resolution(self) -> float:
        return CHANCE * (FLOOR + self.gap + self.noise)


class Probe:
    """Random directions in which each of these parameters counts alike."""

    def __init__(self, xs: Sequence[Array], claim: Mapping[int, Array], loss: float) -> None:
        sizes = {j: size_of(xs[j]) for j in claim}
        slopes = {j: sizes[j] * length(claim[j]) for j in claim}
        strongest = max(slopes.values())
        strong = [x for x in slopes.values() if x > WEAKEST * strongest]
        self.unit = max(min(strong, default=0.0), FLOOR * loss) or 1.0
        self.weights = {j: min(1.0, x / self.unit) for j, x in slopes.items()}
        scales = {j: sizes[j] * self.unit / max(x, self.unit) for j, x in slopes.items()}
        self.directions = [
            {j: scale * noise_like(xs[j], (k, j)) for j, scale in scales.items()}
            for k in range(DIRECTIONS)
        ]

    def measure(self, changes: Changes, claim: Sequence[Array]) -> Measure:
        return measure(changes, self.directions, claim, self.unit)


def measure(
    changes: Changes, moves: Sequence[Move], claim: Sequence[Array], unit: float
) -> Measure:
    claimed = np.array([sum(dot(claim[j], x) for j, x in move.items()) for move in moves])
    table = {}
    for step in STEPS:
        sides = sides_of(changes, moves, step)
        if (gap := _rms(sides.mean(1) - claimed) / unit) <= FLOOR:
            return Measure(gap, 0.0, gap, sides[0].mean())
        if np.isfinite(sides).all():
            table[step] = sides
    if len(table) < 2:
        return Measure(math.inf, math.inf)
    return _read([table[step] / unit for step in sorted(table)], claimed / unit, unit)


def sides_of(changes: Changes, moves: Sequence[Move], step: float) -> Array:
    """For each move, the slopes behind and ahead."""
    found = [changes({j: step * x for j, x in move.items()}) for move in moves]
    return np.array(found) * [-1, 1] / step


def _read(sides: Sequence[Array], claimed: Array, unit: float) -> Measure:
    """The step that its neighbours bear out best is believed, unless longer ones are far nearer
    to the claim, as on a staircase."""
    slopes = [each.mean(1) for each in sides]
    gaps = [_rms(slope - claimed) for slope in slopes]
    apart = [math.inf, *(_rms(a - b) for a, b in pairwise(slopes)), math.inf]
    noises = list(map(min, apart, apart[1:]))
    best, nearest = int(np.argmin(noises)), int(np.argmin(gaps))
    is_staircase = nearest > best and gaps[nearest] < (gaps[best] - 4 * noises[best]) / 2
    k = nearest if is_staircase else best
    if is_staircase and gaps[best] / CHANCE < noises[k] and gaps[k] < 4 * noises[k]:
        return Measure(gaps[k], math.inf)
    is_kink = _rms(np.diff(sides[best])) > gaps[best] / 2
    error = ratio(gaps[k], max(_rms(claimed), _rms(slopes[k])))
    return Measure(gaps[k], noises[k], error, slopes[k][0] * unit, is_kink, is_staircase)


def noise_like(x: Array, seed: Sequence[int]) -> Array:
    real, imaginary = np.random.default_rng(seed), np.random.default_rng([*seed, 1])
    noise = real.standard_normal(x.shape)
    if np.iscomplexobj(x):
        noise = noise + 1j * imaginary.standard_normal(x.shape)
    return np.where(np.isfinite(x), noise, 0)


def size_of(x: Array) -> float:
    """Of a typical element. Masks such as -1e9 do not count, and zeros may move by 1."""
    sizes = abs(x[np.isfinite(x) & (x != 0)])
    return float(np.median(sizes)) if sizes.size else 1.0


def dot(gradient: Array, move: Array) -> float:
    """JAX's gradient of a complex number is conjugated already."""
    return float(np.real(np.where(gradient != 0, gradient * move, 0).sum()))


def length(array: Array) -> float:
    return float(np.linalg.norm(np.ravel(array)))


def _rms(array: Array) -> float:
    return length(array) / math.sqrt(array.size)
