"""Each rule of the method has a case that goes wrong without it."""

import importlib
import math
import pkgutil
from functools import partial

import awkward_cases as awkward
import gradient_cases as hard
import numpy as np
import pytest
import reported_cases as reported
import rule_cases as own
import structured_cases as structured

from paddle_netop.engine import gradcheck
from paddle_netop.engine.check import numeric
from paddle_netop.engine.check.numeric.method import check_arrays
from paddle_netop.engine.check.numeric.rule import Rule
from paddle_netop.engine.check.options import Options
from paddle_netop.engine.check.precision import BFLOAT16

RULES = {
    name: value
    for module in pkgutil.iter_modules(numeric.__path__, f"{numeric.__name__}.")
    for name, value in vars(importlib.import_module(module.name)).items()
    if isinstance(value, Rule)
}


def built(is_wrong, build, seed=0):
    def check(**options):
        case = list(hard.load(seed, [build]))[is_wrong]
        return gradcheck(case.forward, case.inputs, case.backward, seed, contracts=False, **options)

    return check


right, wrong = partial(built, False), partial(built, True)


def rounded(pair, dtype, size, scale, seed, factor=1, joint=False):
    """A function that computes in half precision, with its gradient times `factor`."""

    def cast(x):
        is_half = dtype == "float16"
        return np.asarray(x).astype("e") if is_half else hard.bf16(np.atleast_1d(x).astype("f"))

    def check(**options):
        return check_arrays(
            lambda x: [cast(pair[0](cast(x)))],
            [cast(scale * np.random.default_rng(seed).normal(size=size))],
            lambda x, dy: [cast(factor * pair[1](cast(x), dy))],
            seed,
            Options(widen=False, **options),
            precision=BFLOAT16 if dtype == "bfloat16" else None,
            joint=joint,
        )

    return check


