"""Operators whose formula is right, but which each break one contract."""

import numpy as np
import pytest

from paddle_netop.engine.check.closeness import first_change
from paddle_netop.engine.check.operators.cases import check_case, sample_cases
from paddle_netop.engine.check.operators.operator import Plan
from paddle_netop.kernels import Slot, operator


def product(x, y):
    return x * y


def product_grad(x, y, dout):
    return dout * y, dout * x


def broken(forward=product, backward=product_grad, fast=None, outputs=("Out",), **options):
    declared = operator(["X", "Y"], outputs, type="product", **options)(forward)
    declared.backward(backward)
    if fast:
        declared.fast("cpu")(fast)
    checks = check_case(sample_cases(declared)[0], Plan(variants=True))
    assert checks[-1].failed == bool(checks[-1].broken)
    return [f"{contract.name}: {contract.problem}" for contract in checks[-1].broken]


def test_a_sound_operator_breaks_none():
    assert broken() == []


def test_forward_must_leave_its_inputs():
    [problem] = broken(lambda x, y: np.multiply(x, y, out=y))
    assert problem.startswith("inputs unchanged: forward overwrites Y,")


def test_backward_must_leave_dy():
    problem, *_ = broken(backward=lambda x, y, d: (d * y, np.multiply(d, x, out=d)))
    assert problem.startswith("inputs unchanged: backward overwrites Out@GRAD,")


def test_backward_must_leave_the_output():
    [problem] = broken(
        backward=lambda x, y, out, d: (d * y, np.multiply(d, x, out=out)),
        outputs=[Slot("Out", grad_needs="value")],
    )
    assert problem.startswith("inputs unchanged: backward overwrites Out,")


def test_backward_must_not_keep_a_total():
    total = np.zeros((3, 4))
    problem, *_ = broken(backward=lambda x, y, d: (d * y, np.add(total, d * x, out=total)))
    assert problem.startswith("repeated backward: a second call changes Y@GRAD at [0, 0]")


@pytest.mark.parametrize(
    ("misread", "layout"),
    [
        (lambda d: np.lib.stride_tricks.as_strided(d, strides=(32, 8)), "strided"),
        (lambda d: d.ravel("K").reshape(d.shape), "transposed"),
        (lambda d: d * all(d.strides), "broadcast"),
    ],
)
def test_backward_must_respect_the_strides_of_dy(misread, layout):
    [problem] = broken(backward=lambda x, y, d: product_grad(x, y, misread(d)))
    assert problem.startswith(f"dy layout: a {layout} dy changes X@GRAD")


def test_one_gradient_must_not_lean_on_another():
    def leaning(x, y, dout, *, wanted):
        dx = dout * y if wanted[0] else 0 * x
        return dx, dx * x / y

    [problem] = broken(backward=leaning)
    assert problem.startswith("wanted subsets: asking only for Y@GRAD changes Y@GRAD")


def test_one_gradient_must_come_without_another():
    def nested(x, y, dout, *, wanted):
        return product_grad(x, y, dout) if wanted[0] else (None, None)

    [problem] = broken(backward=nested)
    assert problem.startswith("wanted subsets:")
    assert problem.endswith("the kernel returned nothing for Y@GRAD")


def test_a_kernel_must_not_add_to_its_buffer():
    def adding(x, y, dout, *, out):
        for buffer, gradient in zip(out, product_grad(x, y, dout)):
            if buffer is not None:
                buffer += gradient

    [problem] = broken(backward=adding)
    assert problem.startswith("output buffers: what `out` held before changes X@GRAD")


def test_a_promise_to_overwrite_must_be_safe():
    def y_first(x, y, *, out):
        out[...] = y
        out *= x

    assert broken(y_first, overwrites="Y") == []
    [problem] = broken(y_first, overwrites="X", replace=True)
    assert problem.startswith("overwrites: writing over X changes Out")


def test_a_fast_kernel_must_give_what_the_plain_one_does():
    [problem] = broken(fast=lambda x, y: x * y + 1)
    assert problem.startswith("same as plain: the fast forward kernel changes Out at [0, 0]")


def test_results_may_differ_by_rounding_but_by_nothing_else():
    def differs(value, expected):
        return first_change([np.array([1.0, value])], [np.array([1.0, expected])], ["y"])

    assert not differs(1e-17, -2e-17)
    assert not differs(np.nan, np.nan)
    assert not differs(np.inf, np.inf)
    assert differs(1e-6, 0) == "y at [1] from 0 to 1e-06"
    assert differs(np.nan, 0)
    assert differs(0, np.inf)
