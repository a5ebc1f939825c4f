"""Losses and gradients that PyTorch 2.13 computed in float64."""

import numpy as np
import pytest
from support import DATA

NETS = sorted((DATA / "pytorch_nets").glob("*.json"))


def assert_as_expected(net, saved):
    with np.load(net.with_suffix(".expected.npz")) as expected, np.load(saved) as actual:
        assert {name for name in actual if "@GRAD" in name and "@OFFSETS" not in name} == set(
            expected
        ) - {"loss"}
        for name in expected:
            np.testing.assert_allclose(
                actual[name], expected[name], rtol=0, atol=1e-9, err_msg=name
            )


@pytest.mark.parametrize("flags", ["", "--kernels fast", "--no-optimize"])
@pytest.mark.parametrize("net", NETS, ids=lambda path: path.stem)
def test_loss_and_gradients(cli, net, flags):
    line = f"paddle-run --backward --dtype float64 --save out.npz {flags} --feed"
    assert cli(line, net.with_suffix(".feed.npz"), net).status == 0
    assert_as_expected(net, "out.npz")


@pytest.mark.parametrize("net", NETS, ids=lambda path: path.stem)
def test_a_saved_backward_gives_the_same(cli, net):
    assert cli("paddle-backward -o step.json", net).status == 0
    line = "paddle-run step.json --dtype float64 --save out.npz --feed"
    assert cli(line, net.with_suffix(".feed.npz")).status == 0
    assert_as_expected(net, "out.npz")
