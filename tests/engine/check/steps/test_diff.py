"""Whether two runs compute the same step."""

import runpy

import pytest
from support import ROOT

from paddle_netop.engine.check.watch.records import results_of_runs
from paddle_netop.engine.check.watch.session import Watch
from paddle_netop.engine.check.watch.settings import WatchSettings

pytestmark = [pytest.mark.frameworks, pytest.mark.filterwarnings("ignore")]
torch = pytest.importorskip("torch")


def compared(*ways):
    train = runpy.run_path(ROOT / "tests/scripts/variants.py")["train"]
    watches = [Watch(WatchSettings(steps=1, is_for_comparing=True)) for _ in ways]
    for way, watch in zip(ways, watches):
        with watch.recording():
            train(way)
    with watches[0].jobs(False) as (_, first), watches[1].jobs(False) as (_, second):
        (judgement,) = results_of_runs(first, second, str).judgements
    return judgement


@pytest.mark.parametrize(
    "ways",
    [
        ("plain", "fused"),
        ("plain", "accumulated"),
        ("plain", "compiled"),
        ("float32", "plain"),
        ("fused", "float32"),
        ("float32", "scaled"),
    ],
    ids="-".join,
)
def test_runs_that_differ_by_rounding_pass(ways):
    report = compared(*ways).report
    assert report, report.reason
    assert len(report.inputs) == 7 and max(x.resolution.formula for x in report.inputs) < 1e-4


@pytest.mark.parametrize(
    ("way", "verdict", "words"),
    [
        ("wrong-forward", "fail", "block: its output is the first to differ"),
        ("wrong-backward", "fail", "block.up: its gradient is the first to differ"),
        ("wrong-backward", "fail", "block.up.weight is 0.999 times as large"),
        ("accumulated-sum", "fail", "every gradient of the second run is 2 times the first's"),
        ("negated", "fail", "differs by 200%"),
        ("other-weights", "inconclusive", "start from different weights"),
        ("other-data", "inconclusive", "different data"),
        ("one-more", "inconclusive", "no match: extra"),
    ],
)
def test_a_difference_is_named(way, verdict, words):
    report = compared("plain", way).report
    assert report.verdict == verdict and words in report.reason, report.reason


@pytest.mark.parametrize(
    ("command", "words"), [("no-such-program x", "no such program"), ("'open", "no closing")]
)
def test_a_command_that_cannot_run_is_refused(cli, command, words):
    outcome = cli("paddle-gradcheck diff", command, command)
    assert outcome.status == 2 and words in outcome.err
