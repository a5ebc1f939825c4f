"""Whole pretrained models pass the check, and a small fault is blamed on its operator alone."""

import functools
from dataclasses import replace

import numpy as np
import pytest

from paddle_netop.engine import NetOp
from paddle_netop.engine.check.operators.network import NetCheck
from paddle_netop.engine.check.operators.operator import Plan
from paddle_netop.engine.io.feedfile import read_feeds
from paddle_netop.engine.io.netfile import load_for

pytestmark = pytest.mark.pretrained


@pytest.fixture(params=["resnet18", "minilm"])
def net_and_feed(request, tmp_path, tokens):
    if request.param == "resnet18":
        return "resnet18", request.getfixturevalue("resnet_weights")
    np.savez(tmp_path / "tokens.npz", **tokens)
    return request.getfixturevalue("minilm"), tmp_path / "tokens.npz"


def one_percent_off(op):
    """`op` with a backward of its own, whose every gradient is 1% too large."""
    grad = op.operator.grad

    @functools.wraps(grad.plain.function)
    def backward(*arguments, **keywords):
        result = grad.plain.function(*arguments, **keywords)
        if "out" not in keywords:
            return scaled(result)
        for buffer in keywords["out"] if isinstance(keywords["out"], tuple) else [keywords["out"]]:
            if buffer is not None:
                buffer *= 1.01
        return None

    def scaled(result):
        if isinstance(result, tuple | list):
            return type(result)(map(scaled, result))
        return None if result is None else result * 1.01

    wrong = replace(grad, plain=replace(grad.plain, function=backward), variants=[])
    return replace(op, operator=replace(op.operator, grad=wrong))


def test_the_model_passes(cli, net_and_feed):
    net, feed = net_and_feed
    outcome = cli("paddle-gradcheck net --json", net, "--feed", feed)
    verdicts = {check["type"]: check["verdict"] for check in outcome.json["checks"]}
    assert (outcome.status, outcome.json["verdict"], verdicts["end-to-end"]) == (0, "pass", "pass")


def test_a_fault_in_one_op_of_each_type_is_blamed_on_just_those(net_and_feed):
    """Each op is checked by itself, so that one run can hold all the faults."""
    net, feed_file = net_and_feed
    feed, plan = read_feeds([str(feed_file)]), Plan()
    network = load_for(str(net), feed, plan.settings)
    with_gradient = set(network.backward().inputs) | set(network.backward().outputs)
    ops = list(network.net.leaves())
    live = [op for op in ops if f"{op.writes[0]}@GRAD" in with_gradient]
    shuffled = np.random.default_rng(0).permutation(len(live))
    planted = set({live[index].type: live[index] for index in shuffled}.values())
    assert len(planted) >= 9

    faulty = NetOp(one_percent_off(op) if op in planted else op for op in ops).seal()
    steps = NetCheck(replace(network, net=faulty), feed, plan)
    verdicts = {op: {check.verdict for check in checks} for op, checks in zip(ops, steps)}
    assert {op for op in ops if verdicts[op] == {"fail"}} == planted
    assert all(verdicts[op] == {"pass"} for op in live if op not in planted)
