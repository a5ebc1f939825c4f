"""The public gradcheck on NumPy arrays: signatures, state, contracts, sweeps and the helper."""

import dataclasses
import itertools
import subprocess
import sys
import tracemalloc
from collections import namedtuple

import ml_dtypes
import numpy as np
import pytest
from gradient_cases import scaled, tanh_grad

from paddle_netop.engine import InputError, assert_gradients, gradcheck


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape)


def broken(report):
    return [contract.name for contract in report.contracts if contract.problem]


def names(report):
    return [entry.name for entry in report.inputs]


def test_no_framework_is_imported():
    code = (
        "import sys, numpy as np; from paddle_netop.engine import gradcheck;"
        "assert gradcheck(np.sin, [np.ones(3)], lambda x, dy: dy * np.cos(x));"
        "assert not {'torch', 'jax', 'paddle', 'cupy'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("size", [10**3, 10**6])
def test_the_cost_does_not_grow_with_size(size):
    x, calls = normal(size), itertools.count()

    def forward(x):
        next(calls)
        return np.tanh(x)

    tracemalloc.start()
    report = gradcheck(forward, [x], tanh_grad)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert report and next(calls) == report.forward_calls <= 64
    assert size < 10**6 or peak <= 20 * 2 * x.nbytes


# Signatures

Pair = namedtuple("Pair", "w b")


@dataclasses.dataclass(frozen=True)
class Layer:
    pair: Pair
    label: str


def nested_forward(x, mode, layers, keep, *, scale):
    assert mode == "fast" and layers["first"].label == "a" and keep.dtype == bool
    w, b = layers["first"].pair
    y = scale * np.where(keep, x @ w + b, 0)
    return {"y": y, "top": y.argmax(1), "count": 3}, float(b @ b)


def nested_backward(factor):
    def backward(x, mode, layers, keep, dout, dnorm, *, scale):
        assert dout["count"] is None and not dout["top"].any()
        (w, b), dy = layers["first"].pair, scale * keep * dout["y"]
        first = Layer(Pair(x.T @ dy, factor * (dy.sum(0) + 2 * b * dnorm)), "")
        return dy @ w.T, None, {"first": first}, None

    return backward


def check_nested(factor=1.0, **options):
    layers = {"first": Layer(Pair(normal(4, 3), normal(3)), "a")}
    inputs = normal(5, 4), "fast", layers, normal(5, 3) > -1
    backward = nested_backward(factor)
    return gradcheck(nested_forward, inputs, backward, kwargs={"scale": 2.0}, **options)


W, B = (f"input 2['first']['pair'][{k}]" for k in (0, 1))


def test_nested_arguments_and_outputs():
    report = check_nested()
    assert report, str(report)
    assert names(report) == ["input 0", W, B]


def test_a_witness_has_the_position_of_the_argument_that_holds_it():
    report = check_nested(1.01)
    assert report.witness.input == 2
    assert report.reason.startswith(B)


@pytest.mark.parametrize(
    ("wrt", "checked"), [(0, ["input 0"]), ([2], [W, B]), (["input 0", W], ["input 0", W])]
)
def test_wrt_chooses_by_position_or_name(wrt, checked):
    report = check_nested(wrt=wrt)
    assert names(report) == checked
    assert set(report.unchecked) >= {"input 0", W, B} - set(checked)


@pytest.mark.parametrize("wrt", [1, 3, 9, "input"])
def test_wrt_must_name_a_floating_point_tensor(wrt):
    with pytest.raises(InputError, match="wrt: unknown floating-point tensor"):
        check_nested(wrt=wrt)


def test_a_keyword_array_has_no_explicit_gradient():
    call = (lambda x, w: x * w), [normal(3)], lambda x, dy, w: dy * w
    report = gradcheck(*call, kwargs={"w": normal(3, seed=1)})
    assert report and "w" in report.unchecked
    with pytest.raises(InputError, match="only for positional inputs, and not for w"):
        gradcheck(*call, kwargs={"w": normal(3)}, wrt="w")


def test_python_floats_are_constants_beside_an_array():
    report = gradcheck(np.multiply, [normal(3), 2.0], lambda a, b, dy: (dy * b, None))
    assert report and "input 1 (a constant float)" in report.unchecked
    assert gradcheck(np.tanh, [0.3], tanh_grad)


def test_an_array_passed_twice_has_two_gradients():
    x = normal(6)
    assert gradcheck(np.multiply, (x, x), lambda a, b, dy: (dy * b, dy * a))
    assert not gradcheck(np.multiply, (x, x), lambda a, b, dy: (2 * dy * b, 0 * dy))


def test_an_input_keeps_its_order_in_memory():
    def backward(x, dy):
        return tanh_grad(x.ravel("K").reshape(x.shape), dy)

    assert gradcheck(np.tanh, [normal(4, 5)], backward)
    assert gradcheck(np.tanh, [normal(4, 5).T], backward).verdict == "fail"


@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
def test_a_complex_gradient_is_the_slope_along_both_parts(dtype):
    z = (normal(40) + 1j * normal(40)[::-1]).astype(dtype)
    report = gradcheck(np.square, [z], lambda z, dy: dy * 2 * z.conj())
    assert report and (report.inputs[0].dtype, report.inputs[0].shape) == (dtype, (40,))
    wrong = gradcheck(np.square, [z], lambda z, dy: dy * 2 * z)
    assert "a conjugate is missing or extra" in wrong.cause


def test_real_and_complex_mix():
    x = normal(16)
    assert gradcheck(np.fft.fft, [x], lambda x, dy: 16 * np.fft.ifft(dy).real)
    assert "is complex" in gradcheck(np.fft.fft, [x], lambda x, dy: 16 * np.fft.ifft(dy)).reason
    assert gradcheck(np.abs, [x + 1j], lambda z, dy: dy * z / abs(z))
    assert gradcheck(np.abs, [x + 1j], lambda z, dy: dy * z.real / abs(z)).verdict == "fail"


def test_the_report_says_what_was_not_checked():
    report = gradcheck(np.tanh, normal(3), tanh_grad)
    assert str(report).endswith("not checked: second derivatives, forward mode")


# State


def test_reset_makes_a_random_forward_checkable():
    rng = np.random.default_rng(5)
    start, saved = rng.bit_generator.state, {}

    def forward(x):
        saved["mask"] = (rng.random(x.shape) < 0.7) / 0.7
        return x * saved["mask"]

    def reset():
        rng.bit_generator.state = start

    x, right = [normal(8, 8)], lambda x, dy: dy * saved["mask"]
    assert gradcheck(forward, x, right).verdict == "inconclusive"
    assert gradcheck(forward, x, right, reset=reset)
    assert rng.bit_generator.state == start
    unscaled = gradcheck(forward, x, lambda x, dy: dy * (saved["mask"] > 0), reset=reset)
    assert unscaled.verdict == "fail"


# Contracts


def test_a_backward_that_ignores_strides_breaks_a_contract():
    def backward(x, dy):
        return tanh_grad(x, dy.ravel("K").reshape(dy.shape))

    report = gradcheck(np.tanh, [normal(4, 5)], backward)
    assert (report.verdict, broken(report)) == ("fail", ["dy layout"])
    assert "a transposed dy changes the gradient of input 0" in report.reason
    unchecked = gradcheck(np.tanh, [normal(4, 5)], backward, contracts=False)
    assert unchecked and "contracts" in unchecked.unchecked


def test_a_backward_that_uses_up_what_was_saved_breaks_a_contract():
    saved = {}

    def forward(x):
        saved["y"] = np.exp(x)
        return saved["y"].copy()

    def backward(x, dy):
        return np.multiply(saved["y"], dy, out=saved["y"])

    assert gradcheck(forward, [normal(9)], backward).verdict == "fail"


@pytest.mark.parametrize("shape", [(4, 5), (1,), ()])
def test_an_explicit_backward_may_overwrite_dy_unless_that_is_ruled_out(shape):
    def backward(x, dy):
        return np.multiply(dy, np.cos(x), out=dy)

    assert gradcheck(np.sin, [normal(*shape)], backward)
    report = gradcheck(np.sin, [normal(*shape)], backward, overwrites_dy=False)
    assert broken(report) == ["dy unchanged"]


# Sweeps


def matrices(rows, columns, rng):
    return [rng.normal(size=(rows, columns))]


def forgets_the_last_block(x, dy):
    (dx,) = tanh_grad(x, dy)
    dx[:, max(8, x.shape[1] // 8 * 8) :] = 0
    return dx


def test_a_sweep_tries_distinct_sizes():
    report = gradcheck(np.tanh, matrices, tanh_grad, sweep=6)
    assert report
    assert len({str(trial) for trial in report.sweep}) == 6


def test_a_sweep_shrinks_a_failure():
    report = gradcheck(np.tanh, matrices, forgets_the_last_block)
    assert report.verdict == "fail"
    assert report.sweep[-1].sizes == {"rows": 1, "columns": 9}
    assert report.witness.index == (0, 8)


def test_listed_sizes_run_as_they_are():
    report = gradcheck(np.tanh, matrices, forgets_the_last_block, sweep=[(3, 16), (3, 17), (3, 8)])
    assert "1 of 2 sizes passed; shown: rows=3, columns=17" in str(report)


def test_an_inconclusive_size_is_not_hidden():
    report = gradcheck(np.tanh, lambda n: [normal(n)], tanh_grad, sweep=[0, 4])
    assert (report.verdict, report.sweep[-1].sizes) == ("inconclusive", {"n": 0})


@pytest.mark.parametrize(
    ("inputs", "sweep", "message"),
    [
        ([normal(3)], 5, "a sweep needs inputs to be a function of sizes"),
        (matrices, 0, "sweep must be at least 1"),
        (matrices, [3], r"\[3\] is not one size for each of rows, columns"),
        (lambda: [], 2, "takes sizes"),
        (lambda n: [np.ones(n, ml_dtypes.float8_e5m2)], [3], "with n=3: input 0 is float8"),
    ],
)
def test_a_bad_sweep_is_refused(inputs, sweep, message):
    with pytest.raises(InputError, match=message) as caught:
        gradcheck(np.tanh, inputs, tanh_grad, sweep=sweep)
    assert caught.value.problems == (str(caught.value),)


# The pytest helper


def test_the_helper_returns_a_pass_and_raises_anything_else():
    assert assert_gradients(np.tanh, [normal(5)], tanh_grad).verdict == "pass"
    with pytest.raises(AssertionError, match="gradient check: fail"):
        assert_gradients(np.tanh, [normal(5)], scaled(tanh_grad, 2, 1.1))
    with pytest.raises(AssertionError, match="gradient check: inconclusive"):
        assert_gradients(np.tanh, [normal(5)], tanh_grad, require=1e-30)


def test_the_helper_shows_pytest_only_the_users_frames(tmp_path):
    (tmp_path / "test_mine.py").write_text(
        "import numpy as np\n"
        "from paddle_netop.engine import assert_gradients\n"
        "def crash(x, dy):\n"
        "    return dy[9]\n"
        "def test_wrong():\n"
        "    assert_gradients(np.sin, [np.arange(4.0)], lambda x, dy: -dy * np.cos(x))\n"
        "def test_raises():\n"
        "    assert_gradients(np.sin, [np.arange(4.0)], crash)\n"
        "def test_misused():\n"
        "    assert_gradients(np.sin, [np.arange(4.0)])\n"
    )
    command = [sys.executable, "-m", "pytest", "--color=no", "-p", "no:cacheprovider"]
    out = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    assert "3 failed" in out
    assert "likely mistake: the sign is flipped" in out
    assert "line 4, in crash" in out
    assert "plain arrays need a backward" in out
    assert "engine/" not in out and "kernels/" not in out and "\x1b" not in out
