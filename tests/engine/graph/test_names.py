"""A user may take any name that we would generate, and random ops draw apart."""

import itertools
import json
import zlib

import numpy as np
import pytest
from support import document, op

from paddle_netop.engine import InputError, NetOp, backward, create_op, grad_op, run
from paddle_netop.engine.io.netfile import load_network, read_network, save_network
from paddle_netop.engine.runtime.feed import Fed
from paddle_netop.engine.runtime.runner import Run, Settings
from paddle_netop.kernels import Slot, operator

X, W = np.array([[0.5, -1.0], [2.0, 0.25]]), np.array([[1.0, 2.0], [-0.5, 0.75]])
GENERATED = [
    *("h@0", "h@1", "h@2", "w@1", "h@mul0", "h@mul0@1", "h@sum", "spare@ZERO"),
    *("w@GRAD@RENAME@0@0", "w@GRAD@RENAME@1@0", "h@1@GRAD@RENAME@0@1", "x@OFFSETS", "x@GRADE"),
]


def fc(x, w, out):
    return op("fc", {"X": x, "W": w}, [out], activation="tanh")


def tangled(name, declared):
    """It overwrites h, shares w and leaves `spare` unused. `name` is 3·x, and spans all that."""
    ops = [
        *([] if declared else [op("scale", "x", [name], scale=3)]),
        fc("x", "w", "h"),
        fc("h", "w", "h"),
        op("split", "h", "kept spare", sections=[1, 1]),
        op("elementwise_mul", ["kept", name], "y"),
    ]
    values = {"x": X, "w": W} | ({name: 3 * X} if declared else {})
    variables = {k: {"value": v.tolist(), "dtype": "float64"} for k, v in values.items()}
    return read_network(document(variables, ops, loss="y"), "net")


@pytest.mark.parametrize("saved", [False, True])
@pytest.mark.parametrize("declared", [False, True])
@pytest.mark.parametrize("name", GENERATED)
def test_a_generated_name_gives_way(name, declared, saved, tmp_path):
    def fetched(name):
        whole = tangled(name, declared).with_backward()
        if saved:
            save_network(whole, tmp_path / "step.json")
            whole = load_network(tmp_path / "step.json")
        feed = {name: Fed(3 * X)} if declared else {}
        fetch = ["h", "w", name, "y", "w@GRAD", "x@GRAD", f"{name}@GRAD"]
        return list(Run(whole, feed, fetch=fetch).step().values())

    h = np.tanh(np.tanh(X @ W) @ W)
    found = fetched(name)
    np.testing.assert_allclose(found[:4], [h, W, 3 * X, h[:1] * 3 * X], 1e-14)
    np.testing.assert_array_equal(found, fetched("harmless"))


@pytest.mark.parametrize("name", ["h@1", "h@ZERO", "h@GRAD", "h@GRADE"])
def test_a_final_output_is_reported_under_any_name(name):
    ops = [op("scale", "x", "h", scale=2), op("add", "h h", [name])]
    network = read_network(document({"x": {"value": [1]}}, ops), "net")
    assert Run(network).step() == {name: [4]}
    assert Run(network, fetch=["h"]).step() == {"h": [2]}


@pytest.mark.parametrize("as_input", [False, True])
def test_ops_that_were_created_apart(as_input):
    ops = [op("scale", "x", "h@mul0", scale=3), fc("h@mul0" if as_input else "x", "w", "h")]
    scope = {"x": X, "w": W}
    run(NetOp(map(create_op, ops)).seal(), scope)
    np.testing.assert_array_equal(scope["h@mul0"], 3 * X)
    np.testing.assert_allclose(scope["h"], np.tanh((3 * X if as_input else X) @ W))


def test_an_output_that_is_kept_for_the_gradient_gives_way():
    doubled = operator(outputs=["Out", Slot("Kept", optional=True, grad_needs="value")], type="two")
    doubled(lambda x: (2 * x, -x)).shape(lambda x: (x, x))
    ops = [op("scale", "x", "y@Kept", scale=3), op("two", "x", "y")]
    scope = {"x": X}
    run(create_op({"type": "net", "ops": ops}), scope)
    np.testing.assert_array_equal(scope["y@Kept"], 3 * X)


@pytest.mark.parametrize("name", ["@OUT@0@", "@NEXT@0@"])
def test_names_within_a_step_net(name):
    ops = [op("scale", "x", [name], scale=2), op("add_two", [name, "before"], "after")]
    step = {"inputs": ["x"], "memories": [["before", "after"]], "outputs": ["after"], "ops": ops}
    scope = {"x": X, "zero": np.zeros(2)}
    run(create_op(op("recurrent", {"X": "x", "InitialMemory": "zero"}, "y", step_net=step)), scope)
    np.testing.assert_array_equal(scope["y"], 2 * X.cumsum(0))


