"""A NaN, an infinity or a huge value reaches only the outputs that the plain kernel lets it."""

import numpy as np
import pytest
from support import ROOT, completed, sample_network, spoilt_feeds

from paddle_netop.engine.check.operators.samples import samples_of
from paddle_netop.engine.io.netfile import load_network
from paddle_netop.engine.runtime.feed import Fed
from paddle_netop.engine.runtime.runner import Run, Settings
from paddle_netop.kernels import Sample, registry, uniform
from paddle_netop.kernels.cpu import conv
from paddle_netop.kernels.cpu.outliers import are_even
from paddle_netop.kernels.declaration import Operator

WINOGRAD = Sample((3, 16, 17, 19), (16, 16, 3, 3), (16,), paddings=[1, 1])
OTHER_METHODS = {
    "conv2d": [
        WINOGRAD,
        Sample((16, 96, 7, 7), (96, 96, 3, 3), paddings=[1, 1]),
        Sample((2, 31, 5, 6), (30, 31, 3, 2), strides=[2, 1], paddings=[1, 0]),
    ],
    "pool2d": [Sample((2, 9, 5, 6), ksize=[3, 3], strides=[2, 2], paddings=[1, 1])],
    **{
        kind: [Sample(uniform((4099,), 0.1, 3))]
        for kind in ("relu", "sigmoid", "tanh", "exp", "log", "gelu")
    },
}
CASES = [
    pytest.param(sample_network(declared, sample), id=f"{name}-{index}")
    for name, declared in registry.registered().items()
    if isinstance(declared, Operator) and name == declared.type
    if registry.fast_kernels(declared, "cpu")
    for index, sample in enumerate([*samples_of(declared), *OTHER_METHODS.get(name, [])])
]


def results(network, feed, kernels, dtype="float32"):
    feed = {name: Fed(value) for name, value in completed(network, feed).items()}
    return Run(network.with_backward(), feed, Settings(dtype=dtype, kernels=kernels)).step()


def assert_confined(network, clean, spoilt, dtype="float32"):
    before, plain = (results(network, feed, "plain", dtype) for feed in (clean, spoilt))
    for name, fast in results(network, spoilt, "fast", dtype).items():
        for kind in np.isnan, np.isposinf, np.isneginf:
            np.testing.assert_array_equal(kind(fast), kind(plain[name]), f"{name} {kind.__name__}")
        spared = before[name] == plain[name]
        tolerance = 300 * np.finfo(dtype).eps * np.abs(before[name]).max(initial=1)
        np.testing.assert_allclose(fast[spared], plain[name][spared], 0, tolerance, err_msg=name)


@pytest.mark.slow
@pytest.mark.parametrize("network", CASES)
def test_one_value_in_any_input_or_output_gradient(network):
    for clean, spoilt in spoilt_feeds(network, [np.nan, np.inf, -np.inf, -1e5, 1e12]):
        assert_confined(network, clean, spoilt)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("background", "region"),
    [
        pytest.param(0, np.s_[1, 3, 8, 8], id="alone"),
        pytest.param(0, np.s_[1, :, :9], id="half on zeros"),
        pytest.param(0, np.s_[1, :, :14], id="most on zeros"),
        pytest.param(0, np.s_[1, :4, :9], id="some channels on zeros"),
        pytest.param(1, np.s_[1, 3, 8, 8], id="pixel"),
        pytest.param(1, np.s_[1, 3], id="channel"),
        pytest.param(1, np.s_[1, :, :9], id="half"),
        pytest.param(1, np.s_[1, :, :15], id="most"),
    ],
)
def test_winograd_confines_a_no_data_marker(dtype, background, region):
    network = sample_network(registry.find("conv2d"), WINOGRAD)
    x = background * np.random.default_rng(0).normal(size=WINOGRAD.inputs[0])
    marked = x.copy()
    marked[region] = -9999e3
    assert_confined(network, {"X": x}, {"X": marked}, dtype)


@pytest.mark.parametrize("index", [np.s_[0, 0, 0, 0], np.s_[2, 31, 16, 18], np.s_[1, 16, 0, 18]])
def test_winograd_searches_every_slab_to_its_corners(index):
    sample = Sample((3, 32, 17, 19), (16, 32, 3, 3), (16,), paddings=[1, 1])
    x = np.random.default_rng(0).normal(size=sample.inputs[0])
    marked = x.copy()
    marked[index] = np.nan
    assert_confined(sample_network(registry.find("conv2d"), sample), {"X": x}, {"X": marked})


def test_winograd_does_not_overflow_where_a_direct_sum_fits():
    network = sample_network(registry.find("conv2d"), WINOGRAD)
    x = np.random.default_rng(0).uniform(-1e37, 1e37, WINOGRAD.inputs[0])
    feed = {"X": x, "Filter": np.full(WINOGRAD.inputs[1], 1e-3)}
    assert np.isfinite(results(network, feed, "fast")["Out"]).all()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_ordinary_activations_and_gradients_have_no_outlier(dtype):
    a, b = np.random.default_rng(0).normal(size=(2, 8, 16, 28, 28))
    relu, framed = np.maximum(a, 0), a * (np.arange(28) > 9)
    for values in a, a * 1e-9, relu, relu * 1e6, framed, a * b, a * (b > 1), a * 0:
        assert are_even(values.astype(dtype)).all()


def test_the_benchmark_keeps_to_winograd(monkeypatch):
    for name in "forward", "image_gradient", "filter_gradient":
        monkeypatch.delattr(conv.Unfolded, name)  # so that using it raises
    network = load_network(ROOT / "benchmarks" / "networks" / "conv_block.json")
    assert np.isfinite(results(network, {}, "fast")["loss"])
