"""Running out of calls or time is never a pass, and the trace accounts for what was spent."""

import itertools

import numpy as np
import pytest
from gradient_cases import relu, scaled, tanh_grad

from paddle_netop.engine import InputError, gradcheck
from paddle_netop.engine.check import budget

X = np.random.default_rng(0).normal(size=(4, 5))
OUTSIDE_THE_PROBES = 20
"""The first calls, and those that see whether forward repeats itself."""
CASES = {
    "smooth": (np.tanh, [X], tanh_grad),
    "wrong": (np.tanh, [X], scaled(tanh_grad, (1, 2), 1.01)),
    "widened": (np.tanh, [X.astype("f")], tanh_grad),
    "wrong only nearby": (relu, [0 * X], lambda x, dy: dy * (x > 0) / 2),
    "tied inputs": (np.maximum, [X, X + 0], lambda a, b, dy: (dy * (a >= b), dy * (b >= a))),
}


@pytest.mark.parametrize("name", CASES)
def test_a_check_that_is_cut_short_is_no_pass(name):
    whole = gradcheck(*CASES[name], contracts=False, trace=True)
    probing = sum(entry.calls for row in whole.inputs for entry in row.log)
    for limit in np.linspace(1, probing - 1, 6, dtype=int).tolist():
        report = gradcheck(*CASES[name], contracts=False, max_calls=limit)
        assert report.verdict == "inconclusive"
        assert f"the budget of {limit:,} calls ran out" in report.reason
        assert report.forward_calls <= limit + OUTSIDE_THE_PROBES


def test_it_gives_the_resolution_that_it_reached():
    whole = gradcheck(*CASES["smooth"]).inputs[0]
    cut = gradcheck(*CASES["smooth"], max_calls=whole.forward_calls).inputs[0]
    assert (cut.verdict, cut.resolution.norm) == ("inconclusive", whole.resolution.norm)
    assert cut.reason.endswith(f"at a resolution of {whole.resolution.norm:.1e} in norm")


def test_a_confirmed_fault_stands_without_its_diagnosis():
    (whole,) = gradcheck(*CASES["wrong"], trace=True).inputs
    limit = sum(entry.calls for entry in whole.log) + 10
    (cut,) = gradcheck(*CASES["wrong"], max_calls=limit).inputs
    assert (cut.verdict, cut.witness, cut.diagnosis) == ("fail", whole.witness, None)


def test_time_runs_out_too(monkeypatch):
    class Clock:
        monotonic = itertools.count().__next__

    monkeypatch.setattr(budget, "time", Clock)
    report = gradcheck(*CASES["smooth"], max_seconds=6)
    assert report.verdict == "inconclusive"
    assert "the budget of 6 s ran out" in report.reason


@pytest.mark.parametrize("limit", [{"max_calls": 0}, {"max_seconds": -1}, {"max_seconds": np.nan}])
def test_a_budget_is_above_zero(limit):
    with pytest.raises(InputError, match="must be above 0"):
        gradcheck(*CASES["smooth"], **limit)


def test_a_trace_changes_no_result_and_is_kept_only_if_asked_for():
    plain, traced = (gradcheck(*CASES["widened"], trace=trace) for trace in (False, True))
    assert plain == traced.without_logs() != traced
    assert [entry.probe for entry in traced.inputs[0].log] == [
        "float64",
        "relative",
        "level",
        "tied",
    ]
    assert "pass: no fault was confirmed" in str(traced)


def test_a_minimum_costs_little_and_hides_no_wrong_factor():
    def check(x, factor):
        def backward(x, dy):
            return factor * 2 * dy * (x - X) / (1 + (x - X) ** 2)

        return gradcheck(lambda x: np.log1p((x - X) ** 2).sum(), [x], backward)

    near = X * (1 + 1e-12)
    assert check(near, 1).forward_calls <= 2 * check(2 * X, 1).forward_calls
    assert (check(near, 1).verdict, check(near, 1.01).verdict) == ("pass", "fail")
