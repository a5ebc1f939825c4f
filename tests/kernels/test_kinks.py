"""Gradients where a function has none, which are PyTorch's."""

import numpy as np
import pytest
from support import document, op

from paddle_netop.engine.io.netfile import read_network
from paddle_netop.engine.runtime.feed import Fed
from paddle_netop.engine.runtime.runner import Run, Settings

ROW = [0, 1, 1, 0.5, -1]


@pytest.mark.parametrize("kernels", ["plain", "fast"])
@pytest.mark.parametrize("before", ["reshape", "elementwise_add"], ids=["alone", "fused"])
@pytest.mark.parametrize(
    ("description", "gradient"),
    [
        (op("clip", "h", "y", min=0.0, max=1.0), [1, 1, 1, 1, 0]),
        (op("hardtanh", "h", "y", min=0.0, max=1.0), [0, 0, 0, 1, 0]),
        (op("elementwise_max", "h zero", "y"), [0.5, 1, 1, 1, 0]),
        (op("elementwise_max", "zero h", "y"), [0.5, 1, 1, 1, 0]),
        (op("reduce_max", "h", "y", axes=[1]), [0, 0.5, 0.5, 0, 0]),
    ],
)
def test_the_gradient_at_a_kink(description, gradient, before, kernels):
    first = (
        op(before, "x", "h", shape=[-1, 5]) if before == "reshape" else op(before, "x zero", "h")
    )
    content = document({"x": [1000, 5], "zero": {"value": 0}}, [first, description])
    feed = {"x": Fed(np.tile(ROW, (1000, 1)))}
    run = Run(read_network(content, "net").with_backward(), feed, Settings(kernels=kernels))
    assert run.step()["x@GRAD"].tolist() == [gradient] * 1000
