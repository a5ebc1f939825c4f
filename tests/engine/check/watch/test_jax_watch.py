"""`watch()` on JAX."""

import numpy as np
import pytest

from paddle_netop.engine import watch

pytestmark = pytest.mark.frameworks
jax = pytest.importorskip("jax")
jnp = jax.numpy


def verdicts(report):
    return {check.type: check.verdict for check in report.checks}


def scanned(f):
    return lambda x: jax.lax.scan(lambda total, row: (total + f(row), None), 0.0, x)[0]


TRANSFORMS = {
    "eager": jax.grad,
    "jit inside": lambda f: jax.grad(jax.jit(f)),
    "vmap": lambda f: jax.jit(jax.vmap(jax.grad(f))),
    "remat": lambda f: jax.jit(jax.grad(jax.checkpoint(scanned(f)))),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_jax_transforms_that_were_traced_before(transform):
    wrong = jax.custom_jvp(jnp.sin)
    wrong.defjvps(lambda dx, _, x: 1.01 * dx * jnp.cos(x))
    step = TRANSFORMS[transform](lambda x: jax.nn.softplus(wrong(x)).sum())
    expected = step(x := jnp.linspace(0, 1, 6).reshape(2, 3))
    with watch() as report:
        np.testing.assert_allclose(step(x), expected, rtol=1e-6)
    assert verdicts(report) == {"sin": "fail"} and "test_jax_watch.py" in report.checks[0].place


def test_a_custom_gradient_gets_only_the_gradients_that_are_asked_of_it():
    @jax.custom_gradient
    def masked(x, mask):
        return x * mask, lambda dy: (dy * mask, 0 * mask)

    with watch() as report:
        jax.jit(jax.grad(lambda x, mask: masked(x, mask).sum()))(jnp.arange(3.0), jnp.ones(3))
    assert verdicts(report) == {"masked": "pass"}


def with_statistic(kind):
    """Its second output moves with x, and its rule ignores that."""
    function = kind(lambda x: (2 * x, jnp.exp(x)))
    if kind is jax.custom_jvp:
        function.defjvp(lambda xs, ds: (function(*xs), (2 * ds[0], jnp.zeros_like(xs[0]))))
    else:
        function.defvjp(lambda x: (function(x), None), lambda _, dys: (2 * dys[0],))
    return function


@pytest.mark.parametrize("kind", [jax.custom_jvp, jax.custom_vjp])
@pytest.mark.parametrize(
    ("loss", "verdict"),
    [
        (lambda f, x: jax.jit(f)(x)[0], "pass"),
        (lambda f, x: jnp.add(*jax.jit(f)(x)), "fail"),
        (lambda f, x: f(x)[1], "fail"),
    ],
    ids=["unused", "used", "used alone"],
)
def test_an_ignored_dy_is_a_fault_only_if_the_script_gives_one(kind, loss, verdict):
    with watch() as report:
        jax.grad(lambda x: loss(with_statistic(kind), x).sum())(jnp.arange(3.0))
    assert report.verdict == verdict
    assert ("gives output 1 no dy" in str(report)) == (verdict == "pass")


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_a_call_behind_stop_gradient_is_left_out(transform):
    rough = jax.custom_vjp(lambda x: 2 * x)
    rough.defvjp(lambda x: (2 * x, None), lambda _, dy: (dy,))
    with watch() as report:
        transform(jax.grad(lambda x: (x * jax.lax.stop_gradient(rough(x))).sum()))(jnp.arange(3.0))
    assert set(verdicts(report).values()) <= {"skipped"}


def test_forward_mode_is_a_use():
    wrong = jax.custom_jvp(lambda x: 2 * x)
    wrong.defjvp(lambda xs, ds: (2 * xs[0], ds[0]))
    with watch() as report:
        jax.grad(jnp.sin)(1.0)
        jax.jit(jax.jacfwd(wrong))(jnp.arange(3.0))
    assert report.verdict == "fail"


def test_a_program_that_is_compiled_ahead_is_seen():
    wrong = jax.custom_jvp(lambda x: 2 * x)
    wrong.defjvp(lambda xs, ds: (2 * xs[0], ds[0]))
    with watch() as report:
        jax.jit(jax.grad(wrong)).lower(0.5).compile()(0.5)
    assert report.verdict == "fail"


@pytest.mark.parametrize("is_differentiated", [True, False])
def test_a_primitive_with_its_own_rule_has_a_row(is_differentiated):
    from jax.extend.core import Primitive
    from jax.interpreters import ad

    (twice := Primitive("twice")).def_impl(lambda x: 2 * x)
    twice.def_abstract_eval(lambda x: x)
    ad.defjvp(twice, lambda dx, x: dx)
    with watch() as report:
        jax.grad(lambda x: x * twice.bind(x if is_differentiated else jnp.ones(())))(1.0)
    assert verdicts(report) == ({"twice": "inconclusive"} if is_differentiated else {})


class Decorated:
    def __init__(self, function):
        self.function = function

    def __call__(self, x):
        wrapper = jax.custom_jvp(lambda x: self.function(x))
        wrapper.defjvp(lambda xs, ds: (wrapper(*xs), 2 * ds[0]))
        return wrapper(x)


def test_functions_behind_one_decorator_have_their_authors_names():
    def double(x):
        return 2 * x

    def triple(x):
        return 3 * x

    with watch() as report:
        jax.grad(lambda x: Decorated(double)(Decorated(triple)(x)))(0.5)
    assert verdicts(report) == {"triple": "fail", "double": "pass"}
