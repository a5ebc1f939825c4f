"""Paddle's own layers raise no false alarm. `benchmarks/paddle_layers.py` checks them all."""

import runpy
from types import SimpleNamespace

import pytest
from support import ROOT

pytestmark = pytest.mark.frameworks
paddle = pytest.importorskip("paddle")
sweep = SimpleNamespace(**runpy.run_path(ROOT / "benchmarks" / "paddle_layers.py"))

QUICK = [
    *("BatchNorm2D", "Conv2DTranspose", "CTCLoss", "Dropout", "Embedding sparse", "GRU ragged"),
    *("HSigmoidLoss", "Identity", "InstanceNorm1D", "LSTM", "LSTMCell", "MaxUnPool1D", "PReLU"),
    *("MultiHeadAttention", "RNNTLoss without FastEmit", "RReLU", *sweep.WRONG),
]


@pytest.mark.parametrize("name", QUICK)
def test_a_layer_ends_as_expected(name):
    assert not sweep.surprise(name, seed=0)


def test_no_layer_class_goes_unseen(monkeypatch):
    assert sweep.uncovered() == []
    monkeypatch.setattr(paddle.nn, "Novel", type("Novel", (paddle.nn.Linear,), {}), raising=False)
    assert sweep.uncovered() == ["Novel"]


@pytest.mark.parametrize("name", sweep.WRONG)
def test_a_plain_central_difference_confirms_a_wrong_gradient(name):
    layer, inputs = sweep.drawn(name, seed=0)
    layer.to(dtype="float64")
    inputs = [x.astype("float64") if x.is_floating_point() else x for x in inputs]
    position = sweep.WRONG[name][0]
    x = inputs[position]

    def loss(moved):
        return layer(*inputs[:position], moved, *inputs[position + 1 :]).sin().sum()

    step = 1e-6 * paddle.randn(x.shape, "float64")
    expected = float(loss(x + step) - loss(x - step)) / 2
    for tensor in filter(paddle.is_floating_point, inputs):
        tensor.stop_gradient = False
    (gradient,) = paddle.grad(loss(x), x, allow_unused=True)
    claimed = 0 if gradient is None else float((gradient * step).sum())
    assert claimed != pytest.approx(expected, rel=1e-5, abs=0)
