"""`paddle-gradcheck script`, on the training scripts in tests/scripts and on small ones."""

import json
import shlex
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
from support import DATA, ROOT

SCRIPTS = ROOT / "tests" / "scripts"
FUNCTIONS = {
    "torch": ["SwiGLU", "RMSNorm", "soft_cap"],
    "paddle": ["SwiGLU", "Scale", "SoftCap"],
    "jax": ["swiglu", "noisy", "soft_cap"],
}
SINE = """\
import sys, torch
class Sine(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, slip):
        ctx.save_for_backward(x)
        ctx.slip = slip
        return x.sin()
    @staticmethod
    def backward(ctx, dy):
        return dy * ctx.saved_tensors[0].cos() * ctx.slip, None
def step(slip=1.0, size=4):
    Sine.apply(torch.randn(size, requires_grad=True), slip).sum().backward()
"""
frameworks = pytest.mark.frameworks


def verdicts(outcome):
    return {check["type"]: check["verdict"] for check in outcome.json["checks"]}


def write(source, name="train.py"):
    Path(name).write_text(source, encoding="utf-8")


@frameworks
@pytest.mark.parametrize(
    ("framework", "fault"), [(f, name) for f, names in FUNCTIONS.items() for name in ["", *names]]
)
def test_a_fault_is_blamed_on_its_function_alone(cli, framework, fault):
    outcome = cli("paddle-gradcheck script --json", SCRIPTS / f"train_{framework}.py", "--", fault)
    expected = {name: "fail" if name == fault else "pass" for name in FUNCTIONS[framework]}
    assert verdicts(outcome) == expected
    assert outcome.status == bool(fault) and "step 5" in outcome.err
    assert not fault or outcome.json["checks"][0]["type"] == fault
    for check in outcome.json["checks"]:
        file, _, line = check["place"].rpartition(":")
        lines = Path(file).read_text(encoding="utf-8").splitlines()[int(line) - 1 :]
        assert f" {check['type']}(" in "".join(lines[:2])
        assert check["calls"] == (6 if "cap" in check["type"].lower() else 12)


@frameworks
@pytest.mark.parametrize("framework", ["torch", "paddle"])
def test_the_script_ends_bit_for_bit_as_it_would(framework):
    # Both as children: importing Paddle sets OMP_NUM_THREADS for those, which changes the rounding.
    script = SCRIPTS / f"train_{framework}.py"
    program = Path(sys.executable).with_name("paddle-gradcheck")
    alone = subprocess.check_output([sys.executable, script], text=True)
    assert "state " in alone
    assert subprocess.check_output([program, "script", script], text=True).startswith(alone)


@frameworks
@pytest.mark.parametrize("framework", FUNCTIONS)
def test_steps_and_only(cli, framework):
    script = SCRIPTS / f"train_{framework}.py"
    outcome = cli("paddle-gradcheck script --json --steps 2 --only '[sS]wi*'", script)
    assert [(c["calls"], c["verdict"]) for c in outcome.json["checks"]] == [(4, "pass")]
    assert "step 0" in outcome.err and "step 2" not in outcome.err


@frameworks
def test_the_table_has_a_row_for_each_function_with_failures_first(cli):
    outcome = cli("paddle-gradcheck script", SCRIPTS / "train_torch.py", "SwiGLU")
    rows = [line.split() for line in outcome.out.splitlines() if "train_torch.py:" in line]
    assert rows[0][:3] == ["FAIL", "step", "1"] and "SwiGLU" in rows[0]
    rows = rows[2:]
    assert rows[0][:3] == ["FAIL", "SwiGLU", "blocks.0"]
    name, _, caller, checked, count, *rest = rows[1]
    assert [name, caller, checked, *rest[:3]] == [
        "SwiGLU",
        "blocks.0",
        "checked",
        "of",
        "12",
        "FAIL",
    ]
    assert 2 <= int(count) < 12 and [row[7] for row in rows[2:4]] == ["pass", "pass"]
    assert "input 0 = gate" in outcome.out


