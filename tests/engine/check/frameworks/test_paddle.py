"""Paddle functions, PyLayers and layers."""

import pytest

from paddle_netop.engine import gradcheck

pytestmark = pytest.mark.frameworks
paddle = pytest.importorskip("paddle")


@pytest.fixture(autouse=True)
def _seeded():
    paddle.seed(0)


class Tanh(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.save_for_backward(x)
        ctx.factor = factor
        return x.astype("float32").tanh().astype(x.dtype)

    @staticmethod
    def backward(ctx, dy):
        (x,) = ctx.saved_tensor()
        slope = ctx.factor * (1 - x.astype("float32").tanh() ** 2)
        return (dy.astype("float32") * slope).astype(x.dtype)


def test_a_right_and_a_wrong_pylayer_in_float32():
    x = paddle.randn([200, 300])
    right, wrong = (gradcheck(Tanh.apply, [x, factor]) for factor in (1, 1.01))
    assert (right.verdict, wrong.verdict) == ("pass", "fail")
    assert right.inputs[0].dtype == wrong.inputs[0].dtype == "float32"


def test_bfloat16_is_checked_as_it_is():
    x = paddle.randn([64, 64]).astype("bfloat16")
    report = gradcheck(Tanh.apply, [x, 1])
    assert report and report.inputs[0].dtype == "bfloat16", str(report)
    assert gradcheck(Tanh.apply, [x, 1.2]).verdict == "fail"


def test_a_layer_passes_in_training_and_everything_is_as_it_was():
    nn = paddle.nn
    model = nn.Sequential(nn.BatchNorm1D(6), nn.Dropout(0.3), nn.Linear(6, 4))
    x = paddle.randn([16, 6])

    def everything():
        return [(t.dtype, t.stop_gradient, t.grad, t.tolist()) for t in [x, *model.parameters()]]

    before = everything()
    paddle.seed(1)
    with paddle.no_grad():
        # Paddle 3.3's batch norm gives its weight no gradient unless its bias wants one too.
        report = gradcheck(model, [x], contracts=False)
        assert not paddle.is_grad_enabled()
    drawn = paddle.rand([3]).tolist()
    paddle.seed(1)
    assert drawn == paddle.rand([3]).tolist()
    assert everything() == before
    assert report, str(report)
    names = [entry.name for entry in report.inputs]
    assert names == ["input 0", "0.weight", "0.bias", "2.weight", "2.bias"]


def test_indices_masks_and_unused_inputs():
    def forward(x, mask, unused, *, k):
        return paddle.topk(paddle.where(mask, x, x.sin()), k)

    x = paddle.randn([5, 8])
    report = gradcheck(forward, [x, paddle.randn([5, 8]) > 0, paddle.ones([2])], kwargs={"k": 3})
    assert report, str(report)
    assert "output 1 (not differentiable)" in report.unchecked


def test_a_straight_through_estimator():
    class Round(paddle.autograd.PyLayer):
        @staticmethod
        def forward(ctx, x):
            return x.round()

        @staticmethod
        def backward(ctx, dy):
            return dy

    x = paddle.randn([20, 20])
    assert gradcheck(Round.apply, [x], reference=lambda x: x + (x.round() - x).detach())
    assert gradcheck(Round.apply, [x], reference=paddle.round).verdict == "fail"
