"""What a pass claims is so: its norm, what it left out, and what it accepted."""

import math

import numpy as np
import pytest
from gradient_cases import (
    layer_norm,
    layer_norm_grad,
    relu,
    scaled,
    softmax,
    softmax_grad,
    tanh_grad,
)

from paddle_netop.engine import InputError, gradcheck

X = np.random.default_rng(0).normal(size=(32, 48))
SMOOTH = {
    "tanh": (np.tanh, tanh_grad),
    "exp": (np.exp, lambda x, dy: (dy * np.exp(x),)),
    "softmax": (softmax, softmax_grad),
    "layer_norm": (layer_norm, layer_norm_grad),
    "gram": (lambda x: x @ x.T, lambda x, dy: ((dy + dy.T) @ x,)),
    "loss": (lambda x: (x**4).mean(), lambda x, dy: (4 * dy * x**3 / x.size,)),
}
PARTS = {
    "last": np.arange(X.size).reshape(X.shape) >= X.size * 15 / 16,
    "smallest": abs(X) < np.quantile(abs(X), 1 / 16),
    "largest": abs(X) > np.quantile(abs(X), 15 / 16),
    "column": np.broadcast_to(np.arange(48) == 7, X.shape),
    "element": X[3, 4] == X,
}


@pytest.mark.parametrize("name", SMOOTH)
def test_a_smooth_function_in_float64_resolves_1e_minus_5(name):
    forward, backward = SMOOTH[name]
    (found,) = gradcheck(forward, [X], backward).inputs
    assert found.resolution.norm <= 1e-5
    assert (
        str(found).splitlines()[1].startswith(f"  resolution: {found.resolution.norm:.1e} in norm")
    )
    assert not (found.notes or found.omissions())


@pytest.mark.parametrize("part", PARTS)
@pytest.mark.parametrize("dtype", ["float64", "float32", "float16"])
@pytest.mark.parametrize("name", ["tanh", "softmax", "gram"])
def test_an_error_of_five_norms_fails_wherever_it_is(name, dtype, part):
    (forward, right), x = SMOOTH[name], [X.astype(dtype)]
    norm = gradcheck(forward, x, right, widen=False).inputs[0].resolution.norm

    def wrong(x, dy):
        dx = right(x, dy)[0].astype("d")
        error = dx * PARTS[part]
        size = 5 * norm * np.linalg.norm(dx) / (np.linalg.norm(error) or 1)
        return (dx + size * error).astype(dtype)

    assert gradcheck(forward, x, wrong, widen=False).verdict == "fail"


@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (1.00001, "fail")])
def test_a_huge_gradient_at_the_point_hides_no_fault_that_float64_finds_nearby(factor, verdict):
    def length(x):
        return np.maximum(np.linalg.norm(x, axis=-1, keepdims=True), 1e-12)

    def backward(x, dy):
        y = x / length(x)
        dx = (dy - y * (dy * y).sum(-1, keepdims=True)) / length(x)
        dx[-1] *= factor
        return (dx,)

    padded = X[:8].astype("f")
    padded[-2:] = 0
    assert gradcheck(lambda x: x / length(x), [padded], backward).verdict == verdict


def test_require_is_held_against_the_norm():
    x = [X.astype("e")]
    seen = gradcheck(np.tanh, x, tanh_grad, widen=False).inputs[0].resolution
    between = math.sqrt(seen.factor * seen.norm)
    assert seen.factor < between
    assert gradcheck(np.tanh, x, tanh_grad, widen=False, require=between).verdict == "inconclusive"
    assert gradcheck(np.tanh, x, tanh_grad, widen=False, require=seen.norm)


def test_masks_are_counted_and_located():
    x = X.copy()
    x[4:6, 40:] = -np.inf
    (found,) = gradcheck(softmax, [x], softmax_grad).inputs
    assert found.omissions() == ["elements never moved: 16 of 1,536, within input 0[4:6, 40:48]"]


def test_outputs_at_a_kink_are_counted_and_their_share_is_a_floor_on_the_norm():
    x = abs(X)
    x[30:] = 0
    (found,) = gradcheck(relu, [x], lambda x, dy: dy).inputs
    assert found.omissions() == ["outputs given no dy: 96 of 1,536, within output 0[30:32, 0:48]"]
    assert found.resolution.norm == pytest.approx(math.sqrt(96 / 1536), rel=0.2)
    assert found.resolution.factor < 1e-5  # from the nearby point


@pytest.mark.parametrize("part", [..., PARTS["column"]], ids=["all", "column"])
def test_accept_allows_that_much_and_little_more(part):
    share = 1 if part is ... else math.sqrt(48)

    def check(error, **options):
        return gradcheck(np.tanh, [X], scaled(tanh_grad, part, 1 + share * error), **options)

    assert check(5e-4).verdict == "fail"
    accepted = check(5e-4, accept=1e-3)
    assert accepted.verdict == "pass"
    assert accepted.inputs[0].resolution.norm >= 1e-3
    assert check(3e-2, accept=1e-3).verdict == "fail"


@pytest.mark.parametrize("accept", [-1e-3, 1, math.nan])
def test_accept_is_a_fraction(accept):
    with pytest.raises(InputError, match="accept must be"):
        gradcheck(np.tanh, [X], tanh_grad, accept=accept)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_float64_never_overrules_the_given_type(dtype):
    def wrong_in(broken):
        return lambda x, dy: tanh_grad(x, dy)[0] * (1.05 if x.dtype == broken else 1)

    x = [X.astype(dtype)]
    assert gradcheck(np.tanh, x, wrong_in(dtype)).verdict == "fail"
    assert gradcheck(np.tanh, x, wrong_in("float64")).verdict == "pass"
    off_as_given = gradcheck(lambda x: np.tanh(x) * (1.05 if x.dtype == dtype else 1), x, tanh_grad)
    assert off_as_given.verdict == "fail"
