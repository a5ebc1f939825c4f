"""What ONNX's node cases leave out: gradients, draws, sequences, and odd forms in three axes."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator
from onnx_import.models import floats, model, run, saved

PLACES = np.array([[0, 2, 2], [-1, 0, 2]])
GRID = np.random.default_rng(2).uniform(-1.4, 1.4, (2, 3, 2, 2)).astype("f4")
SAMPLING = [("linear", "zeros"), ("linear", "reflection"), ("cubic", "zeros")]
CASES = {
    **{
        f"scatter {how}": (
            f'y = ScatterElements <axis = 1, reduction = "{how}"> (x, i, u)',
            (3, 4),
            {"i": PLACES, "u": (2, 3)},
        )
        for how in ("add", "max", "min")
    },
    "scatter rows": ("y = ScatterND (x, i, u)", (4, 3), {"i": np.array([[2], [0]]), "u": (2, 3)}),
    "top k": ("y, order = TopK <axis = 0> (x, k)", (5, 3), {"k": np.array([2])}),
    "volume": (
        "y = Conv <strides = [2, 1, 2], dilations = [2, 1, 1], group = 2,"
        " pads = [1, 0, 1, 2, 1, 0]> (x, w, b)",
        (2, 4, 7, 4, 5),
        {"w": (6, 2, 2, 3, 2), "b": (6,)},
    ),
    "growing volume": (
        "y = ConvTranspose <strides = [2, 3, 1], pads = [1, 0, 0, 0, 1, 0]> (x, w)",
        (1, 2, 3, 2, 4),
        {"w": (2, 3, 3, 2, 2)},
    ),
    "pooled volume": (
        "y = MaxPool <kernel_shape = [2, 3, 2], strides = [2, 1, 2]> (x)",
        (1, 2, 4, 4, 5),
        {},
    ),
    "loss": (
        "y = SoftmaxCrossEntropyLoss <ignore_index = -1> (x, labels, w)",
        (2, 4, 3),
        {"labels": PLACES, "w": np.float32([1, 2, 3, 4])},
    ),
    **{
        f"sampling {mode} {padding}": (
            f'y = GridSample <mode = "{mode}", padding_mode = "{padding}"> (x, grid)',
            (2, 2, 4, 5),
            {"grid": GRID},
        )
        for mode, padding in SAMPLING
    },
    "product": ("y = ReduceProd (x, axes)", (3, 5), {"axes": np.array([1])}),
    "log-sum-exp": ("y = ReduceLogSumExp (x, axes)", (3, 5), {"axes": np.array([0])}),
    "sequence": (
        """parts = SplitToSequence <axis = 1> (x, two)
        last = SequenceAt (parts, back)
        count = SequenceLength (parts)
        before = Sub (count, two)
        middle = SequenceAt (parts, before)
        pair = SequenceConstruct (last, middle)
        y = ConcatFromSequence <axis = 1> (pair)""",
        (2, 5),
        {"two": np.array(2), "back": np.array(-1)},
    ),
}


def graph(nodes, shape):
    return f"g (float{list(shape)} x) => (y) {{ {nodes} }}"


@pytest.mark.parametrize("name", CASES)
def test_values_match_the_reference_and_gradients_pass(name, cli, tmp_path):
    nodes, shape, weights = CASES[name]
    proto, feed = model(graph(nodes, shape), 20, **weights), {"x": floats(*shape)}
    path = saved(proto, tmp_path)
    expected = ReferenceEvaluator(proto).run(None, feed)[0]
    np.testing.assert_allclose(run(path, feed)["y"], expected, 1e-5, 1e-5)
    assert cli("paddle-gradcheck net --only end-to-end", path).status == 0


def drawn(nodes, tmp_path, x=None, **weights):
    x = np.ones((100, 200), "f4") if x is None else x
    path = saved(model(graph(nodes, x.shape), **weights), tmp_path)
    first, again, other = (run(path, {"x": x}, seed=seed)["y"] for seed in (0, 0, 1))
    assert (first == again).all() and (first != other).any()
    return first


@pytest.mark.parametrize(
    ("node", "mean", "deviation"),
    [
        ("RandomNormal <shape = [20000], mean = 3.0, scale = 2.0> ()", 3, 2),
        ("RandomNormalLike (x)", 0, 1),
        ("RandomUniform <shape = [20000]> ()", 0.5, 12**-0.5),
        ("RandomUniformLike <low = -1.0, high = 5.0> (x)", 2, 3**0.5),
    ],
)
def test_draws_have_their_moments(node, mean, deviation, tmp_path):
    y = drawn(f"y = {node}", tmp_path)
    assert (y.mean(), y.std()) == pytest.approx((mean, deviation), abs=0.03 * deviation)


def test_choices_have_their_probabilities(tmp_path):
    chances = np.float32([[0.1, 0.6, 0.3]])
    y = drawn("y = Multinomial <sample_size = 20000> (x)", tmp_path, np.log(chances))
    np.testing.assert_allclose(np.bincount(y[0]) / 20_000, chances[0], atol=0.015)
    y = drawn("y = Bernoulli (x)", tmp_path, chances.repeat(20_000, 0))
    np.testing.assert_allclose(y.mean(0), chances[0], atol=0.015)


def test_dropout_in_training_gives_the_mask_that_it_used(tmp_path):
    nodes = "kept, mask = Dropout (x, ratio, on)  ones = Cast <to = 1> (mask)  y = Add (kept, ones)"
    y = drawn(nodes, tmp_path, ratio=np.float32(0.2), on=np.array(True))
    assert set(y.flat) == {0, 2.25}
    assert (y == 0).mean() == pytest.approx(0.2, abs=0.01)


@pytest.mark.parametrize(("size", "count"), [(14, 18), (10, 7), (3, 33), (22, 26), (50, 13)])
def test_the_nearest_pixel_is_found_in_float32(size, count, tmp_path):
    node = """y = Resize <coordinate_transformation_mode = "asymmetric", nearest_mode = "floor">
        (x, "", "", n)"""
    path = saved(model(graph(node, [size]), n=np.array([count])), tmp_path)
    scale = np.float32(count) / np.float32(size)
    expected = [int(np.float32(k) / scale) for k in range(count)]
    assert run(path, {"x": np.arange(size, dtype="f4")})["y"].tolist() == expected


def test_softplus_keeps_its_tail(tmp_path):
    x = np.float32([-80, -20, -15, 0, 90] * 1000)
    path = saved(model("g (float[N] x) => (y) { y = Softplus (x) }"), tmp_path)
    for kernels in "plain", "fast":
        results = run(path, {"x": x}, backward=True, kernels=kernels)
        np.testing.assert_allclose(results["y"], np.logaddexp(x.astype("f8"), 0), 1e-6)
        np.testing.assert_allclose(results["x@GRAD"], 1 / (1 + np.exp(-x.astype("f8"))), 1e-6)


@pytest.mark.parametrize(
    ("node", "gradient"),
    [
        ("ReduceL2 <keepdims = 0> (x, last)", [[0, 0, 0, 0], [0.5, 0.5, 0.5, 0.5]]),
        ("ReduceMax (x, last)", [[0.25] * 4] * 2),
        ("Clip (x, zero, one)", [[1] * 4, [0] * 4]),
        ("Clip (x, zero, six)", [[0] * 4] * 2),
        ("Clip (x, learnt, six)", [[1] * 4] * 2),
        ("Min (x, six)", [[1] * 4, [0.5] * 4]),
    ],
)
def test_gradients_at_kinks_are_pytorchs(node, gradient, tmp_path):
    bounds = {"zero": np.float32(0), "one": np.float32(1), "six": np.float32(6)}
    text = f"g (float[2, 4] x) => (y) {{ y = {node} }}"
    proto = model(text, last=np.array([1]), learnt=np.float32([0]), **bounds)
    results = run(saved(proto, tmp_path), {"x": np.float32([[0] * 4, [6] * 4])}, backward=True)
    assert results["x@GRAD"].tolist() == gradient
