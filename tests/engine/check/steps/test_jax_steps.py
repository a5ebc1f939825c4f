"""Whole steps in JAX: is the gradient the derivative of the loss?"""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from paddle_netop.engine.check.steps.declarations import Declarations
from paddle_netop.engine.check.steps.ledger import Ledger
from paddle_netop.engine.check.watch.recorder import Recorder
from paddle_netop.engine.check.watch.session import recording

pytestmark = pytest.mark.frameworks
jax = pytest.importorskip("jax")
jnp, stop = jax.numpy, jax.lax.stop_gradient
X = np.linspace(0.2, 1.3, 6, dtype=np.float32)


def watched(script, **settings):
    ledger = Ledger(**{"memory": 1e9, **settings})
    with recording(Recorder(ledger=ledger)):
        script()
    for check in ledger.pending:
        check()
    return ledger


def judged(loss, x=X, transform=jax.jit, **settings):
    (judgement,) = watched(lambda: transform(jax.grad(loss))(x), **settings).judgements
    return judgement


def eagerly(function):
    return function


def names(definitions):
    return {definition.name for definition in definitions}


def with_slope(forward, slope):
    function = jax.custom_vjp(forward)
    function.defvjp(lambda x: (function(x), x), lambda x, dy: (dy * slope(x),))
    return function


def sine(factor=1.0):
    return with_slope(jnp.sin, lambda x: factor * jnp.cos(x))


def spike():
    return with_slope(lambda x: (x > 0.5).astype(x.dtype), lambda x: 1 / (1 + x**2))


def scanned(f):
    return lambda x: jax.lax.scan(lambda total, row: (total + f(row), None), 0.0, x)[0]


@pytest.mark.parametrize(
    ("inside", "outside"),
    [(eagerly, eagerly), (jax.jit, eagerly), (lambda f: jax.checkpoint(scanned(f)), jax.jit)],
    ids=["eager", "jit inside", "remat of scan"],
)
@pytest.mark.parametrize("factor", [1.0, 1.001])
def test_a_rule_under_transforms(inside, outside, factor):
    f = inside(lambda x: jax.nn.softplus(sine(factor)(x)).sum())
    judgement = judged(f, transform=outside)
    (row,) = judgement.report.inputs
    assert names(judgement.covered) == {"sin"} and row.rounding < 1e-6
    if factor == 1:
        assert judgement.report and row.resolution.norm < 1e-4
    else:
        assert judgement.report.verdict == "fail" and judgement.blame.function == "sin"
        assert "1.001 times" in row.diagnosis.mistake


def test_a_failure_names_the_rule_its_module_and_the_parameters_behind_it():
    exp = with_slope(jnp.exp, jnp.exp)

    def loss(params):
        with jax.named_scope("encoder"):
            hidden = sine(2.0)(exp(params["encoder"]["w"]))
        return (exp(hidden) * params["head"]).sum()

    judgement = judged(loss, {"encoder": {"w": X}, "head": X})
    verdicts = {row.name: row.verdict for row in judgement.report.inputs}
    assert verdicts == {"encoder.w": "fail", "head": "pass"}
    assert (judgement.blame.function, judgement.blame.module) == ("sin", "encoder")
    assert judgement.report.reason == "the gradient of encoder.w is up to 50% off"


def test_rules_that_are_right_only_together():
    double, half = (with_slope(lambda x: x, lambda _, k=k: k) for k in (2.0, 0.5))
    assert judged(lambda x: (double(half(x)) ** 2).sum()).report


def test_an_accepted_error():
    assert judged(lambda x: sine(1.01)(x).sum(), accept=0.02).report


def test_a_nan_fails_without_any_custom_function():
    judgement = judged(lambda x: jnp.where(x > 0.5, jnp.sqrt(x - 0.5), 0).sum())
    assert judgement.report.verdict == "fail" and "test_jax_steps.py" in judgement.blame.place


def test_a_kink_is_no_fault():
    judgement = judged(lambda x: (jax.nn.relu(x) * X).sum(), 0 * X)
    assert judgement.report and "kink" in judgement.notes[0]


def test_a_loss_that_ignores_its_argument_is_no_pass():
    assert judged(lambda _: jnp.sum(X)).report.verdict == "inconclusive"


def test_a_cut_is_meant_and_its_size_is_noted():
    judgement = judged(lambda x: (x * stop(x)).sum())
    assert judgement.report and "changes the gradient by about 50%" in judgement.notes[0]


