"""The examples in docs/frameworks.md run, and the command takes a framework's tensors."""

import re

import pytest
from support import ROOT

pytestmark = pytest.mark.frameworks


def test_the_examples_run():
    page = (ROOT / "docs" / "frameworks.md").read_text(encoding="utf-8")
    examples = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    assert examples
    exec("\n".join(examples), {"__name__": "manual"})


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
