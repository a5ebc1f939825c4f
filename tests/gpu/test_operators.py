"""Every operator on the device, against its plain kernels on the host."""

import math
from dataclasses import replace
from fractions import Fraction

import numpy as np
import pytest
from gpu.cases import HARD_CASES, NON_FINITE_CASES, SAMPLES, networks
from support import op as entry
from support import spoilt_feeds

from paddle_netop.engine import create_op, run
from paddle_netop.engine.check.operators.pairs import run_call
from paddle_netop.engine.runtime.call import Call, Context
from paddle_netop.engine.runtime.feed import Fed
from paddle_netop.engine.runtime.runner import Run, Settings
from paddle_netop.kernels.arrays import to_host

DTYPES = ["float32", "float64"]


def traced(network, dtype):
    """The host's run, with a dy that is not constant, paused after each op."""
    network = network.with_backward() if network.starts else network
    program = Run(network, settings=Settings(dtype=dtype, kernels="plain", optimize=False)).program
    rng = np.random.default_rng(0)
    for call in program.trace():
        if call.op.generated == "seed":
            dy = program.scope[call.op.writes[0]]
            dy[...] = rng.normal(size=dy.shape)
        else:
            yield call.op, program


def assert_same(op, program, context, layout=lambda array: array):
    xp = context.device.xp
    inputs = {name: layout(xp.asarray(program.scope[name])) for name in op.values_read}
    call = Call(op, program.specs, context)
    specs = {name: program.specs[name] for name in op.writes}
    dirty = {name: xp.full(spec.shape, 7, spec.dtype) for name, spec in specs.items()}
    for name, found in run_call(call, inputs, dirty).items():
        expected = program.scope[name]
        assert isinstance(found, xp.ndarray)
        assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
        eps = np.finfo(expected.dtype).eps if expected.dtype.kind == "f" else 0
        terms = max(spec.size for spec in program.specs.values()) / max(expected.size, 1)
        scale = np.max(abs(expected), where=np.isfinite(expected), initial=1) + math.sqrt(terms)
        np.testing.assert_allclose(to_host(found), expected, 0, 64 * eps * scale, err_msg=name)
    for name, given in inputs.items():
        np.testing.assert_array_equal(to_host(given), program.scope[name])
    return call


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kernels", ["fast", "plain"])
@pytest.mark.parametrize("kind", SAMPLES)
def test_samples(gpu, kind, kernels, dtype):
    for network in networks(kind, SAMPLES):
        for op, program in traced(network, dtype):
            assert_same(op, program, Context(gpu, kernels))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kind", HARD_CASES)
def test_sizes_that_take_many_blocks_or_none(gpu, kind, dtype):
    for network in networks(kind, HARD_CASES):
        calls = [assert_same(*paused, Context(gpu)) for paused in traced(network, dtype)]
        if all(spec.size for spec in calls[0].specs.values()):
            assert any(call.kernel.device == "gpu" for call in calls)


@pytest.mark.parametrize("kernels", ["fast", "plain"])
@pytest.mark.parametrize("kind", NON_FINITE_CASES)
def test_nan_and_infinity_go_where_they_do_on_the_host(gpu, kind, kernels):
    for network in networks(kind, NON_FINITE_CASES):
        for op, program in traced(network, "float32"):
            assert_same(op, program, Context(gpu, kernels))


@pytest.mark.parametrize("kind", HARD_CASES)
def test_so_does_one_in_any_input_or_output_gradient(gpu, kind):
    for network in networks(kind, SAMPLES):
        for _, spoilt in spoilt_feeds(network, [math.nan, math.inf]):
            feed, whole = {name: Fed(v) for name, v in spoilt.items()}, network.with_backward()
            expected = Run(whole, feed, Settings(kernels="plain")).step()
            for name, found in Run(whole, feed, Settings(gpu)).step().items():
                np.testing.assert_allclose(to_host(found), expected[name], 1e-3, 1e-3, err_msg=name)


@pytest.mark.parametrize("operation", ["fmod", "divide", "mod"])
def test_integers_beyond_the_reach_of_doubles(gpu, operation):
    pairs = [(a, b) for a in (2**62 + 5, -(2**62) - 5, -(2**63), 21) for b in (7, -7, 2**61 + 1)]
    quotients = [math.trunc(Fraction(a, b)) for a, b in pairs]
    expected = {
        "divide": quotients,
        "fmod": [a - q * b for (a, b), q in zip(pairs, quotients)],
        "mod": [a % b for a, b in pairs],
    }
    scope = {name: gpu.xp.asarray(values) for name, values in zip("ab", zip(*pairs))}
    run(create_op(entry("integer_binary", "a b", "y", operation=operation)), scope)
    assert scope["y"].tolist() == expected[operation]


@pytest.mark.parametrize("kind", HARD_CASES)
def test_strided_inputs(gpu, kind):
    def strided(array):
        return gpu.xp.stack([array, array], -1)[..., 0]

    for network in networks(kind, SAMPLES):
        for op, program in traced(network, "float64"):
            assert_same(op, program, Context(gpu), strided)


@pytest.mark.parametrize("kind", HARD_CASES)
def test_each_gradient_alone(gpu, kind):
    for network in networks(kind, SAMPLES):
        for wanted, variable in network.variables.items():
            others = tuple(name for name in network.variables if name != wanted)
            if variable.is_float:
                for op, program in traced(replace(network, no_grad=others), "float64"):
                    assert_same(op, program, Context(gpu))
