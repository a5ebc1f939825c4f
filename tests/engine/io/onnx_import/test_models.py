"""Whole models: their values, their gradients and the three commands."""

import numpy as np
import pytest
from onnx import parser
from onnx.reference import ReferenceEvaluator
from onnx_import.models import CNN, ENCODERS, TOKENS, WITH_FEEDS, floats, model, run, saved

from paddle_netop.engine import load_network

each_model = pytest.mark.parametrize("proto, feed", WITH_FEEDS.values(), ids=WITH_FEEDS)


@each_model
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_values_are_those_of_onnx_reference(proto, feed, dtype, tmp_path):
    (ours,) = run(saved(proto, tmp_path), feed, dtype=dtype).values()
    assert ours.dtype == dtype
    np.testing.assert_allclose(ours, ReferenceEvaluator(proto).run(None, feed)[0], atol=2e-5)


@each_model
def test_gradients_pass_the_check_with_nothing_fed(proto, feed, cli, tmp_path):
    shapes = [f"--shape={name}={','.join(map(str, v.shape))}" for name, v in feed.items()]
    outcome = cli("paddle-gradcheck net --json", saved(proto, tmp_path), *shapes)
    assert (outcome.status, outcome.json["checks"][-1]["verdict"]) == (0, "pass"), outcome.err


@each_model
def test_a_saved_model_gives_the_same_values_and_gradients(proto, feed, cli, tmp_path):
    path = saved(proto, tmp_path)
    shapes = [f"--shape={name}={','.join(map(str, v.shape))}" for name, v in feed.items()]
    assert cli("paddle-backward -o step.json", path, *shapes).status == 0
    np.testing.assert_equal(run("step.json", feed), run(path, feed, backward=True, optimize=False))


def test_a_fault_is_blamed_on_the_models_own_node(cli, tmp_path):
    (tmp_path / "wrong.py").write_text("""
import numpy as np
from paddle_netop.kernels import operator

@operator(replace=True)
def relu(x):
    return np.maximum(x, 0)

@relu.backward
def relu_grad(x, dy):
    return 1.01 * dy * (x > 0)
""")
    outcome = cli("paddle-gradcheck net --json --plugin wrong.py", saved(CNN, tmp_path))
    failed = [(c["type"], c["name"]) for c in outcome.json["checks"] if c["verdict"] == "fail"]
    assert (outcome.status, failed) == (1, [("relu", "r1")])


def test_a_saved_model_does_not_run_without_its_weights(cli, tmp_path):
    cli("paddle-backward -o step.json", saved(CNN, tmp_path))
    (tmp_path / "step.weights.npz").unlink()
    outcome = cli("paddle-run step.json")
    assert outcome.status == 2 and "step.weights.npz" in outcome.err


def test_names_are_kept_and_shape_arithmetic_is_gone(tmp_path):
    path = saved(ENCODERS["eager"], tmp_path)
    written = load_network(path).net.outputs
    assert {"words", "q", "weights", "y"} <= set(written)
    assert not {"size", "length", "positions", "by_head"} & set(written)
    expected = ReferenceEvaluator(ENCODERS["eager"]).run(["weights"], TOKENS)[0]
    np.testing.assert_allclose(run(path, TOKENS, fetch=["weights"])["weights"], expected, atol=1e-6)


def test_only_what_is_learnt_gets_a_gradient(tmp_path):
    results = run(saved(ENCODERS["eager"], tmp_path), TOKENS, backward=True)
    learnt = ["vocabulary", "places_table", "gain", "shift", "qkv"]
    assert set(results) == {"y", *(f"{name}@GRAD" for name in learnt)}


def test_an_exponent_is_no_parameter(tmp_path):
    proto = model("g (float[3] x) => (float[3] y) { y = Pow (x, two) }", two=np.float32(2))
    results = run(saved(proto, tmp_path), {"x": np.float32([-3, 0, 2])}, backward=True)
    np.testing.assert_equal(results, {"y": [9, 0, 4], "x@GRAD": [-6, 0, 4]})


def test_backward_starts_from_the_outputs_and_from_nothing_else(tmp_path):
    text = """g (float[4] x) => (float[2] h, float[2] y, int64[1] size) {
        h, unused = Split <num_outputs = 2> (x)
        dead = Exp (x)
        y = Mul (h, h)
        size = Shape (y)
    }"""
    results = run(saved(model(text), tmp_path), {"x": np.float32([1, 2, 3, 4])}, backward=True)
    expected = {"h": [1, 2], "y": [1, 4], "size": [2], "x@GRAD": [3, 5, 0, 0]}
    np.testing.assert_equal(results, expected)


def test_a_fed_parameter_replaces_the_initializer(tmp_path):
    path = saved(model("g (float[2] x) => (float[2] y) { y = Mul (x, w) }", w=(2,)), tmp_path)
    assert run(path, {"x": np.float32([1, 2]), "w": np.float32([3, 4])})["y"].tolist() == [3, 8]


