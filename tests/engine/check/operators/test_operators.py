"""Registered operators: their samples, other sizes, and sweeps."""

import numpy as np
import pytest

from paddle_netop.engine.check.operators.cases import check_case, sample_cases
from paddle_netop.engine.check.operators.draws import check_drawn, drawn_cases
from paddle_netop.engine.check.operators.fitting import requested_cases
from paddle_netop.engine.check.operators.operator import Plan
from paddle_netop.engine.runtime.runner import Settings
from paddle_netop.kernels import InputError, Sample, operator, registry, uniform

NAMES = [name for name, declared in registry.registered().items() if name == declared.type]


@pytest.mark.parametrize("name", NAMES)
def test_every_operator_passes_on_all_its_samples_with_every_kernel(name):
    declared = registry.find(name)
    checks = [c for case in sample_cases(declared) for c in check_case(case, Plan(variants=True))]
    assert [check for check in checks if check.verdict not in ("pass", "skipped")] == []
    if getattr(declared, "grad", True):
        assert any(check.verdict == "pass" for check in checks)


@pytest.mark.parametrize("name", NAMES)
def test_no_drawn_case_of_any_operator_fails(name):
    steps = list(check_drawn(sample_cases(registry.find(name)), 2, Plan()))
    assert len(steps) == 2
    assert [check for checks in steps for check in checks if check.failed] == []


@pytest.mark.parametrize(
    ("name", "shapes", "attrs", "expected"),
    [
        ("prelu", {"X": (64, 128)}, {"mode": "channel"}, [(64, 128), (128,)]),
        ("prelu", {"X": (7, 9)}, {"mode": "element"}, [(7, 9), (9,)]),
        ("prelu", {"X": (2, 6, 7, 8)}, {"mode": "element"}, [(2, 6, 7, 8), (6, 7, 8)]),
        ("add_two", {"X": (2, 9, 11)}, {}, [(2, 9, 11), (2, 9, 11)]),
        ("mul", {"X": (7, 11, 13)}, {}, [(7, 11, 13), (143, 5)]),
        ("softmax_with_cross_entropy", {"X": (50, 2)}, {}, [(50, 2), (50,)]),
        ("conv2d", {"X": (1, 3, 20, 20)}, {}, [(1, 3, 20, 20), (5, 3, 3, 3), (5,)]),
        ("batch_norm", {"X": (9, 11)}, {}, [(9, 11), *[(11,)] * 4]),
        ("fc", {"X": (9, 11)}, {}, [(9, 11), (11, 5), (5,)]),
        (
            "context_projection",
            {"X": (40, 6)},
            {"context_start": -7, "context_length": 20},
            [(40, 6), (19, 6)],
        ),
    ],
)
def test_the_other_inputs_are_sized_to_suit(name, shapes, attrs, expected):
    cases = requested_cases(registry.find(name), shapes, attrs)
    assert cases[0].shapes == expected
    assert all(check.verdict == "pass" for case in cases for check in check_case(case, Plan()))


def test_a_kernel_for_large_tensors_is_reached_by_shape():
    case = requested_cases(registry.find("mul"), {"X": (256, 256), "Y": (256, 256)}, {})[0]
    [check] = check_case(case, Plan(variants=True))
    assert (check.fast, check.verdict) == (True, "pass")
    assert "same as plain" in [contract.name for contract in check.contracts]


def test_filters_suit_the_groups():
    for case in requested_cases(registry.find("conv2d"), {"X": (1, 21, 9, 9)}, {"groups": 7}):
        count, depth = case.shapes[1][:2]
        assert (count % 7, depth) == (0, 3)


def test_labels_range_over_the_new_classes_and_a_domain_stays():
    case = requested_cases(registry.find("onehot_cross_entropy"), {"X": (30, 90)}, {})[0]
    assert [variable.range for variable in case.variables] == [(0.01, 1), (0, 90)]


def test_attributes_that_are_sizes_follow_unless_they_are_given():
    split = registry.find("split")
    assert sum(requested_cases(split, {"X": (40, 3)}, {})[0].attrs["sections"]) == 40
    with pytest.raises(InputError, match="sections add up to 3"):
        requested_cases(split, {"X": (40, 9)}, {"sections": [1, 2]})


