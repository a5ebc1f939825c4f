"""What the checker promises besides its verdicts: messages, options and cost."""

import dataclasses
import itertools
import json
import tracemalloc

import numpy as np
import pytest
from awkward_cases import tf32_matmul
from gradient_cases import bf16, relu, scaled, tanh_grad

from paddle_netop.engine import gradcheck
from paddle_netop.engine.check.numeric.method import check_arrays
from paddle_netop.engine.check.options import Options
from paddle_netop.engine.check.precision import BFLOAT16
from paddle_netop.kernels.errors import InputError, UserCodeError

X = np.random.default_rng(0).normal(size=(6, 7))


def tanh(x):
    return [np.tanh(x)]


def test_a_pass_is_true_and_states_its_resolution():
    report = gradcheck(np.tanh, [X], tanh_grad)
    assert report
    assert report.witness is None
    assert f"resolution: {report.inputs[0].resolution}" in str(report)


def test_errors_above_the_stated_resolution_are_caught():
    resolution = gradcheck(np.tanh, [X], tanh_grad).inputs[0].resolution
    typical = np.unravel_index(abs(X).argsort(None)[X.size // 2], X.shape)
    for part, error in [(..., resolution.factor), (typical, resolution.element)]:
        assert gradcheck(np.tanh, [X], scaled(tanh_grad, part, 1 + 3 * error)).verdict == "fail"


def test_a_few_outputs_at_a_finer_step_claim_nothing_for_the_other_elements():
    def ordered(x):
        return np.sort(abs(x))

    def ordered_grad(x, dy):
        return [np.take_along_axis(dy, abs(x).argsort().argsort(), 1) * np.sign(x)]

    x = np.random.default_rng(2).normal(size=(60, 50))
    x[0, :2] = 1, 1 + 1e-6  # the first step crosses this kink
    (row,) = gradcheck(ordered, [x], ordered_grad, trace=True).inputs
    assert len({entry.step for entry in row.log if entry.probe == "level, all outputs"}) > 1
    wrong = scaled(ordered_grad, (7, 7), 1 + 3 * row.resolution.element)
    assert gradcheck(ordered, [x], wrong).verdict == "fail"


def test_a_failure_is_false_and_plain_data():
    report = gradcheck(np.tanh, [X], scaled(tanh_grad, (2, 3), 2))
    assert not report
    data = json.loads(json.dumps(dataclasses.asdict(report)))
    assert (data["verdict"], data["witness"]["index"]) == ("fail", [2, 3])
    assert "at [2, 3]: backward gives" in str(report)


def test_require_makes_a_coarse_pass_inconclusive():
    def forward(x):
        return np.tanh(x).astype(np.float16)

    assert gradcheck(forward, [X], tanh_grad)
    report = gradcheck(forward, [X], tanh_grad, require=1e-5)
    assert report.verdict == "inconclusive"
    assert "coarser than the required" in report.reason


def test_a_slope_lost_in_rounding_is_inconclusive():
    assert gradcheck(lambda x: 1e17 + np.tanh(x), [X], tanh_grad).verdict == "inconclusive"


def test_random_and_stateful_forwards_are_inconclusive():
    rng, counter = np.random.default_rng(0), itertools.count(1)
    for forward in (
        lambda x: x * (rng.random(x.shape) < 0.9),
        lambda x: x * next(counter),
        lambda x: x * (1 + 1e-4 * next(counter)),
    ):
        report = gradcheck(forward, [X], lambda x, dy: dy)
        assert report.verdict == "inconclusive"
        assert "random or keeps state" in report.reason


@pytest.mark.parametrize(
    ("backward", "reason"),
    [
        (lambda x, dy: None, "no gradient"),
        (lambda x, dy: dy.T, "has shape [7, 6], not [6, 7]"),
        (scaled(tanh_grad, (1, 1), np.nan), "nan where the function is smooth"),
    ],
)
def test_malformed_gradients_fail_with_their_own_message(backward, reason):
    report = gradcheck(np.tanh, [X], backward)
    assert report.verdict == "fail"
    assert reason in report.reason


@pytest.mark.parametrize(
    ("forward", "inputs", "backward", "message"),
    [
        (np.tanh, [X], None, "need a backward"),
        (np.add, [X, X], lambda a, b, dy: dy, "one gradient per input"),
        (lambda x: None, [X], tanh_grad, "no floating-point output"),
        (np.argmax, [X], tanh_grad, "no floating-point output"),
    ],
)
def test_unusable_input_is_refused(forward, inputs, backward, message):
    with pytest.raises(InputError, match=message):
        gradcheck(forward, inputs, backward)


def test_exceptions_are_not_verdicts():
    def broken(*_):
        raise KeyError("oops")

    with pytest.raises(UserCodeError, match="forward raised KeyError"):
        gradcheck(broken, [X], tanh_grad)
    with pytest.raises(UserCodeError, match="backward raised KeyError"):
        gradcheck(np.tanh, [X], broken)


def test_functions_that_overwrite_their_inputs_leave_the_callers_alone():
    x = X.copy()
    assert gradcheck(lambda x: np.tanh(x, out=x), [x], tanh_grad)
    np.testing.assert_array_equal(x, X)


def test_backward_may_read_what_the_latest_forward_saved():
    saved = {}

    def forward(x):
        saved["mask"] = x > 0
        return relu(x)

    assert gradcheck(forward, [relu(X)], lambda x, dy: dy * saved["mask"])


def test_constants_scalars_and_empty_tensors():
    assert gradcheck(np.ones_like, [X], lambda x, dy: np.zeros_like(x))
    assert gradcheck(np.ones_like, [X], lambda x, dy: dy).verdict == "fail"
    assert gradcheck(np.tanh, [0.3], tanh_grad)
    assert gradcheck(np.tanh, [0.3], lambda x, dy: dy).witness.index == ()
    assert gradcheck(np.add, [X[:0], X[0]], lambda x, b, dy: (dy, dy.sum(0)))


def test_checking_nothing_is_inconclusive():
    assert gradcheck(np.tanh, [X[:0]], tanh_grad).verdict == "inconclusive"
    assert gradcheck(np.sqrt, [np.arange(3)], lambda x, dy: None).verdict == "inconclusive"
    assert gradcheck(np.log, [-abs(X)], lambda x, dy: dy / x).verdict == "inconclusive"


def test_the_verdict_is_on_the_given_type():
    narrow = [X.astype(np.float32)]
    widened = check_arrays(tanh, narrow, tanh_grad).inputs[0]
    assert (widened.verdict, widened.dtype) == ("pass", "float32")
    assert widened.notes[-1].startswith("in float64: pass")

    def float32_only(x):
        seen.add(x.dtype.name)
        return tanh(x)

    seen = set()
    as_given = check_arrays(float32_only, narrow, tanh_grad, options=Options(widen=False)).inputs[0]
    assert (as_given.verdict, as_given.dtype, seen) == ("pass", "float32", {"float32"})


@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (1.2, "fail")])
def test_bfloat16_carried_in_float32(factor, verdict):
    report = check_arrays(
        lambda x: [bf16(np.tanh(bf16(x)))],
        [bf16(X.astype(np.float32))],
        lambda x, dy: [bf16(factor * tanh_grad(bf16(x), dy)[0])],
        precision=BFLOAT16,
    )
    assert (report.verdict, report.inputs[0].dtype) == (verdict, "bfloat16")