def test_names_that_users_ask_by_are_refused_when_they_are_taken():
    with pytest.raises(InputError, match="'x@GRAD' is the name that backward gives"):
        backward(create_op(op("add_two", "x x@GRAD", "y")))
    ops = [op("tanh", "x", "y"), op("exp", "x", "y@OFFSETS")]
    with pytest.raises(InputError, match="'y@OFFSETS' is a variable, and the name of the offsets"):
        run(create_op({"type": "net", "ops": ops}), {"x": X, "x@OFFSETS": [0, 2]})


@pytest.mark.parametrize("kind", ["step", "failure"])
def test_what_the_first_release_saved_keeps_its_overwritten_names(kind, tmp_path):
    ops = [op("scale", "x", "h", scale=2), op("scale", "h", "h", scale=3)]
    network = read_network(document({"x": [1]}, ops, loss="h"), "net")
    save_network(network.with_backward() if kind == "step" else network, tmp_path / "saved.json")
    content = json.loads((tmp_path / "saved.json").read_text())
    assert content.pop("overwrites") == {"h@1": "h"}  # the one key that 0.1.0 did not write
    saved = read_network(content, "saved")
    whole = saved if kind == "step" else saved.with_backward()
    results = Run(whole, {"x": Fed(np.ones(1))}, fetch=["h", "h@0", "x@GRAD"]).step()
    assert results == {"h": [6], "h@0": [2], "x@GRAD": [6]}


ONES = np.ones((4, 2500))
TWINS = "plumless", "buckeroo"


def in_a_step_net(ops, output):
    step = {"inputs": ["x"], "outputs": [output], "ops": ops}
    return [op("recurrent", {"X": "x"}, [output], step_net=step)]


def chain(*names):
    return [op("dropout", [a], [b]) for a, b in itertools.pairwise(["x", *names])]


@pytest.mark.parametrize(
    ("ops", "count"),
    [
        (chain("h", "h", "h"), 3),
        (chain(*TWINS, "h"), 3),
        (in_a_step_net(chain("h", "h"), "h"), 2),
        ([*in_a_step_net(chain("h"), "h"), op("scale", "h", "x")] * 2, 2),
        ([*chain("h"), op("dropout", "h", "h", seed=zlib.crc32(b"h") >> 1)], 2),
    ],
    ids=["overwritten", "equal checksums", "step net", "two step nets", "given"],
)
def test_random_ops_draw_apart_and_their_gradients_follow(ops, count, tmp_path):
    assert len({zlib.crc32(name.encode()) for name in TWINS}) == 1
    network = read_network(document({"x": list(ONES.shape)}, ops), "net").with_backward()
    save_network(network, tmp_path / "step.json")
    for whole in network, load_network(tmp_path / "step.json"):
        results = Run(whole, {"x": Fed(ONES)}, Settings(kernels="plain"), ["h", "x@GRAD"]).step()
        assert (results["h"] != 0).mean() == pytest.approx(0.5**count, abs=0.02)
        np.testing.assert_array_equal(results["x@GRAD"], results["h"])


@pytest.mark.parametrize("together", [False, True])
def test_gradients_follow_a_moved_seed_from_python(together):
    ops = [create_op(entry) for entry in chain(*TWINS)]
    net = NetOp(ops).seal()
    whole = NetOp([*ops, *map(grad_op, ops[::-1])]).seal()
    scope = {"x": ONES, f"{TWINS[1]}@GRAD": ONES}
    for part in [whole] if together else [net, backward(net)]:
        run(part, scope)
    assert (scope["x@GRAD"] != 0).mean() == pytest.approx(0.25, abs=0.02)
    np.testing.assert_array_equal(scope["x@GRAD"], scope[TWINS[1]])


def test_a_written_out_grad_op_draws_as_its_forward():
    slots = {"X": "@EMPTY@", "Out": "@EMPTY@", "Out@GRAD": "h@GRAD"}
    ops = [*chain("h"), op("dropout_grad", slots, "x@GRAD")]
    scope = {"x": ONES, "h@GRAD": ONES}
    run(create_op({"type": "net", "ops": ops}), scope)
    np.testing.assert_array_equal(scope["x@GRAD"], scope["h"])


def test_seeds_that_are_given_stay_and_may_tie_two_masks():
    scope = {"x": ONES}
    ops = [op("dropout", "x", name, seed=7) for name in "ab"]
    run(create_op({"type": "net", "ops": ops}), scope)
    np.testing.assert_array_equal(scope["a"], scope["b"])