@frameworks
@pytest.mark.parametrize(("framework", "fault"), [(f, names[2]) for f, names in FUNCTIONS.items()])
def test_a_saved_call_fails_again_without_its_batch_and_passes_once_fixed(cli, framework, fault):
    script = SCRIPTS / f"train_{framework}.py"
    first = cli("paddle-gradcheck script --json --repro saved --only '*[cC]ap'", script, fault)
    (check,) = first.json["checks"]
    again = cli(check["replay"].replace(" -- ", " --json -- "))
    assert again.json["checks"][0]["cause"] == check["cause"] and "step 1" not in again.err
    assert cli(shlex.join(shlex.split(check["replay"])[:-2])).status == 0


@frameworks
def test_a_script_that_raises_gets_its_traceback_and_the_checks_so_far(cli):
    write(f"{SINE}step()\n1 / 0\n")
    outcome = cli("paddle-gradcheck script train.py --json --junit report.xml")
    assert (outcome.status, verdicts(outcome)) == (2, {"Sine": "pass"})
    assert outcome.json["verdict"] == "inconclusive"
    assert outcome.json["errors"] == ["train.py raised ZeroDivisionError: division by zero"]
    assert 'train.py", line 14' in outcome.err and "runpy" not in outcome.err
    assert ElementTree.parse("report.xml").find("testsuite").get("errors") == "1"


@frameworks
@pytest.mark.parametrize(
    ("ending", "status"), [("sys.exit()", 0), ("sys.exit(1)", 2), ("raise KeyboardInterrupt", 0)]
)
def test_other_endings(cli, ending, status):
    write(f"{SINE}step()\n{ending}\nstep(2.0)\n")
    outcome = cli("paddle-gradcheck script train.py --json")
    assert (outcome.status, verdicts(outcome)) == (status, {"Sine": "pass"})


@frameworks
def test_a_mode_that_a_function_lacks_is_inconclusive(cli):
    write(f"{SINE}step()\n")
    outcome = cli("paddle-gradcheck script train.py --mode forward --json")
    assert outcome.status == 3 and "forward mode" in outcome.json["checks"][0]["reason"]
    assert cli("paddle-gradcheck script train.py --mode all --strict").status == 0


@frameworks
def test_json_is_all_that_stdout_holds(tmp_path):
    noise = "import atexit, os\nos.system('echo child')\natexit.register(print, 'late')\n"
    write(f"{SINE}{noise}print('early')\nstep()\n", tmp_path / "train.py")
    program = Path(sys.executable).with_name("paddle-gradcheck")
    command = [program, "script", "train.py", "--json"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert json.loads(done.stdout)["checks"][0]["place"] == "train.py:2"
    assert done.stderr.split() == ["child", "early", "late"]


@pytest.mark.parametrize("target", ["project/train.py", "-m project.train"])
def test_a_script_runs_as_under_python_and_checking_nothing_is_no_pass(cli, target):
    Path("project").mkdir()
    write("import os, sys\nprint(__name__, sys.argv[1:], sys.path[0])\n", "project/train.py")
    write(Path("project/train.py").read_text() + "os.chdir('project')\n", "project/train.py")
    folder = Path.cwd() if target.startswith("-m") else Path.cwd() / "project"
    outcome = cli(f"paddle-gradcheck script --junit report.xml {target} -- --json 'a b'")
    sys.modules.pop("project", None)
    assert outcome.out.startswith(f"__main__ ['--json', 'a b'] {folder}\n")
    assert outcome.status == 3 and "nothing was checked" in outcome.err
    assert ElementTree.parse("report.xml").find("testsuite").get("errors") == "1"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "give a script"),
        ("absent.py", "absent.py: no such file"),
        ("-m absent.train", "absent.train: no such module"),
        ("train.py --replay train.py", "train.py: "),
        (f"train.py --replay {ROOT}/tests/data/mnist_batch.npz", "it is no call"),
    ],
)
def test_bad_input(cli, words, message):
    write("print('ran')")
    outcome = cli(f"paddle-gradcheck script {words}")
    assert outcome.status == 2 and message in outcome.err and "ran" not in outcome.out


