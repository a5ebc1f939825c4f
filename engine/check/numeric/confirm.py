"""Whether a mismatch is a fault: one repeats when all else is drawn anew, and kinks do not."""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ....kernels.arrays import Array
from ..log import Status
from ..reductions import count, dot, norm, quantile, ratio
from . import directions
from .fault import Fault
from .measurement import MARGIN, Measurement, compare, measure, measure_with
from .narrowing import narrowed
from .restriction import Restriction
from .rule import Rule
from .slopes import slopes_along
from .steps import LONGEST, PAST_ROUNDING, RUNG, natural_step, second_opinion, shorter

FALSE_ALARM = 1e-3
"""The most often that a suspect is confirmed though its sign is as likely to turn as to stay."""
STAKE = 0.8
"""The share of the odds that each round bets: 12 wins confirm, and a loss costs about three."""
HOPELESS = 0.02
"""Three losses in a row, which a real fault seldom has."""
MOST_ROUNDS = 48
JITTER = 4
"""How many steps away each round is. Other kinks then lie within the step."""


@dataclass(frozen=True)
class Suspect:
    """A mismatch along `direction`. The inputs at `others` may move too."""

    f: Restriction
    direction: Array
    others: Sequence[int]
    rng: np.random.Generator


@dataclass(frozen=True)
class Decision:
    status: Status
    note: str
    fault: Fault | None = None
    backward_error: float = 0.0
    """The mismatch's relative size, if it turned out to be rounding in backward."""


def decide(suspect: Suspect, mismatch: Measurement) -> Decision:
    suspect = replace(suspect, f=replace(suspect.f, noise=max(suspect.f.noise, mismatch.noise)))
    trail = list(narrowed(suspect.f, suspect.direction, mismatch))
    decision = _confirm(suspect, trail[-1][0], mismatch.step)
    for elements in () if decision.fault else spread_thin(trail) or ():
        if (again := _confirm(suspect, elements, mismatch.step)).fault:
            return again
    return decision


def _confirm(suspect: Suspect, elements: Array, step: float) -> Decision:
    """A sequential test of whether the mismatch at `elements` repeats."""
    f, part = suspect.f, directions.only(suspect.direction, suspect.f, elements)
    found, where = measure(f, part, step), f"at {elements.size:,} of {f.x.size:,} elements"
    if not found.disagrees or second_opinion(f, part, found):
        return Decision(Status.DISMISSED, f"{where}, it is gone or another step explains it")
    usual = _usual_slope(f, part) * float(abs(found.dy).max())
    if is_negligible(f, found, usual):
        share = f"only {abs(found.residual) / usual:.1e} of a typical element's slope"
        return Decision(Status.DISMISSED, f"{where}, it is {share}, which is rounding")

    level = ratio(abs(found.residual), max(found.numeric_norm, found.analytic_norm, usual))
    is_special = may_be_a_special_value(f, part, found)
    odds, wins, rounds = 1.0, 0, list[Measurement]()
    for nearby, there in _redrawn(suspect, part, found, level):
        repeats = there.residual / found.residual > 1 / 2 and not crosses_a_jump(found, there)
        won = repeats or (is_special and _is_right_there(found, there))
        odds, wins = odds * (1 + STAKE if won else 1 - STAKE), wins + won
        rounds.append(replace(there, dy=None))
        score = f"{where}, it came back in {wins} of {len(rounds)} rounds"
        if odds > 1 / FALSE_ALARM:
            if is_due_to_step(*((nearby, part, there) if repeats else (f, part, found))):
                return Decision(Status.DISMISSED, f"{score}, but another step rules it out")
            unit = float(part[elements[0]]) if elements.size == 1 else float(abs(part).max())
            fault = Fault(
                f, elements, found.analytic / unit + 0.0, found.numeric / unit + 0.0, step
            )
            return Decision(Status.FAULT, score, only_at_long_steps(fault, suspect) or fault)
        if odds < HOPELESS:
            return Decision(Status.DISMISSED, score, None, level * backward_rounding(found, rounds))
    return Decision(Status.UNDECIDED, f"{where}, it came back in {wins} of {len(rounds)} rounds")