def test_rounding_inside_forward_is_noticed():
    inputs, forward, backward, _ = tf32_matmul(np.random.default_rng(0))
    report = check_arrays(
        lambda *xs: [forward(*xs)], inputs, backward, options=Options(widen=False)
    )
    assert report
    assert "TF32" in str(report)
    assert "TF32" not in str(
        check_arrays(tanh, [X.astype(np.float32)], tanh_grad, options=Options(widen=False))
    )


def test_only_the_chosen_inputs_are_checked():
    report = check_arrays(
        lambda a, b: [a * b], [X, X], lambda a, b, dy: [None, dy * a], names="ab", wrt=[1]
    )
    assert [(entry.name, entry.verdict) for entry in report.inputs] == [("b", "pass")]


def deep_relu_net(depth, wrong=None):
    rng = np.random.default_rng(depth)
    x = relu(rng.normal(size=(32, 24))) * (np.arange(32) % 2)[:, None]
    inputs = [x, *(rng.normal(size=(24, 24)) / 3.5 for _ in range(depth))]

    def layers(x, *weights):
        return list(itertools.accumulate(weights, lambda h, w: relu(h @ w), initial=x))

    def backward(x, *rest):
        *weights, dy = rest
        hidden, gradients = layers(x, *weights), []
        dh = np.broadcast_to(dy, x.shape)
        for k in reversed(range(depth)):
            dz = dh * (hidden[k + 1] > 0)
            gradients.insert(0, hidden[k].T @ dz * (1.01 if k + 1 == wrong else 1))
            dh = dz @ weights[k].T
        return [dh, *gradients]

    return (lambda *xs: [np.asarray(layers(*xs)[-1].sum())]), inputs, backward


