"""Fusion's work, counted in the names that its rewritten ops read, grows as the net does."""

import numpy as np
import pytest
from support import document, op

from paddle_netop.engine.graph.op import Op
from paddle_netop.engine.io.netfile import read_network
from paddle_netop.engine.runtime.feed import Fed
from paddle_netop.engine.runtime.runner import Run

X = np.arange(4.0)
BRANCHES = {
    "copies": (lambda k: [op("reshape", "x", f"v{k}", shape=[4])], X),
    "copies of copies": (
        lambda k: [op("reshape", f"v{k - 1}" if k else "x", f"v{k}", shape=[4])],
        X,
    ),
    "centred values": (
        lambda k: [
            op("reduce_mean", "x", f"m{k}", axes=[0], keep_dims=True),
            op("elementwise_sub", f"x m{k}", f"v{k}"),
        ],
        X - 1.5,
    ),
}


@pytest.mark.parametrize("kind", BRANCHES)
def test_an_op_of_many_inputs_is_rewritten_a_few_times_only(kind, monkeypatch):
    (branch, expected), renamed, counts = BRANCHES[kind], Op.renamed, []

    def counting(self, read, write):
        counts[-1] += len(self.reads)
        return renamed(self, read, write)

    monkeypatch.setattr(Op, "renamed", counting)
    for count in 20, 200:
        counts.append(0)
        ops = [each for k in range(count) for each in branch(k)]
        ops.append(op("concat", [f"v{k}" for k in range(count)], "y"))
        run = Run(read_network(document({"x": [4]}, ops), "net"), {"x": Fed(X)})
        np.testing.assert_array_equal(run.step()["y"], np.tile(expected, count))
        assert len(run.program.calls) <= 3
    assert 0 < counts[1] < 11 * counts[0]
