import json
import math
import subprocess
import sys
from pathlib import Path

import pytest
from pytest import approx
from support import document, op, write_json

CUBE = """
from paddle_netop.kernels import operator
print("loading")

@operator(type="{name}", replace={replace})
def cube(x, *, gain: float = 1.0):
    return {forward}

@cube.backward
def cube_grad(x, dy, *, gain):
    return 3 * gain * x**2 * dy
"""


@pytest.fixture
def run(cli):
    def run(name="cube", forward="gain * x**3", replace=False):
        Path("ops.py").write_text(CUBE.format(name=name, forward=forward, replace=replace))
        write_json("net.json", document({"x": {"value": [1, 2]}}, [op(name, "x", "y", gain=2)]))
        return cli("paddle-run net.json --plugin ops.py --backward --json --kernels fast")

    return run


def test_a_plugin_runs_and_its_prints_stay_out_of_the_json(run):
    outputs = run().json["outputs"]
    assert (outputs["y"]["values"], outputs["x@GRAD"]["values"]) == ([2, 16], [6, 24])


@pytest.mark.parametrize(("replace", "expected"), [(False, math.tanh(2)), (True, 8)])
def test_a_built_in_is_replaced_only_by_saying_so(run, cli, replace, expected):
    outcome = run("tanh", replace=replace)
    assert outcome.json["outputs"]["y"]["values"] == [2, 16]
    assert ("with replace=True" in outcome.err) != replace

    values = {"x": {"value": [[1.0]]}, "w": {"value": [[2.0]]}}
    layer = op("fc", {"X": "x", "W": "w"}, "y", activation="tanh")
    write_json("layer.json", document(values, [layer]))
    assert cli("paddle-run layer.json --json").json["outputs"]["y"]["max"] == approx(expected)


@pytest.mark.parametrize("name", ["cube", "tanh"])
def test_a_plugin_is_replaced_only_by_saying_so(run, name):
    run(name)
    assert "pass replace=True" in run(name).err
    assert run(name, "0 * x", replace=True).json["outputs"]["y"]["values"] == [0, 0]


def test_a_saved_net_tells_a_plugins_operator_from_the_one_that_it_hides(run, cli):
    run("tanh")
    ops = [op("tanh", "x", "h"), op("builtin.tanh", "h", "y")]
    write_json("both.json", document({"x": {"value": [0.5]}}, ops))
    assert cli("paddle-backward both.json -o step.json").status == 0
    gradient = cli("paddle-run step.json --fetch x@GRAD --json").json["outputs"]["x@GRAD"]
    assert gradient["max"] == approx(0.75 / math.cosh(0.125) ** 2)


@pytest.mark.parametrize("forward", ["x.no_such_thing", "x +* 1", "exit(1)"])
def test_an_exception_shows_the_users_frames_alone(run, forward):
    outcome = run(forward=forward)
    assert outcome.status == 2
    frames = [
        line
        for line in outcome.err.splitlines()
        if line.startswith("  File") and "frozen" not in line
    ]
    assert frames
    assert all('ops.py", line 7' in frame for frame in frames)


def test_a_wrongly_shaped_result_is_named(run):
    assert "ops[0] cube: the kernel returned [1] for Out, not [2]" in run(forward="x[:1]").err


def test_a_plugin_keeps_a_name_that_became_ours_after_the_release(tmp_path):
    (tmp_path / "own.py").write_text("""
from paddle_netop.kernels import operator

@operator()
def linear(x):
    return 7 * x
""")
    ops = [op("linear", "x", "h"), op("matmul", "h w", "p"), op("elementwise_add", "p b", "y")]
    values = {"x": {"value": [[1.0]]}, "w": {"value": [[2.0]]}, "b": {"value": [3.0]}}
    write_json(tmp_path / "net.json", document(values, ops))
    command = [Path(sys.executable).with_name("paddle-run"), "net.json", "--plugin", "own.py"]
    report = json.loads(subprocess.check_output([*command, "--json", "--profile"], cwd=tmp_path))
    assert report["outputs"]["y"]["max"] == 17
    assert [row["type"] for row in report["profile"]] == ["linear", "linear"]  # the second is fused
