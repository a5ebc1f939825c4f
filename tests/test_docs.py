"""The manual's commands run, its links lead somewhere, and its generated pages are current."""

import json
import re
import runpy
from pathlib import Path

import pytest
from support import ROOT

from paddle_netop.engine import create_op

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def words(output, number=float):
    """Without the rules of tables, whose width changes with a number's last digits."""
    found = output.replace("─", "").split()
    return [number(w) if re.fullmatch(r"-?\d+\.\d+(e[-+]\d+)?", w) else w for w in found]


def about(number):
    """Rounding differs between machines."""
    return pytest.approx(float(number), rel=1e-3, abs=1e-7)


# The walk-through, whose first check fails on purpose, has a test of its own.
WITH_COMMANDS = [p for p in PAGES if blocks(p, "console") and p.stem != "writing-operators"]


@pytest.mark.parametrize("page", WITH_COMMANDS, ids=lambda page: page.name)
def test_commands_run(cli, page):
    for folder in "docs", "tests":
        Path(folder).symlink_to(ROOT / folder)
    for block in blocks(page, "console"):
        for command, shown in re.findall(r"^\$ (.*)\n((?:[^$].*\n)*)", block, re.MULTILINE):
            outcome = cli(command)
            assert outcome.status == 0, (command, outcome.err)
            assert not shown or words(outcome.out) == words(shown, about)


def test_the_python_examples_run():
    names = {}
    exec("\n".join(blocks(ROOT / "docs" / "api.md", "python")), names)
    assert names["scope"]["loss"] == [3]


def test_the_json_examples_load():
    whole, *ops = map(json.loads, blocks(ROOT / "docs" / "networks.md", "json"))
    assert whole == json.loads((ROOT / "docs" / "examples" / "net.json").read_text())
    assert [create_op(entry).type for entry in ops] == ["fc", "fc", "recurrent"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\(([\w./-]+\.\w+)(?:#[\w-]+)?\)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_headings(page):
    def anchors(target):
        headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

    links = re.findall(r"\]\(([\w./-]*)#([\w-]+)\)", page.read_text(encoding="utf-8"))
    assert [(f, a) for f, a in links if a not in anchors(page.parent / (f or page.name))] == []


def test_generated_pages_are_current():
    script = runpy.run_path(str(ROOT / "scripts" / "generate_docs.py"))
    for name, write in {
        "operators.md": "operator_page",
        "network.schema.json": "schema_file",
    }.items():
        current = (ROOT / "docs" / name).read_text(encoding="utf-8") == script[write]()
        assert current, f"run scripts/generate_docs.py to update {name}"
