"""No input is made up beside real ones, and no output replaces an input."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx_import.models import floats, model
from support import document, op, write_json

X, W, LABELS = floats(6, 4), floats(4, 3), np.arange(6) % 3
TWO_OUTPUTS = """g (float[N, 4] x, float[N, 3] mask, float t) => (y, masked, scaled) {
    y = MatMul (x, w)
    masked = Mul (y, mask)
    scaled = Mul (y, t)
}"""


@pytest.fixture(autouse=True)
def _files(cli):
    variables = {"x": [None, 4], "w": {"shape": [4, 3], "parameter": True}}
    variables["label"] = {"shape": [6], "dtype": "int64"}
    ops = [op("mul", "x w", "y"), op("softmax_with_cross_entropy", "y label", "cost")]
    content = document(variables, [*ops, op("mean", "cost", "loss")], loss="loss")
    write_json("net.json", content)
    write_json("stored.json", content | {"weights": "stored.weights.npz"})
    options = {"save_as_external_data": True, "location": "m.data", "size_threshold": 0}
    onnx.save(model(TWO_OUTPUTS, w=W), "m.onnx", **options)
    np.savez("x.npz", x=X[:5])
    np.savez("data.npz", x=X, label=LABELS)
    np.savez("all.npz", x=X, label=LABELS, w=W)
    for name in "w.npz", "stored.weights.npz":
        np.savez(name, w=W)
    Path("link.npz").symlink_to("data.npz")
    Path("plugin.py").write_text("")


@pytest.mark.parametrize(
    ("line", "missing"),
    [
        ("paddle-run m.onnx --feed x.npz", "'mask', 't'"),
        ("paddle-run m.onnx --feed x.npz --fetch masked", "'mask'"),
        ("paddle-run m.onnx --feed x.npz --backward --fetch w@GRAD", "'mask', 't'"),
        ("paddle-run m.onnx --feed data.npz --train --head cross-entropy --loss scaled", "'t'"),
        ("paddle-gradcheck net m.onnx --feed x.npz", "'mask', 't'"),
        ("paddle-run net.json --feed x.npz", "'label'"),
    ],
)
def test_an_input_that_is_needed_beside_fed_ones_is_named(line, missing, cli):
    outcome = cli(line)
    assert outcome.status == 2 and f"needs a value for {missing} beside the fed 'x'" in outcome.err


@pytest.mark.parametrize("flags", ["", "--no-optimize", "--backward"])
@pytest.mark.parametrize("net", ["m.onnx", "net.json --feed w.npz"])
def test_an_input_that_the_results_do_not_need_is_not_asked_for(net, flags, cli):
    outcome = cli(f"paddle-run {net} --feed x.npz --fetch y --json {flags}")
    np.testing.assert_allclose(outcome.json["outputs"]["y"]["values"], X[:5] @ W, 1e-5)
    assert not outcome.err


def test_training_asks_only_for_what_the_loss_needs(cli):
    report = cli("paddle-run m.onnx --feed data.npz --train --head cross-entropy --loss y --json")
    assert report.json["loss"] < report.json["epochs"][0]["loss"]


def test_drawn_parameters_are_listed_beside_a_feed(cli):
    for line in "paddle-run net.json", "paddle-run net.json --train":
        assert "parameters that are not fed are drawn: 'w'" in cli(f"{line} --feed data.npz").err
    assert not cli("paddle-run net.json --fetch y").err


MODEL = "paddle-run m.onnx --train --head cross-entropy --loss y --feed data.npz"


@pytest.mark.parametrize(
    "line",
    [
        "paddle-run m.onnx --backward --save m.onnx",
        "paddle-run m.onnx --save m.data",
        "paddle-run net.json --feed data.npz --save ./net.json",
        "paddle-run net.json --feed data.npz --save link.npz",
        "paddle-run net.json --feed data.npz --plugin plugin.py --save plugin.py",
        "paddle-run stored.json --feed data.npz --save stored.weights.npz",
        "paddle-run net.json --train --feed data.npz --save data.npz",
        "paddle-run net.json --train --feed data.npz --save net.json",
        "paddle-run net.json --train --feed all.npz --save all.npz",
        "paddle-run net.json --train --feed all.npz --eval data.npz --save data.npz",
        f"{MODEL} --save m.data",
        "paddle-backward m.onnx -o m.onnx",
        "paddle-backward stored.json -o stored.step",
        "paddle-gradcheck net net.json --feed all.npz --junit all.npz",
        "paddle-gradcheck net m.onnx --junit m.onnx",
    ],
)
def test_an_output_never_replaces_an_input(line, cli):
    before = {path: path.read_bytes() for path in Path().iterdir()}
    outcome = cli(line)
    assert outcome.status == 2 and "would replace" in outcome.err
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_weights_and_models_are_trained_in_place(cli):
    assert cli("paddle-run net.json --train --feed data.npz --feed w.npz --save w.npz").status == 0
    assert cli(f"{MODEL} --save m.onnx").status == 0
    (trained,) = onnx.load("m.onnx").graph.initializer
    np.testing.assert_allclose(onnx.numpy_helper.to_array(trained), np.load("w.npz")["w"], 1e-5)
    assert (np.load("w.npz")["w"] != W).all()
