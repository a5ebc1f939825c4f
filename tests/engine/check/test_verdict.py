"""A verdict follows from a log alone, so these tests run no function."""

import pytest

from paddle_netop.engine.check.log import Entry, Status, table
from paddle_netop.engine.check.options import Options
from paddle_netop.engine.check.verdict import conclude

SHARP = Entry("relative", Status.AGREES, factor=1e-6, element=1e-5)
BLUNT = Entry("relative", Status.AGREES, factor=0.3, element=5)
BOUND = Entry("bound", Status.AGREES, norm=1e-4)
ZERO = Entry("gradient", Status.ZERO)
MISMATCH = Entry("level", Status.MISMATCH)
DISMISSED = Entry("confirm", Status.DISMISSED)
FAULT = Entry("confirm", Status.FAULT, reason="wrong")
DOUBT = Entry("confirm", Status.UNDECIDED, reason="unexplained", doubt=0.01)
SMALL_DOUBT = Entry("confirm", Status.UNDECIDED, reason="unexplained", doubt=5e-4)
OBSTACLE = Entry("forward", Status.OBSTACLE, reason="random")
STOP = Entry("budget", Status.STOPPED, reason="it ran out")


def elsewhere(*log, status=Status.AGREES, **figures):
    return Entry("float64", status, details=log, **figures)


@pytest.mark.parametrize(
    ("log", "verdict", "reason"),
    [
        ([], "inconclusive", "too rough"),
        ([SHARP], "pass", ""),
        ([BLUNT], "inconclusive", "10% error"),
        ([BLUNT, SHARP], "pass", ""),
        ([ZERO], "pass", ""),
        ([SHARP, MISMATCH, DISMISSED], "pass", ""),
        ([SHARP, MISMATCH, FAULT], "fail", "wrong"),
        ([SHARP, MISMATCH, DOUBT], "inconclusive", "unexplained"),
        ([ZERO, MISMATCH, DOUBT], "inconclusive", "unexplained"),
        ([SHARP, MISMATCH, SMALL_DOUBT], "pass", ""),
        ([MISMATCH, DOUBT, elsewhere(SHARP, factor=1e-6)], "pass", ""),
        ([SHARP, MISMATCH, DOUBT, elsewhere(BLUNT)], "inconclusive", "unexplained"),
        ([elsewhere(SHARP, factor=1e-6), MISMATCH, FAULT], "fail", "wrong"),
        ([elsewhere(FAULT, status=Status.DISMISSED), SHARP], "pass", ""),
        ([SHARP, OBSTACLE], "inconclusive", "random"),
        ([SHARP, BOUND, STOP], "inconclusive", "it ran out at a resolution of 1.0e-04 in norm"),
        ([elsewhere(STOP, status=Status.UNCLEAR), SHARP], "inconclusive", "it ran out"),
    ],
)
def test_verdict(log, verdict, reason):
    found = conclude(tuple(log), Options())
    assert (found.verdict, bool(found.reason)) == (verdict, bool(reason))
    assert reason in found.reason


def test_the_resolution_is_the_finest_of_each_kind():
    seen = conclude((BLUNT, SHARP, BOUND), Options()).resolution
    assert (seen.factor, seen.element, seen.norm, seen.formula) == (1e-6, 1e-5, 1e-4, 1e-4)


def test_no_probe_claims_less_than_an_undecided_mismatch():
    seen = conclude((SHARP, BOUND, MISMATCH, SMALL_DOUBT), Options()).resolution
    assert seen.factor == seen.element == seen.norm == 5e-4


def test_nothing_is_claimed_if_the_budget_ran_out_on_a_mismatch():
    assert conclude((SHARP, BOUND, MISMATCH, STOP), Options()).resolution is None


@pytest.mark.parametrize(("required", "verdict"), [(1e-4, "pass"), (9e-5, "inconclusive")])
def test_require_is_held_against_the_norm(required, verdict):
    assert conclude((SHARP, BOUND), Options(require=required)).verdict == verdict


def test_details_are_indented_above_their_summary():
    _, inner, outer = table((elsewhere(SHARP, norm=1e-3),))
    assert inner.split()[:5] == ["|", "relative", "agrees;", "factor", "1.0e-06,"]
    assert outer.split() == ["float64", "agrees;", "norm", "1.0e-03"]
