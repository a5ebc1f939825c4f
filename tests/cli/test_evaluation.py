"""--eval, with and without training, and labels that mark padding."""

import numpy as np
import onnx
import pytest
from onnx_import.models import floats, model

TOKENS = "g (int64[B, T] x, float t) => (y) { e = Gather (table, x)  y = Mul (e, t) }"
TABLE = floats(7, 7)
IDS, LABELS = np.random.default_rng(0).integers(7, size=(2, 9, 5))
LABELS[1::2, 2:] = LABELS[8] = -100
HEADED = "paddle-run m.onnx --head cross-entropy --json"


@pytest.fixture(autouse=True)
def _files(cli):
    onnx.save(model(TOKENS, table=TABLE), "m.onnx")
    np.savez("d.npz", x=IDS, label=LABELS, t=1.0)


def by_formula(table):
    """The loss, the accuracy, and the table's gradient."""
    ids, labels = IDS[LABELS >= 0], LABELS[LABELS >= 0]
    chances = np.exp(table[ids]) / np.exp(table[ids]).sum(1)[:, None]
    gradient = np.eye(7)[ids].T @ (chances - np.eye(7)[labels]) / len(ids)
    loss = -np.log(chances[range(len(ids)), labels]).mean()
    return pytest.approx(loss, 1e-5), (chances.argmax(1) == labels).mean(), gradient


@pytest.mark.parametrize("batch", [64, 4])
def test_evaluation_alone_counts_each_real_label_once(batch, cli):
    np.savez("w.npz", table=2 * TABLE)
    loss, accuracy, _ = by_formula(2 * TABLE)
    report = cli(f"{HEADED} --feed w.npz --eval d.npz --batch {batch}").json
    assert report["eval"] == {"examples": 9, "loss": loss, "accuracy": accuracy}


def test_a_step_ignores_padding(cli):
    loss, _, gradient = by_formula(TABLE)
    report = cli(f"{HEADED} --train --feed d.npz --epochs 1 --learning-rate 1 --save w.npy").json
    assert report["loss"] == loss
    np.testing.assert_allclose(np.load("w.npy"), TABLE - gradient, atol=1e-6)
    assert cli(f"{HEADED} --train --feed d.npz --batch 1").status == 0  # one is all padding


def test_a_scalar_input_is_that_of_the_evaluated_file(cli):
    np.savez("other.npz", x=IDS, label=LABELS, t=3.0)
    report = cli(f"{HEADED} --train --feed d.npz --eval other.npz --learning-rate 0").json
    assert report["eval"]["loss"] == by_formula(3 * TABLE)[0]


def test_another_label_outside_the_classes_is_named_as_it_was_fed(cli):
    np.savez("bad.npz", x=IDS, label=np.where(LABELS == -100, -1, LABELS), t=1.0)
    assert (
        "'label' holds -1 at [1, 2], outside the range 0 to 6"
        in cli(f"{HEADED} --eval bad.npz").err
    )


def test_the_text_report_and_the_flags_of_training(cli):
    outcome = cli("paddle-run m.onnx --head cross-entropy --eval d.npz")
    assert outcome.out.startswith("m.onnx: 9 examples, eval loss ") and "accuracy" in outcome.out
    for flag in "--epochs 3", "--save w.npz", "--backward":
        assert f"{flag.split()[0]} does nothing" in cli(f"{HEADED} --eval d.npz {flag}").err
    np.savez("unlabelled.npz", x=IDS)
    outcome = cli(f"{HEADED} --feed d.npz --eval unlabelled.npz")
    assert "--eval gives no examples of 'label'" in outcome.err
