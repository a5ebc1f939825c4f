"""The manual's examples run, and the command takes a framework's tensors."""

import re

import pytest
from support import ROOT

pytestmark = pytest.mark.frameworks


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)


@pytest.mark.parametrize("page", ["docs/frameworks.md", "docs/precision.md", "docs/scripts.md"])
def test_the_examples_run(page, monkeypatch):
    monkeypatch.chdir(ROOT)
    examples = blocks(page, "python")
    assert examples
    exec("\n".join(examples), {"__name__": "manual"})


def test_the_example_script_gets_the_rows_that_are_shown(cli, monkeypatch):
    monkeypatch.chdir(ROOT)
    outcome = cli("paddle-gradcheck script docs/examples/train.py")
    assert outcome.status == 1
    printed = [line.split()[:8] for line in outcome.out.splitlines()]
    for page in "README.md", "docs/scripts.md":
        (shown,) = blocks(page, "text")
        assert all(line.split()[:8] in printed for line in shown.splitlines())


@pytest.mark.parametrize(("detached", "status"), [(0, 0), (0.1, 1)])
def test_the_command_checks_a_module(cli, tmp_path, detached, status):
    (tmp_path / "kernel.py").write_text(
        "import torch\n"
        "torch.manual_seed(0)\n"
        "model = torch.nn.Linear(4, 3)\n"
        f"forward = lambda x, gain: gain * model(x) + {detached} * model.bias.detach()\n"
        "inputs = [torch.randn(5, 4)]\n"
        "kwargs = {'gain': 2}\n"
    )
    outcome = cli("paddle-gradcheck fn kernel.py")
    assert outcome.status == status, outcome.out + outcome.err
    assert "model.bias" in outcome.out and "float32" in outcome.out