def test_draws_vary_shapes_attributes_and_values_and_repeat_with_the_seed():
    samples = sample_cases(registry.find("pool2d"))
    cases, again = (list(drawn_cases(samples, 30, 5)) for _ in range(2))
    assert [case.shapes for case in cases] == [case.shapes for case in again]
    assert len({case.shapes[0] for case in cases}) > 25
    assert len({str(case.attrs) for case in cases}) > 2 * len(samples)
    values = [case.variables[0].value for case in cases]
    assert any(abs(value).max() > 20 for value in values)
    assert any(not row.any() for value in values for row in value)


def test_draws_stay_within_a_domain():
    @operator(samples=[Sample(uniform((3, 4), 2, 3))])
    def bounded(x):
        return x

    for case in drawn_cases(sample_cases(bounded), 20, 0):
        assert 2 <= case.variables[0].value.min() <= case.variables[0].value.max() < 3


def test_a_sweep_finds_a_fault_that_the_samples_miss_and_shrinks_it():
    @operator(samples=[Sample((3, 4))])
    def doubled(x):
        return 2 * x

    @doubled.backward
    def in_blocks_of_eight(x, dy):
        dx = 2 * dy
        dx[:, 8:] = 0
        return dx

    samples = sample_cases(doubled)
    assert check_case(samples[0], Plan())[0].verdict == "pass"
    *_, [check] = check_drawn(samples, 30, Plan())
    assert check.failed
    assert check.report.inputs[0].shape in ((1, 9), (2, 9))
    assert check.notes[0].startswith("shrunk from")


@pytest.fixture
def wrong_when_fast():
    @operator(samples=[Sample((3, 4))])
    def tripled(x):
        return 3 * x

    tripled.backward(lambda x, dy: 3 * dy)
    tripled.fast_backward("cpu")(lambda x, dy: 3.5 * dy)
    return tripled


@pytest.mark.parametrize(
    ("shape", "kernels", "verdict"),
    [
        ((3, 4), "auto", "pass"),
        ((3, 4), "fast", "fail"),
        ((300, 400), "auto", "fail"),
        ((300, 400), "plain", "pass"),
    ],
)
def test_a_check_uses_the_kernel_that_a_run_would(wrong_when_fast, shape, kernels, verdict):
    [case] = requested_cases(wrong_when_fast, {"X": shape}, {})
    [check] = check_case(case, Plan(Settings(kernels=kernels)))
    assert (check.verdict, check.fast) == (verdict, verdict == "fail")


def test_variants_are_each_checked_if_they_apply(wrong_when_fast):
    wrong_when_fast.fast_backward("cpu")(lambda x, dy: dy + dy + dy)
    wrong_when_fast.fast_backward("cpu", when=lambda x, dy: x.ndim == 3)(lambda x, dy: None)
    checks = check_case(sample_cases(wrong_when_fast)[0], Plan(variants=True))
    assert [(c.fast, c.verdict) for c in checks] == [
        (False, "pass"),
        (True, "pass"),
        (True, "fail"),
    ]


@pytest.mark.parametrize(
    ("gradient", "reason"),
    [
        (lambda dy: None, "the kernel returned nothing for Y@GRAD"),
        (lambda dy: dy.T, "the kernel returned [4, 3] for Y@GRAD, not [3, 4]"),
    ],
)
def test_a_missing_or_misshapen_gradient_is_a_failure_of_its_own(gradient, reason):
    @operator(["X", "Y"])
    def plus(x, y):
        return x + y

    plus.backward(lambda x, y, dy: (dy, gradient(dy)))
    [check] = check_case(sample_cases(plus)[0], Plan())
    assert check.failed
    assert [(row.name, row.reason) for row in check.report.inputs] == [("Y", reason)]


@pytest.mark.parametrize(
    ("dtype", "expected"), [(None, {"float64"}), ("float32", {"float32", "float64"})]
)
def test_kernels_run_in_float64_unless_told_otherwise(dtype, expected):
    seen = set()

    @operator()
    def sine(x):
        seen.add(x.dtype.name)
        return np.sin(x)

    sine.backward(lambda x, dy: dy * np.cos(x))
    [check] = check_case(sample_cases(sine)[0], Plan(Settings(dtype=dtype)))
    assert (check.verdict, seen) == ("pass", expected)
