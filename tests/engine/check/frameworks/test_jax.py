"""JAX functions and custom_vjp rules."""

import pytest

from paddle_netop.engine import gradcheck

pytestmark = pytest.mark.frameworks
jax = pytest.importorskip("jax")
jnp = jax.numpy


def normal(*shape, dtype="float32"):
    return jax.random.normal(jax.random.key(sum(shape)), shape, dtype)


def tanh(factor=1.0, shift=0.0):
    function = jax.custom_vjp(lambda x: jnp.tanh(x))
    function.defvjp(
        lambda x: (jnp.tanh(x) + shift, x),
        lambda x, dy: (factor * dy * (1 - jnp.tanh(x) ** 2),),
    )
    return function


@pytest.mark.parametrize("compiled", [lambda function: function, jax.jit])
def test_a_right_and_a_wrong_rule_in_float32(compiled):
    x = normal(200, 300)
    right, wrong = (gradcheck(compiled(tanh(factor)), [x]) for factor in (1, 1.01))
    assert (right.verdict, wrong.verdict) == ("pass", "fail")
    assert right.inputs[0].dtype == wrong.inputs[0].dtype == "float32"
    assert "in float64: pass" in str(right)
    assert not jax.config.jax_enable_x64


def test_a_rule_whose_forward_is_not_the_function():
    report = gradcheck(tanh(shift=0.1), [normal(9)])
    assert report.verdict == "fail"
    assert report.reason.startswith("differentiating it changes output 0")


def test_a_real_signature():
    def forward(params, x, key, ids, *, rate):
        keep = jax.random.bernoulli(key, 1 - rate, (3, 4))
        y = jnp.where(keep, x[ids] @ params["w"] + params["b"][0], 0)
        return {"y": y, "top": y.argmax(-1)}, "done"

    params = {"w": normal(5, 4), "b": [normal(4)], "unused": normal(2)}
    inputs = params, normal(6, 5), jax.random.key(0), jnp.array([0, 5, 0])
    report = gradcheck(forward, inputs, kwargs={"rate": 0.25})
    assert report, str(report)
    assert len(report.inputs) == 4
    assert "output 0['top'] (not differentiable)" in report.unchecked


def test_a_donated_argument_survives():
    x = normal(8)
    before = x.tolist()
    assert gradcheck(jax.jit(jnp.sin, donate_argnums=0), [x])
    assert x.tolist() == before


def test_bfloat16_with_a_reference():
    x = normal(64, 64, dtype="bfloat16")
    report = gradcheck(tanh(), [x], reference=jnp.tanh)
    assert report and report.inputs[0].dtype == "bfloat16", str(report)
    assert gradcheck(tanh(1.05), [x], reference=jnp.tanh).verdict == "fail"
