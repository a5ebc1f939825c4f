"""Forward mode, second derivatives, `vmap` and complex numbers, in each framework."""

import numpy as np
import pytest
from support import custom

from paddle_netop.engine import InputError, gradcheck

pytestmark = pytest.mark.frameworks
torch, jax, paddle = map(pytest.importorskip, ["torch", "jax", "paddle"])
jnp = jax.numpy
MODES = "reverse", "forward", "second", "batched"


def normal(*shape, dtype="float64"):
    parts = np.random.default_rng(0).normal(size=(2, *shape))
    return (parts[0] + 1j * parts[1] if "complex" in dtype else parts[0]).astype(dtype)


def tensor(*shape, dtype="float64"):
    return torch.from_numpy(normal(*shape, dtype=dtype))


def sine(wrong_in=None):
    """With a 2% slip that only one mode meets."""
    slip = {mode: 1.02 if mode == wrong_in else 1 for mode in MODES}

    def backward(_, x, dy):
        cosine = x.cos()
        return dy * (slip["second"] * cosine + (slip["reverse"] - slip["second"]) * cosine.detach())

    def jvp(x, dx):
        return slip["forward"] * dx * x.cos()

    def vmap(_, axes, x):
        y = x.sin()
        return slip["batched"] * y + (1 - slip["batched"]) * y.detach(), axes[0]

    return custom(torch.sin, backward, jvp, vmap)


@pytest.mark.parametrize("shape", [(3, 4), (30, 40)])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("mode", MODES)
def test_each_mode_alone_sees_its_own_fault(mode, dtype, shape):
    x = tensor(*shape, dtype=dtype)
    report = gradcheck(sine(), [x], modes=[mode])
    assert report and {row.mode for row in report.inputs} == {mode}
    assert gradcheck(sine(mode), [x], modes=[mode]).verdict == "fail"


@pytest.mark.parametrize(
    ("mode", "derivative"),
    [("forward", "forward-mode"), ("second", "second derivative"), ("batched", "batched")],
)
def test_the_first_line_says_which_derivative_is_wrong(mode, derivative):
    assert gradcheck(sine(mode), [tensor(5)])
    report = gradcheck(sine(mode), [tensor(5)], modes="all")
    assert {row.mode for row in report.inputs if row.verdict == "fail"} == {mode}
    assert derivative in str(report).splitlines()[0]


@pytest.mark.parametrize("element", [0, 777, 1999])
def test_forward_mode_finds_one_element_that_is_five_times_its_norm_off(element):
    x = tensor(2000)
    stated = gradcheck(sine(), [x], modes="forward").inputs[0].resolution.norm
    error = torch.zeros_like(x)
    error[element] = 5 * stated * x.cos().norm()
    wrong = custom(torch.sin, None, lambda x, dx: dx * (x.cos() + error))
    assert stated < 1e-3 and gradcheck(wrong, [x], modes="forward").witness.index == (element,)


def test_a_jvp_that_drops_a_term_when_both_inputs_move():
    def jvp(a, b, da, db):
        return da * b if da.any() else a * db

    report = gradcheck(custom(torch.mul, None, jvp), [tensor(3), tensor(3) + 1], modes="forward")
    assert report.cause.startswith("linear tangents")


def test_a_modules_parameters_get_tangents_and_second_derivatives():
    layer = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.Tanh()).double()
    report = gradcheck(layer, [tensor(4, 3)], modes="all")
    assert report and {row.mode for row in report.inputs if row.name == "0.weight"} == set(MODES)


ONLY_REVERSE = custom(
    torch.sin, torch.autograd.function.once_differentiable(lambda _, x, dy: dy * x.cos())
)


@pytest.mark.parametrize(
    ("function", "x", "backward", "mode", "message"),
    [
        (ONLY_REVERSE, tensor(3), None, "forward", "forward mode cannot be checked: .*jvp"),
        (ONLY_REVERSE, tensor(3), None, "second", "once_differentiable"),
        (np.sin, normal(3), lambda x, dy: dy * np.cos(x), "second", "explicit backward"),
        (paddle.sin, paddle.to_tensor(normal(3)), None, "forward", "Paddle has no such"),
    ],
)
def test_a_mode_that_is_lacking_is_refused_or_listed(function, x, backward, mode, message):
    with pytest.raises(InputError, match=message):
        gradcheck(function, [x], backward, modes=[mode])
    report = gradcheck(function, [x], backward, modes="all")
    assert report and any(what.startswith(mode) for what in report.unchecked)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"modes": ["forwards"]}, "did you mean 'forward'"),
        ({"modes": []}, "at least one"),
        ({"waive": ["repeat backward"]}, "did you mean 'repeated backward'"),
    ],
)
def test_unknown_names_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        gradcheck(torch.sin, [tensor(3)], **options)


def jax_sine(slope=jnp.cos):
    function = jax.custom_jvp(jnp.sin)
    function.defjvps(lambda dx, _, x: dx * slope(x))
    return function


def test_jax_in_every_mode():
    x = jnp.asarray(normal(6, 7, dtype="float32"))
    assert {row.mode for row in gradcheck(jax_sine(), [x], modes="all").inputs} == set(MODES)
    report = gradcheck(jax_sine(lambda x: jnp.cos(jax.lax.stop_gradient(x))), [x], modes="all")
    assert {row.mode for row in report.inputs if row.verdict == "fail"} == {"second"}
    assert gradcheck(jax_sine(jnp.sin), [x], modes="forward").verdict == "fail"


def test_paddle_second_derivatives():
    x = paddle.to_tensor(normal(5))
    assert gradcheck(paddle.tanh, [x], modes="second")
    assert gradcheck(lambda x: x * x.detach() * x, [x], modes="second").verdict == "fail"


@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
def test_pytorch_wants_the_conjugate(dtype):
    z = tensor(4, 5, dtype=dtype)
    assert gradcheck(torch.fft.fft, [z], modes="all")
    assert gradcheck(custom(torch.exp, lambda _, z, dy: dy * z.exp().conj()), [z])
    assert "conjugate" in gradcheck(custom(torch.exp, lambda _, z, dy: dy * z.exp()), [z]).cause


@pytest.mark.parametrize("conjugates", [False, True])
def test_jax_does_not(conjugates):
    function = jax.custom_vjp(jnp.exp)
    function.defvjp(
        lambda z: (jnp.exp(z), jnp.exp(z)), lambda y, dy: (dy * (y.conj() if conjugates else y),)
    )
    z = jnp.asarray(normal(4, 5, dtype="complex64"))
    assert gradcheck(function, [z]).verdict == ("fail" if conjugates else "pass")
    assert gradcheck(jnp.abs, [z], modes="all")


def test_paddle_complex():
    assert gradcheck(lambda z: z * z, [paddle.to_tensor(normal(4, dtype="complex128"))])


def test_the_second_derivative_of_saturated_attention_does_not_fail():
    def attention(q, k, v):
        return (60 * q @ k.T).softmax(-1) @ v

    torch.manual_seed(1)
    inputs = list(3 * torch.randn(3, 3, 2, dtype=torch.float64))
    assert gradcheck(attention, inputs, modes="second").verdict != "fail"