@pytest.mark.parametrize("depth", [2, 30])
def test_a_joint_pass_costs_the_same_for_any_number_of_inputs(depth):
    report = check_arrays(*deep_relu_net(depth), joint=True)
    assert report
    assert report.forward_calls <= 40


@pytest.mark.parametrize("wrong", [1, 5, 8])
def test_a_joint_mismatch_is_narrowed_to_its_input(wrong):
    report = check_arrays(*deep_relu_net(8, wrong), joint=True)
    assert (report.verdict, report.witness.input) == ("fail", wrong)
    assert report.inputs[0].name == f"input {wrong}"


@pytest.mark.parametrize("size", [1_000, 1_000_000])
def test_calls_and_memory_do_not_grow_with_size(size):
    calls = itertools.count()
    x = np.random.default_rng(0).normal(size=size)
    tracemalloc.start()
    report = gradcheck(lambda x: (next(calls), np.tanh(x))[1], [x], tanh_grad)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert report
    assert report.forward_calls == next(calls) <= 60
    assert peak <= 20 * 2 * x.nbytes


def test_one_wrong_element_among_many_is_found():
    x = np.random.default_rng(0).normal(size=(300, 400))
    report = gradcheck(np.tanh, [x], scaled(tanh_grad, (217, 83), 1.01))
    assert report.witness.index == (217, 83)
    assert report.forward_calls <= 400


def test_many_stairs_in_bfloat16_are_no_slope():
    x = bf16(np.random.default_rng(0).uniform(-9, 9, 400).astype("f"))
    assert check_arrays(
        lambda x: [np.ceil(bf16(x))], [x], lambda x, dy: [0 * x], precision=BFLOAT16
    )


@pytest.mark.parametrize("seed", range(4))
def test_a_label_on_a_jump_does_not_excuse_another_inputs_fault(seed):
    labels = np.sign(X)

    def forward(scale, labels):
        return scale * (X + 0.1 * (labels == 1))

    def backward(scale, labels, dy):
        return (dy * (X + 0.101 * (labels == 1))).sum(keepdims=True), 0 * labels

    report = gradcheck(forward, [np.ones((1, 1)), labels], backward, seed)
    assert report.inputs[0].verdict == "fail"


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("spread", [1e-4, 1e-3, 1e-2])
def test_forgetting_a_weight_near_one_is_not_taken_for_rounding_it(spread, dtype):
    def check(seen):
        def backward(x, w, dy):
            return dy * seen(w) * np.cos(x), (dy * np.sin(x)).sum(0)

        inputs = [X.astype(dtype), (1 + spread * X[0]).astype(dtype)]
        return gradcheck(lambda x, w: np.sin(x) * w, inputs, backward).verdict

    assert (check(np.ones_like), check(bf16)) == ("fail", "pass")