@pytest.mark.parametrize(("factor", "verdict"), [(2.0, "pass"), (3.0, "fail")])
def test_a_rule_may_make_up_for_one_cut_and_not_another(factor, verdict):
    scaled = with_slope(lambda x: x, lambda _: factor)

    def loss(x):
        target = stop(jnp.exp(x))
        return (scaled(x) * stop(x) * target).sum()

    assert judged(loss).report.verdict == verdict


@pytest.mark.parametrize(("factor", "verdict"), [(1.0, "pass"), (1.01, "fail")])
def test_a_step_is_checked_through_a_surrogate(factor, verdict):
    judgement = judged(scanned(lambda x: spike()(sine(factor)(x)) * x))
    assert judgement.report.verdict == verdict and names(judgement.covered) == {"sin"}
    assert names(judgement.surrogates) == {"<lambda>"}


def test_a_flat_region_makes_no_surrogate():
    leaky = with_slope(lambda x: x * (x > 2), lambda _: 1.0)
    assert judged(lambda x: leaky(x).sum()).report.verdict == "fail"


def test_a_declared_surrogate():
    judgement = judged(lambda x: sine(-1.0)(x).sum(), declarations=Declarations(surrogates=["sin"]))
    assert judgement.report and names(judgement.trusted) == {"sin"} and not judgement.covered


@pytest.mark.parametrize(("factor", "verdict"), [(1.0, "pass"), (1.1, "fail")])
@pytest.mark.parametrize("kind", ["callback", "NumPy"])
def test_a_step_is_checked_through_an_opaque_function(kind, factor, verdict):
    def outside(x):
        return jax.pure_callback(np.exp, x, x) if kind == "callback" else np.exp(x)

    exp = with_slope(outside, outside)
    judgement = judged(lambda x: exp(sine(factor)(x)).sum(), transform=eagerly)
    assert judgement.report.verdict == verdict and names(judgement.trusted) == {"outside"}


def test_a_gradient_for_an_input_that_is_never_read_is_unsettled():
    carrier = jax.custom_vjp(lambda x, value: value)
    carrier.defvjp(lambda x, value: (value, x), lambda x, dy: (2 * x * dy, None))
    assert judged(lambda x: carrier(x, X @ X)).report.verdict == "inconclusive"


def halving(a, tolerance):
    def step(x):
        return (x + a / x) / 4 + x / 2

    return jax.lax.while_loop(lambda x: abs(x * x - a).max() > tolerance, step, jnp.ones_like(a))


def bisection(a, _):
    def step(_, ends):
        middle = sum(ends) / 2
        return tuple(
            jnp.where(middle**2 < a, *pair) for pair in [(middle, ends[0]), (ends[1], middle)]
        )

    return jax.lax.fori_loop(0, 22, step, (0 * a, 0 * a + 2))[0]


@pytest.mark.parametrize(("factor", "verdict"), [(1.0, "pass"), (1.05, "fail")])
@pytest.mark.parametrize("solver", [halving, bisection])
def test_a_solver_is_allowed_its_tolerance(solver, factor, verdict):
    root = with_slope(lambda a: solver(a, 1e-3), lambda a: factor / (2 * solver(a, 1e-3)))
    judgement = judged(lambda x: root(x).sum())
    assert judgement.report.verdict == verdict and not judgement.surrogates


@pytest.mark.parametrize(("slope", "verdict"), [(3, "pass"), (2, "fail")])
def test_a_primitive_with_its_own_rule(slope, verdict):
    (cube := jax.extend.core.Primitive("cube")).def_impl(lambda x: x**3)
    cube.def_abstract_eval(lambda x: x)
    jax.interpreters.ad.defjvp(cube, lambda dx, x: dx * slope * x**2)
    judgement = judged(lambda x: cube.bind(x).sum(), transform=eagerly)
    assert judgement.report.verdict == verdict and names(judgement.covered) == {"cube"}


def test_a_backward_that_reads_stale_state():
    saved = {}

    def forward(x):
        saved["x"] = x
        return jnp.sin(x), None

    f = jax.custom_vjp(jnp.sin)
    f.defvjp(forward, lambda _, dy: (dy * jnp.cos(saved["x"]),))
    assert judged(lambda x: f(f(x)).sum()).report.verdict == "fail"


