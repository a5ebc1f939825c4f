"""Each sentence that a report can hold appears where it is true, and in none of the other cases."""

import itertools
from math import erf

import numpy as np
import pytest
from gradient_cases import bf16, relu, scaled, tanh_grad

from paddle_netop.engine.check.numeric.method import check_arrays
from paddle_netop.engine.check.options import Options
from paddle_netop.engine.check.precision import BFLOAT16

X = np.random.default_rng(0).normal(size=(16, 24))
SINGLE, KINKED = X.astype("f"), np.where(abs(X) < 0.3, 0, X)
NEARBY, WIDER = "also checked at a nearby point", "in float64: pass"
DISAGREES, NO_DY = "disagrees with finite differences", "outputs given no dy"
AS_GIVEN = {"options": Options(widen=False)}


def cdf(x):
    return (1 + np.vectorize(erf)(x / 2**0.5)) / 2


def gelu_grad(x, dy):
    return dy * (cdf(x) + x * np.exp(-x * x / 2) / np.sqrt(2 * np.pi))


def counting(counter):
    return lambda x: x * next(counter)


def tanh_backward(x, dy):
    return tanh_grad(x, dy)[0]


def off_by(factor, where=...):
    return lambda x, dy: scaled(tanh_grad, where, factor)(x, dy)[0]


CASES = {
    "smooth": ([], np.tanh, X, tanh_backward),
    "smooth in float32 alone": ([], np.tanh, SINGLE, tanh_backward, AS_GIVEN),
    "widened": ([WIDER], np.tanh, SINGLE, tanh_backward),
    "wrong": ([DISAGREES], np.tanh, X, off_by(2)),
    "wrong in both types": ([DISAGREES, "found in float64"], np.tanh, SINGLE, off_by(2)),
    "missing": (["returned no gradient"], np.tanh, X, lambda x, dy: None),
    "misshapen": (["has shape"], np.tanh, X, lambda x, dy: dy.T),
    "complex": (["is complex"], np.tanh, X, lambda x, dy: dy * 1j),
    "nan": (["where the function is smooth"], np.tanh, X, off_by(np.nan, (1, 1))),
    "kinks": ([NEARBY, NO_DY], relu, KINKED, lambda x, dy: dy * (x > 0)),
    "too steep at kinks": (
        ["at a kink"],
        relu,
        KINKED,
        lambda x, dy: dy * (1 + np.sign(x) + 3 * (x == 0)) / 2,
    ),
    "wrong beside kinks": (
        [DISAGREES, "found when checked at a nearby point"],
        relu,
        0 * X,
        lambda x, dy: dy * (x > 0) / 2,
    ),
    "masks": (["elements never moved"], np.tanh, np.where(X > 2, np.inf, X), tanh_backward),
    "staircase": (["no slope shows"], np.floor, X, lambda x, dy: 0 * dy),
    "fine stairs": (["fits short steps"], lambda x: x.round(3), X, lambda x, dy: 0 * dy),
    "shared with a NaN": (
        ["the outputs that are NaN may explain"],
        lambda x: x[..., None] * [1, 2, np.nan],
        X,
        lambda x, dy: dy @ [1, 2, np.nan],
    ),
    "infinitely steep": (
        ["no element has a finite gradient", "elements never moved", NEARBY],
        lambda x: np.sqrt(-abs(x)),
        0 * X,
        lambda x, dy: dy * np.inf,
    ),
    "lost": (
        ["as small as the outputs' rounding"],
        lambda x: 1 + x / 1e9,
        SINGLE,
        lambda x, dy: dy / 1e9,
        AS_GIVEN,
    ),
    "lost, with require": (
        ["as small as the outputs' rounding", "no relative error could show"],
        lambda x: 1 + x / 1e9,
        SINGLE,
        lambda x, dy: dy / 1e9,
        {"options": Options(widen=False, require=0.01)},
    ),
    "drowned": (["too coarsely rounded", NEARBY], lambda x: 1e17 + np.tanh(x), X, tanh_backward),
    "narrower inside": (
        ["the outputs are rough"],
        lambda x: np.tanh(x.astype("f")).astype("d"),
        X,
        tanh_backward,
    ),
    "required": (
        ["coarser than the required"],
        np.tanh,
        X,
        tanh_backward,
        {"options": Options(require=1e-9)},
    ),
    "accepted": (["was accepted"], np.tanh, X, tanh_backward, {"options": Options(accept=1e-6)}),
    "stateful": (["random or keeps state"], counting(itertools.count(1)), X, lambda x, dy: dy),
    "empty": (["no elements to check"], np.tanh, X[:0], tanh_backward),
    "no numbers": (["every output is NaN"], np.log, -abs(X), lambda x, dy: dy / x),
}
SENTENCES = {sentence for sentences, *_ in CASES.values() for sentence in sentences}


def report_on(forward, x, backward, keywords=None):
    arguments = lambda x: [forward(x)], [x], lambda x, dy: [backward(x, dy)]
    return str(check_arrays(*arguments, **keywords or {}).without_logs())


@pytest.mark.parametrize("name", CASES)
def test_a_report_holds_just_the_sentences_that_are_true(name):
    expected, *case = CASES[name]
    report = report_on(*case)
    assert {sentence for sentence in SENTENCES if sentence in report} == set(expected), report


@pytest.mark.parametrize("seed", range(4))
def test_a_smooth_function_in_bfloat16_is_not_said_to_be_kinked_or_rough(seed):
    report = report_on(
        lambda x: bf16((bf16(x) * cdf(bf16(x))).astype("f")),
        bf16(SINGLE),
        lambda x, dy: bf16(gelu_grad(bf16(x), dy).astype("f")),
        {"precision": BFLOAT16, "seed": seed},
    )
    assert report.startswith("gradient check: pass")
    assert "kink" not in report and "rough" not in report
