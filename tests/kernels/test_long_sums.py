"""Float32 sums over millions of terms, against the same op in float64."""

import numpy as np
import pytest
from support import document, op

from paddle_netop.engine.io.netfile import read_network
from paddle_netop.engine.runtime.feed import Fed
from paddle_netop.engine.runtime.runner import Run, Settings

N = 1 << 21
ROWS, IMAGES = [N, 3], [N // 16, 3, 4, 4]
CHAIN = [{"type": "elementwise_mul", "inputs": [0, 1]}, {"type": "tanh", "inputs": [2]}]
CASES = [
    (op("reduce_sum", "x", "y", axes=[0]), {"x": ROWS}),
    (op("reduce_mean", "x", "y", axes=[0, 2, 3]), {"x": IMAGES}),
    (op("mean", "x", "y"), {"x": ROWS}),
    (op("cumsum", "x", "y", axis=0), {"x": [N]}),
    (op("expand", "w", "y", shape=ROWS), {"w": [3]}),
    (op("elementwise_add", "x w", "y"), {"x": ROWS, "w": [3]}),
    (op("elementwise_add", "x w", "y"), {"x": IMAGES, "w": [3, 1, 1]}),
    (op("elementwise_mul", "x w", "y"), {"x": ROWS, "w": [1]}),
    (op("elementwise_chain", "x w", "y", steps=CHAIN), {"x": ROWS, "w": [3]}),
    (op("add_activation", "x w", "y", activation="relu"), {"x": ROWS, "w": [3]}),
    (op("rowwise_add", "x w", "y"), {"x": ROWS, "w": [3]}),
    (op("linear", "x k w", "y"), {"x": ROWS, "k": [3, 3], "w": [3]}),
    (op("conv2d", "x k w", "y"), {"x": IMAGES, "k": [2, 3, 1, 1], "w": [2]}),
    (op("layer_norm", "x k w", "y"), {"x": ROWS, "k": [3], "w": [3]}),
    (op("rms_norm", "x w", "y"), {"x": ROWS, "w": [3]}),
    (op("rms_norm", "x", "y"), {"x": [1, 4 * N]}),
    (op("batch_norm", "x k w", "y"), {"x": ROWS, "k": [3], "w": [3]}),
    (op("sequence_pool", "x", "y"), {"x": {"shape": ROWS, "offsets": [0, N]}}),
]


@pytest.mark.slow
@pytest.mark.parametrize("kernels", ["plain", "fast"])
@pytest.mark.parametrize(("description", "variables"), CASES, ids=[c[0]["type"] for c in CASES])
def test_a_long_sum_is_exact_to_a_few_roundings(description, variables, kernels):
    """The terms are nearly equal, so that their roundings add up, and do not cancel."""
    content = document(variables, [description], no_grad=sorted({"x", "k"} & set(variables)))
    forward = read_network(content, "net")
    network = forward.with_backward() if "w" in variables else forward
    rng = np.random.default_rng(0)
    feed = {k: rng.random(v.shape, "f4") / 2 + 0.1 for k, v in forward.variables.items()}
    if "w" in variables:
        feed["y@GRAD"] = np.full(Run(forward).program.specs["y"].shape, 0.1, "f4")
    feed = {name: Fed(value) for name, value in feed.items()}
    found = Run(network, feed, Settings(kernels=kernels)).step()
    for name, value in (
        Run(network, feed, Settings(dtype="float64", kernels="plain")).step().items()
    ):
        if name != "y" or description["type"] != "layer_norm":  # rows of three cancel
            np.testing.assert_allclose(found[name], value, 2e-6, 2e-6 * (name == "y"), err_msg=name)


def test_a_sum_that_overflows_is_infinite():
    content = document({"x": [9000, 3], "w": [3]}, [op("elementwise_add", "x w", "y")])
    dy = np.ones((9000, 3), "f4") * [1, 1e37, 1]
    run = Run(
        read_network(content, "net").with_backward(), {"y@GRAD": Fed(dy)}, Settings(kernels="fast")
    )
    assert run.step()["w@GRAD"].tolist() == [9000, np.inf, 9000]
