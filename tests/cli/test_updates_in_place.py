"""Training changes the weights where they lie, and none the worse for it."""

import json
import signal
import tracemalloc
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from support import document, op, write_json

from paddle_netop.engine.training import checkpoint, updates

TRAIN = "paddle-run net.json --train --feed data.npz --dtype float64 --json"
LAYERS = [op("matmul", "x a", "h"), op("matmul", "h b", "p")]


def write(ops, **shapes):
    """A net whose loss is the mean square of `p`. Gives the examples and the starting weights."""
    rng = np.random.default_rng(0)
    values = {name: rng.normal(size=shape) / 2 for name, shape in {"x": (8, 3), **shapes}.items()}
    variables = {name: {"shape": shape, "parameter": True} for name, shape in shapes.items()}
    ops = [*ops, op("elementwise_mul", "p p", "square"), op("mean", "square", "loss")]
    write_json("net.json", document({"x": [8, 3]} | variables, ops, loss="loss"))
    np.savez("data.npz", **values)
    return values.values()


@pytest.mark.parametrize("kernels", ["fast", "plain"])
def test_adamw_in_blocks_follows_the_formula(cli, monkeypatch, kernels):
    monkeypatch.setitem(updates._BLOCK, "cpu", 5000)
    x, *weights = write(LAYERS, a=(3, 4000), b=(4000, 2))
    assert cli(f"{TRAIN} --optimizer adamw --epochs 3 --save w.npz --kernels {kernels}").status == 0
    means, squares = [0, 0], [0, 0]
    for step in 1, 2, 3:
        a, b = weights
        dp = 2 * x @ a @ b / 16
        for k, g in enumerate([x.T @ dp @ b.T, (x @ a).T @ dp]):
            means[k], squares[k] = 0.9 * means[k] + 0.1 * g, 0.999 * squares[k] + 0.001 * g * g
            change = means[k] / (1 - 0.9**step) / (np.sqrt(squares[k] / (1 - 0.999**step)) + 1e-8)
            weights[k] = weights[k] * (1 - 1e-5) - 1e-3 * change
    for name, expected in zip("ab", weights):
        np.testing.assert_allclose(np.load("w.npz")[name], expected, atol=1e-11)


@pytest.mark.parametrize("kernels", ["fast", "plain"])
def test_momentum_follows_the_formula(cli, kernels):
    x, *weights = write(LAYERS, a=(3, 4000), b=(4000, 2))
    flags = "--epochs 3 --learning-rate 1e-4 --momentum 0.5 --weight-decay 0.1"
    assert cli(f"{TRAIN} {flags} --save w.npz --kernels {kernels}").status == 0
    velocities = [0, 0]
    for _ in range(3):
        a, b = weights
        dp = 2 * x @ a @ b / 16
        for k, g in enumerate([x.T @ dp @ b.T, (x @ a).T @ dp]):
            velocities[k] = 0.5 * velocities[k] + g + 0.1 * weights[k]
            weights[k] = weights[k] - 1e-4 * velocities[k]
    for name, expected in zip("ab", weights):
        np.testing.assert_allclose(np.load("w.npz")[name], expected, atol=1e-11)


@pytest.mark.parametrize("flags", ["--kernels plain", "--kernels fast", "--no-optimize"])
def test_a_weight_waits_for_the_last_reader_of_a_view_of_it(cli, flags):
    """b's gradient is complete before a's is computed, from a view of b that passes none on."""
    ops = [
        op("reshape", "b", "view", shape=[3, 3]),
        op("matmul", "x a", "g"),
        op("matmul", "g view", "h"),
        op("matmul", "h b", "p"),
    ]
    x, a, b = write(ops, a=(3, 3), b=(3, 3))
    write_json("net.json", json.loads(Path("net.json").read_text()) | {"no_grad": ["view"]})
    assert cli(f"{TRAIN} --epochs 1 --learning-rate 1 --save w.npz {flags}").status == 0
    dp = 2 * x @ a @ b @ b / 24
    np.testing.assert_allclose(np.load("w.npz")["a"], a - x.T @ dp @ b.T @ b.T)
    np.testing.assert_allclose(np.load("w.npz")["b"], b - (x @ a @ b).T @ dp)


def stopping(monkeypatch, stop):
    """In the third step, between the updates of its two weights."""
    update, calls = updates.Updates._update, []

    def stopped(self, name, gradient):
        calls.append(name)
        if len(calls) == 6:
            stop()
        update(self, name, gradient)

    monkeypatch.setattr(updates.Updates, "_update", stopped)


