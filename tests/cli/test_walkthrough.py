"""docs/writing-operators.md shows the example files, and the reports that they really get."""

import re

import pytest
from support import ROOT

PAGE = (ROOT / "docs" / "writing-operators.md").read_text(encoding="utf-8")
RUNS = re.findall(r"```console\n\$ ([^\n]+)\n(.*?)```", PAGE, re.DOTALL)


def wording(report):
    """Rounding errors differ between machines."""
    return re.sub(r"\de[-+]\d+|\d\.\d+(e[-+]\d+)?", "#", report).split()


@pytest.mark.parametrize(("command", "shown"), RUNS, ids=[command for command, _ in RUNS])
def test_a_command_gives_the_report_shown(cli, monkeypatch, command, shown):
    monkeypatch.chdir(ROOT)
    result = cli(command)
    assert result.status == ("wrong" in command)
    assert not shown or wording(result.out) == wording(shown)


def test_the_listings_are_the_example_files():
    files = re.findall(r"\]\((examples/\w+\.py)\)", PAGE)
    listings = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
    assert listings == [(ROOT / "docs" / name).read_text(encoding="utf-8") for name in files]
    assert len(listings) == 3
