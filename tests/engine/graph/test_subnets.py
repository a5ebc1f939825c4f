from dataclasses import replace

import numpy as np
import pytest
from support import document, op

from paddle_netop.engine import InputError, NetOp, create_op
from paddle_netop.engine.graph import limits
from paddle_netop.engine.graph.subnets import for_evaluation, subnets
from paddle_netop.engine.io.netfile import read_network
from paddle_netop.engine.runtime.feed import Fed
from paddle_netop.engine.runtime.runner import Run, Settings
from paddle_netop.kernels import operator


def held(ops, depth=1):
    """`ops`, which turn x into y, within `depth` recurrent ops."""
    for _ in range(depth):
        step = {"inputs": ["x"], "outputs": ["y"], "ops": ops}
        ops = [op("recurrent", {"X": "x"}, "y", step_net=step)]
    return ops


def network(ops):
    return read_network(document({"x": [3, 4, 5]}, ops), "net")


def test_an_op_lists_the_nets_that_it_holds():
    loop = create_op(held([op("tanh", "x", "y")])[0])
    assert {k: [o.type for o in net.ops] for k, net in subnets(loop).items()} == {
        "step_net": ["tanh"]
    }
    assert subnets(create_op(op("tanh", "x", "y"))) == {}


@pytest.mark.parametrize("depth", [0, 1, 2])
def test_evaluation_switches_off_dropout_at_any_depth(depth):
    def output(ops, change=lambda net: net):
        built = network(ops)
        return Run(replace(built, net=change(built.net)), {"x": Fed(np.ones((3, 4, 5)))}).step()

    training = held([{"type": "net", "ops": [op("dropout", "x", "y")]}], depth)
    expected = output([op("dropout", "x", "y", is_test=True)])["y"]
    assert (output(training)["y"] != expected).any()
    np.testing.assert_array_equal(output(training, for_evaluation)["y"], expected)


def test_rewriting_leaves_the_original_alone():
    net = NetOp([create_op(held([op("dropout", "x", "y")])[0])]).seal()
    for_evaluation(net)
    assert subnets(net.ops[0])["step_net"].ops[0].attrs["is_test"] is False


@pytest.mark.parametrize("depth", [1, 2])
def test_the_choice_of_kernels_reaches_held_nets(depth):
    @operator(type="marked")
    def marked(x):
        return x * 0 + 1

    marked.backward(lambda x, dy: dy * 0 + 1)
    marked.fast("cpu")(lambda x: x * 0 + 2)
    marked.fast_backward("cpu")(lambda x, dy: dy * 0 + 2)
    whole = network(held([op("marked", "x", "y")], depth)).with_backward()
    for kernels, mark in ("fast", 2), ("plain", 1):
        results = Run(whole, settings=Settings(kernels=kernels, dtype="float64")).step()
        for name in "y", "x@GRAD":
            np.testing.assert_array_equal(
                results[name], np.full((3, 4, 5), float(mark)), strict=True
            )


def test_held_ops_count_towards_the_limit(monkeypatch):
    monkeypatch.setattr(limits, "MAX_OPS", 3)
    with pytest.raises(InputError, match="at most 3 ops"):
        network(held([op("tanh", "x", "y")] * 3))


def test_nets_are_held_only_so_deep():
    with pytest.raises(InputError, match="hold nets at most 64 deep"):
        network(held([op("tanh", "x", "y")], 65))
