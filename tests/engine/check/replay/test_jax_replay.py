"""Formula and rounding, told apart by evaluating a jaxpr in float64."""

import numpy as np
import pytest

from paddle_netop.engine import gradcheck

pytestmark = pytest.mark.frameworks
jax = pytest.importorskip("jax")
jnp = jax.numpy


def half(*shape):
    return jax.random.normal(jax.random.key(len(shape)), shape).astype(jnp.bfloat16)


def custom(forward, backward):
    function = jax.custom_vjp(forward)
    function.defvjp(lambda *xs: (forward(*xs), xs), lambda xs, dy: backward(*xs, dy))
    return function


@pytest.mark.parametrize("slip", [1, 1.0002])
def test_a_mistake_far_below_the_types_rounding(slip):
    def backward(x, dy):
        return ((slip * dy.astype(jnp.float32) * jnp.cos(x)).astype(x.dtype),)

    (row,) = gradcheck(jax.jit(custom(jnp.sin, backward)), [half(30, 20)]).inputs
    assert row.verdict == ("pass" if slip == 1 else "fail") and 1e-3 < row.rounding < 1e-2
    assert row.resolution.formula < 1e-5 if slip == 1 else "formula is at fault" in row.reason


def test_loops_branches_draws_and_indices():
    def function(x, key):
        def step(carry, row):
            carry = jax.lax.cond(row[0] > 0, jnp.sin, jnp.cos, carry + row)
            return carry, carry * jax.random.normal(key, row.shape, row.dtype)

        rows = jax.lax.scan(jax.checkpoint(step), x[0], x)[1]
        return jax.nn.softmax(rows.at[1].add(x[2]) @ x.T)

    (row,) = gradcheck(jax.jit(function), [half(5, 8), jax.random.key(1)]).inputs
    assert row.verdict == "pass" and row.resolution.formula < 1e-5


@pytest.mark.parametrize(("thrice", "verdict"), [(3 * 0.044715, "pass"), (3.1 * 0.044715, "fail")])
def test_constants_that_were_rounded_apart_are_no_mistake(thrice, verdict):
    cubic = custom(lambda x: 0.044715 * x**3, lambda x, dy: (dy * thrice * x * x,))
    assert gradcheck(cubic, [half(99)]).verdict == verdict


def test_a_narrow_accumulator_is_a_warning_that_names_its_line():
    def backward(x, b, dy):
        return dy, jax.lax.scan(lambda total, row: (total + row, None), 0 * b, dy)[0]

    report = gradcheck(custom(jnp.add, backward), [half(300, 16), half(16)])
    (warning,) = (contract.problem for contract in report.contracts if contract.is_warning)
    assert report and f"test_jax_replay.py:{backward.__code__.co_firstlineno + 1} " in warning


def test_a_callback_is_never_handed_float64():
    seen = set()

    def sine(x):
        seen.add(x.dtype)
        return np.sin(x)

    function = custom(lambda x: jax.pure_callback(sine, x, x), lambda x, dy: (dy * jnp.cos(x),))
    report = gradcheck(function, [jnp.linspace(0, 1, 9)])
    assert report and seen == {np.dtype("float32")} and "pure_callback" in report.unreplayed
