"""Ranks on gloo are judged together, and two runs are compared."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
from support import ROOT

pytestmark = pytest.mark.frameworks
torch = pytest.importorskip("torch")
PARALLEL, VARIANTS = (ROOT / "tests/scripts" / name for name in ("parallel.py", "variants.py"))
FAULTS = {
    "data": "differs between the ranks that hold it alike",
    "compressed": "differs between the ranks",
    "updated_by_hand": "differs between the ranks",
    "by_hand": "2.bias on rank 0 is 2 times the others' factor",
    "tensor": "first.weight on rank",
    "sequence": "norm.weight on rank",
    "context": "is off by",
    "expert": "own on rank 0 is 2 times the others' factor",
    "pipeline": "1.weight on rank 0",
    "scheduled": "0.weight on rank 0 is off by",
    "sharded": "0.weight on rank 0 is 2 times the others' factor",
    "flat": "it first goes wrong at Collective",
    "dtensor": "gain on rank",
}


@pytest.fixture(autouse=True)
def _on_loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


def torchrun(ranks, *words):
    launcher = "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"
    return shlex.join([sys.executable, *launcher, f"--nproc-per-node={ranks}", *map(str, words)])


def gradcheck(folder, *words, **more):
    command = Path(sys.executable).with_name("paddle-gradcheck"), words[0], "--json", *words[1:]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(list(map(str, command)), cwd=folder, **pipes, **more)


def outcome(process):
    out, err = process.communicate(timeout=280)
    assert out, err
    return process.returncode, json.loads(out)


@pytest.fixture(scope="module")
def steps(tmp_path_factory):
    """One launch runs every kind, right and then wrong, since starting takes most of the time."""
    words = [*FAULTS, *(f"{kind}:wrong" for kind in FAULTS)]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    command = "script", "--command", torchrun(2, PARALLEL, *words)
    status, report = outcome(gradcheck(tmp_path_factory.mktemp("ranks"), *command, env=environment))
    assert status == 1 and len(report["steps"]) == len(words), report
    return dict(zip(words, report["steps"]))


@pytest.mark.parametrize("kind", FAULTS)
def test_each_kind_of_parallelism_passes_and_its_fault_fails(steps, kind):
    if kind == "sharded" and torch.__version__ < (2, 8):
        pytest.skip("gloo sums there when it is asked to average")
    right, wrong = steps[kind], steps[f"{kind}:wrong"]
    assert right["verdict"] == "pass", right["reason"]
    is_replayed = max(row["rounding"] or 0 for row in right["parameters"]) > 0
    assert is_replayed or kind == "compressed"
    assert wrong["verdict"] == "fail" and FAULTS[kind] in wrong["reason"], wrong["reason"]


def test_four_ranks_in_subgroups_under_the_launchers_module(tmp_path):
    words = "tensor", "pipeline", "context", "tensor:wrong"
    launcher = shlex.split(torchrun(4, PARALLEL, *words))[2:]
    _, report = outcome(gradcheck(tmp_path, "script", "-m", launcher[0], "--", *launcher[1:]))
    assert [step["verdict"] for step in report["steps"]] == ["pass", "pass", "pass", "fail"]
    assert [check["verdict"] for check in report["checks"]] == ["pass"]


def test_launchers_leave_records_that_are_judged_together(tmp_path, cli):
    def launcher(rank):
        environment = {**os.environ, "RANK": str(rank), "WORLD_SIZE": "2"}
        words = "script", "--records", f"records/{rank}", PARALLEL, "--", "expert:wrong"
        return gradcheck(tmp_path, *words, env=environment)

    (tmp_path / "records").mkdir()
    for status, report in map(outcome, [launcher(0), launcher(1)]):
        assert status == 3 and "left no record" in report["steps"][0]["reason"]
    shutil.copytree(tmp_path / "records/1", tmp_path / "records/0", dirs_exist_ok=True)
    judged = cli("paddle-gradcheck judge records/0 --json")
    assert judged.status == 1 and FAULTS["expert"] in judged.json["steps"][0]["reason"]
    next(Path("records/0").glob("*/step-*")).write_bytes(b"not a record")
    refused = cli("paddle-gradcheck judge records/0")
    assert refused.status == 2 and "step-000001" in refused.err and "no record" in refused.err


def test_records_of_format_1_are_judged(cli):
    judged = cli("paddle-gradcheck judge --json", ROOT / "tests/data/records")
    assert judged.status == 1 and FAULTS["expert"] in judged.json["steps"][0]["reason"]
    assert [check["type"] for check in judged.json["checks"]] == ["exchanged"]


DYING = """\
import os, pathlib, time, torch, torch.distributed as dist, torch.multiprocessing as mp