@pytest.mark.parametrize(
    "shapes, batch, expected",
    [({}, None, (1, 32)), ({}, 3, (3, 32)), ({"ids": (2, 7), "stray": (9,)}, 3, (2, 7))],
)
def test_open_sizes(shapes, batch, expected, tmp_path):
    variables = load_network(saved(ENCODERS["sdpa"], tmp_path), shapes, batch).variables
    assert variables["ids"].shape == variables["mask"].shape == expected
    assert (variables["ids"].range, variables["mask"].range) == ((0, 20), (0, 2))


def test_casts_between_floats_follow_dtype(tmp_path):
    text = "g (float[1] x) => (double[1] y) { wide = Cast <to = 11> (x)\n y = Mul (wide, wide) }"
    path, feed = saved(model(text), tmp_path), {"x": np.float32([3])}
    results = run(path, feed, backward=True)
    assert (results["y"].dtype, results["x@GRAD"].dtype, results["x@GRAD"]) == ("f8", "f4", 6)
    assert run(path, feed, dtype="float32")["y"].dtype == "f4"


def test_narrow_integers_wrap_as_their_own_type(tmp_path):
    text = "g (uint8[2] a, uint8[2] b) => (uint8[2] y) { d = Sub (a, b)\n y = Abs (d) }"
    feed = {"a": np.uint8([1, 200]), "b": np.uint8([2, 1])}
    assert run(saved(model(text), tmp_path), feed)["y"].tolist() == [255, 199]


def test_softmax_of_opset_11_spans_all_later_axes(tmp_path):
    path = saved(model("g (float[2,3,4] x) => (float[2,3,4] y) { y = Softmax (x) }", 11), tmp_path)
    x = floats(2, 3, 4)
    expected = np.exp(x) / np.exp(x).sum((1, 2), keepdims=True)
    np.testing.assert_allclose(run(path, {"x": x})["y"], expected, rtol=1e-5)


@pytest.mark.parametrize("kind", ["Softplus", "Elu", "Mish"])
def test_activations_do_not_overflow(kind, tmp_path):
    path = saved(model(f"g (float[1] x) => (float[1] y) {{ y = {kind} (x) }}"), tmp_path)
    results = run(path, {"x": np.float32([500])}, backward=True)
    np.testing.assert_equal(results, {"y": [500], "x@GRAD": [1]})


@pytest.mark.parametrize("rows, expected", [(1, [[-2]]), (2, [[4], [4]])])
def test_a_branch_on_a_shape_is_taken_while_loading(rows, expected, tmp_path):
    text = """g (float[N, 1] x) => (float[N, 1] y) {
        n = Shape <end = 1> (x)
        one = Constant <value_ints = [1]> ()
        single = Equal (n, one)
        y = If (single) <
            then_branch = a () => (float[N, 1] t) { t = Neg (x) },
            else_branch = b () => (float[N, 1] t) { t = Mul (x, x) }>
    }"""
    feed = {"x": np.full((rows, 1), 2, np.float32)}
    assert run(saved(model(text), tmp_path), feed)["y"].tolist() == expected


def test_a_models_own_functions_are_inlined(tmp_path):
    proto = parser.parse_model("""
        <ir_version: 9, opset_import: ["" : 18, "mine" : 1]>
        g (float[2] x) => (float[2] y) { y = mine.Square (x) }
        <domain: "mine", opset_import: ["" : 18]>
        Square (a) => (b) { b = Mul (a, a) }""")
    assert run(saved(proto, tmp_path), {"x": np.float32([2, 3])})["y"].tolist() == [4, 9]


@pytest.mark.parametrize(
    "equation, shapes",
    [
        ("cBa", [(2, 3, 4)]),
        ("bhqd,bhkd->bhqk", [(2, 3, 4, 5), (2, 3, 6, 5)]),
        ("...c,dc,de", [(2, 3, 4), (5, 4), (5, 2)]),
        ("...ij,...jk->k...i", [(2, 3, 4, 5), (3, 5, 6)]),
        ("abc,de->ea", [(2, 3, 4), (2, 5)]),
    ],
)
def test_einsum_is_numpys(equation, shapes, tmp_path):
    feed = {f"x{index}": floats(*shape) for index, shape in enumerate(shapes)}
    inputs = ", ".join(f"float[] {name}" for name in feed)
    node = f'y = Einsum <equation = "{equation}"> ({", ".join(feed)})'
    ours = run(saved(model(f"g ({inputs}) => (float[] y) {{ {node} }}"), tmp_path), feed)["y"]
    np.testing.assert_allclose(ours, np.einsum(equation, *feed.values()), atol=1e-4, strict=True)
