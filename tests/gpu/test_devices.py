import os
import subprocess
import sys

import numpy as np
import pytest
from support import ROOT, op

from paddle_netop.engine import InputError, create_op, gradcheck, run


@pytest.fixture
def no_cupy(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)


@pytest.mark.parametrize("flags", ["--json --list-devices", "--list-devices --json"])
def test_listing_without_cupy(no_cupy, cli, flags):
    outcome = cli(f"paddle-run {flags}")
    cpu, gpu = outcome.json["devices"]
    assert (outcome.status, cpu["usable"], gpu["usable"]) == (0, True, False)
    assert "pip install '.[cuda12]'" in gpu["detail"]


def test_running_without_cupy(no_cupy, cli):
    outcome = cli("paddle-run mlp --device gpu")
    assert outcome.status == 2
    assert "CuPy cannot be imported" in outcome.err


def test_listing_a_card(gpu, cli):
    outcome = cli("paddle-run --list-devices")
    assert outcome.status == 0
    assert any(line.split()[:2] == ["gpu:0", "yes"] for line in outcome.out.splitlines())


def test_a_card_that_is_not_there(gpu, cli):
    outcome = cli("paddle-run mlp --device gpu:99")
    assert outcome.status == 2
    assert "no gpu:99: the GPUs here are gpu:0" in outcome.err


@pytest.mark.cuda
def test_without_a_driver(stand_in, cli, monkeypatch):
    def fail():
        raise stand_in.real.cuda.runtime.CUDARuntimeError(35)

    monkeypatch.setattr(stand_in.cupy.cuda.runtime, "getDeviceCount", fail)
    assert "cudaErrorInsufficientDriver" in cli("paddle-run mlp --device gpu").err


@pytest.mark.cuda
def test_without_cublas(stand_in, cli, monkeypatch):
    def fail(*_):
        raise ImportError("libcublas.so.12: cannot open shared object file")

    monkeypatch.setattr(stand_in.cupy, "matmul", fail)
    card = cli("paddle-run --list-devices --json").json["devices"][1]
    assert not card["usable"]
    assert "gpu:0 cannot run a kernel: libcublas.so.12" in card["detail"]


def test_the_gpu_script_skips_with_the_reason(tmp_path):
    smi = tmp_path / "nvidia-smi"
    smi.write_text("#!/bin/sh\necho No devices were found\nexit 6\n")
    smi.chmod(0o755)
    environment = os.environ | {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}
    done = subprocess.run(
        [ROOT / "scripts" / "gpu"], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0
    assert done.stdout.startswith("skipped: ")
    assert "No devices were found" in done.stdout


def test_host_arrays_are_copied_to_the_card_of_the_others(gpu):
    scope = {"a": np.ones(2, ">f2"), "b": gpu.xp.ones(2, "f2")}
    run(create_op(op("add_two", "a b", "y")), scope)
    assert isinstance(scope["y"], gpu.xp.ndarray)
    np.testing.assert_array_equal(scope["y"].get(), np.full(2, 2, "f4"), strict=True)


@pytest.mark.cuda
def test_an_array_is_worked_on_where_it_is(stand_in):
    xp = stand_in.cupy
    with xp.cuda.Device(1):
        scope = {"x": xp.zeros((1, 2)), "x@OFFSETS": xp.asarray([0, 1])}
    run(create_op(op("softmax", "x", "y")), scope)
    assert (scope["y"].tolist(), scope["y"].device.id) == ([[0.5, 0.5]], 1)
    assert xp.cuda.Device().id == 0
    with pytest.raises(InputError, match="'x' is on gpu:1 and 'b' is on gpu:0; move them"):
        run(create_op(op("add_two", "x b", "y")), scope | {"b": xp.zeros((1, 2))})


@pytest.mark.cuda
@pytest.mark.parametrize("reference", [None, (lambda x: x * x, lambda x, dy: 2 * x * dy)])
def test_gradcheck_works_where_the_arrays_are(stand_in, reference):
    xp, cards = stand_in.cupy, set()
    with xp.cuda.Device(1):
        x = xp.linspace(1, 2, 12, dtype="f4").reshape(3, 4).T

    def square(x):
        cards.add(x.device.id)
        return x * x

    assert gradcheck(square, [x], lambda x, dy: 2 * x * dy, reference=reference)
    assert gradcheck(square, [x], lambda x, dy: 3 * x * dy, reference=reference).verdict == "fail"
    assert (cards, xp.cuda.Device().id) == ({1}, 0)
    with pytest.raises(InputError, match="'input 0' is on gpu:1 and 'input 1' is on gpu:0"):
        gradcheck(xp.add, [x, xp.ones(3)], lambda x, y, dy: (dy, dy))


def test_gradcheck_names_the_array_that_is_on_the_host(gpu):
    x = gpu.xp.ones(3)
    for name, call in {
        "input 0": (gpu.xp.add, [np.ones(3), x], lambda x, y, dy: (dy, dy)),
        "output 0": (lambda x: x.get(), [x], lambda x, dy: dy),
        "the gradient of input 0": (lambda x: x, [x], lambda x, dy: dy.get()),
    }.items():
        with pytest.raises(InputError, match=f"^{name} is on cpu, and other arrays are on gpu:0"):
            gradcheck(*call)


@pytest.mark.parametrize("dtype", ["i8", "f4"])
def test_an_input_that_is_not_checked_may_stay_on_the_host(gpu, dtype):
    def scale(factors, x):
        return gpu.xp.asarray(factors) * x

    inputs = [np.arange(1, 4, dtype=dtype), gpu.xp.ones(3, "f4")]
    assert gradcheck(scale, inputs, lambda factors, x, dy: (None, scale(factors, dy)), wrt=1)


@pytest.mark.cuda
@pytest.mark.parametrize(
    "line",
    [
        "paddle-run text_context --backward --device gpu:1",
        "paddle-gradcheck op prelu --device gpu:1",
        "paddle-gradcheck op prelu --compare gpu:0,gpu:1",
    ],
)
def test_commands_on_a_second_card(stand_in, cli, monkeypatch, line):
    monkeypatch.setattr(stand_in.card, "count", 2)
    outcome = cli(line)
    assert outcome.status == 0, outcome.err


@pytest.mark.cuda
@pytest.mark.parametrize(("folder", "bypassed"), [(".", "0"), ("/proc", "1")])
def test_a_cache_that_cannot_be_written_is_bypassed(stand_in, cli, monkeypatch, folder, bypassed):
    monkeypatch.setenv("CUPY_CACHE_DIR", folder)
    monkeypatch.setenv("CUPY_CACHE_IN_MEMORY", "0")
    assert cli("paddle-run shared_weight --device gpu").status == 0
    assert os.environ["CUPY_CACHE_IN_MEMORY"] == bypassed
