"""Training an ONNX model: its loss, the optimizers, checkpoints, and the way back out."""

import json
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator
from onnx_import.models import floats, model

from paddle_netop.engine.io.onnx import writer

TRAIN = "paddle-run m.onnx --train --feed data.npz"
LINEAR = "g (float[N, 4] x) => (float[N, 3] y) { p = MatMul (x, w)  y = Add (p, b) }"
DROPPING = """g (float[N, 4] x) => (y) {
    n, m, v = BatchNormalization <training_mode = 1> (x, gain, shift, mean, variance)
    h = Dropout (n, ratio, on)
    y = MatMul (h, w)
}"""
X, LABELS = floats(22, 4), np.arange(22) % 3


def write(text=LINEAR, x=X, label=LABELS, **weights):
    proto = model(text, **(weights or {"w": (4, 3), "b": (3,)}))
    onnx.save(proto, "m.onnx")
    np.savez("data.npz", x=x, label=label)
    return stored(proto)


def write_dropping():
    vectors = {"gain": (4,), "shift": (4,), "mean": (4,), "variance": np.ones(4, "f4")}
    return write(DROPPING, w=(4, 3), **vectors, ratio=np.float32(0.3), on=np.array(True))


def stored(proto):
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in proto.graph.initializer}


def gradients(values, head, label):
    scores = X @ values["w"] + values["b"]
    if head == "mse":
        dscores = 2 * (scores - label) / scores.size
    else:
        dscores = (np.exp(scores) / np.exp(scores).sum(1)[:, None] - np.eye(3)[label]) / len(X)
    return {"w": X.T @ dscores, "b": dscores.sum(0)}


@pytest.mark.parametrize("head", ["cross-entropy", "mse"])
@pytest.mark.parametrize(
    ("flags", "rate", "coupled", "decoupled"),
    [
        ("--weight-decay 0.1", 0.02, 0.1, 0),
        ("--optimizer adam --weight-decay 0.1", 1e-3, 0.1, 0),
        ("--optimizer adamw --learning-rate 0.05", 0.05, 0, 0.01),
    ],
)
def test_steps_follow_the_formulas(head, flags, rate, coupled, decoupled, cli):
    label = LABELS if head != "mse" else floats(22, 3)
    values = {name: value.astype("f8") for name, value in write(label=label).items()}
    means, squares = dict.fromkeys(values, 0), dict.fromkeys(values, 0)
    for t in range(1, 6):
        for name, g in gradients(values, head, label).items():
            g = g + coupled * values[name]
            if "adam" in flags:
                means[name], squares[name] = (
                    0.9 * means[name] + 0.1 * g,
                    0.999 * squares[name] + 0.001 * g**2,
                )
                step = means[name] / (1 - 0.9**t) / (np.sqrt(squares[name] / (1 - 0.999**t)) + 1e-8)
            else:
                step = means[name] = 0.9 * means[name] + g
            values[name] = values[name] * (1 - rate * decoupled) - rate * step
    assert cli(f"{TRAIN} --head {head} --epochs 5 --dtype float64 --save w.npz {flags}").status == 0
    for name, value in np.load("w.npz").items():
        np.testing.assert_allclose(value, values[name], 1e-9)


def test_scores_for_each_token_and_a_short_last_batch(cli):
    text = """g (int64[B, T] x) => (y) {
        e = Gather (table, x)
        shape = Shape (e)
        rows = Flatten <axis = 2> (e)
        y = Reshape (rows, shape)
    }"""
    ids = np.random.default_rng(0).integers(5, size=(11, 7))
    write(text, ids, (ids + 1) % 5, table=(5, 5))
    np.savez("test.npz", x=ids[:6, :3], label=(ids[:6, :3] + 1) % 5)
    flags = "--head cross-entropy --batch 4 --optimizer adam --learning-rate 0.2 --eval test.npz"
    assert cli(f"{TRAIN} {flags} --json").json["eval"]["accuracy"] == 1


