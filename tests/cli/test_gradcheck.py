"""paddle-gradcheck, as a user sees it."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
from support import DATA, ROOT, document, op, write_json

from paddle_netop.kernels import registry

WRONG_PRELU = DATA / "prelu_by_output.py"
HOSTILE = ["[red]x", 'a"b', "file", "allow_pickle", "../x", "$(touch pwned)", "<&>\x1b[2J\x00\n名"]
FUNCTION = """
import numpy as np
inputs = [np.linspace(-2, 2, 60).reshape(6, 10)]
def forward(x): return {}
def backward(x, dy): return {}
"""
PLUGIN = """
import sys
from paddle_netop.kernels import operator
@operator()
def mine(x):
    print("chatter")
    return {}
@mine.backward
def mine_grad(x, dy):
    return {}
"""


def written(name, template, *parts):
    Path(name).write_text(template.format(*parts))
    return name


def replayed(report):
    """Runs the command on the report's last line in a shell."""
    command = report.splitlines()[-1].partition("): ")[2]
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    return subprocess.run(
        [shutil.which("bash"), "-c", f"{command} --json"],
        env={**os.environ, "PATH": path},
        capture_output=True,
        check=False,
    )


def test_a_pass_has_a_row_for_each_input_and_ends_with_its_command(cli):
    result = cli("paddle-gradcheck op prelu --shape X=64,128 --attr mode=channel")
    lines = result.out.splitlines()
    assert result.status == 0
    assert ["Alpha", "128"] in [line.split()[:2] for line in lines]
    assert max(map(len, lines[:-1])) <= 80
    assert lines[-1] == (
        "PASS (2 checks): paddle-gradcheck op prelu --shape X=64,128 --attr mode=channel"
    )


def test_a_failure_explains_itself(cli):
    result = cli("paddle-gradcheck op prelu --plugin", WRONG_PRELU)
    assert result.status == 1
    for part in ("FAIL prelu sample 2", "finite differences give", "negative", "█ wrong"):
        assert part in result.out
    assert "FAIL prelu sample 1" not in result.out


def test_json_has_the_verdict_on_top_and_a_witness_below(cli):
    report = cli("paddle-gradcheck op prelu --json --plugin", WRONG_PRELU).json
    assert next(iter(report.items())) == ("verdict", "fail")
    assert [check["reason"][:2] for check in report["checks"][:2]] == ["", "X:"]
    passed, failed = (check["inputs"][0] for check in report["checks"][:2])
    assert 0 < passed["resolution"]["factor"] < 1e-4
    # With alpha -0.3, the wrong backward passes dy through whole.
    assert failed["witness"]["numeric"] == pytest.approx(-0.3 * failed["witness"]["analytic"])


def test_json_holds_attributes_of_any_type(cli):
    assert cli("paddle-gradcheck op recurrent --json").json["checks"][0]["attrs"]["step_net"]["ops"]


@pytest.mark.parametrize(("value", "parsed"), [("2,3", [2, 3]), ("[2, 3]", [2, 3])])
def test_attributes_are_read_as_json_or_lists(cli, value, parsed):
    report = cli("paddle-gradcheck op conv2d --json --attr", f"strides={value}").json
    assert [check["attrs"]["strides"] for check in report["checks"]] == [parsed]


def test_require_makes_a_coarser_pass_inconclusive(cli):
    result = cli("paddle-gradcheck op tanh --require 1e-12")
    assert result.status == 3
    assert "coarser than the" in result.out
    assert cli("paddle-gradcheck op tanh --require 1e-3").status == 0


@pytest.mark.parametrize("command", ["op mine --plugin mine.py", "fn twice.py"])
def test_accept_allows_a_known_error_and_says_so(cli, command):
    written("mine.py", PLUGIN, "2 * x", "2.002 * dy")
    written("twice.py", FUNCTION, "2 * x", "2.002 * dy")
    result = cli(f"paddle-gradcheck {command} --accept 1e-2 --json")
    row = json.loads(result.out)["checks"][0]["inputs"][0]
    assert (result.status, row["notes"][-1]) == (0, "a relative error of 0.01 was accepted")
    assert row["resolution"]["norm"] >= 1e-2


