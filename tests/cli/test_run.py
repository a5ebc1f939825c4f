import math
import subprocess
import sys

import numpy as np
import pytest
from support import DATA, document, op, write_json

from paddle_netop.engine.io.netfile import bundled_networks

MNIST = DATA / "mnist_batch.npz"
SQUARE = document({"x": [None, 2]}, [op("elementwise_mul", "x x", "y")])


def values(outcome):
    assert outcome.status == 0, outcome.err
    return {name: tensor["values"] for name, tensor in outcome.json["outputs"].items()}


@pytest.mark.parametrize("name", bundled_networks())
def test_bundled_networks_run_and_fit_the_terminal(cli, name):
    outcome = cli("paddle-run --backward --profile", name)
    assert outcome.status == 0
    assert "@GRAD" in outcome.out
    assert max(map(len, outcome.out.splitlines())) <= 80


def test_real_digits_run_on_the_fused_kernels(cli):
    fused, plain = (
        cli(f"paddle-run lenet --backward --json {flag} --feed", MNIST).json
        for flag in ("", "--kernels plain")
    )
    assert {"prelu", "prelu_grad", "conv2d", "pool2d"} <= set(fused["fast_kernels"])
    assert plain["fast_kernels"] == []
    assert fused["loss"] == pytest.approx(plain["loss"], rel=1e-5)


def test_a_null_size_follows_the_feed_to_what_is_not_fed(cli):
    variables = {"x": [None], "ones": {"shape": [None], "fill": 1}}
    write_json("net.json", document(variables, [op("add_two", "x ones", "y")]))
    np.save("x.npy", np.arange(3))
    assert values(cli("paddle-run net.json --feed x=x.npy --json"))["y"] == [1, 2, 3]


def test_drawn_values_follow_the_seed_and_the_name_but_not_the_type(cli):
    write_json("net.json", document({"a": [5], "b": [5]}, [op("add_two", "a b", "y")]))
    first, wide, other = (
        values(cli(f"paddle-run net.json --json --fetch '[ab]' {flag}"))
        for flag in ("", "--dtype float64", "--seed 1")
    )
    assert first["a"] == np.float32(wide["a"]).tolist()
    assert first["a"] != first["b"]
    assert first["a"] != other["a"]


def test_parameters_are_scaled_by_their_fan_in(cli):
    cli("paddle-run lenet --fetch w --fetch f2 --save out.npz")
    saved = np.load("out.npz")
    assert saved["w"].std() == pytest.approx(800**-0.5, rel=0.03)
    assert saved["f2"].std() == pytest.approx(500**-0.5, rel=0.03)


def test_dtype_applies_before_the_feed_is_cast(cli):
    np.savez("feed.npz", x=[[1 + 1e-12, 0]])
    write_json("net.json", SQUARE)
    assert values(cli("paddle-run net.json --feed feed.npz --dtype float64 --json"))["y"][0][0] > 1


def test_without_a_loss_gradients_start_from_the_feed_or_from_ones(cli):
    write_json("net.json", SQUARE)
    np.savez("x.npz", x=[[1, 2]])
    np.save("dy.npy", [[10, 100]])
    line = "paddle-run net.json --backward --json --feed x.npz"
    assert values(cli(line))["x@GRAD"] == [[2, 4]]
    assert values(cli(line, "--feed", "y@GRAD=dy.npy"))["x@GRAD"] == [[20, 400]]


def test_an_overwritten_name_fetches_its_last_value(cli):
    double = op("scale", "x", "x", scale=2)
    write_json("net.json", document({"x": {"value": [1]}}, [double] * 3))
    found = values(
        cli("paddle-run net.json --backward --json --fetch x --fetch 'x@[01]' --fetch x@GRAD")
    )
    assert found == {"x": [8], "x@0": [1], "x@1": [2], "x@GRAD": [8]}


def test_saved_sequences_carry_their_offsets(cli):
    cli("paddle-run text_context --fetch words --save words.npz")
    assert np.load("words.npz")["words@OFFSETS"].tolist() == [0, 7, 8, 8, 20, 23, 40]
    np.savez("short.npz", **{"words": [5, 6, 7], "words@OFFSETS": [0, 1, 3], "label": [0, 1]})
    assert (
        len(values(cli("paddle-run text_context --feed short.npz --fetch cost --json"))["cost"])
        == 2
    )


