import itertools

import numpy as np
import pytest
from support import document, forward_and_backward, op

from paddle_netop.engine.io.netfile import read_network
from paddle_netop.engine.runtime.feed import Fed
from paddle_netop.engine.runtime.runner import Run, Settings

OFFSETS = [0, 1, 1, 4, 13, 15, 15]
WIDTH = 2


def by_loop(x, weight, start, length, dy):
    y, dx = np.zeros((len(x), length, WIDTH)), np.zeros_like(x)
    dweight = None if weight is None else np.zeros_like(weight)
    before = max(0, -start)
    for first, end in itertools.pairwise(OFFSETS):
        for t, j in itertools.product(range(end - first), range(length)):
            p, block = t + start + j, dy[first + t, j * WIDTH : (j + 1) * WIDTH]
            if 0 <= p < end - first:
                y[first + t, j] = x[first + p]
                dx[first + p] += block
            elif weight is not None:
                row = before + p if p < 0 else before + p - (end - first)
                y[first + t, j] = weight[row]
                dweight[row] += block
    return {"y": y.reshape(len(x), -1), "x@GRAD": dx, "w@GRAD": dweight}


@pytest.mark.parametrize("kernels", ["plain", "fast"])
@pytest.mark.parametrize(
    ("inputs", "frozen"), [("x", []), ("x w", []), ("x w", ["x"]), ("x w", ["w"])]
)
@pytest.mark.parametrize("length", [1, 2, 5, 7])
@pytest.mark.parametrize("start", [-5, -3, -1, 0, 3])
def test_agrees_with_a_plain_loop(start, length, inputs, frozen, kernels):
    rng, rows = np.random.default_rng(0), max(0, -start) + max(0, start + length - 1)
    x, w, dy = (
        rng.normal(size=shape) for shape in [(15, WIDTH), (rows, WIDTH), (15, length * WIDTH)]
    )
    variables = {"x": {"shape": [15, WIDTH], "offsets": OFFSETS}, "w": [rows, WIDTH]}
    ops = [op("context_projection", inputs, "y", context_start=start, context_length=length)]
    network = read_network(document(variables, ops, no_grad=frozen), "net").with_backward()
    feed = {"x": Fed(x), "w": Fed(w), "y@GRAD": Fed(dy)}
    actual = Run(network, feed, Settings(dtype="float64", kernels=kernels)).step()

    expected = by_loop(x, w if "w" in inputs else None, start, length, dy)
    assert set(actual) == {"y", *(f"{name}@GRAD" for name in inputs.split() if name not in frozen)}
    for name, value in actual.items():
        np.testing.assert_allclose(value, expected[name], atol=1e-13, err_msg=name)


@pytest.mark.parametrize(
    ("x", "offsets", "weight", "start", "length", "y", "dx", "dweight"),
    [
        (
            [1, 2, 3, 4],
            [0, 3, 4],
            [10, 20],
            -1,
            3,
            [10, 1, 2, 1, 2, 3, 2, 3, 20, 10, 4, 20],
            [6, 15, 14, 11],
            [11, 21],
        ),
        ([1], [0, 1], [10, 20, 30, 40], -2, 5, [10, 20, 1, 30, 40], [3], [1, 2, 4, 5]),
        ([1, 2], [0, 2], [10, 20, 30, 40], 3, 2, [20, 30, 30, 40], [0, 0], [0, 1, 5, 4]),
    ],
)
def test_worked_examples(x, offsets, weight, start, length, y, dx, dweight):
    scope = {"x": np.c_[x] * 1.0, "x@OFFSETS": offsets, "w": np.c_[weight] * 1.0}
    description = op("context_projection", "x w", "y", context_start=start, context_length=length)
    scope = forward_and_backward(description, scope)
    assert [scope[name].ravel().tolist() for name in ("y", "x@GRAD", "w@GRAD")] == [y, dx, dweight]
