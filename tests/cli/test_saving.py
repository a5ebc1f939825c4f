"""What is saved can be read back, and what cannot be saved is refused before the work."""

import os
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from safetensors.numpy import load_file
from support import document, op, write_json

from paddle_netop.engine.graph import limits
from paddle_netop.engine.io import jsonfile
from paddle_netop.engine.runtime.executor import Program

X = [[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]]
TRAIN = "paddle-run net.json --train --kernels plain --feed data.npz"


@pytest.fixture(autouse=True)
def _net(cli):
    variables = {"x": [None, 3], "w": {"value": [[1], [2], [3]], "parameter": True}}
    ops = [op("transpose", "x", "t"), op("mul", "x w", "y"), op("mean", "y", "loss")]
    write_json("net.json", document(variables, ops, loss="loss"))
    np.savez("data.npz", x=X)


def files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.fixture
def no_work(monkeypatch):
    monkeypatch.setattr(Program, "_take", lambda *_: pytest.fail("the work started"))


@pytest.mark.usefixtures("no_work")
@pytest.mark.parametrize(
    "line",
    [
        "paddle-run net.json --save",
        f"{TRAIN} --save",
        "paddle-backward net.json -o",
        "paddle-gradcheck net net.json --junit",
        "paddle-gradcheck net net.json --repro",
    ],
)
@pytest.mark.parametrize("path", ["read-only", "net.json/x", "x" * 300, "loop", "/proc/x"])
def test_a_path_that_cannot_be_written(cli, line, path):
    Path("read-only").write_text("earlier")
    Path("read-only").chmod(0o444)
    Path("loop").symlink_to("loop")
    before, outcome = files(), cli(line, path)
    assert outcome.status == 2
    assert outcome.err.startswith(f"error: {path}: cannot be written: ")
    assert files() == before


def test_trying_a_path_leaves_nothing(cli):
    before = set(Path().iterdir())
    assert cli("paddle-run missing.json --save out.npz").status == 2
    assert cli("paddle-gradcheck op tanh --repro new/folder").status == 0
    assert set(Path().iterdir()) == before


@pytest.mark.parametrize(
    ("path", "load"),
    [
        ("o.npz", np.load),
        ("o", np.load),
        ("o.safetensors", load_file),
        ("o.SafeTensors", load_file),
    ],
)
def test_the_suffix_decides_the_format(cli, path, load):
    assert cli("paddle-run net.json --feed data.npz --fetch t --fetch x --save", path).status == 0
    np.testing.assert_array_equal(load(path)["t"], np.transpose(X))
    assert cli("paddle-run net.json --json --feed", path).json["loss"] == 23


def test_one_tensor_goes_in_an_npy_file(cli):
    cli("paddle-run net.json --feed data.npz --fetch x --save x.npy")
    np.testing.assert_array_equal(np.load("x.npy"), X)
    assert cli("paddle-run net.json --json --feed x=x.npy").json["loss"] == 23


@pytest.mark.usefixtures("no_work")
def test_a_format_whose_package_is_missing(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "safetensors", None)
    outcome = cli("paddle-run net.json --save o.safetensors")
    assert (outcome.status, list(Path().glob("o.*"))) == (2, [])
    assert "pip install safetensors" in outcome.err


@pytest.mark.parametrize("flags", ["--fetch x --fetch w", "--train"])
def test_several_tensors_under_an_npy_suffix_are_an_archive_with_a_note(cli, flags):
    variables = {"x": [None, 3], **{v: {"shape": [3, 3], "parameter": True} for v in "wv"}}
    ops = [op("mul", "x w", "h"), op("mul", "h v", "y"), op("mean", "y", "loss")]
    write_json("two.json", document(variables, ops, loss="loss"))
    outcome = cli(f"paddle-run two.json --feed data.npz {flags} --save o.npy")
    assert (outcome.status, np.load("o.npy")["w"].shape) == (0, (3, 3))
    assert "note: o.npy will be an .npz archive" in outcome.err
    assert cli("paddle-run two.json --feed o.npy").status == 0


@pytest.mark.parametrize("suffix", [".npz", ".npy", ".safetensors", ".onnx"])
def test_a_network_under_another_formats_suffix_is_json_with_a_note(cli, suffix):
    outcome = cli(f"paddle-backward net.json -o step{suffix}")
    assert (outcome.status, "holds JSON" in outcome.err) == (0, True)
    outputs = cli(f"paddle-run step{suffix} --json --feed data.npz").json["outputs"]
    assert np.ravel(outputs["w@GRAD"]["values"]).tolist() == np.mean(X, 0).tolist()


@pytest.mark.parametrize("feed", ["old.safetensors", "old.npy", "x=old.npy"])
def test_an_archive_that_the_first_release_saved_under_another_suffix(cli, feed):
    shutil.copy("data.npz", feed.removeprefix("x="))
    assert cli("paddle-run net.json --json --feed", feed).json["loss"] == 23


def test_a_network_that_the_first_release_saved_under_another_suffix(cli):
    shutil.copy("net.json", "old.onnx")
    assert cli("paddle-run old.onnx --json --feed data.npz").json["loss"] == 23


@pytest.mark.parametrize("suffix", ["npz", "safetensors"])
@pytest.mark.parametrize("fetch", ["vectors", "windows*", "*@GRAD", "*"])
def test_no_saved_name_is_taken_for_a_slip(cli, fetch, suffix):
    line = f"paddle-run text_context --kernels plain --backward --save o.{suffix} --fetch"
    assert cli(line, fetch).status == 0
    assert cli(f"paddle-run text_context --kernels plain --feed o.{suffix}").status == 0


def loaded(cli, net):
    assert cli("paddle-backward -o step.json", net).status == 0
    return {k: v["values"] for k, v in cli("paddle-run step.json --json").json["outputs"].items()}


