"""The fused attention. A mask that gets a gradient takes the plain backward, so here none does."""

import math
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from gpu.cases import HARD_CASES, SAMPLES, networks
from gpu.test_operators import assert_same, traced
from support import document, op, spoilt_feeds

from paddle_netop.engine.io.netfile import read_network
from paddle_netop.engine.runtime.call import Context
from paddle_netop.engine.runtime.feed import Fed
from paddle_netop.engine.runtime.runner import Run, Settings
from paddle_netop.kernels.arrays import to_host
from paddle_netop.kernels.devices import open_device


def with_fixed_masks(table):
    masked = (network for network in networks("attention", table) if len(network.variables) == 4)
    return [replace(network, no_grad=(list(network.variables)[3],)) for network in masked]


def one_op(q, k, v, **attrs):
    content = document({"q": q, "k": k, "v": v}, [op("attention", "q k v", "y", **attrs)])
    return read_network(content, "net").with_backward()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_masks_give_what_they_do_on_the_host(gpu, dtype):
    for network in with_fixed_masks(SAMPLES) + with_fixed_masks(HARD_CASES):
        for paused in traced(network, dtype):
            assert assert_same(*paused, Context(gpu)).kernel.device == "gpu"


def test_masks_stop_nans_and_infinities_as_they_do_on_the_host(gpu):
    for network in with_fixed_masks(SAMPLES):
        for _, spoilt in spoilt_feeds(network, [math.nan, math.inf, -math.inf]):
            feed, whole = {name: Fed(v) for name, v in spoilt.items()}, network.with_backward()
            expected = Run(whole, feed, Settings(kernels="plain")).step()
            for name, found in Run(whole, feed, Settings(gpu)).step().items():
                np.testing.assert_allclose(to_host(found), expected[name], 1e-3, 1e-3, err_msg=name)


def test_a_causal_head_follows_the_formula(gpu):
    q, k, v, dy = np.random.default_rng(0).normal(size=(4, 140, 20))
    feed = {"q": Fed(q), "k": Fed(k), "v": Fed(v), "y@GRAD": Fed(dy)}
    network = one_op(*[[140, 20]] * 3, scale=0.3, causal=True)
    found = Run(network, feed, Settings(gpu, "float64")).step()
    weights = np.tril(np.exp(0.3 * q @ k.T))
    weights /= weights.sum(1, keepdims=True)
    dscores = 0.3 * np.stack([(np.diag(w) - np.outer(w, w)) @ v @ d for w, d in zip(weights, dy)])
    expected = weights @ v, dscores @ k, dscores.T @ q, weights.T @ dy
    for name, value in zip(["y", "q@GRAD", "k@GRAD", "v@GRAD"], expected):
        np.testing.assert_allclose(to_host(found[name]), value, atol=1e-12)


def test_heads_too_wide_for_a_warp_take_the_plain_kernel(gpu):
    run = Run(one_op([2, 513], [3, 513], [3, 2]), {}, Settings(gpu))
    assert not any(call.kernel.device for call in run.program.calls)


@pytest.mark.cuda
def test_memory_is_linear_in_the_length(stand_in):
    """The stand-in's arrays are NumPy's, so they are traced, with the harness's copies of them."""
    peaks = []
    for length in 8, 256, 1024:  # the first compiles
        run = Run(one_op(*[[length, 4]] * 3), {}, Settings(open_device("gpu")))
        stand_in.traffic.clear()
        tracemalloc.start()
        try:
            run.step()
            peaks.append(tracemalloc.get_traced_memory()[1])
        finally:
            tracemalloc.stop()
        assert stand_in.traffic == {"launch": 3}
    assert peaks[2] < 4 * peaks[1]
    assert peaks[2] < 4 * 1024**2 / 4  # a quarter of the scores