def _redrawn(
    suspect: Suspect, part: Array, found: Measurement, level: float
) -> Iterator[tuple[Restriction, Measurement]]:
    """The measurement along `part` again and again, with point, step and rounding drawn anew."""
    f, direction, rng, least = suspect.f, suspect.direction, suspect.rng, JITTER * found.step
    further = past_backward_rounding(found, level)
    distance, moving = max(min(least, max(LONGEST, found.step)), min(further, PAST_ROUNDING)), f
    if may_be_another_inputs_rounding(level) and not others_sit_on_a_jump(suspect, part, found):
        moving = replace(f, positions=[*f.positions, *suspect.others])
    sizes = moving.size
    sizes[: f.x.size] = f.xp.where(direction != 0, abs(direction), directions.room(f))
    for _ in range(MOST_ROUNDS):
        moved = moving.shifted(sizes * f.xp.asarray(rng.uniform(-1, 1, sizes.size)), distance)
        if moved is None:  # the suspects themselves are known to have room
            moving, sizes, distance = f, abs(part), distance / 2
            continue
        nearby, scale = replace(f, point=moved.point), rng.uniform(3 / 4, 3 / 2)
        slopes = slopes_along(nearby, part, found.step * rng.uniform(1 / 2, 1))
        there = compare(nearby, part, slopes, f.point.representable(found.dy * scale))
        there = replace(
            there,
            dy=found.dy,
            analytic=there.analytic / scale,
            numeric=there.numeric / scale,
            tolerance=there.tolerance / scale,
        )
        if there.tolerance < np.inf and not slope_differs(found, there):
            yield nearby, there
        elif distance > least:
            distance = max(distance / RUNG, least)


def _is_right_there(found: Measurement, there: Measurement) -> bool:
    """The slope has stayed, and backward has jumped back to it."""
    change = abs(there.numeric - found.numeric) + there.bound
    return not there.disagrees and MARGIN * change < abs(found.residual)


def _usual_slope(f: Restriction, part: Array) -> float:
    """Along `part`, if its gradients were typical."""
    gradient = f.gradient if f.uncancelled is None else f.uncancelled
    by_size = quantile(gradient, 0.5) * norm(part)
    return min(by_size, usual_in_effect(f, gradient, part) or by_size)


IN_EFFECT = 100


@Rule
def usual_in_effect(f: Restriction, gradient: Array, part: Array) -> float:
    """A huge input has a tiny gradient that still matters, down to `IN_EFFECT` times less."""
    sizes = f.xp.where(f.size > 0, f.size, 1)
    return IN_EFFECT * quantile(gradient * sizes, 0.5) * norm(part / sizes)


SMALLEST_FAULT = 1.6e-6


@Rule
def is_negligible(f: Restriction, found: Measurement, usual: float) -> bool:
    """A backward in float32 can be off by `SMALLEST_FAULT` of a typical element, in any element."""
    return abs(found.residual) < max(SMALLEST_FAULT, f.backward_error) * usual


STRONG = 10


@Rule
def spread_thin(trail: Sequence[tuple[Array, float]]) -> list[Array]:
    """Halving can leave little of a `STRONG` mismatch, so its clearest part is tried too."""
    strongest = max(significance for _, significance in trail)
    clearest = [elements for elements, significance in trail if 2 * significance >= strongest][-1]
    return [clearest] if strongest > STRONG and clearest is not trail[-1][0] else []


@Rule
def may_be_a_special_value(f: Restriction, part: Array, found: Measurement) -> bool:
    """A backward that is wrong at special values only, such as zero, is right at every other."""
    return not (averages_kinks(found) or parts_a_tie(f, part, found))


SMOOTH = 10


@Rule
def averages_kinks(found: Measurement) -> bool:
    """Many kinks within a step give the same slope all around, but not `SMOOTH` error bars."""
    return not SMOOTH * found.error_bar < max(found.numeric_norm, found.analytic_norm)


