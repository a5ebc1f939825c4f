"""Which rule makes a step's gradient wrong."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from ..functions.formula import FLOOR
from ..replay.base import Unreplayable
from .jax_comparison import Comparison
from .jax_differences import dot, length
from .jax_sites import CallSite
from .ledger import Blame

MOST_TRIALS = 8
"""Each compiles a program."""


def plain_culprit(comparison: Comparison, j: int) -> CallSite | None:
    """One that is no solver, is wrong on its own, and makes most of this parameter's error."""
    programs = comparison.programs
    each = {(x.definition, x.outer and x.outer.definition): x for x in programs.sites.all}
    wrong = {site.definition for site in each.values() if programs.is_wrong_alone(site)}
    suspects = [site for site in _suspects(programs.sites.all) if site.definition in wrong]
    return next((x for x, _, left in _trials(comparison, j, suspects) if left < 0.5), None)


def culprit(comparison: Comparison, j: int) -> CallSite | None:
    """The first in the backward whose rule, put in place of its derivative, moves this parameter's
    gradient. One that makes it what the script got comes first, as two others may cancel."""
    suspects, moving = _suspects(comparison.programs.sites.all), []
    if len(suspects) == 1:
        return suspects[0]
    for site, moved, left in _trials(comparison, j, suspects):
        if left < 0.01:
            return site
        moving += [site] * (moved > 0.01)
    return next(iter(moving), None)


def blame_on(site: CallSite, why: str) -> Blame:
    place = site.definition.place(Path.cwd())
    return Blame(site.definition.name, place, site.module, why, is_hand_written=True)


def _suspects(sites: Sequence[CallSite]) -> list[CallSite]:
    """A rule that calls its own function is one suspect. Each function gets a turn before any gets
    a second."""
    turns: dict[object, int] = {}

    def turn(site: CallSite) -> int:
        turns[site.definition] = turns.get(site.definition, 0) + 1
        return turns[site.definition]

    open_ = (x for x in sites if x.moving - x.taken and (not x.outer or x.outer.is_checked))
    return sorted((x for x in open_ if not x.outer or x.outer.definition != x.definition), key=turn)


def _trials(
    comparison: Comparison, j: int, suspects: Sequence[CallSite]
) -> Iterator[tuple[CallSite, float, float]]:
    for site in suspects[:MOST_TRIALS]:
        with suppress(Unreplayable):
            yield site, *_effect(comparison, j, site)


def _effect(comparison: Comparison, j: int, site: CallSite) -> tuple[float, float]:
    """How far the rule moves the derivative, and what it leaves, as shares of the error."""
    claim = comparison.claim[j]
    if comparison.true and (ruled := comparison.true_trusting(site)):
        plain, ruled = comparison.true[j], ruled[j]
    else:
        moves = comparison.probe(j).directions
        claim = [dot(claim, move[j]) for move in moves]
        plain, ruled = comparison.slopes(moves), comparison.slopes(moves, trusted=site)
    error = length(plain - claim) or FLOOR
    return length(ruled - plain) / error, length(ruled - claim) / error
