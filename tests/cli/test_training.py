from pathlib import Path

import numpy as np
import pytest
from support import DATA, document, op, write_json

from paddle_netop.engine.training.trainer import Trainer

MNIST = DATA / "mnist_batch.npz"
SQUARED_ERROR = [
    op("elementwise_sub", "p target", "error"),
    op("elementwise_mul", "error error", "square"),
    op("mean", "square", "loss"),
]


def regression(ops, **variables):
    variables = {
        "x": [8, 3],
        "target": [8, 1],
        "w": {"shape": [3, 1], "fill": 0.5, "parameter": True},
    } | variables
    write_json("net.json", document(variables, ops + SQUARED_ERROR, loss="loss"))
    rng = np.random.default_rng(0)
    x, target = rng.normal(size=(8, 3)), rng.normal(size=(8, 1))
    np.savez("data.npz", x=x, target=target)
    return x, target


def test_updates_follow_the_momentum_rule(cli):
    x, target = regression([op("mul", "x w", "p")])
    line = "paddle-run net.json --train --feed data.npz --dtype float64 --save w.npz"
    assert cli(line, "--epochs", 5, "--learning-rate", 0.1, "--momentum", 0.5).status == 0
    w, velocity = np.full((3, 1), 0.5), 0
    for _ in range(5):
        velocity = 0.5 * velocity + 2 * x.T @ (x @ w - target) / 8
        w = w - 0.1 * velocity
    np.testing.assert_allclose(np.load("w.npz")["w"], w, rtol=1e-12)


def test_lenet_learns_digits_and_its_parameters_are_read_back(cli):
    line = "paddle-run lenet --train --epochs 12 --batch 24 --save w.npz --json --feed"
    report = cli(line, MNIST, "--eval", MNIST).json
    assert report["steps"] == 36
    assert report["eval"]["accuracy"] > 0.9
    again = cli(
        "paddle-run lenet --fetch logits --fetch loss --json --feed w.npz --feed", MNIST
    ).json
    guesses = np.argmax(again["outputs"]["logits"]["values"], 1)
    assert (guesses == np.load(MNIST)["label"]).mean() == report["eval"]["accuracy"]
    assert again["loss"] == pytest.approx(report["eval"]["loss"], rel=1e-4)


def test_sequences_are_batched_whole(cli):
    lengths = np.random.default_rng(0).integers(1, 6, 50)
    label = np.arange(50) % 4
    tensors = {"words": np.repeat(label, lengths), "words@OFFSETS": np.r_[0, lengths.cumsum()]}
    np.savez("text.npz", label=label, **tensors)
    outcome = cli("paddle-run text_context --train --batch 8 --feed text.npz --eval text.npz")
    assert "accuracy 100.0%" in outcome.out
    assert "loss over 70 steps" in outcome.out


def test_running_statistics_carry_over_and_serve_the_evaluation(cli):
    one, zero = ({"shape": [3], "fill": fill, "parameter": True} for fill in (1, 0))
    ops = [op("batch_norm", "x g b m v", "n m v"), op("dropout", "n", "d"), op("mul", "d w", "p")]
    x, target = regression(ops, g=one, b=zero, m=zero, v=one)
    line = (
        "paddle-run net.json --train --feed data.npz --eval data.npz --learning-rate 0 --epochs 3"
    )
    report, saved = cli(line, "--save", "w.npz", "--json").json, np.load("w.npz")
    np.testing.assert_allclose(saved["m"], (1 - 0.9**3) * x.mean(0), rtol=1e-5)
    prediction = 0.5 * ((x - saved["m"]) / np.sqrt(saved["v"] + 1e-5)).sum(1, keepdims=True)
    assert report["eval"]["loss"] == pytest.approx(((prediction - target) ** 2).mean(), rel=1e-5)


def test_a_nan_stops_training_and_leaves_the_saved_file(cli):
    regression([op("mul", "x w", "h"), op("sqrt", "h", "p")])
    Path("w.npz").write_text("earlier")
    outcome = cli("paddle-run net.json --train --feed data.npz --save w.npz")
    assert outcome.status == 2
    assert "epoch 1, step 1: ops[1] sqrt: made the first NaN or infinity, in 'p'" in outcome.err
    assert Path("w.npz").read_text() == "earlier"


def test_an_interrupt_saves_the_last_whole_step(cli, monkeypatch):
    regression([op("mul", "x w", "p")])
    cli("paddle-run net.json --train --feed data.npz --epochs 2 --save two.npz")
    epoch = Trainer.epoch

    def interrupted(trainer, number):
        if number == 3:
            raise KeyboardInterrupt
        return epoch(trainer, number)

    monkeypatch.setattr(Trainer, "epoch", interrupted)
    assert cli("paddle-run net.json --train --feed data.npz --save cut.npz").status == 130
    np.testing.assert_array_equal(np.load("cut.npz")["w"], np.load("two.npz")["w"])


def test_missing_or_uneven_examples_are_refused(cli):
    np.savez("x.npz", x=np.load(MNIST)["x"])
    assert "no examples of 'label'" in cli("paddle-run mlp --train --feed x.npz").err
    np.savez("label.npz", label=[1, 2])
    assert (
        "64 of 'x', 2 of 'label'" in cli("paddle-run mlp --train --feed x.npz --feed label.npz").err
    )


@pytest.mark.parametrize("name", ["w@NEXT", "w@VELOCITY", "w@VELOCITY@NEXT", "w@1"])
def test_a_parameter_may_have_a_name_that_training_would_use(cli, name):
    ops = [op("mul", "x w", "h"), op("rowwise_add", ["h", name], "p")]
    x, target = regression(ops, **{name: {"value": [2], "parameter": True}})
    cli("paddle-run net.json --train --feed data.npz --epochs 1 --kernels plain --save w.npz")
    saved, error = np.load("w.npz"), x.sum(1, keepdims=True) / 2 + 2 - target
    np.testing.assert_allclose(saved["w"], 0.5 - 0.02 * 2 * x.T @ error / 8, rtol=1e-5)
    np.testing.assert_allclose(saved[name], [2 - 0.02 * 2 * error.mean()], rtol=1e-5)


@pytest.mark.parametrize("depth", [1, 2])
def test_the_evaluation_turns_dropout_off_within_step_nets(cli, depth):
    ops = [op("dropout", "x0", "y0")]
    for level in range(depth):
        step = {"inputs": [f"x{level}"], "outputs": [f"y{level}"], "ops": ops}
        loop = op("recurrent", {"X": f"x{level + 1}"}, {"Out": f"y{level + 1}"}, step_net=step)
        ops = [{"type": "net", "ops": [loop]}]
    ops = [
        op("transpose", "x", f"x{depth}", axes=[1, 2, 0, 3]),
        *ops,
        op("elementwise_mul", f"y{depth} w", "z"),
        op("mean", "z", "loss"),
    ]
    variables = {"x": [None, 2, 3, 1], "w": {"value": [2.0], "parameter": True}}
    write_json("net.json", document(variables, ops, loss="loss"))
    np.savez("data.npz", x=(x := np.random.default_rng(0).uniform(1, 2, (8, 2, 3, 1))))
    line = "paddle-run net.json --train --feed data.npz --eval data.npz --learning-rate 0 --json"
    assert cli(line).json["eval"]["loss"] == pytest.approx(2 * x.mean(), rel=1e-5)
