"""--compare. `cpu,cpu` sets the fast kernels against the plain ones, and needs no GPU."""

from pathlib import Path

import pytest
from support import document, op, write_json

PLUGIN = """
from paddle_netop.kernels import operator

@operator()
def square(x):
    return x * x

@square.backward
def square_grad(x, dy):
    return 2 * x * dy

@square.fast("{device}")
def forward(x, *, xp):
    return {forward}

@square.fast_backward("{device}")
def backward(x, dy, *, xp):
    return {backward}
"""


def compared(cli, *more, device="cpu", forward="x * x", backward="2 * x * dy"):
    Path("square.py").write_text(PLUGIN.format(device=device, forward=forward, backward=backward))
    ops = [op("scale", "x", "h", scale=1), op("square", "h", "y"), op("scale", "y", "z", scale=2)]
    write_json("net.json", document({"x": {"value": [[1, 2], [3, 4]]}}, ops))
    return cli(f"paddle-gradcheck net net.json --plugin square.py --compare cpu,{device}", *more)


def test_agreement(cli):
    outcome = compared(cli, "--json")
    assert (outcome.status, outcome.json["verdict"]) == (0, "pass")
    assert [entry["direction"] for entry in outcome.json["ops"]] == ["forward"] * 3 + [
        "backward"
    ] * 3


@pytest.mark.parametrize(("wrong", "value"), [("9.5", 9.5), ("xp.nan", "nan"), ("xp.inf", "inf")])
def test_only_the_op_at_fault_diverges(cli, wrong, value):
    outcome = compared(cli, "--json", forward=f"xp.where(x == 3, {wrong}, x * x)")
    first = outcome.json["first_divergence"]
    assert (outcome.status, outcome.json["verdict"]) == (1, "fail")
    assert (first["type"], first["index"], first["values"]) == ("square", [1, 0], [9, value])
    assert [entry for entry in outcome.json["ops"] if entry["diverges"]] == [first]


def test_a_fault_that_a_constant_dy_would_hide(cli):
    outcome = compared(cli, backward="2 * x * dy.T")
    assert outcome.status == 1
    assert "square_grad" in outcome.out.splitlines()[-1]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_rounding_in_a_sum_that_cancels_is_no_divergence(cli, dtype):
    Path("centred.py").write_text(
        "from paddle_netop.kernels import operator\n"
        "@operator()\n"
        "def residue(x):\n"
        "    return 0 * x + (x - x.mean(0)).sum(0)\n"
        "@residue.fast('cpu')\n"
        "def backwards(x):\n"
        "    return 0 * x + (x - x.mean(0))[::-1].sum(0)\n"
    )
    write_json("net.json", document({"x": [100, 8]}, [op("residue", "x", "y")], no_grad=["x"]))
    line = "paddle-gradcheck net net.json --plugin centred.py --compare cpu,cpu --json --dtype"
    report = cli(line, dtype).json
    assert report["ops"][0]["size"] > 0.01
    assert report["verdict"] == "pass"


def test_comparing_nothing_is_inconclusive(cli):
    write_json("net.json", document({"x": [0]}, [op("scale", "x", "y")]))
    assert cli("paddle-gradcheck net net.json --compare cpu,cpu").status == 3


@pytest.mark.parametrize("devices", ["cpu", "cpu,cpu,cpu", "cpu,tpu"])
def test_bad_devices(cli, devices):
    outcome = cli("paddle-gradcheck op relu --compare", devices)
    assert outcome.status == 2
    assert "cpu,gpu" in outcome.err or "unknown device 'tpu'" in outcome.err


def test_a_wrong_gpu_kernel_is_named(gpu, cli):
    outcome = compared(cli, "--json", device="gpu", backward="2.001 * x * dy")
    assert outcome.json["first_divergence"]["type"] == "square_grad"


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("what", ["op --all", "net lenet --batch 2", "net text_context"])
def test_the_gpu_agrees_with_the_cpu(gpu, cli, what, dtype):
    outcome = cli(f"paddle-gradcheck {what} --compare cpu,gpu --dtype {dtype}")
    assert outcome.status == 0, outcome.out + outcome.err
    assert outcome.out.splitlines()[-1].startswith("pass: cpu and gpu:0 agree")


@pytest.mark.cuda
def test_tf32_shows_as_a_divergence_with_its_cause(stand_in, cli, monkeypatch):
    monkeypatch.setenv("CUPY_TF32", "1")
    outcome = cli("paddle-gradcheck net mlp --compare cpu,gpu --dtype float32 --json")
    assert (outcome.json["tf32"], outcome.json["first_divergence"]["type"]) == (True, "mul")
    assert "TF32 is on" in outcome.err