def test_a_net_at_the_limits_is_saved_and_loads(cli, monkeypatch):
    monkeypatch.setattr(limits, "MAX_OPS", limits.MAX_DEPTH + 1)
    ops = [op("fc", {"X": "x", "W": "w"}, "y", activation="relu")]
    for _ in range(limits.MAX_DEPTH):
        ops = [{"type": "net", "ops": ops}]
    write_json("deep.json", document({"x": {"value": [[2]]}, "w": {"value": [[3]]}}, ops))
    assert loaded(cli, "deep.json") == {"y": [[6]], "x@GRAD": [[3]], "w@GRAD": [[2]]}


def test_an_infinite_attribute_is_saved_and_loads(cli):
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 17]>
        g (float[1] x) => (float[2] y) <int64[2] pads = {0, 1}, float low = {0}>
        { y = Pad(x, pads, low) }
    """)
    model.graph.initializer[1].float_data[0] = -np.inf
    onnx.save(model, "pad.onnx")
    assert loaded(cli, "pad.onnx")["y"][1] == "-inf"


@pytest.mark.parametrize("value", [np.ones(2, bool), np.ones(2, "g"), np.ones((0, 2))])
def test_weights_of_any_type_are_saved_and_load(cli, value):
    np.savez("w.npz", x=value)
    content = document({"x": list(value.shape)}, [op("scale", "x", "y", scale=2)], weights="w.npz")
    assert loaded(cli, write_json("in.json", content))["y"] == [2] * value.size


def test_a_net_that_would_not_load_is_not_saved(cli, monkeypatch):
    monkeypatch.setattr(jsonfile, "MAX_FILE_BYTES", Path("net.json").stat().st_size)
    outcome = cli("paddle-backward net.json -o step.json")
    assert (outcome.status, Path("step.json").exists()) == (2, False)
    assert "step.json: not saved, since it could not be loaded again: is over" in outcome.err


STOPPER = """
import ctypes, signal, time
from paddle_netop.engine.training.trainer import Trainer

signal.signal(signal.SIGINT, signal.default_int_handler)
epoch = Trainer.epoch

def stopping(trainer, number):
    if number == {epoch}:
        {stop}
        for _ in range(6000):
            time.sleep(0.01)
    return epoch(trainer, number)

Trainer.epoch = stopping
"""


def script(line):
    program, *words = line.split()
    return [Path(sys.executable).with_name(program), *words]


def stopped(flags, epoch, name="SIGINT", stop="{}"):
    stop = stop.format(f"signal.raise_signal(signal.{name})")
    Path("stop.py").write_text(STOPPER.format(epoch=epoch, stop=stop))
    done = subprocess.run(
        script(f"{TRAIN} --plugin stop.py {flags}"), capture_output=True, text=True
    )
    assert (done.returncode, "Traceback" in done.stderr) == (128 + getattr(signal, name), False)
    return done.stderr


def weights_after(steps):
    """The gradient is x's mean row, and momentum is off."""
    return np.array([[1], [2], [3]]) - 0.02 * steps * np.mean(X, 0)[:, None]


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM"])
def test_a_signal_never_replaces_better_weights(cli, name):
    flags = "--momentum 0 --save w.npz"
    cli(f"{TRAIN} {flags} --epochs 9")
    stopped(flags, 1, name)
    assert "after 3 steps in w.interrupted-1.npz" in stopped(flags, 4, name)
    stopped(flags, 2, name)
    found = {path.name: np.load(path)["w"] for path in Path().glob("w.*")}
    steps = {"w.npz": 9, "w.interrupted-1.npz": 3, "w.interrupted-2.npz": 1}
    assert found.keys() == steps.keys()
    for path, count in steps.items():
        np.testing.assert_allclose(found[path], weights_after(count), 1e-5)


def test_a_stopped_run_does_replace_the_weights_that_it_began_from(cli):
    cli(f"{TRAIN} --momentum 0 --save w.npz --epochs 9")
    stopped("--momentum 0 --save w.npz --feed ./w.npz", 3, "SIGTERM")
    np.testing.assert_allclose(np.load("w.npz")["w"], weights_after(11), 1e-5)


def test_a_signal_within_a_callback_from_c_is_not_lost():
    stopped("", 1, stop="ctypes.CFUNCTYPE(None)(lambda: {})()")


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
@pytest.mark.parametrize(
    ("line", "fault"),
    [
        ("paddle-run net.json", "full"),
        ("paddle-run missing.json --json", "full"),
        ("paddle-run --help", "full"),
        ("paddle-gradcheck op tanh --json", "closed"),
        ("paddle-backward net.json --format dot", "short"),
        ("paddle-backward net.json", "short, unbuffered"),
    ],
)
def test_a_failed_write_to_stdout(line, fault):
    def prepare():
        if fault == "closed":
            os.close(1)
        resource.setrlimit(resource.RLIMIT_FSIZE, (50, 50))

    environment = os.environ | {"PYTHONUNBUFFERED": "1" * ("unbuffered" in fault)}
    with Path("/dev/full" if fault == "full" else "out").open("w") as out:
        done = subprocess.run(
            script(line), stdout=out, stderr=subprocess.PIPE, preexec_fn=prepare, env=environment
        )
    assert done.returncode == 2
    assert done.stderr.splitlines()[-1].startswith(b"error: stdout: cannot be written: ")


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_note_that_cannot_be_written_stops_nothing():
    np.savez("more.npz", unused=[1])
    with Path("/dev/full").open("w") as full:
        words = script(f"{TRAIN} --feed more.npz --save w.npz")
        assert subprocess.run(words, stdout=full, stderr=full).returncode == 2
    assert list(np.load("w.npz")) == ["w"]
