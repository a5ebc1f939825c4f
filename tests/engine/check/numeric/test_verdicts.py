"""Every case with a known verdict gets that verdict."""

import itertools

import awkward_cases
import gradient_cases
import kinked_losses
import numpy as np
import pytest
import reported_cases
import structured_cases

from paddle_netop.engine import gradcheck

RUNS = [
    *itertools.product([*gradient_cases.BUILDERS, *awkward_cases.BUILDERS], [0, 1]),
    *itertools.product([*structured_cases.BUILDERS, *reported_cases.BUILDERS], [0]),
    # Long steps cross many jumps, and outputs that barely move are picked by their rounding.
    (awkward_cases.scalar_with_a_jump_at_the_point, 4),
    (structured_cases.float16_attention_sink_gradient_of_one_head_lost, 2),
    (structured_cases.float16_attention_sink_gradient_of_one_head_lost, 8),
    # Steps far shorter than the rounding to a narrower type are biased by it.
    (structured_cases.bfloat16_rms_norm_treats_the_norm_as_constant, 2),
    (structured_cases.bfloat16_rms_norm_treats_the_norm_as_constant, 11),
    # Away from the point, the function saturates, or ranks change and the gradient with them.
    (structured_cases.event_times_near_1e9_last_gradient_doubled, 1),
    (structured_cases.float16_top_k_indices_saved_as_float16, 3),
]


@pytest.mark.parametrize(
    ("build", "seed"), RUNS, ids=lambda value: getattr(value, "__name__", None)
)
def test_right_gradients_pass_and_wrong_ones_fail(build, seed):
    for case in gradient_cases.load(seed, [build]):
        before = [x.copy() for x in case.inputs]
        report = gradcheck(case.forward, case.inputs, case.backward, seed)
        assert report.verdict == ("pass" if case.correct else "fail"), f"{case.name}\n{report}"
        assert (report.witness is None) == case.correct
        for x, original in zip(case.inputs, before):
            np.testing.assert_array_equal(x, original)


@pytest.mark.parametrize(
    ("name", "shape", "seed"),
    [
        ("mean_absolute_error", (20, 20), 116),
        ("mean_absolute_error", (40, 50), 106),
        ("mean_absolute_error", (100, 100), 55),
        ("hinge", (40, 50), 147),
        ("weighted_relu", (100, 100), 138),
    ],
)
@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (1.02, "fail")])
def test_kinks_that_sum_to_a_smooth_looking_bias_are_no_fault(name, shape, seed, factor, verdict):
    case = kinked_losses.case(name, shape, seed, factor)
    assert gradcheck(case.forward, case.inputs, case.backward, seed).verdict == verdict
