"""Whole nets, the commands and the checker on the device."""

import numpy as np
import pytest
from gpu.cases import SAMPLES, networks
from support import DATA, document, op, write_json

from paddle_netop.engine import create_op, gradcheck, run
from paddle_netop.engine.io.netfile import load_network
from paddle_netop.engine.runtime.runner import Run, Settings
from paddle_netop.kernels.devices import open_device

PYTORCH_NETS = sorted((DATA / "pytorch_nets").glob("*.json"))
TEXT = DATA / "pytorch_nets" / "text_short_and_empty_sequences.json"


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("float64", 1e-9)])
@pytest.mark.parametrize("net", PYTORCH_NETS, ids=lambda path: path.stem)
def test_reference_nets(gpu, cli, net, dtype, tolerance):
    line = f"paddle-run --device gpu --dtype {dtype} --backward --fetch * --save out.npz --feed"
    assert cli(line, net.with_suffix(".feed.npz"), net).status == 0
    found = np.load("out.npz")
    for name, expected in np.load(net.with_suffix(".expected.npz")).items():
        np.testing.assert_allclose(found[name], expected, 0, tolerance * (1 + abs(expected).max()))


def steps_quietly(stand_in, network):
    ready = Run(
        network.with_backward() if network.starts else network, {}, Settings(open_device("gpu"))
    )
    stand_in.traffic.clear()
    ready.step()
    return stand_in.traffic.keys() <= {"launch"}


@pytest.mark.cuda
@pytest.mark.parametrize("kind", SAMPLES)
def test_no_operator_transfers_or_waits(stand_in, kind):
    for network in networks(kind, SAMPLES):
        assert steps_quietly(stand_in, network), stand_in.traffic


@pytest.mark.cuda
@pytest.mark.parametrize("net", ["mlp", "lenet", "text_context", "shared_weight"])
def test_no_step_transfers_or_waits(stand_in, net):
    assert steps_quietly(stand_in, load_network(net)), stand_in.traffic


@pytest.mark.cuda
def test_timings_wait_before_the_first_step_and_after_each(stand_in):
    ready = Run(load_network("shared_weight"), {}, Settings(open_device("gpu")))
    stand_in.traffic.clear()
    ready.time_steps(3)
    assert stand_in.traffic["wait"] == 4


def test_a_run_reports_what_the_host_does(gpu, cli):
    line = "paddle-run text_context --backward --repeat 2 --profile --json --kernels"
    found, expected = cli(f"{line} auto --device gpu").json, cli(f"{line} plain").json
    assert found["device"] == "gpu:0"
    assert found["loss"] == pytest.approx(expected["loss"], rel=1e-5)
    assert {"context_projection", "sequence_pool_grad"} <= set(found["fast_kernels"])


def test_a_saved_backward_runs(gpu, cli):
    assert cli("paddle-backward mlp -o both.json").status == 0
    found = cli("paddle-run both.json --device gpu --json").json["outputs"]
    for name, expected in cli("paddle-run mlp --backward --json").json["outputs"].items():
        assert found[name]["max"] == pytest.approx(expected["max"], rel=1e-4)


def test_training_follows_the_host(gpu, cli):
    data = DATA / "mnist_batch.npz"
    line = "paddle-run mlp --train --epochs 2 --dtype float64 --json --device"
    found, expected = (cli(line, d, "--feed", data, "--eval", data).json for d in ("gpu", "cpu"))
    assert found["loss"] == pytest.approx(expected["loss"], rel=1e-9)
    assert found["eval"] == pytest.approx(expected["eval"], rel=1e-9)


def test_an_id_out_of_range_is_refused_where_cupy_would_wrap_it(gpu):
    scope = {"w": gpu.xp.ones((3, 2)), "ids": gpu.xp.asarray([0, 3])}
    with pytest.raises(ValueError, match=r"holds 3 at \[1\]"):
        run(create_op(op("lookup_table", "w ids", "y")), scope)


def test_a_net_too_large_for_the_card(gpu, cli):
    ops = [op("elementwise_mul", "a b", "y")]
    net = write_json("net.json", document({"a": [10**6, 1], "b": [10**6]}, ops))
    outcome = cli("paddle-run --device gpu", net)
    assert outcome.status == 2
    assert "needs 3.6 TiB of memory, but gpu:0 has" in outcome.err


@pytest.mark.cuda
def test_running_out_of_memory_inside_a_kernel(stand_in, cli, monkeypatch):
    monkeypatch.setattr(stand_in.card, "memory", 1 << 18)
    variables = {"x": [1, 1, 64, 64], "f": [1, 1, 9, 9]}
    net = write_json("net.json", document(variables, [op("conv2d", "x f", "y")]))
    outcome = cli("paddle-run --device gpu", net)
    assert outcome.status == 2
    assert "out of memory" in outcome.err
    assert f"{81 * 56 * 56 * 4:,} bytes" in outcome.err


@pytest.mark.parametrize("kind", SAMPLES)
def test_the_checker_passes_every_operator(gpu, cli, kind):
    outcome = cli("paddle-gradcheck op --device gpu --json", kind)
    assert outcome.json["verdict"] == cli("paddle-gradcheck op --json", kind).json["verdict"]
    assert outcome.json["verdict"] != "fail"


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_checker_passes_a_net_with_atomic_sums(gpu, cli, dtype):
    feed = TEXT.with_suffix(".feed.npz")
    outcome = cli(f"paddle-gradcheck net --device gpu --dtype {dtype} --json", TEXT, "--feed", feed)
    assert outcome.json["verdict"] == "pass"


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_checker_finds_the_wrong_element(gpu, dtype):
    xp = gpu.xp
    x = xp.asarray(np.random.default_rng(0).normal(size=(30, 40)), dtype)
    spoilt = xp.ones_like(x)
    spoilt[7, 11] = -1
    assert gradcheck(lambda x: x * x, [x], lambda x, dy: 2 * x * dy)
    report = gradcheck(lambda x: x * x, [x], lambda x, dy: 2 * x * dy * spoilt)
    assert (report.verdict, report.witness.index) == ("fail", (7, 11))


@pytest.mark.cuda
def test_the_checker_reduces_on_the_device(stand_in, monkeypatch):
    sizes, get = [], stand_in.ndarray.get
    monkeypatch.setattr(stand_in.ndarray, "get", lambda a: sizes.append(a.size) or get(a))
    x = stand_in.cupy.linspace(-2, 2, 50_000)
    assert gradcheck(lambda x: x**3, [x], lambda x, dy: 3 * x * x * dy)
    assert 0 < max(sizes) <= 100


@pytest.mark.cuda
def test_tf32_is_noticed_and_not_taken_for_a_wrong_gradient(stand_in, cli, monkeypatch):
    line = "paddle-gradcheck op mul --device gpu --dtype float32 --shape X=16,64 --json"
    assert "TF32" not in cli(line).err
    monkeypatch.setenv("CUPY_TF32", "1")
    outcome = cli(line)
    assert "TF32 is on" in outcome.err
    assert outcome.json["verdict"] == "pass"
