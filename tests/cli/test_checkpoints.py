"""A checkpoint resumes the run that wrote it, and no other."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from support import DATA, document, op, write_json

from paddle_netop.engine.training.trainer import Trainer

TRAIN = "paddle-run net.json --train --feed data.npz --feed start.npz --checkpoint c.npz --json"
X = np.sin(np.arange(32.0)).reshape(8, 4)


def write(fill=1.0, w=0.5, scale=2.0):
    variables = {"x": [None, 4], "w": {"shape": [4], "parameter": True}}
    variables |= {"shift": {"shape": [None, 4], "fill": fill}, "scale": {"value": [1.0]}}
    ops = [op("elementwise_mul", "x w", "a"), op("elementwise_add", "a shift", "b")]
    ops += [
        op("elementwise_mul", "b scale", "c"),
        op("softplus", "c", "d"),
        op("mean", "d", "loss"),
    ]
    write_json("net.json", document(variables, ops, loss="loss"))
    np.savez("data.npz", x=X, scale=[scale])
    np.savez("start.npz", w=np.full(4, w))


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"w": 0.6}, "starting weights"), ({"fill": 2.0}, "constants"), ({"scale": 3.0}, "constants")],
)
def test_other_starting_values_are_refused(change, cause, cli):
    write()
    assert cli(f"{TRAIN} --epochs 2").status == 0
    before = Path("c.npz").read_bytes()
    write(**change)
    outcome = cli(f"{TRAIN} --epochs 4")
    assert (
        outcome.status == 2 and f"c.npz: is from a run that differs in the {cause};" in outcome.err
    )
    assert Path("c.npz").read_bytes() == before


def test_a_run_that_saves_over_its_start_goes_on(cli, monkeypatch):
    write()
    whole = cli(f"{TRAIN} --epochs 6 --checkpoint other.npz").json
    epoch = Trainer.epoch

    def stopping(trainer, number):
        yield from epoch(trainer, number)
        if number == 4:
            raise KeyboardInterrupt

    assert cli(f"{TRAIN} --epochs 2 --save start.npz").status == 0
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "epoch", stopping)
        assert cli(f"{TRAIN} --epochs 6 --save start.npz").status == 130
    assert cli(f"{TRAIN} --epochs 6 --save start.npz").json == whole


@pytest.mark.parametrize("epochs", [2, 3])
def test_the_figures_are_those_of_the_file_given_now(epochs, cli):
    write()
    np.savez("other.npz", x=-2 * X[:5])
    cli(f"{TRAIN} --epochs 2 --eval data.npz")
    resumed = cli(f"{TRAIN} --epochs {epochs} --eval other.npz").json
    whole = cli(f"{TRAIN} --epochs {epochs} --eval other.npz --checkpoint other.run.npz").json
    assert resumed["epochs"][0]["eval"] is None and resumed["epochs"][1:] == whole["epochs"][1:]
    assert cli(f"{TRAIN} --epochs {epochs}").json["eval"] is None


RELEASED = {
    "net": "net.json --feed rows.npz --eval rows.npz --feed start.npz --freeze b",
    "layers": "layers.onnx --head cross-entropy --feed rows.npz --eval rows.npz",
    "masked": "masked.onnx --head cross-entropy --feed ids.npz --eval ids.npz",
    "tied": "tied.onnx --head cross-entropy --feed ids.npz --eval ids.npz",
    "merged": "merged.onnx --head cross-entropy --feed rows.npz --eval rows.npz",
}
"""Version 0.1.0 wrote each checkpoint after two epochs of these, and `losses.json` after four.

It trained the mask of `masked`, a tied head apart from its table, and two merged norms as one.
"""
RECIPE = "--train --batch 5 --optimizer adam --learning-rate 0.05 --kernels plain --json"


@pytest.fixture
def released(cli):
    shutil.copytree(DATA / "checkpoints" / "0.1.0", ".", dirs_exist_ok=True)
    return json.loads(Path("losses.json").read_text())


@pytest.mark.parametrize("name", RELEASED)
def test_a_checkpoint_of_the_first_release_resumes(name, released, cli):
    command = f"paddle-run {RELEASED[name]} {RECIPE} --checkpoint {name}.checkpoint.npz"
    for epochs in 2, 3, 4:
        outcome = cli(f"{command} --epochs {epochs}")
        assert "resuming" in outcome.err, outcome.err
    losses = [[epoch["loss"], epoch["eval"]["loss"]] for epoch in outcome.json["epochs"]]
    alike = 2 if name in ("masked", "merged") else 4  # these go on without the fault
    np.testing.assert_allclose(losses[:alike], released[name][:alike], 1e-5)
    assert losses[3][1] < losses[1][1]


@pytest.mark.parametrize("name", ["masked", "tied", "merged"])
def test_weights_of_the_first_release_mean_what_they_did(name, released, cli):
    report = cli(f"paddle-run {RELEASED[name]} --feed {name}.after2.npz --json").json
    assert report["eval"]["loss"] == pytest.approx(released[name][1][1], 1e-5)


@pytest.mark.parametrize("flags", ["--feed w.npz", "--feed b.npz"])
def test_a_checkpoint_of_the_first_release_refuses_other_weights(flags, released, cli):
    start = np.load("start.npz")
    np.savez("w.npz", w=start["w"] * 1.01)
    np.savez("b.npz", b=start["b"] + 1)  # frozen, and of no effect on the loss
    outcome = cli(f"paddle-run {RELEASED['net']} {RECIPE} --checkpoint net.checkpoint.npz {flags}")
    assert outcome.status == 2 and "the starting weights" in outcome.err


def test_a_checkpoint_of_the_first_release_refuses_another_net(released, cli):
    Path("net.json").write_text(Path("net.json").read_text().replace("logits", "scores"))
    Path("layers.onnx").write_bytes(Path("layers.onnx").read_bytes().replace(b"plus", b"sign"))
    for name in "net", "layers":
        outcome = cli(f"paddle-run {RELEASED[name]} {RECIPE} --checkpoint {name}.checkpoint.npz")
        assert "differs in the net" in outcome.err


def test_a_checkpoint_of_the_first_release_refuses_another_freeze(released, cli):
    for flags in RELEASED["net"].removesuffix("--freeze b"), f"{RELEASED['layers']} --freeze w":
        name = flags.partition(".")[0]
        outcome = cli(f"paddle-run {flags} {RECIPE} --checkpoint {name}.checkpoint.npz")
        assert "differs in --freeze;" in outcome.err
