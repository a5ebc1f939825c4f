"""What a model stores: which of it is learnt, its types, its functions and where its data lies."""

from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper, parser
from onnx_import.models import model, run, saved

from paddle_netop.engine import InputError, load_network
from paddle_netop.engine.io.onnx.plugins import PLUGIN_CONVERTERS

X = {"x": np.float32([1, 2, 3])}
ONE, ROW = np.float32(2), np.float32([1, 2, 3])


def scaled(value, *, name="w", node=False, producer=""):
    """y = x · a stored value."""
    proto = model("g (float[3] x) => (y) { y = Mul (x, w) }", **({} if node else {name: value}))
    proto.graph.node[0].input[1], proto.producer_name = name, producer
    if node:
        tensor = numpy_helper.from_array(np.asarray(value))
        proto.graph.node.insert(0, helper.make_node("Constant", [], [name], value=tensor))
    return proto


def with_signature(proto, folded_from=None):
    entry = proto.graph.metadata_props.add(key="pkg.torch.export.ExportedProgram.graph_signature")
    entry.value = "p_w: PARAMETER target='w'\nb_table: BUFFER target='table' persistent=True"
    if folded_from:
        info = proto.graph.value_info.add(name=proto.graph.initializer[0].name)
        info.metadata_props.add(key="pkg.onnxscript.optimizer.folded_from", value=str(folded_from))
    return proto


@pytest.mark.parametrize(
    ("proto", "is_learnt"),
    [
        (scaled(ROW), True),
        (scaled(ROW[:1]), True),
        (scaled(ONE), False),
        (scaled(np.float32([0, -np.inf, 0])), False),
        (scaled(ROW, node=True), True),
        (scaled(ROW[:1], node=True), False),
        (scaled(ROW[:1], node=True, name="linear_0.b_0"), True),
        (scaled(ONE, producer="pytorch"), True),
        (scaled(ROW, node=True, producer="pytorch"), False),
        (scaled(np.float32([1, 1, 0]), producer="pytorch"), False),
        (scaled(np.float32([0, 0, -1e4]), producer="pytorch"), False),
        (scaled(np.tri(3, dtype="f4")[None, None], name="attn.bias", producer="pytorch"), False),
        (scaled(np.float32([0, 1, 0]), name="lstm.bias_ih_l0", producer="pytorch"), True),
        (scaled(np.eye(3, dtype="f4"), producer="pytorch"), True),
        (scaled(ROW, name="rotary.inv_freq", producer="pytorch"), False),
        (with_signature(scaled(ONE)), True),
        (with_signature(scaled(ROW, name="table")), False),
        (with_signature(scaled(ROW, name="val_1"), ["w"]), True),
        (with_signature(scaled(ROW, name="val_1"), ["table"]), False),
    ],
)
def test_the_rule_for_parameters(proto, is_learnt, tmp_path):
    network = load_network(saved(proto, tmp_path))
    (name,) = network.variables.keys() - {"x"}
    assert network.variables[name].parameter == is_learnt
    assert (f"{name}@GRAD" in network.with_backward().results()) == is_learnt


def test_what_paddle2onnx_adds_or_folds_stays(cli):
    """Its default export has a table already multiplied by the mask of its padding index."""
    text = """g (int64[N] x) => (y) {
        "p2o.pd_op.embedding.0.0" = Gather ("Mul.1", x)
        a = Mul ("p2o.pd_op.embedding.0.0", "helper.constant.0")
        b = Add (a, eager_tmp_0)
        y = Add (b, "linear_0.b_0")
    }"""
    table = np.float32([[0, 0, 0], [1, 2, 3]])
    stored = {"Mul.1": table, "helper.constant.0": ROW, "eager_tmp_0": ROW, "linear_0.b_0": ROW}
    onnx.save(model(text, **stored), "m.onnx")
    np.savez("d.npz", x=[0, 1], label=[0, 1])
    cli("paddle-run m.onnx --train --head cross-entropy --feed d.npz --save w.npz")
    assert set(np.load("w.npz")) == {"Mul.1", "linear_0.b_0"}
    assert (np.load("w.npz")["Mul.1"] != table).tolist() == [[False] * 3, [True] * 3]


def test_statistics_that_were_merged_with_weights_stay(cli):
    text = "g (float[N, 3] x) => (y) { y = BatchNormalization (x, ones, zeros, zeros, ones) }"
    onnx.save(model(text, ones=np.ones(3, "f4"), zeros=np.zeros(3, "f4")), "m.onnx")
    np.savez("d.npz", x=[ROW, -ROW], label=[0, 1])
    cli("paddle-run m.onnx --train --head cross-entropy --feed d.npz --save t.onnx")
    graph = onnx.load("t.onnx").graph
    stored = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    _, bias, mean, variance = (stored[name] for name in graph.node[0].input[1:])
    assert bias.all() and not mean.any() and (variance == 1).all()


def test_a_learnt_exponent_is_live_in_every_use(tmp_path):
    text = "g (float[3] x) => (y) { a = Pow (x, p)  y = Mul (a, p) }"
    results = run(saved(model(text, p=np.float32([3])), tmp_path), X | {"p": [2.0]}, backward=True)
    np.testing.assert_allclose(results["y"], 2 * ROW**2)
    np.testing.assert_allclose(results["p@GRAD"], sum(ROW**2 * (1 + 2 * np.log(ROW))), 1e-6)


