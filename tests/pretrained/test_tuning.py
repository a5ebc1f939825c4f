"""The manual's way from PyTorch and back, and the optimizers against PyTorch's own."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import DATA, ROOT

pytestmark = [pytest.mark.pretrained, pytest.mark.filterwarnings("ignore")]
DIGITS = DATA / "mnist_batch.npz"


def test_the_manuals_commands_give_one_accuracy_in_both_runtimes(tmp_path):
    (script,) = re.findall(r"```sh\n(.*?)```", (ROOT / "docs" / "tuning.md").read_text(), re.DOTALL)
    for name, target in {"docs": ROOT / "docs", "train.npz": DIGITS, "test.npz": DIGITS}.items():
        (tmp_path / name).symlink_to(target)
    path = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    out = subprocess.check_output(["sh", "-ec", script], cwd=tmp_path, env=os.environ | path)
    ours, theirs = re.findall(r"accuracy ([\d.]+)%", out.decode())
    assert ours == theirs and float(ours) > 20  # chance is 10


@pytest.mark.parametrize("kind", ["SGD", "Adam", "AdamW"])
def test_an_optimizer_matches_pytorchs_step_for_step(kind, cli):
    import torch
    from torch import nn

    torch.manual_seed(0)
    layers = [nn.Flatten(), nn.Linear(784, 8), nn.LayerNorm(8), nn.GELU(), nn.Linear(8, 8)]
    module = nn.Sequential(*layers, nn.LayerNorm(8), nn.Linear(8, 10)).double()
    x, label = (torch.tensor(np.load(DIGITS)[name]) for name in ("x", "label"))
    options = {"input_names": ["x"], "dynamo": False, "do_constant_folding": False}
    torch.onnx.export(module, (x.double(),), "m.onnx", **options)

    rates = {"lr": 0.02, "momentum": 0.9} if kind == "SGD" else {}
    optimizer = getattr(torch.optim, kind)(module.parameters(), **rates)
    line = f"paddle-run m.onnx --train --head cross-entropy --optimizer {kind.lower()}"
    for step in range(1, 7):
        optimizer.zero_grad()
        nn.functional.cross_entropy(module(x.double()), label.long()).backward()
        optimizer.step()
        assert (
            cli(f"{line} --epochs {step} --checkpoint c.npz --save w.npz --feed", DIGITS).status
            == 0
        )
        ours = np.load("w.npz")
        assert sorted(ours) == sorted(module.state_dict())
        for name, value in module.state_dict().items():  # ONNX holds a norm's epsilon in float32
            np.testing.assert_allclose(ours[name], value, 0, 1e-9, err_msg=name)


@pytest.mark.parametrize("dynamo", [False, True])
def test_what_each_exporter_writes_is_fused_and_builds_no_mask(dynamo, cli):
    import torch
    from torch import nn

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.qkv = (
                nn.RMSNorm(8, 1e-6) if dynamo else nn.LayerNorm(8),
                nn.Linear(8, 24),
            )

        def forward(self, x):
            heads = self.qkv(self.norm(x)).unflatten(-1, (6, 4)).transpose(1, 2).chunk(3, 1)
            return nn.functional.silu(
                nn.functional.scaled_dot_product_attention(*heads, is_causal=True)
            )

    torch.onnx.export(
        Block().eval(), (torch.randn(1, 1500, 8),), "m.onnx", dynamo=dynamo, verbose=False
    )
    report = cli("paddle-run m.onnx --backward --profile --json").json
    kinds = {total["type"] for total in report["profile_by_type"]} - {"reshape", "transpose"}
    norm = "rms_norm" if dynamo else "layer_norm"
    assert kinds == {norm, "linear", "split", "attention", "elementwise_chain", "fill_ones_like"}