def rank(number):
    pathlib.Path(f"{os.getpid()}.pid").touch()
    dist.init_process_group("gloo", store=dist.FileStore("store", 2), rank=number, world_size=2)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(3, 2))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for x in torch.utils.data.DataLoader(torch.randn(4, 3) + number, 4, num_workers=1):
        model(x).square().sum().backward()
        optimizer.step()
    dist.barrier()
    os._exit(9) if number else time.sleep(600)

if __name__ == "__main__":
    ranks = [mp.get_context("fork").Process(target=rank, args=[k]) for k in range(2)]
    [each.start() for each in ranks]
    ranks[1].join()
    raise SystemExit(ranks[1].exitcode)
"""


def test_a_rank_that_dies_gives_a_report_and_leaves_no_process(tmp_path):
    (tmp_path / "train.py").write_text(DYING)
    status, report = outcome(gradcheck(tmp_path, "script", "train.py"))
    assert status == 2 and [step["verdict"] for step in report["steps"]] == ["pass"]
    time.sleep(0.2)
    assert not [x for x in tmp_path.glob("*.pid") if Path("/proc", x.stem, "cwd").exists()]


STARTER = """\
import os, subprocess, sys
os.environ["WORLD_SIZE"] = "2"
subprocess.Popen([sys.executable, *sys.argv[1:]], env={**os.environ, "RANK": "1"})
os.environ["RANK"], sys.argv = "0", sys.argv[1:]
__import__("runpy").run_path(sys.argv[0], run_name="__main__")
"""


def test_a_script_that_is_a_rank_waits_for_those_that_it_has_started(tmp_path):
    (tmp_path / "train.py").write_text(STARTER)
    status, report = outcome(gradcheck(tmp_path, "script", "train.py", "--", PARALLEL, "flat"))
    assert status == 0 and [check["calls"] for check in report["checks"]] == [2], report


def test_a_child_that_trains_alone_brings_its_steps_and_its_functions(tmp_path):
    command = shlex.join([sys.executable, str(VARIANTS), "wrong-backward"])
    words = "script", "--steps", "1", "--repro", "calls", "--command", command
    status, report = outcome(gradcheck(tmp_path, *words))
    ((step,), (check,)) = report["steps"], report["checks"]
    assert status == 1 and step["blame"]["function"] == check["type"] == "Gate"
    assert check["verdict"] == "fail" and len(list(tmp_path.glob("calls/*.npz"))) == 1
    replay = shlex.split(check["replay"])[1:]
    assert outcome(gradcheck(tmp_path, *replay))[1]["checks"][0]["cause"] == check["cause"]


def test_diff_runs_two_commands(tmp_path):
    commands = f"{VARIANTS} plain", torchrun(2, VARIANTS, "fused")
    status, report = outcome(
        gradcheck(tmp_path, "diff", "--steps=2", "--junit=diff.xml", *commands)
    )
    assert status == 0 and [step["verdict"] for step in report["steps"]] == ["pass", "pass"]
    assert 'tests="2"' in (tmp_path / "diff.xml").read_text()