@pytest.mark.parametrize("kind", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_between_two_updates_waits_for_the_step_to_end(cli, monkeypatch, kind):
    write(LAYERS, a=(3, 4), b=(4, 2))
    cli(f"{TRAIN} --epochs 3 --save three.npz")
    stopping(monkeypatch, lambda: signal.raise_signal(kind))
    before = signal.signal(kind, signal.default_int_handler)
    try:
        assert cli(f"{TRAIN} --save cut.npz").status == 130
        assert signal.getsignal(kind) is signal.default_int_handler
    finally:
        signal.signal(kind, before)
    for name in "ab":
        np.testing.assert_array_equal(np.load("cut.npz")[name], np.load("three.npz")[name])


def test_half_a_step_is_never_saved(cli, monkeypatch):
    def interrupt():
        raise KeyboardInterrupt

    write(LAYERS, a=(3, 4), b=(4, 2))
    stopping(monkeypatch, interrupt)
    outcome = cli(f"{TRAIN} --save cut.npz")
    assert (outcome.status, Path("cut.npz").exists()) == (130, False)
    assert "saved nothing" in outcome.err


@pytest.mark.parametrize("kernels", ["fast", "plain"])
def test_a_nan_in_backward_is_traced_after_later_weights_have_changed(cli, kernels):
    ops = [op("elementwise_sub", "a a", "zero"), op("sqrt", "zero", "root")]
    ops += [op("matmul", "x root", "h"), op("matmul", "h b", "p")]
    write(ops, a=(3, 4000), b=(4000, 2))
    outcome = cli(f"{TRAIN} --save w.npz --checkpoint c.npz --kernels {kernels}")
    assert outcome.status == 2
    assert "step 1" in outcome.err
    assert "ops[1] sqrt_grad" in outcome.err
    assert not Path("w.npz").exists()
    assert not Path("c.npz").exists()


@pytest.mark.parametrize("kernels", ["fast", "plain"])
def test_an_update_that_overflows_is_named(cli, kernels):
    x, a, b = write(LAYERS, a=(3, 4000), b=(4000, 2))
    np.savez("data.npz", x=x * 1e100, a=a, b=b)
    outcome = cli(f"{TRAIN} --optimizer adam --save w.npz --kernels {kernels}")
    assert (outcome.status, Path("w.npz").exists()) == (2, False)
    assert "adam 'b': made the first NaN or infinity, in 'b@SQUARE'" in outcome.err


@pytest.mark.parametrize("flags", ["", "--checkpoint c.npz", "--save tuned.onnx"])
def test_adamw_holds_the_weights_and_two_moments_and_little_else(cli, monkeypatch, flags):
    """With a last batch that is short, for which the model is converted again."""
    monkeypatch.setitem(updates._BLOCK, "cpu", 5000)
    rng, width, depth = np.random.default_rng(0), 400, 12
    weights = rng.standard_normal((depth, width, width), np.float32) / 20
    stored = [numpy_helper.from_array(w, f"w{k}") for k, w in enumerate(weights)]
    nodes = [helper.make_node("MatMul", [f"x{k}", f"w{k}"], [f"x{k + 1}"]) for k in range(depth)]
    ends = ([helper.make_tensor_value_info(f"x{k}", 1, ["n", width])] for k in (0, depth))
    graph = helper.make_graph(nodes, "g", *ends, stored)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)])
    onnx.save(model, "m.onnx", save_as_external_data=True)
    np.savez("d.npz", x0=rng.standard_normal((6, width), np.float32), label=np.arange(6))
    line = "paddle-run m.onnx --train --feed d.npz --head cross-entropy --optimizer adamw --batch 4"
    assert cli(f"{line} --epochs 1 --kernels plain {flags}").status == 0  # and imports all
    Path("c.npz").unlink(missing_ok=True)
    tracemalloc.start()
    try:
        assert cli(f"{line} --epochs 2 --kernels plain {flags}").status == 0
        copies = tracemalloc.get_traced_memory()[1] / weights.nbytes
    finally:
        tracemalloc.stop()
    assert 3 < copies < 3.6


def test_each_loss_is_encoded_once_however_many_checkpoints_hold_it(cli, monkeypatch):
    write(LAYERS, a=(3, 4), b=(4, 2))
    encode, texts = checkpoint._json, []
    monkeypatch.setattr(checkpoint, "_json", lambda x: texts.append(encode(x)) or texts[-1])
    report = cli(f"{TRAIN} --epochs 40 --batch 2 --kernels plain --checkpoint c.npz").json
    text = np.load("c.npz")["progress"].tobytes()
    assert sum(map(len, texts)) <= len(text)
    progress = json.loads(text)
    assert progress["epochs"] == report["epochs"]
    means = np.reshape(progress["losses"], (40, 4)).mean(1)
    np.testing.assert_allclose(means, [epoch["loss"] for epoch in report["epochs"]])