PASS, FAIL, INCONCLUSIVE = "pass", "fail", "inconclusive"
ATTENTION_SINK = structured.float16_attention_sink_gradient_of_one_head_lost
RMS_NORM = structured.bfloat16_rms_norm_treats_the_norm_as_constant
VERDICTS = {
    # The verdict with the rule, that without it, and the case.
    "averages_kinks": (PASS, FAIL, rounded(own.SORT, "bfloat16", 200, 5, 13)),
    "backward_rounding": (PASS, INCONCLUSIVE, right(awkward.gradient_rounded_to_bfloat16)),
    "balanced_dy": (FAIL, PASS, wrong(awkward.exponential_with_a_small_element_wrong)),
    "below_rounding": (PASS, INCONCLUSIVE, right(awkward.bias_that_softmax_cancels)),
    "cancellation": (FAIL, INCONCLUSIVE, rounded(own.SOFTMAX, "bfloat16", 5, 3, 6, 1.3)),
    "crosses_a_jump": (PASS, FAIL, rounded(own.RAMPS, "float16", 5, 3, 2)),
    "errors_of_one_sign": (INCONCLUSIVE, FAIL, rounded(own.RAMPS, "bfloat16", 200, 5, 0)),
    "hidden_rounding": (PASS, FAIL, right(awkward.bfloat16_branch_beside_a_wide_residual)),
    "is_drowned": (FAIL, PASS, wrong(own.flushed_tail_in_float16)),
    "is_due_to_step": (PASS, FAIL, right(awkward.scalar_with_a_jump_at_the_point, 4)),
    "is_negligible": (PASS, FAIL, right(awkward.backward_computes_in_float32)),
    "is_rough": (FAIL, PASS, wrong(awkward.relu_slope_of_two_at_zero)),
    "is_rough_in_backward": (FAIL, PASS, wrong(own.weight_near_one_rounded_or_forgotten)),
    "is_shared": (FAIL, PASS, wrong(own.huge_gradient_at_zero_rows)),
    "is_too_blunt": (FAIL, INCONCLUSIVE, wrong(own.small_slope_on_a_large_offset, 1)),
    "is_within_one_stair": (PASS, FAIL, right(RMS_NORM, 11)),
    "kink_fault": (FAIL, PASS, wrong(awkward.relu_slope_of_two_at_zero)),
    "kinks_meet": (PASS, FAIL, right(awkward.composed_kinks_on_zero_rows)),
    "left_of_larger_terms": (PASS, FAIL, right(awkward.cross_entropy_that_rounds_to_zero)),
    "may_be_a_rounded_slope": (INCONCLUSIVE, PASS, right(own.fine_stairs)),
    "may_be_a_special_value": (FAIL, PASS, wrong(hard.softplus_is_zero_at_zero)),
    "may_be_another_inputs_rounding": (PASS, FAIL, right(own.weight_rounded_in_backward)),
    "may_hide_an_error": (FAIL, PASS, wrong(own.flushed_tail_in_float16)),
    "needs_patterns": (FAIL, PASS, wrong(reported.sinc_cancels_near_zero)),
    "needs_patterns_jointly": (
        FAIL,
        PASS,
        rounded(own.SOFT_SIGN, "float16", 999, 0.1, 0, 1.01, True),
    ),
    "needs_patterns_nearby": (FAIL, INCONCLUSIVE, rounded(own.SAWTEETH, "float16", 64, 1, 1, 1.3)),
    "non_finite_fault": (FAIL, PASS, wrong(hard.product_divides_by_zero)),
    "only_at_long_steps": (INCONCLUSIVE, FAIL, right(own.fine_stairs)),
    "others_sit_on_a_jump": (FAIL, PASS, wrong(own.label_on_a_jump)),
    "parts_a_tie": (PASS, FAIL, right(own.sort_of_ties)),
    "past_backward_rounding": (PASS, FAIL, right(own.weight_rounded_in_backward)),
    "room_for_rounding": (PASS, INCONCLUSIVE, right(awkward.gradient_rounded_to_bfloat16)),
    "second_opinion": (PASS, FAIL, right(awkward.bfloat16_branch_beside_a_wide_residual)),
    "selection_bias": (PASS, FAIL, right(ATTENTION_SINK, 8)),
    "shift": (FAIL, PASS, wrong(reported.sinc_cancels_near_zero)),
    "slope_differs": (FAIL, INCONCLUSIVE, rounded(own.RAMPS, "bfloat16", 200, 5, 6, 1.3)),
    "smaller_nearby": (FAIL, PASS, wrong(own.huge_gradient_at_zero_rows)),
    "smooth_by_luck": (PASS, INCONCLUSIVE, right(hard.floor_is_flat)),
    "spread_thin": (FAIL, PASS, wrong(own.flushed_tail_in_float16)),
    "staircase": (PASS, INCONCLUSIVE, rounded(own.SOFT_SIGN, "float16", 5, 3, 1)),
    "stretch": (FAIL, PASS, wrong(own.projection_dropped_in_float16)),
    "tied": (FAIL, PASS, wrong(own.tied_inputs_each_get_all)),
    "underflow": (PASS, FAIL, right(own.gradient_underflows_in_float16)),
    "usual_in_effect": (FAIL, PASS, wrong(own.times_of_a_huge_scale)),
}
RESOLUTIONS = {
    "another_step_may_do_better": right(hard.fast_oscillation),
    "beyond_tiny_values": right(awkward.tiny_inputs_to_a_sigmoid),
    "has_a_clear_slope": right(hard.batch_norm_of_two_float32),
    "has_few_elements": right(own.few_elements_on_an_offset),
    "is_too_rough_for_rounding": right(awkward.small_fast_ripple),
    "relative": right(hard.prelu_just_off_the_kink),
    "sharply_curved": right(hard.sort_of_close_values),
}
COSTS = {
    "as_good_as_before": right(hard.float16_silu_ten_percent_high),
    "at_an_extremum": right(awkward.squared_error_at_its_minimum),
    "flat_at_both_ends": right(awkward.bias_that_softmax_cancels),
    "input_rounding": right(reported.digamma_reflection_lost),
    "is_merely_too_long": wrong(reported.digamma_reflection_lost),
    "is_plainly_flat": right(hard.floor_is_flat),
    "is_same_code": right(reported.parallel_norm_row_scale_missing),
    "is_same_kink": right(awkward.composed_kinks_on_zero_rows),
    "is_sharp": right(awkward.sawtooth),
    "last_good_step": right(hard.float32_inside_float64_outside),
    "lies_in_the_other_half": wrong(own.one_wrong_element),
    "nothing_moves": right(awkward.float32_inside_a_scalar_loss),
    "other_cuts": wrong(hard.tied_maxima_each_get_all_of_dy),
    "stationary_at_both_ends": right(awkward.squared_error_at_its_minimum),
}


@pytest.fixture
def switch_off(monkeypatch):
    return lambda name: monkeypatch.setattr(RULES[name], "apply", lambda *_: False)


def test_each_rule_has_a_case():
    assert sorted(RULES) == sorted([*VERDICTS, *RESOLUTIONS, *COSTS])


@pytest.mark.slow
@pytest.mark.parametrize("name", VERDICTS)
def test_the_verdict_is_worse_without(name, switch_off):
    with_it, without_it, check = VERDICTS[name]
    assert check().verdict == with_it
    switch_off(name)
    assert check().verdict == without_it


@pytest.mark.slow
@pytest.mark.parametrize("name", RESOLUTIONS)
def test_the_resolution_is_coarser_without(name, switch_off):
    def norm():
        rows = RESOLUTIONS[name]().inputs
        return max(row.resolution.norm if row.resolution else math.inf for row in rows)

    with_it = norm()
    switch_off(name)
    assert norm() > 2 * with_it


@pytest.mark.slow
@pytest.mark.parametrize("name", COSTS)
def test_it_takes_more_calls_without(name, switch_off):
    calls = COSTS[name]().forward_calls
    switch_off(name)
    assert COSTS[name](max_calls=2 * calls).forward_calls > 1.1 * calls
