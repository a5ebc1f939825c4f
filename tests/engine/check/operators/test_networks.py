"""Nets: each op at the values that it met, and the generated backward end to end."""

import importlib

import numpy as np
import pytest
from planted_faults import plant
from support import DATA, document, op

from paddle_netop.engine import load_network
from paddle_netop.engine.check.findings import verdict_on
from paddle_netop.engine.check.operators.network import NetCheck
from paddle_netop.engine.check.operators.operator import Plan
from paddle_netop.engine.io.feedfile import read_feeds
from paddle_netop.engine.io.netfile import read_network
from paddle_netop.engine.runtime import executor
from paddle_netop.engine.runtime.feed import Fed
from paddle_netop.engine.runtime.runner import Settings
from paddle_netop.kernels import InputError, Slot, operator, registry

PYTORCH_NETS = sorted((DATA / "pytorch_nets").glob("*.json"))
SMALL = Plan(Settings(batch=2))


def checks_of(network, feed=None, only=()):
    return [check for step in NetCheck(network, feed or {}, SMALL, only) for check in step]


def reference(path):
    return load_network(path), read_feeds([str(path.with_suffix(".feed.npz"))])


@pytest.mark.parametrize("path", PYTORCH_NETS, ids=lambda path: path.stem)
def test_the_reference_nets_pass(path):
    checks = checks_of(*reference(path))
    assert verdict_on(checks) == "pass"
    assert (checks[-1].type, checks[-1].verdict) == ("end-to-end", "pass")


def test_lenet_passes_on_real_digits():
    feed = read_feeds([str(DATA / "mnist_batch.npz")])
    checks = checks_of(load_network("lenet"), {k: Fed(v.array[:8]) for k, v in feed.items()})
    assert [check.verdict for check in checks] == ["pass"] * 12


def test_a_prelu_that_branches_on_its_output_is_blamed_alone():
    registry.load_plugin(DATA / "prelu_by_output.py")
    checks = checks_of(*reference(DATA / "pytorch_nets" / "prelu_negative_alpha.json"))
    assert {check.type for check in checks if check.failed} == {"prelu"}
    assert {check.verdict for check in checks[:-1] if check.type != "prelu"} == {"pass"}


def test_one_percent_in_one_op_is_blamed_on_that_op_and_not_on_its_twin():
    plant(registry.find("conv2d"), "Filter", "scale", only=lambda x, *_: x.shape[1] == 20)
    [check] = [check for check in checks_of(load_network("lenet")) if check.failed]
    assert check.name == "z2"
    assert [check.variables[row.name] for row in check.report.inputs if row.witness] == ["f2"]


def test_a_fault_in_the_wiring_fails_only_end_to_end(monkeypatch):
    backward = importlib.import_module("paddle_netop.engine.graph.backward")
    generated_op = backward.generated_op
    monkeypatch.setattr(
        backward, "generated_op", lambda kind, parts, *rest: generated_op(kind, parts[:1], *rest)
    )
    ops = [op("mul", "x w", "h"), op("mul", "h w", "y")]
    checks = checks_of(read_network(document({"x": [3, 4], "w": [4, 4]}, ops), "net"))
    assert [check.verdict for check in checks] == ["pass", "pass", "fail"]
    assert checks[-1].report.inputs[0].name == "w"


def test_end_to_end_runs_what_the_optimiser_made(monkeypatch):
    def swapped(ops, keep):
        wrong = registry.find("sigmoid_grad")
        return [
            executor.Op(wrong, o.input_slots, o.output_slots, {}) if o.is_grad else o for o in ops
        ]

    monkeypatch.setattr(executor, "prune", swapped)
    checks = checks_of(read_network(document({"x": [3, 4]}, [op("tanh", "x", "y")]), "net"))
    assert [check.verdict for check in checks] == ["pass", "fail"]


def test_ops_are_checked_at_the_values_that_they_meet():
    @operator()
    def squared(x):
        return x * x

    squared.backward(lambda x, dy: 2 * np.minimum(x, 50) * dy)
    for factor, verdict in [(1, "pass"), (100, "fail")]:
        ops = [op("scale", "x", "h", scale=factor), op("squared", "h", "y")]
        assert checks_of(read_network(document({"x": [9, 4]}, ops), "net"))[1].verdict == verdict


def test_values_that_pass_no_gradient_on_are_held_still_end_to_end():
    @operator(
        ["X", Slot("Weight", differentiable=False)], ["Out", Slot("Seen", differentiable=False)]
    )
    def weighted(x, weight):
        return x * weight, x * x

    weighted.shape(lambda x, weight: (x, x))
    weighted.backward(lambda x, weight, dy: (dy * weight, None))
    ops = [
        op("weighted", "x x", "h seen"),
        op("tanh", "h", "t"),
        op("elementwise_mul", "seen h", "p"),
        op("elementwise_mul", "p t", "y"),
    ]
    checks = checks_of(read_network(document({"x": [3, 4]}, ops, no_grad=["t"]), "net"))
    assert [check.verdict for check in checks] == ["pass", "skipped", "pass", "pass", "pass"]


@pytest.mark.parametrize("declared", [True, False])
def test_a_held_value_takes_no_name_of_the_users(declared):
    name = "t@HELD"
    ops = [
        *([] if declared else [op("sigmoid", "z", name)]),
        op("tanh", "x", "t"),
        op("elementwise_mul", "t x", "p"),
        op("mul", f"p {name}", "y"),
    ]
    variables = {"x": [3, 4], name if declared else "z": [4, 2]}
    checks = checks_of(read_network(document(variables, ops, no_grad=["t"]), "net"))
    assert (checks[-1].type, checks[-1].verdict) == ("end-to-end", "pass")


def test_what_has_no_gradient_is_skipped_and_a_net_of_nothing_else_is_inconclusive():
    variables, ops = {"x": [3], "z": [3]}, [op("tanh", "x", "h"), op("add_two", "h z", "y")]
    checks = checks_of(read_network(document(variables, ops, no_grad=["x"]), "net"))
    assert [check.verdict for check in checks] == ["skipped", "pass", "pass"]
    assert [row.name for row in checks[1].report.inputs] == ["Y"]
    frozen = read_network(document(variables, ops, no_grad=["x", "z"]), "net")
    assert verdict_on(checks_of(frozen)) == "inconclusive"


@pytest.mark.parametrize(
    ("only", "names"),
    [
        (["prelu"], ["h1", "h2"]),
        (["z?", "loss"], ["z1", "z2", "loss"]),
        (["end-to-end"], ["lenet"]),
    ],
)
def test_only_narrows_by_type_or_name(only, names):
    assert [check.name for check in checks_of(load_network("lenet"), only=only)] == names


def test_only_must_match_something():
    with pytest.raises(InputError, match="--only: unknown op 'prelo'; did you mean 'prelu'"):
        checks_of(load_network("lenet"), only=["prelo"])
