"""`reference=` on NumPy arrays."""

import functools

import numpy as np
import pytest
from gradient_cases import rms_norm, rms_norm_grad, scaled, tanh_grad

from paddle_netop.engine import InputError, gradcheck

REFERENCE = rms_norm, rms_norm_grad


def inputs(dtype, seed=0):
    rng = np.random.default_rng(seed)
    return rng.normal(size=(48, 256)).astype(dtype), rng.normal(size=256).astype(dtype)


def fused(function):
    """As a kernel computes it: wider inside, and rounded once."""

    def kernel(*arrays):
        results = function(*(array.astype(np.longdouble) for array in arrays))
        if isinstance(results, tuple):
            return tuple(result.astype(arrays[0].dtype) for result in results)
        return results.astype(arrays[0].dtype)

    return kernel


def check(backward, arrays, forward=rms_norm, **options):
    return gradcheck(fused(forward), arrays, fused(backward), reference=REFERENCE, **options)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("dtype", "factor"), [("float16", 1.02), ("float32", 1.0001), ("float64", 1.000001)]
)
def test_a_kernel_passes_and_a_small_factor_fails(dtype, factor, seed):
    arrays = inputs(dtype, seed)
    report = check(rms_norm_grad, arrays, seed=seed)
    assert report, str(report)
    assert {entry.dtype for entry in report.inputs} == {dtype}
    assert all(entry.resolution.factor < factor - 1 for entry in report.inputs)

    wrong, right = check(scaled(rms_norm_grad, ..., factor), arrays, seed=seed).inputs
    assert (wrong.verdict, right.verdict) == ("fail", "pass")
    assert float(wrong.diagnosis.mistake.split()[5]) == pytest.approx(factor, abs=(factor - 1) / 9)


@pytest.mark.parametrize("factor", [1.5, 0.0, np.nan])
def test_one_wrong_element_is_the_witness(factor):
    report = check(scaled(rms_norm_grad, (40, 7), factor), inputs("float32"))
    assert (report.witness.input, report.witness.index) == (0, (40, 7))
    assert "the reference gives" in str(report)
    assert report.inputs[0].diagnosis.mistake is None


def test_rows_with_huge_gradients_do_not_hide_the_others():
    x, w = inputs("float32")
    x[:8] *= 1e-6
    assert check(rms_norm_grad, (x, w))
    assert check(scaled(rms_norm_grad, 20, 1.001), (x, w)).witness.index[0] == 20


def test_a_forward_that_differs_fails():
    report = check(rms_norm_grad, inputs("float32"), lambda x, w: rms_norm(x, w, eps=1e-3))
    assert report.verdict == "fail"
    assert report.reason.startswith("output 0 at [")
    reshaped = gradcheck(np.tanh, [np.ones(3)], tanh_grad, reference=(np.sum, tanh_grad))
    assert reshaped.reason == "output 0 has shape [3], and the reference's []"


def test_a_forward_must_share_the_references_masks():
    def masked(value):
        return lambda x: np.where(x > 0, x, value)

    x, backward = inputs("float64")[:1], lambda x, dy: dy * (x > 0)
    reference = masked(-np.inf), backward
    assert gradcheck(masked(-np.inf), x, backward, reference=reference)
    assert "the reference's -inf" in gradcheck(masked(0), x, backward, reference=reference).reason


def test_a_straight_through_estimator_is_checked_against_what_it_means():
    def clipped(x, dy):
        return dy * (abs(x) <= 1)

    x = inputs("float32")[:1]
    assert not gradcheck(np.sign, x, clipped)
    assert gradcheck(np.sign, x, clipped, reference=(np.sign, clipped))
    assert gradcheck(np.sign, x, lambda x, dy: dy, reference=(np.sign, clipped)).verdict == "fail"


def test_a_forward_alone_leaves_the_gradients_to_finite_differences():
    x = inputs("float64")[:1]
    report = gradcheck(np.tanh, x, tanh_grad, reference=lambda x: np.sinh(x) / np.cosh(x))
    assert report and "gradients against the reference" in report.unchecked
    assert not gradcheck(np.tanh, x, tanh_grad, reference=np.arctan)
    assert not gradcheck(np.tanh, x, scaled(tanh_grad, ..., 1.01), reference=np.tanh)


def test_require_applies():
    assert check(rms_norm_grad, inputs("float16"), require=1e-4).verdict == "inconclusive"


def test_a_reference_without_numbers_is_not_a_pass():
    report = gradcheck(np.tanh, [np.ones(3)], tanh_grad, reference=(np.tanh, lambda x, dy: x / 0))
    assert report.verdict == "inconclusive"


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        ("tanh", "must be a function"),
        (lambda x: (x, x), "reference: it returns 2 tensors, and forward 1"),
        ((np.tanh, lambda x, dy: None), "no gradient of the shape of input 0"),
    ],
)
def test_a_bad_reference_is_refused(reference, message):
    with pytest.raises(InputError, match=message):
        gradcheck(np.tanh, [np.ones(3)], tanh_grad, reference=reference)


def attention_weights(scores, mask):
    e = np.exp(scores - scores.max(-1, keepdims=True)) * mask
    return e / e.sum(-1, keepdims=True)


@pytest.mark.parametrize("length", [1, 64])
def test_a_gradient_that_cancels_to_zero_may_keep_its_terms_rounding(length):
    """A causal row with one key has no gradient, but a fused kernel sums dy * y for it anew."""
    rng, mask = np.random.default_rng(0), np.tri(length, dtype=np.float16)
    arrays = [rng.normal(size=shape).astype("e") for shape in [(4, length, length), (length, 32)]]

    def forward(scores, v):
        return attention_weights(scores, mask) @ v

    def backward(scores, v, dy, fused=False, leak=0.0):
        p = attention_weights(scores, mask)
        dp = dy.astype("f") @ v.T if fused else dy @ v.T
        mean = (dy * (p @ v) if fused else p * dp).sum(-1, keepdims=True)
        dscores = p * (dp - mean) + leak * (np.arange(length) == 0)[:, None]
        return dscores.astype(scores.dtype), (p.mT @ dy).sum(0)

    for leak, verdict in [(0.0, "pass"), (0.1, "fail")]:
        kernel = functools.partial(backward, fused=True, leak=leak)
        assert gradcheck(forward, arrays, kernel, reference=(forward, backward)).verdict == verdict


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_no_error_of_the_stated_norm_passes(dtype):
    arrays = inputs(dtype)
    norm = check(rms_norm_grad, arrays).inputs[0].resolution.norm

    def off_everywhere(x, w, dy):
        dx, dw = rms_norm_grad(x, w, dy)
        return dx + 2 * norm * np.sqrt((dx * dx).mean()) * np.sign(dy), dw

    assert norm < 30 * max(np.finfo(dtype).eps, 1e-5)
    assert check(off_everywhere, arrays).verdict == "fail"


def test_accept_applies():
    arrays, backward = inputs("float32"), scaled(rms_norm_grad, ..., 1.003)
    assert check(backward, arrays, accept=1e-3).verdict == "fail"
    report = check(backward, arrays, accept=1e-2)
    assert report.verdict == "pass"
    assert report.inputs[0].resolution.norm > 1e-2
