"""A failure says where it is and what the mistake was, and says nothing that it cannot show."""

import gradient_cases
import numpy as np
import pytest
import structured_cases
from gradient_cases import scaled, tanh_grad

from paddle_netop.engine import gradcheck

X = np.random.default_rng(0).normal(size=(12, 20))


def failure(backward, forward=np.tanh, x=X):
    report = gradcheck(forward, [x], backward)
    assert report.verdict == "fail"
    return report.inputs[0]


@pytest.mark.parametrize(
    ("part", "where", "share"),
    [
        (np.s_[7, 3], "only this element", 1 / 240),
        (np.s_[5], "only in row 5", 1 / 12),
        (np.s_[:, 11], "only in column 11", 1 / 20),
        (np.s_[9:], "only in the last 60 elements", 1 / 4),
        (X < 0, "only where the input is negative", (X < 0).mean()),
        (..., None, 1),
    ],
)
def test_where_and_how_much(part, where, share):
    found = failure(scaled(tanh_grad, part, 1.5))
    assert (found.diagnosis.where, found.diagnosis.share) == (where, pytest.approx(share))
    wrong = np.zeros(X.shape, bool)
    wrong[part] = True
    assert wrong[found.witness.index]
    assert found.witness.analytic == pytest.approx(1.5 * found.witness.numeric)


@pytest.mark.parametrize(
    ("backward", "mistake"),
    [
        (scaled(tanh_grad, ..., 0.25), "a constant factor: it is 0.25 times the right gradient"),
        (scaled(tanh_grad, ..., -1), "the sign is flipped"),
        (scaled(tanh_grad, 3, 0), "the gradient is left at zero"),
        (lambda x, dy: tanh_grad(x, dy)[0].T.reshape(x.shape), "the gradient is transposed"),
        (lambda x, dy: tanh_grad(x, 1), "dy is ignored"),
        (lambda x, dy: dy * np.cos(x), None),
        (scaled(tanh_grad, (2, 2), 3), None),
    ],
)
def test_likely_mistake(backward, mistake):
    assert failure(backward).diagnosis.mistake == mistake


def test_transposed():
    found = failure(lambda x, dy: tanh_grad(x, dy)[0].T, x=X[:, :12])
    assert found.diagnosis.mistake == "the gradient is transposed"


@pytest.mark.parametrize(
    ("build", "mistake"),
    [
        (gradient_cases.gather_assigns_repeated_rows, "assigned instead of accumulated"),
        (gradient_cases.tied_maxima_each_get_all_of_dy, "each tied element gets all"),
        (gradient_cases.soft_label_loss_scales_one_term, "not proportional to dy"),
    ],
)
def test_mistakes_of_structure(build, mistake):
    _, wrong = gradient_cases.load(0, [build])
    report = gradcheck(wrong.forward, wrong.inputs, wrong.backward)
    assert mistake in report.inputs[0].diagnosis.mistake


def test_the_map_marks_exactly_the_wrong_blocks():
    error_map = failure(scaled(tanh_grad, np.s_[3:6, 10:], 0)).diagnosis.error_map
    assert error_map.row_edges == (0, 3, 6, 9, 12)
    assert error_map.column_edges == (0, 5, 10, 15, 20)
    assert error_map.cells == ((0, 0, 0, 0), (0, 0, 1, 1), (0, 0, 0, 0), (0, 0, 0, 0))


def test_a_tie_is_witnessed_by_its_elements():
    x = np.array([1.0, 4.0, 2.0, 4.0, 3.0])
    witness = failure(lambda x, dy: dy * (x == x.max()), np.max, x).witness
    assert sorted(witness.indices) == [(1,), (3,)]
    assert witness.analytic == pytest.approx(2 * witness.numeric)


@pytest.mark.parametrize("seed", range(4))
def test_one_wrong_element_among_coupled_ones_is_no_constant_factor(seed):
    cases = {case.name: case for case in structured_cases.load(seed)}
    case = cases["event_times_near_1e9_last_gradient_doubled:wrong"]
    found = gradcheck(case.forward, case.inputs, case.backward, seed).inputs[0]
    assert (199,) in found.witness.indices and found.diagnosis.mistake is None


@pytest.mark.parametrize("seed", range(3))
def test_a_dropped_projection_is_no_constant_factor(seed):
    cases = {case.name: case for case in structured_cases.load(seed)}
    case = cases["bfloat16_rms_norm_treats_the_norm_as_constant:wrong"]
    found = gradcheck(case.forward, case.inputs, case.backward, seed).inputs[0]
    assert found.verdict == "fail" and found.diagnosis.mistake is None
