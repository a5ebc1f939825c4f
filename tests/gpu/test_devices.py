import os
import subprocess
import sys

import pytest
from support import ROOT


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
