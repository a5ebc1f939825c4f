"""What a net's check holds, in copies of its float32 weights."""

import tracemalloc

import numpy as np
import pytest
from support import document, op

from paddle_netop.engine.check.numeric.blocks import copied, joined
from paddle_netop.engine.check.operators.network import NetCheck
from paddle_netop.engine.check.operators.operator import Plan
from paddle_netop.engine.check.report import Verdict
from paddle_netop.engine.io.netfile import read_network
from paddle_netop.engine.runtime.feed import Fed
from paddle_netop.engine.runtime.runner import Settings


@pytest.mark.parametrize("activation", ["tanh", "relu"])
def test_a_net_is_checked_in_twelve_copies_of_its_weights(activation):
    depth, width = 6, 500
    weights = np.random.default_rng(0).standard_normal((depth, width, width), np.float32) / 20
    weight = {"shape": [width, width], "parameter": True}
    variables = {"x0": [2, width]} | {f"w{k}": weight for k in range(depth)}
    ops = []
    for k in range(depth):
        ops += op("matmul", f"x{k} w{k}", f"h{k}"), op(activation, f"h{k}", f"x{k + 1}")
    network = read_network(document(variables, ops), "net")
    feed = {f"w{k}": Fed(w) for k, w in enumerate(weights)}
    tracemalloc.start()
    try:
        steps = NetCheck(network, feed, Plan(Settings(kernels="plain")))
        reports = [check.report for checks in steps for check in checks]
        peak = weights.nbytes + tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert [report.verdict for report in reports] == [Verdict.PASS] * (2 * depth + 1)
    assert reports[-1].inputs[0].resolution.norm < 1e-5
    assert peak < 12 * weights.nbytes


def test_only_arrays_that_lie_end_to_end_are_taken_as_a_vector():
    given = [np.arange(3e5).reshape(3, -1).T, np.arange(4), None, np.ones(()), np.ones((2, 0))]
    a, ids, nothing, b, empty = copied(given)
    assert nothing is None
    for copy, original in zip((a, ids, b), (given[0], given[1], given[3])):
        np.testing.assert_array_equal(copy, original, strict=True)
        assert not np.shares_memory(copy, original)
    vector = joined([a, empty, b])
    np.testing.assert_array_equal(vector, [*given[0].flat, 1])
    assert np.shares_memory(vector, a)
    assert not vector.flags.writeable
    assert all(joined(arrays) is None for arrays in ([b, a], [a, ids], [a.T], [a, b.copy()]))
    assert copied(given, but=[0])[0] is given[0]