def test_an_error_beyond_accept_fails_and_its_replay_accepts_the_same(cli):
    plugin = written("mine.py", PLUGIN, "2 * x", "2.002 * dy")
    result = cli("paddle-gradcheck op mine --accept 1e-5 --repro failures --json --plugin", plugin)
    assert result.status == 1
    assert "--accept 1e-05" in json.loads(result.out)["checks"][0]["replay"]


def test_the_norm_leads_the_resolution_and_omissions_are_listed(cli):
    written("root.py", FUNCTION, "np.sqrt(x)", "dy / 2 / np.sqrt(x)")
    row = json.loads(cli("paddle-gradcheck fn root.py --json").out)["checks"][0]["inputs"][0]
    assert row["unweighted"] == {"count": 30, "total": 60, "where": "output 0[0:3, 0:10]"}
    shown = cli("paddle-gradcheck fn root.py").out
    assert "{norm:.0e}/{factor:.0e}/{element:.0e}".format(**row["resolution"]) in shown
    assert "outputs given no dy: 30 of 60, within output 0[0:3, 0:10]" in shown


def test_an_operator_without_a_backward_is_no_pass(cli):
    plugin = written("mine.py", PLUGIN.partition("@mine.backward")[0], "x")
    result = cli("paddle-gradcheck op tanh mine --plugin", plugin)
    assert result.status == 3
    assert "it has no backward" in result.out


def test_an_operator_that_needs_no_backward_neither_passes_nor_spoils_a_pass(cli):
    assert cli("paddle-gradcheck op argmax").status == 3
    assert cli("paddle-gradcheck op argmax tanh").status == 0


def test_a_long_report_leads_with_failures_and_sums_up_by_type(cli):
    ops = [op("tanh", "x", "x") for _ in range(30)] + [op("mine", "x", "y")]
    write_json("net.json", document({"x": [3, 4]}, ops))
    result = cli("paddle-gradcheck net net.json --plugin", written("mine.py", PLUGIN, "x", "-dy"))
    assert result.out.startswith("FAIL mine y at ops[30]")
    assert [line.split()[1] for line in result.out.splitlines() if line[:4] == "tanh"] == ["30"]
    assert "chatter" not in result.out


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("op", "give the names of operators, or --all"),
        ("op prelo", "did you mean 'prelu'?"),
        ("op prelu_grad", "check 'prelu'"),
        ("op prelu --shape x=3,4", "unknown input 'x'; did you mean 'X'?"),
        ("op prelu --attr mode=chanel", "did you mean 'channel'?"),
        ("op prelu --attr mode", "is not like mode=channel"),
        ("op conv2d --shape X=3,4", "need four axes"),
        ("op relu --shape X=1000000,1000000", "of memory"),
        ("op prelu --shape X=1000000,1000000,1000 --attr mode=element", "of memory"),
        ("op relu --require 0", "--require"),
        ("op relu --junit missing/report.xml", "there is no folder"),
        ("net nowhere.json", "no such file"),
        ("fn nowhere.py", "nowhere.py: no such file"),
    ],
)
def test_bad_input_gets_one_message(cli, line, message):
    result = cli(f"paddle-gradcheck {line}")
    assert (result.status, result.out) == (2, "")
    assert message in result.err
    assert "Traceback" not in result.err


@pytest.mark.parametrize(
    ("forward", "backward"), [("x.oops", "dy"), ("x", "dy.oops"), ("x", "sys.exit(1)")]
)
@pytest.mark.parametrize("line", ["op mine", "net net.json"])
def test_an_exception_in_a_plugin_shows_its_traceback_and_is_no_verdict(
    cli, line, forward, backward
):
    write_json("net.json", document({"x": [3]}, [op("mine", "x", "y")]))
    result = cli(f"paddle-gradcheck {line} --plugin", written("mine.py", PLUGIN, forward, backward))
    assert (result.status, result.out) == (2, "")
    assert 'mine.py", line' in result.err
    assert str(ROOT / "engine") not in result.err