def test_half_precision_complex_numbers_and_draws():
    def loss(params, key):
        x = jax.nn.gelu(params[0].astype(jnp.bfloat16), approximate=False).astype(np.float32)
        return abs(jnp.fft.fft(x * jax.random.normal(key, x.shape)) + params[1]).sum()

    (judgement,) = watched(lambda: jax.grad(loss)((X, X + 1j), jax.random.key(0))).judgements
    assert judgement.report and judgement.report.inputs[0].rounding > 1e-4


@pytest.mark.parametrize(("factor", "verdict"), [(1.0, "pass"), (1.1, "fail")])
def test_examples_that_meet_in_a_collective(factor, verdict):
    mapped = partial(jax.vmap, axis_name="batch")
    judgement = judged(lambda x: sine(factor)(x - jax.lax.pmean(x, "batch")) * x, transform=mapped)
    assert judgement.report.verdict == verdict


def test_a_pullback_with_its_own_cotangent():
    ledger = watched(lambda: jax.vjp(lambda x: {"y": sine(2.0)(x)}, X)[1]({"y": X}))
    assert [x.report.verdict for x in ledger.judgements] == ["fail"]


def test_a_backward_whose_forward_was_not_seen():
    ledger = watched(lambda: jax.vjp(partial(jax.vjp, jnp.sin), X, has_aux=True)[2](X))
    assert "forward was not seen" in ledger.judgements[0].report.reason


def test_too_little_memory_is_no_pass():
    assert "memory" in judged(lambda x: x @ x, memory=10).report.reason


@pytest.mark.parametrize("transform", [eagerly, jax.jit])
def test_the_script_is_left_alone_and_its_steps_are_sampled(transform, capsys):
    def train():
        calls, f = [], with_slope(jnp.sin, lambda x: calls.append("backward") or jnp.cos(x))

        def loss(x):
            calls.append("forward")
            jax.debug.print("loss")
            return jax.grad(lambda x: f(jnp.tanh(x)).sum())(x) @ x

        x, step = X, transform(lambda x: x - 0.01 * jax.grad(loss)(x))
        for _ in range(9):
            x = step(x)
        jax.effects_barrier()
        runs.append((x.tobytes(), calls.copy(), capsys.readouterr().out))

    runs = []
    train()
    ledger = watched(train)
    assert runs[0] == runs[1] and ledger.steps == 9
    assert [x.number for x in ledger.judgements if x.report] == [1, 2, 3, 4, 8]


def test_a_program_that_is_compiled_ahead_or_exported_has_no_callbacks():
    def script():
        step = jax.jit(jax.grad(lambda x: sine(2.0)(x).sum()))
        assert not jax.export.export(step)(X).unordered_effects
        lowered = step.lower(X)
        assert "callback" not in lowered.as_text()
        lowered.compile()(X)

    assert [x.report.verdict for x in watched(script).judgements] == ["fail"]


def test_steps_inside_a_scan():
    def step(x, _):
        return x - 0.1 * jax.grad(lambda x: sine()(x).sum())(x), None

    ledger = watched(lambda: jax.lax.scan(step, X, length=6))
    assert ledger.steps == 6 and [x.number for x in ledger.judgements if x.report] == [1, 2, 3, 4]


DEVICES = """
import jax
from test_jax_steps import X, judged, sine

mesh, split = jax.make_mesh((2,), ("d",)), jax.P("d")
x = jax.device_put(X, jax.NamedSharding(mesh, split))
sharded = lambda f, out=split: jax.shard_map(f, mesh=mesh, in_specs=split, out_specs=out)
local = lambda factor: lambda x: jax.lax.pmean((sine(factor)(x) * jax.lax.psum(x, "d")).sum(), "d")
for judgement in (
    judged(local(1.0), X.reshape(2, 3), lambda f: jax.pmap(f, "d")),
    judged(local(1.1), x, lambda f: jax.jit(sharded(f))),
    jax.set_mesh(mesh) and judged(sharded(local(1.0), jax.P()), x),
):
    print(judgement.report.verdict, judgement.report.reason)
"""


def test_several_devices():
    flags = {"XLA_FLAGS": "--xla_force_host_platform_device_count=2"}
    run = subprocess.run(
        [sys.executable, "-c", DEVICES],
        env=os.environ | flags,
        cwd=Path(__file__).parent,
        text=True,
        capture_output=True,
    )
    verdicts = [line.split()[0] for line in run.stdout.splitlines()]
    assert verdicts == ["pass", "fail", "pass"], run.stdout + run.stderr