def test_an_output_is_the_loss_and_frozen_parameters_stay(cli):
    text = (
        "g (float[N, 4] x) => (y, cost) { p = MatMul (x, w)  y = Add (p, b)  cost = ReduceL2 (y) }"
    )
    before = write(text)
    assert "picks one of its outputs ('y', 'cost')" in cli(TRAIN).err
    report = cli(f"{TRAIN} --loss cost --freeze 'b*' --save w.npz --json").json
    assert report["loss"] < report["epochs"][0]["loss"]
    after = np.load("w.npz")
    assert (after["b"] == before["b"]).all() and (after["w"] != before["w"]).all()


FIXED = "g (float[8, 4] x) => (y) { h = Reshape (x, shape)  y = MatMul (h, w) }"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--loss why", "--loss: unknown output 'why'"),
        ("--head cross-entropy --freeze nothing", "--freeze: unknown parameter"),
        ("--head cross-entropy --optimizer adam --momentum 0.5", "--momentum does nothing"),
        ("--head mse", "'label' has shape [22]"),
        ("--head cross-entropy --eval bad.npz", "bad.npz: a last batch of 22"),
        ("--head cross-entropy --checkpoint data.npz", "data.npz: is not a checkpoint"),
        ("--head cross-entropy --checkpoint c.npz --save c.npz", "at once"),
    ],
)
def test_refusals_come_before_the_first_step(flags, message, cli, monkeypatch):
    write()
    np.savez("bad.npz", x=X, label=LABELS + 1)
    monkeypatch.delattr("paddle_netop.engine.training.trainer.Trainer.epoch")
    outcome = cli(f"{TRAIN} {flags}")
    assert outcome.status == 2 and message in outcome.err


def test_a_last_batch_that_cannot_fit_is_refused_first(cli, monkeypatch):
    write(FIXED, w=(4, 3), shape=np.array([8, 4]))
    monkeypatch.delattr("paddle_netop.engine.training.trainer.Trainer.epoch")
    assert "a last batch of 6 (examples 16 to 21)" in cli(f"{TRAIN} --head cross-entropy").err


@pytest.mark.parametrize("is_baked", [False, True])
def test_a_fixed_batch_size_gives_way_only_if_the_loss_stays(is_baked, cli):
    mean = "s = ReduceSum (q)  y = Div (s, count)" if is_baked else "y = ReduceMean (q)"
    text = f"g (float[8, 4] x) => (y) {{ p = MatMul (x, w)  q = Mul (p, p)  {mean} }}"
    write(text, w=(4, 3), count=np.float32(24))
    outcome = cli(f"{TRAIN} --loss y")
    assert (outcome.status, "exported for batches of 8" in outcome.err) == (2 * is_baked, is_baked)


def test_a_fed_constant_and_a_scalar_input_are_used_and_the_constant_is_saved(cli):
    text = "g (float[N, 4] x, float t) => (y) { p = MatMul (x, w)  q = Mul (p, t)  y = Mul (q, c) }"
    write(text, w=(4, 3), c=np.float32(1))
    np.savez("more.npz", t=2.0, c=0.5)
    assert cli(f"{TRAIN} --feed more.npz --head cross-entropy --save tuned.onnx").status == 0
    assert stored(onnx.load("tuned.onnx"))["c"] == 0.5


def test_likely_slips_get_a_note(cli):
    proto = model("g (float[N, 4] x) => (y) { p = MatMul (x, w)  y = Softmax (p) }", w=(4, 3))
    proto.producer_name = "pytorch"
    proto.graph.initializer[0].name = proto.graph.node[0].input[1] = "onnx::MatMul_1"
    write()
    onnx.save(proto, "m.onnx")
    notes = cli(f"{TRAIN} --head cross-entropy").err
    assert "holds probabilities" in notes and "folded or merged parameters" in notes


RESUMABLE = f"{TRAIN} --head cross-entropy --optimizer adamw --batch 8 --eval data.npz --json"