def test_a_misshapen_output_is_bad_input_and_not_a_wrong_gradient(cli):
    result = cli("paddle-gradcheck op mine --plugin", written("mine.py", PLUGIN, "x[0]", "dy"))
    assert result.status == 2
    assert "returned [4] for Out" in result.err


@pytest.mark.parametrize(
    ("forward", "backward", "status", "message"),
    [
        ("np.sin(x)", "dy * np.cos(x)", 0, "6×10 float64"),
        ("np.sin(x)", "-dy * np.cos(x)", 1, "sign"),
        ("x + np.random.rand()", "dy", 3, "random"),
        ("np.sin(x)", "1 / 0", 2, "ZeroDivisionError"),
    ],
)
def test_a_function_gets_each_exit_status(cli, forward, backward, status, message):
    result = cli("paddle-gradcheck fn", written("f.py", FUNCTION, forward, backward))
    assert result.status == status
    assert message in result.out + result.err


def test_a_function_file_must_define_its_inputs(cli):
    result = cli("paddle-gradcheck fn", written("f.py", "def forward(x): return x"))
    assert result.status == 2
    assert "f.py: does not define 'inputs'" in result.err


def test_a_saved_failure_replays_with_the_same_witness(cli):
    net = DATA / "pytorch_nets" / "prelu_negative_alpha.json"
    words = net, "--feed", net.with_suffix(".feed.npz"), "--plugin", WRONG_PRELU, "--seed", 7
    report = cli("paddle-gradcheck net --json", *words).json
    original = next(check for check in report["checks"] if check["verdict"] == "fail")
    replay = replayed(cli("paddle-gradcheck net --repro 'my failures/new'", *words).out)
    assert replay.returncode == 1
    check = json.loads(replay.stdout)["checks"][0]
    assert [row["witness"] for row in check["inputs"]] == [r["witness"] for r in original["inputs"]]


def test_a_fast_kernels_failure_replays_on_that_kernel(cli):
    fast = "\nmine.fast_backward('cpu')(lambda x, dy: 2 * dy)"
    plugin = written("mine.py", PLUGIN + fast, "x", "dy")
    result = cli("paddle-gradcheck op mine --variants --repro out --plugin", plugin)
    assert (result.status, replayed(result.out).returncode) == (1, 1)


def test_junit_counts_each_outcome(cli):
    cli("paddle-gradcheck op prelu --junit report.xml --plugin", WRONG_PRELU)
    suite = ElementTree.parse("report.xml").find("testsuite")
    failures = suite.findall("testcase/failure")
    assert (suite.get("tests"), suite.get("failures")) == ("7", str(len(failures)))
    assert "finite differences give" in failures[0].text
    cli("paddle-gradcheck op tanh --require 1e-12 --junit report.xml")
    assert ElementTree.parse("report.xml").find("testsuite").get("errors") == "4"


def test_a_run_that_breaks_off_leaves_the_old_junit_file(cli):
    Path("report.xml").write_text("old")
    plugin = written("mine.py", PLUGIN, "x", "dy.oops")
    assert cli("paddle-gradcheck op tanh mine --junit report.xml --plugin", plugin).status == 2
    assert Path("report.xml").read_text() == "old"


def test_hostile_names_stay_text_everywhere(cli, tmp_path):
    ops = [{**op("mine", [name], [f"{name}!"]), "name": name} for name in HOSTILE]
    write_json("net.json", document({name: [3] for name in HOSTILE}, ops))
    plugin = written("it's $(mine).py", PLUGIN, "x", "-dy")
    line = "paddle-gradcheck net net.json --repro '$out;' --junit report.xml --plugin"
    report = cli(line, plugin, "--json").json
    assert [check["inputs"][0]["variable"] for check in report["checks"][:-1]] == HOSTILE

    del registry._registered["mine"]
    out = cli(line, plugin, "--verbose").out
    assert "[red]x" in out
    assert "\\x1b[2J" in out
    assert all(line.isprintable() for line in out.split("\n"))
    cases = ElementTree.parse("report.xml").findall("testsuite/testcase")
    assert [case.get("name") for case in cases[:6]] == HOSTILE[:6]
    assert replayed(out).returncode == 1
    assert len(list(Path("$out;").iterdir())) == 2 * len(HOSTILE)
    kept = {path.name for path in tmp_path.iterdir()} - {"__pycache__"}
    assert kept == {"net.json", plugin, "report.xml", "$out;"}


