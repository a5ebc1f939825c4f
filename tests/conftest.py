import json
import shlex
from dataclasses import dataclass

import pytest

from paddle_netop.kernels import registry

SLOW = (
    "test_right_gradients_pass_and_wrong_ones_fail",
    "test_every_fault_that_changes_a_gradient_is_blamed_on_its_input",
    "test_no_drawn_case_of_any_operator_fails",
    "test_lenet_passes_on_real_digits",
)
"""The checker's sweeps, which count as marked `slow`."""


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    for item in items:
        if item.name.partition("[")[0] in SLOW:
            item.add_marker(pytest.mark.slow)


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out, parse_constant=lambda word: pytest.fail(f"{word} is not JSON"))


@pytest.fixture(autouse=True)
def _plugins_are_forgotten():
    before = registry.registered()
    yield
    registry._hiding.clear()
    registry._registered.clear()
    registry._registered.update(before)


@pytest.fixture
def cli(capsys, monkeypatch, tmp_path):
    """Runs `cli("paddle-run mlp", "--feed", path)` in this process, in an empty folder."""
    from importlib import import_module

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "80")

    def run(line, *more):
        program, *words = shlex.split(line)
        main = import_module(f"paddle_netop.cli.{program.removeprefix('paddle-')}").main
        status = main([*words, *map(str, more)])
        return Outcome(status, *capsys.readouterr())

    return run
