"""Paddle functions, PyLayers and layers."""

import pytest

from paddle_netop.engine import InputError, gradcheck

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
        report = gradcheck(model, [x])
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


def test_one_tensor_as_several_outputs_gets_the_sum_of_their_dys():
    def forward(x, factor):
        y = Tanh.apply(x, factor)
        return y, x, {"again": y, "both": (x, y)}

    x = paddle.randn([5])
    assert gradcheck(forward, [x, 1])
    assert gradcheck(forward, [x, 1.1]).verdict == "fail"


def test_a_sparse_gradient_adds_its_repeated_rows():
    table, ids = paddle.nn.Embedding(7, 3, sparse=True), paddle.to_tensor([[4, 1], [1, 1]])
    assert gradcheck(lambda ids: Tanh.apply(table(ids), 1), [ids])
    assert gradcheck(lambda ids: Tanh.apply(table(ids), 1.1), [ids]).verdict == "fail"


def test_a_sparse_input_is_refused():
    with pytest.raises(InputError, match="input 0: only dense tensors"):
        gradcheck(paddle.sparse.sin, [paddle.randn([2, 2]).to_sparse_coo(2)])


@pytest.mark.parametrize(
    ("layer", "sizes"),
    [("PReLU", []), ("LSTM", [4, 3]), ("BatchNorm1D", [4]), ("InstanceNorm1D", [4])],
)
def test_wrt_on_a_layer_that_gives_all_its_gradients_or_none(layer, sizes):
    model, x = getattr(paddle.nn, layer)(*sizes), paddle.randn([3, 4, 4])
    whole = gradcheck(model, [x])
    assert whole and any(entry.startswith("wanted subsets (") for entry in whole.unchecked)
    for name in [entry.name for entry in whole.inputs]:
        report = gradcheck(model, [x], wrt=name)
        assert report and [entry.name for entry in report.inputs] == [name], str(report)


def test_a_gradient_that_freezing_another_drops_fails():
    """Paddle 3.3's batch norm gives its weight no gradient unless its bias wants one too."""
    model, x = paddle.nn.BatchNorm1D(4), paddle.randn([8, 4])
    model.bias.stop_gradient = True
    assert gradcheck(model, [x]).verdict == "fail"


def test_a_pylayer_is_still_asked_for_subsets():
    class Product(paddle.autograd.PyLayer):
        @staticmethod
        def forward(ctx, a, b):
            ctx.save_for_backward(a, b)
            ctx.frozen = a.stop_gradient, b.stop_gradient
            return a * b

        @staticmethod
        def backward(ctx, dy):
            a, b = ctx.saved_tensor()
            da, db = dy * b, dy if ctx.frozen[0] else dy * a
            return None if ctx.frozen[0] else da, None if ctx.frozen[1] else db

    report = gradcheck(Product.apply, [paddle.randn([4]), paddle.randn([4])])
    assert "broken: wanted subsets" in str(report)
