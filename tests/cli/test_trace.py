"""`--trace` and the budget's flags."""

import re

import numpy as np
import pytest
from support import ROOT

SOFTPLUS = ROOT / "docs" / "examples" / "softplus.py"
SHRINK = SOFTPLUS.with_name("shrink.py")


def words(text):
    """Without the numbers, whose last digits depend on the machine."""
    return " ".join(re.sub(r"\d[\d.]*(e[-+]\d\d)?", "", text).split())


@pytest.mark.parametrize("block", range(3))
def test_the_manual_shows_the_trace_that_is_printed(cli, tmp_path, block):
    wrong = tmp_path / "wrong.py"
    wrong.write_text(SOFTPLUS.read_text(encoding="utf-8").replace("return dy", "return 1.01 * dy"))
    example = [SOFTPLUS, SHRINK, wrong][block]
    page = (ROOT / "docs" / "checker.md").read_text(encoding="utf-8")
    shown = re.findall(r"```text\n(.*?)```", page, re.DOTALL)[block]
    assert shown.strip() and words(shown) in words(cli("paddle-gradcheck fn --trace", example).out)
    assert "residual" not in cli("paddle-gradcheck fn", example).out


def test_the_resolution_follows_from_the_log_as_the_manual_says(cli):
    def log(example):
        return cli("paddle-gradcheck fn --trace --json", example).json["checks"][0]["inputs"][0]

    for probe in log(SHRINK)["log"][1:]:
        factor = (probe["tolerance"] + abs(probe["residual"])) / abs(probe["slope"])
        assert probe["factor"] == pytest.approx(max(factor, 1.6e-6))

    row, x = log(SOFTPLUS), np.linspace(-5, 5, 1000)
    _, *levels, bound, _ = row["log"]
    hidden, unseen, length, scale = map(float, re.findall(r"\d\.\de[-+]\d\d", bound["note"]))
    worse = max(probe["tolerance"] + abs(probe["residual"]) for probe in levels)
    assert scale == pytest.approx(np.median(abs(x)), rel=0.05)
    assert hidden == pytest.approx(10 * worse / scale, rel=0.05)
    assert row["resolution"]["norm"] == pytest.approx((hidden + unseen) / length, rel=0.05)


def test_json_has_the_log_only_when_it_is_asked_for(cli):
    def log(flags):
        return cli(f"paddle-gradcheck op tanh --json {flags}").json["checks"][0]["inputs"][0]["log"]

    first = log("--trace")[0]
    assert (first["probe"], first["status"], log("")) == ("relative", "agrees", [])
    assert abs(first["residual"]) < first["tolerance"]


@pytest.mark.parametrize("command", ["op tanh", "net mlp --only end-to-end", f"fn '{SOFTPLUS}'"])
def test_a_spent_budget_is_inconclusive(cli, command):
    outcome = cli(f"paddle-gradcheck {command} --max-calls 5")
    assert outcome.status == 3
    assert "the budget of 5 calls ran out" in outcome.out


def test_a_global_named_trace_is_no_option(cli, tmp_path):
    path = tmp_path / "traced.py"
    path.write_text("from numpy import trace\n" + SOFTPLUS.read_text(encoding="utf-8"))
    outcome = cli("paddle-gradcheck fn", path)
    assert outcome.status == 0 and "residual" not in outcome.out