def test_a_killed_run_ends_as_an_unbroken_one(cli):
    write_dropping()
    words = f"{RESUMABLE} --checkpoint c.npz --save resumed.npz".split()
    process = subprocess.Popen(
        [Path(sys.executable).with_name(words[0]), *words[1:], "--epochs=99999"]
    )
    while not Path("c.npz").exists() and process.poll() is None:
        time.sleep(0.01)
    process.kill()
    assert process.wait() == -signal.SIGKILL
    saved = np.load("c.npz")
    epochs = f"--epochs {len(json.loads(saved['progress'].tobytes())['epochs']) + 3}"
    assert saved["format"] == 1
    resumed, whole = (
        cli(f"{' '.join(words)} {epochs}"),
        cli(f"{RESUMABLE} --save whole.npz {epochs}"),
    )
    assert "resuming" in resumed.err and resumed.json == whole.json
    np.testing.assert_equal(dict(np.load("resumed.npz")), dict(np.load("whole.npz")))


def test_another_runs_checkpoint_is_refused_and_kept(cli):
    write()
    cli(f"{RESUMABLE} --checkpoint c.npz --epochs 2")
    before = Path("c.npz").read_bytes()
    assert "differs in --seed" in cli(f"{RESUMABLE} --checkpoint c.npz --seed 1").err
    assert "past --epochs 1" in cli(f"{RESUMABLE} --checkpoint c.npz --epochs 1").err
    assert cli(f"{RESUMABLE} --checkpoint c.npz --epochs 2").json["steps"] == 6
    np.savez("later.npz", **{**np.load("c.npz"), "format": 2})
    assert "format 1, not 2" in cli(f"{RESUMABLE} --checkpoint later.npz").err
    write(w=floats(4, 3), b=(3,))
    assert "differs in the net" in cli(f"{RESUMABLE} --checkpoint c.npz").err
    write(label=LABELS[::-1])
    assert "differs in the examples" in cli(f"{RESUMABLE} --checkpoint c.npz").err
    assert Path("c.npz").read_bytes() == before


def test_running_statistics_follow_the_data(cli):
    write_dropping()
    cli(f"{TRAIN} --head cross-entropy --epochs 150 --save w.npz")
    np.testing.assert_allclose(np.load("w.npz")["mean"], X.mean(0), atol=1e-5)
    np.testing.assert_allclose(np.load("w.npz")["variance"], X.var(0), atol=1e-5)
    cli(f"{TRAIN} --head cross-entropy --freeze mean --save w.npz")
    np.testing.assert_array_equal(np.load("w.npz")["mean"], write_dropping()["mean"])


@pytest.mark.parametrize("form", ["plain", "half", "constant nodes", "external", "huge"])
def test_the_saved_model_is_the_users_own_with_new_weights(form, cli, monkeypatch):
    kind, x = (
        ("float16", floats(22, 100).astype("f2")) if form == "half" else ("float", floats(22, 100))
    )
    text = LINEAR.replace("float[N, 4]", "float[N, 100]").replace("float", kind)
    write(text, x, w=(floats(100, 3) / 9).astype(x.dtype), b=np.zeros(3, x.dtype))
    proto = onnx.load("m.onnx")
    while form == "constant nodes" and proto.graph.initializer:
        tensor = proto.graph.initializer.pop()
        proto.graph.node.insert(
            0, onnx.helper.make_node("Constant", [], [tensor.name], value=tensor)
        )
    onnx.save(proto, "m.onnx", save_as_external_data=form == "external", size_threshold=0)
    if form == "huge":
        monkeypatch.setattr(writer, "_MOST_BYTES", 100)
    for name in "tuned.onnx", "w.safetensors":
        report = cli(f"{TRAIN} --head cross-entropy --eval data.npz --json --save {name}").json
    assert Path("tuned.onnx.data").exists() == (form == "huge")

    onnx.checker.check_model("tuned.onnx", full_check=True)
    tuned = onnx.load("tuned.onnx")
    assert [n.op_type for n in tuned.graph.node] == [n.op_type for n in proto.graph.node]
    assert (tuned.graph.input, tuned.graph.output) == (proto.graph.input, proto.graph.output)
    (y,) = ReferenceEvaluator(tuned).run(None, {"x": x})
    assert (y.argmax(1) == LABELS).mean() == report["eval"]["accuracy"] > 0.9
    cli("paddle-run m.onnx --feed data.npz --feed w.safetensors --save y.npy")
    np.testing.assert_allclose(y, np.load("y.npy"), atol=0.01 if form == "half" else 1e-5)