@Rule
def parts_a_tie(f: Restriction, part: Array, found: Measurement) -> bool:
    """Parting tied elements can cross a kink that five points on a line do not show."""
    xp, moving = f.xp, part != 0
    values, first = xp.unique(f.x[moving], return_index=True)
    nearest = xp.minimum(xp.searchsorted(values, f.x), values.size - 1)
    kept = xp.where(values[nearest] == f.x, part[moving][first][nearest], 0)
    kept[f.frozen] = 0
    return bool(count(kept != part)) and not measure(f, kept, found.step).disagrees


ROUGHER = 4


@Rule
def crosses_a_jump(found: Measurement, there: Measurement) -> bool:
    """A step across a jump is off the same way each time, but it is `ROUGHER` times as rough."""
    return not there.tolerance < max(ROUGHER * found.tolerance, abs(found.residual) / MARGIN)


@Rule
def slope_differs(found: Measurement, there: Measurement) -> bool:
    """A point whose slope is off by half is another problem, and no round."""
    allowed = max(found.size, found.numeric_norm) / 2 + found.tolerance
    return not abs(there.numeric - found.numeric) < allowed


BACKWARD_ROUNDINGS = 30


@Rule
def past_backward_rounding(found: Measurement, level: float) -> float:
    """A small mismatch may be a rounding in backward. `BACKWARD_ROUNDINGS` away, it is another."""
    return level < PAST_ROUNDING and BACKWARD_ROUNDINGS * abs(found.residual) / found.size


@Rule
def may_be_another_inputs_rounding(level: float) -> bool:
    """Backward may round any input to a narrower type, so for a small mismatch all of them move."""
    return level < PAST_ROUNDING


JUMP = 10


@Rule
def others_sit_on_a_jump(suspect: Suspect, part: Array, found: Measurement) -> bool:
    """They stay if their least move changes the slope by `JUMP` bounds, as a label's does."""
    if not suspect.others:
        return False
    f, rest = suspect.f, replace(suspect.f, positions=suspect.others)
    signs = f.xp.asarray(suspect.rng.choice([-1.0, 1.0], rest.x.size))
    moved = rest.shifted(rest.size * signs, 2 * f.point.precision.eps)
    slopes = moved and slopes_along(replace(f, point=moved.point), part, found.step)
    return not slopes or abs(dot(found.dy, slopes.value) - found.numeric) > JUMP * found.bound


SCATTER = 10


@Rule
def backward_rounding(found: Measurement, rounds: Sequence[Measurement]) -> float:
    """Mismatches of `SCATTER` error bars and of either sign are rounding, of this relative size."""
    clear = (x for x in rounds if x.disagrees and abs(x.residual) > SCATTER * x.error_bar)
    ratios = [there.residual / found.residual for there in clear]
    return len(ratios) > 1 and min(ratios) < 0 and statistics.median(map(abs, ratios))


RUNGS_DOWN = 4


@Rule
def is_due_to_step(f: Restriction, part: Array, found: Measurement) -> bool:
    """Another step may rule the error out. One `RUNGS_DOWN` crosses 1,000 times fewer jumps."""
    steps = list(shorter(f, found.step))[:RUNGS_DOWN]
    f = replace(f, noise=0.0)  # what seemed noise may have been the jump
    others = (measure_with(f, part, step, found.dy) for step in steps)
    return any(not (c.is_constant or c.disagrees) and c.bound < abs(found.residual) for c in others)


STAIRS = 3


@Rule
def only_at_long_steps(fault: Fault, suspect: Suspect) -> Fault | None:
    """Zero may be right if a short step moves `STAIRS` times fewer outputs than a long one."""
    f = fault.f
    if count(f.gradient):
        return None
    short, long = (slopes_along(f, suspect.direction, h) for h in (natural_step(f), fault.step))
    if not (short and long and STAIRS * count(short.value) < count(long.value)):
        return None
    reason = "the gradient is zero, which fits short steps but not long ones"
    return replace(fault, reason=reason, is_certain=False)