def test_repeat_and_profile_report_times(cli):
    report = cli("paddle-run shared_weight --backward --repeat 3 --profile --json").json
    assert report["timing"]["steps"] == 3
    assert report["timing"]["median_s"] > 0
    assert [row["type"] for row in report["profile"]][:3] == ["mul", "rowwise_add", "tanh"]


def test_the_profile_gives_totals_by_type(cli):
    report = cli("paddle-run shared_weight --backward --profile --json").json
    totals = {total["type"]: total for total in report["profile_by_type"]}
    for kind, key in ("mul", "forward_s"), ("mul_grad", "backward_s"), ("add", "backward_s"):
        rows = [row["median_s"] for row in report["profile"] if row["type"] == kind]
        assert totals[kind.removesuffix("_grad")][key] == pytest.approx(math.fsum(rows))
    assert sum(total["calls"] for total in totals.values()) == report["op_count"]
    assert "backward" in cli("paddle-run shared_weight --backward --profile").out


def test_a_terminal_is_shown_what_is_being_compiled(cli, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    ops = [op("tanh", "x", "h"), op("scale", "h", "y", scale=0.8765)]  # a chain that is new
    write_json("net.json", document({"x": [3]}, ops))
    assert "compiling kernel 1: elementwise" in cli("paddle-run net.json --kernels fast").err


def test_non_finite_numbers_are_strings_and_their_maker_is_named(cli):
    write_json(
        "net.json",
        document({"x": {"value": [-1, 0]}}, [op("log", "x", "h"), op("scale", "h", "y")]),
    )
    outcome = cli("paddle-run net.json --json")
    assert values(outcome)["y"] == ["nan", "-inf"]
    assert "ops[0] log: made the first NaN" in outcome.err


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("paddle-run", "lenet"),
        ("paddle-run lenett", "did you mean 'lenet'"),
        ("paddle-run mlp --fetch logit", "did you mean 'logits'"),
        ("paddle-run mlp --fetch w1@GRAD", "gradients need --backward"),
        ("paddle-run mlp --device tpu", "unknown device"),
        ("paddle-run mlp --repeat 0", "--repeat"),
        ("paddle-run mlp --epochs 2", "--epochs does nothing without --train"),
        ("paddle-run mlp --save nowhere/out.npz", "no folder nowhere"),
        ("paddle-run --describe prleu", "did you mean 'prelu'"),
        ("paddle-backward mlp --no-grad ww1", "did you mean 'w1'"),
    ],
)
def test_bad_usage_exits_with_2(cli, line, message):
    outcome = cli(line)
    assert (outcome.status, outcome.out) == (2, "")
    assert message in outcome.err


def test_a_missing_cupy_says_what_to_install(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    outcome = cli("paddle-run mlp --device gpu --json")
    assert outcome.status == 2
    assert "cuda12" in outcome.json["errors"][0]


def test_describe_shows_slots_attributes_and_formula(cli):
    shown = cli("paddle-run --describe conv2d").out
    assert all(part in shown for part in ["Bias (optional)", "dilations", "cross-correlated"])
    assert "recurrent" in cli("paddle-run --describe").out


@pytest.mark.parametrize("command", ["run", "backward", "gradcheck"])
def test_help_has_examples(cli, command):
    outcome = cli(f"paddle-{command} --help")
    assert outcome.status == 0
    assert f"Examples:\n    paddle-{command}" in outcome.out


def test_small_work_imports_nothing_slow():
    script = (
        "import sys; from paddle_netop.cli import run;"
        "assert run.main(['mlp', '--backward']) == 0;"
        "assert 'paddle_netop.engine.check' not in sys.modules;"
        "from paddle_netop.cli import gradcheck;"
        "assert gradcheck.main(['op', 'prelu']) == 0;"
        "assert not {'numba', 'cupy', 'onnx', 'torch', 'jax'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)