@pytest.mark.parametrize("words", ["", "op", "net", "fn"])
def test_help_has_examples(cli, words):
    result = cli(f"paddle-gradcheck {words} --help")
    assert result.status == 0
    assert "Example" in result.out


def test_a_functions_options_come_from_its_file_and_a_sweep_shrinks(cli):
    source = """
import numpy as np
kwargs = {{"factor": 3.0}}
def inputs(rows, columns): return [np.linspace(1, 2, rows * columns).reshape(rows, columns)]
def forward(x, factor): return factor * x
def backward(x, dy, factor): return factor * dy * (np.arange(x.shape[1]) < 8)
"""
    [check] = cli("paddle-gradcheck fn --sweep 20 --json", written("f.py", source)).json["checks"]
    assert check["verdict"] == "fail"
    assert check["inputs"][0]["shape"][1] == 9


def test_a_failing_report_starts_with_the_cause_in_one_line(cli):
    file = written("f.py", FUNCTION, "np.sin(x)", "-dy * np.cos(x)")
    cause = cli("paddle-gradcheck fn --json", file).json["checks"][0]["cause"]
    assert cause.startswith("input 0, float64 [6, 10]: ") and cause.endswith("sign is flipped")
    assert cli("paddle-gradcheck fn", file).out.splitlines()[0] == f"FAIL function f.py: {cause}"


def test_a_warning_is_shown_and_fails_only_with_strict(cli):
    file = written("f.py", FUNCTION, "np.sin(x, out=x)", "dy * np.cos(x)")
    result = cli("paddle-gradcheck fn --junit report.xml", file)
    assert result.status == 0 and "warning: inputs unchanged" in result.out
    assert "inputs unchanged" not in result.out.partition("contracts kept")[2]
    assert "inputs unchanged" in ElementTree.parse("report.xml").find(".//system-out").text
    assert cli("paddle-gradcheck fn --strict", file).status == 1
    assert cli("paddle-gradcheck fn --strict --waive 'inputs unchanged'", file).status == 0


def test_an_operators_contract_can_be_waived(cli):
    plugin = written("mine.py", PLUGIN, "x.__imul__(2)", "2 * dy")
    assert cli("paddle-gradcheck op mine --plugin", plugin).status == 1
    assert cli("paddle-gradcheck op mine --waive 'inputs unchanged'").status == 0


def test_a_mode_that_the_function_lacks_is_bad_input(cli):
    file = written("f.py", FUNCTION, "np.sin(x)", "dy * np.cos(x)")
    result = cli("paddle-gradcheck fn --mode second", file)
    assert result.status == 2 and "explicit backward is reverse mode only" in result.err
    assert cli("paddle-gradcheck fn --mode all", file).status == 0


@pytest.mark.parametrize("line", ["modes = 12", "modes = np.arange(3)", "accept = print"])
def test_a_global_that_only_shares_an_options_name_is_ignored(cli, line):
    file = written("f.py", FUNCTION + line, "np.sin(x)", "dy * np.cos(x)")
    result = cli("paddle-gradcheck fn", file)
    assert result.status == 0 and "so it is ignored" in result.err


@pytest.mark.parametrize("line", ["op prelu --shape X=6,7 --sweep 2", "net mlp --batch 2"])
def test_compare_takes_the_place_of_the_check(cli, line):
    report = cli(f"paddle-gradcheck {line} --compare cpu,cpu --json").json
    assert (report["verdict"], report["devices"]) == ("pass", ["cpu", "cpu"])
    refused = cli(f"paddle-gradcheck {line} --compare cpu,cpu --junit report.xml")
    assert refused.status == 2
    assert "--junit does not apply" in refused.err