@frameworks
@pytest.mark.parametrize("ending", ["", "sys.exit(0)"])
def test_the_scripts_own_threads_are_awaited_and_a_pools_are_not(cli, ending):
    write(
        SINE + "import concurrent.futures, threading, time\n"
        "pool = concurrent.futures.ThreadPoolExecutor()\n"
        "pool.submit(step).result()\n"
        "threading.Thread(target=lambda: (time.sleep(0.2), step(2.0))).start()\n" + ending
    )
    assert verdicts(cli("paddle-gradcheck script train.py --json")) == {"Sine": "fail"}


@frameworks
def test_a_call_that_the_first_release_saved_still_fails(cli):
    write(f"{SINE}step()\n")  # the file has the slip, of 1.5
    outcome = cli("paddle-gradcheck script train.py --json --replay", DATA / "saved_call.npz")
    assert "1.5 times" in outcome.json["checks"][0]["cause"]


@frameworks
def test_a_version_whose_hooks_fail_stops_the_script(cli, monkeypatch):
    from paddle_netop.engine.check.watch import pytorch

    monkeypatch.setattr(pytorch, "are_working", lambda: False)
    write("print('ran')\n")
    outcome = cli("paddle-gradcheck script train.py")
    assert outcome.status == 2 and "cannot be watched" in outcome.err and "ran" not in outcome.out


REVERSAL = """\
import torch

class Reverse(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x.clone())
    backward = staticmethod(lambda _, dy: -dy)

def plain(x):
    return 2 * x.detach() - x

if __name__ == "__main__":
    Reverse.apply(torch.randn(4, requires_grad=True)).sin().sum().backward()
"""


@frameworks
@pytest.mark.parametrize(
    ("table", "flags", "status"),
    [
        ("", "", 1),
        ("surrogate = ['Rev*']", "", 0),
        ("", "--surrogate 'Rev*'", 0),
        ("skip = ['Reverse']", "", 0),
        ("reference = { Reverse = 'train:plain' }", "", 0),
        ("", "--reference 'Rev*=torch:clone'", 1),
    ],
)
def test_declarations_come_from_flags_and_from_pyproject(cli, table, flags, status):
    write(REVERSAL)
    Path("pyproject.toml").write_text(f"[tool.paddle-gradcheck]\n{table}\n", "utf-8-sig")
    sys.modules.pop("train", None)
    outcome = cli(f"paddle-gradcheck script train.py --json {flags}")
    assert outcome.status == status, outcome.out + outcome.err
    assert (outcome.json["steps"][0]["blame"] is None) == bool(table or flags)


@frameworks
def test_a_contract_is_waived_for_one_function(cli):
    write(f"{SINE}step()\n")

    def contracts(glob):
        outcome = cli("paddle-gradcheck script train.py --json --waive", f"{glob}=dy layout")
        return [contract["name"] for contract in outcome.json["checks"][0]["contracts"]]

    assert "dy layout" in contracts("Other") and "dy layout" not in contracts("Si*")


@pytest.mark.parametrize(
    ("table", "words"),
    [
        ("surogate = ['A']", "surogate"),
        ("skip = 3", "skip"),
        ("reference = { A = 'nowhere:f' }", "nowhere:f: no such module"),
        ("skip = [", "pyproject.toml"),
        ("waive = { A = ['dy layot'] }", "dy layout"),
    ],
)
def test_a_wrong_table_is_refused_before_the_script_runs(cli, table, words):
    write("raise SystemExit(5)")
    Path("pyproject.toml").write_text(f"[tool.paddle-gradcheck]\n{table}\n", "utf-8")
    outcome = cli("paddle-gradcheck script train.py")
    assert outcome.status == 2 and words in outcome.err and "exited" not in outcome.err