def test_a_value_that_decides_a_shape_is_one_constant_in_every_use(tmp_path):
    text = 'g (float[3] x) => (y) { wide = Resize (x, "", s)  y = Mul (wide, s) }'
    path = saved(model(text, s=np.float32([2])), tmp_path)
    results = run(path, X | {"s": np.float32([3])}, backward=True)
    assert results["y"].tolist() == (3 * ROW.repeat(3)).tolist()
    assert "s@GRAD" not in results


def test_parameters_that_an_exporter_merged_are_apart_again(tmp_path):
    proto = model(
        "g (float[3] x) => (y) { b = Identity (a)  h = Mul (x, a)  y = Add (h, b) }", a=ROW
    )
    proto.producer_name = "pytorch"
    results = run(saved(proto, tmp_path), X, backward=True)
    assert (results["a@GRAD"].tolist(), results["b@GRAD"].tolist()) == ([1, 2, 3], [1, 1, 1])


@pytest.mark.parametrize(("origin", "is_split"), [("w", True), ("table", False)])
def test_a_parameter_that_an_exporter_copied_for_some_uses_is_noted(
    origin, is_split, cli, tmp_path
):
    proto = model("g (float[3] x) => (y) { h = Mul (x, w)  y = Add (h, val_1) }", val_1=ROW, w=ROW)
    path = saved(with_signature(proto, [origin]), tmp_path)
    for command in "paddle-run", "paddle-backward", "paddle-gradcheck net":
        outcome = cli(command, path)
        assert (outcome.status, "the exporter copied 'w'" in outcome.err) == (0, is_split)


@pytest.mark.parametrize("kind", ["float16", "bfloat16"])
def test_half_precision_is_widened_with_a_note(kind, cli, tmp_path):
    weights = np.array([0.1, 3, 7], getattr(ml_dtypes, kind, kind))
    path = saved(model(f"g ({kind}[3] x) => (y) {{ y = Mul (x, w) }}", w=weights), tmp_path)
    np.testing.assert_array_equal(run(path, X)["y"], ROW * weights.astype("f4"), strict=True)
    for command in "paddle-run", "paddle-backward", "paddle-gradcheck net":
        outcome = cli(command, path)
        assert outcome.status == 0 and f"its {kind} values are widened to float32" in outcome.err


def test_a_functions_defaults_hold_at_every_depth(tmp_path):
    proto = parser.parse_model("""
        <ir_version: 10, opset_import: ["" : 18, "local" : 1]>
        g (float[3] x) => (y)
            { n = Neg (x)  a = local.Outer (n)  y = local.Inner <slope = 0.1> (a) }
        <domain: "local", opset_import: ["" : 18, "local" : 1]>
        Outer <given> (a) => (b) { b = local.Inner <slope: float = @given> (a) }
        <domain: "local", opset_import: ["" : 18]>
        Inner <slope: float = 0.5> (a) => (b) { b = LeakyRelu <alpha: float = @slope> (a) }
    """)
    np.testing.assert_allclose(run(saved(proto, tmp_path), X)["y"], -0.05 * ROW, 1e-6)


def test_data_behind_a_link_is_read_only_from_beside_the_model(tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshot"
    blobs.mkdir(), snapshot.mkdir()
    options = {"save_as_external_data": True, "location": "data", "size_threshold": 0}
    onnx.save(scaled(ROW), blobs / "m.onnx", **options)
    for name in "m.onnx", "data":
        (snapshot / name).symlink_to((blobs / name).rename(blobs / f"blob-{name}"))
    assert run(snapshot / "m.onnx", X)["y"].tolist() == [1, 4, 9]
    (snapshot / "data").unlink()
    (snapshot / "data").symlink_to((blobs / "blob-data").rename(tmp_path / "elsewhere"))
    with pytest.raises(InputError, match="cannot be read"):
        load_network(snapshot / "m.onnx")


PLUGIN = """
from paddle_netop.engine import onnx_converter
from paddle_netop.kernels import operator

@operator(["X"], ["Twice", "Power"])
def both(x, *, power: int = 2):
    return 2 * x, x**power

both.shape(lambda x: (x, x))

@both.backward
def both_grad(x, da, db, *, power):
    return 2 * da + FACTOR * power * x ** (power - 1) * db

@onnx_converter("Both", domain="mine")
def convert(x, *, power):
    return x.op("both", power=power)
"""


@pytest.fixture
def custom(tmp_path):
    text = """g (float[3] x) => (y) {
        h = Mul (x, w)
        ["own"] a, b = mine.Both <power = 3> (h)
        y = Add (a, b)
    }"""
    yield saved(model(text, w=ROW), tmp_path)
    PLUGIN_CONVERTERS.clear()


@pytest.mark.parametrize(("factor", "failed"), [(1, []), (1.01, [("both", "own")])])
def test_a_plugins_kernel_is_checked_inside_the_model(custom, factor, failed, cli):
    Path("own.py").write_text(PLUGIN.replace("FACTOR", str(factor)))
    report = cli("paddle-gradcheck net --json --plugin own.py", custom).json
    assert [(c["type"], c["name"]) for c in report["checks"] if c["verdict"] != "pass"][
        :1
    ] == failed


def test_a_refusal_points_to_plugins(custom, cli):
    assert "mine.Both (×1); a --plugin can convert them" in cli("paddle-run", custom).err
