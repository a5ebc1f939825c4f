"""Models and files that cannot be used get one clear message."""

import sys

import numpy as np
import onnx
import pytest
from onnx_import.models import CNN, ENCODERS, floats, model, run, saved

from paddle_netop.engine import InputError, load_network


def test_all_unsupported_operators_are_listed_at_once(cli, tmp_path):
    text = """g (float[2] x) => (float[2] y) {
        a = Acos (x)
        b = Acos (a)
        c = com.microsoft.Gelu (b)
        y = If (c) <then_branch = p () => (float t) { t = Det (c) }>
    }"""
    outcome = cli("paddle-run", saved(model(text), tmp_path))
    assert outcome.status == 2
    assert "Acos (×2), Det (×1), com.microsoft.Gelu (×1)" in " ".join(outcome.err.split())


@pytest.mark.parametrize(
    "inputs, node, problem",
    [
        ("uint64[2] x", "Relu (x)", "input 'x': the type uint64 is not supported"),
        ("float[] x", "Relu (x)", "input 'x': has no declared shape"),
        ("float[2] x, int64[1] s", "Reshape (x, s)", "Reshape: 's' must be known while loading"),
        ("float[2] x", "Relu <leak = 1> (x)", "Relu: is not valid: .*leak"),
        ("float[2] x", "Add (x)", "Add: is not valid"),
        ("float[2] x, int64[2] n", "Add (x, n)", "Add: is not valid"),
        ("float[2] x", "Relu (z)", "reads 'z', which nothing before it defines"),
        ("float[2] x", "Gelu (x)", "does not exist in opset 18"),
        ("float[2] x, float[3] z", "Add (x, z)", r"node 0 Add: .*\[2\] and \[3\] do not broadcast"),
        ("float[2] y", "Relu (y)", "'y' is defined 2 times"),
        ("float[1,1,4,4] x", "MaxPool <kernel_shape = [2, 2], strides = [0, 1]> (x)", "above 0"),
        ("float[1,1,4,4] x", "MaxPool <kernel_shape = [5, 5]> (x)", "does not fit"),
    ],
)
def test_a_node_is_refused_by_name(inputs, node, problem, tmp_path):
    path = saved(model(f"g ({inputs}) => (float[] y) {{ y = {node} }}"), tmp_path)
    with pytest.raises(InputError, match=f"model.onnx: .*{problem}"):
        load_network(path)


@pytest.mark.parametrize("opset", [6, 99])
def test_other_opsets_are_refused(opset, tmp_path):
    proto = model("g (float[2] x) => (float[2] y) { y = Clip <min = 0.0> (x) }", opset)
    with pytest.raises(InputError, match=f"has opset {opset}, but only 7 to"):
        load_network(saved(proto, tmp_path))


def test_a_shape_must_fit_the_declared_one(tmp_path):
    with pytest.raises(InputError, match=r"input 'image': has shape \[1, 3\], but the model"):
        load_network(saved(CNN, tmp_path), {"image": (1, 3)})


def test_an_index_beyond_its_axis_is_not_read_from_the_next_row(tmp_path):
    text = "g (float[2,2] x, int64[1,1] i) => (float[] y) { y = GatherElements <axis = 1> (x, i) }"
    with pytest.raises(InputError, match="'i' holds 2"):
        run(saved(model(text), tmp_path), {"x": floats(2, 2), "i": np.array([[2]])})


def test_a_missing_extra_is_named(monkeypatch, tmp_path):
    path = saved(CNN, tmp_path)
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(InputError, match=r"paddle-netop\[onnx\]"):
        load_network(path)


@pytest.mark.parametrize("content", [b"", b"version https://", CNN.SerializeToString()[:900]])
def test_a_file_that_is_no_model(content, tmp_path):
    (tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(InputError, match="is not an ONNX model"):
        load_network(tmp_path / "model.onnx")


@pytest.mark.parametrize("proto", [CNN, ENCODERS["sdpa"]], ids=["cnn", "encoder"])
def test_a_damaged_file_loads_or_is_refused(proto, tmp_path):
    rng, path, refused = np.random.default_rng(0), tmp_path / "model.onnx", 0
    for _ in range(100):
        content = bytearray(proto.SerializeToString())
        content[rng.integers(len(content))] ^= 1 << rng.integers(8)
        path.write_bytes(content)
        try:
            load_network(path)
        except InputError:
            refused += 1
    assert refused > 10


@pytest.fixture
def external(tmp_path):
    """A model in a folder of its own, with its weight in weights.bin."""
    proto = model("g (float[2] x) => (float[2] y) { y = Mul (x, w) }", w=np.float32([3, 4]))
    path = tmp_path / "folder" / "model.onnx"
    path.parent.mkdir()
    onnx.save(proto, path, save_as_external_data=True, location="weights.bin", size_threshold=0)
    return path


def test_external_data_is_read(external):
    x = floats(2)
    np.testing.assert_equal(run(external, {"x": x})["y"], x * np.float32([3, 4]))


@pytest.mark.parametrize("how", ["parent", "absolute", "link", "missing", "short"])
def test_external_data_must_be_whole_and_inside_the_folder(how, external, tmp_path):
    inside = external.with_name("weights.bin")
    outside = inside.rename(tmp_path / "weights.bin")
    if how == "link":
        inside.symlink_to(outside)
    elif how == "short":
        inside.write_bytes(outside.read_bytes()[:5])
    proto = onnx.load(external, load_external_data=False)
    location = {"parent": "../weights.bin", "absolute": str(outside)}.get(how, "weights.bin")
    next(
        e for e in proto.graph.initializer[0].external_data if e.key == "location"
    ).value = location
    external.write_bytes(proto.SerializeToString())
    with pytest.raises(InputError, match="initializer 'w': its values cannot be read"):
        load_network(external)


def test_no_plugin_is_advised_for_a_size_that_depends_on_the_data(tmp_path):
    with pytest.raises(InputError, match=r"NonZero \(×1\); no plugin can add NonZero"):
        load_network(saved(model("g (float[2] x) => (y) { y = NonZero (x) }"), tmp_path))


@pytest.mark.parametrize(
    ("depth", "calls", "size", "problem"),
    [
        (40, 2, 1, "nodes, once its functions are inlined"),
        (15, 2, 1 << 16, "over 2 GiB, once its functions are inlined"),
        (500, 1, 1, "nested at most 64 deep"),
    ],
)
def test_functions_are_measured_before_they_are_inlined(
    depth, calls, size, problem, tmp_path, monkeypatch
):
    monkeypatch.delattr("onnx.inliner.inline_local_functions")
    proto = model(f"g (float[2] x) => (y) {{ y = local.f{depth} (x) }}")
    value = onnx.numpy_helper.from_array(np.zeros(size, "f4"))
    body = [onnx.helper.make_node("Constant", [], ["b"], value=value)]
    for k in range(depth + 1):
        proto.functions.append(onnx.helper.make_function("local", f"f{k}", ["a"], ["b"], body, []))
        body = [onnx.helper.make_node(f"f{k}", ["a"], ["b"], domain="local")] * calls
    with pytest.raises(InputError, match=problem):
        load_network(saved(proto, tmp_path))


@pytest.mark.parametrize(
    ("inputs", "nodes", "problem"),
    [
        ("float[90000,1,1] x", "y = RNN <clip = 1.0> (x, w, w)", "unrolling 90,000 steps"),
        ("float[1000000000] x", "s = SplitToSequence (x)  y = SequenceLength (s)", "cutting"),
        ("float[1,1,900000,1,1] x", "y = Conv (x, x)", "a kernel of"),
    ],
)
def test_loops_are_measured_before_they_are_unrolled(inputs, nodes, problem, tmp_path):
    with pytest.raises(InputError, match=f"{problem}.* may have at most 200,000"):
        load_network(saved(model(f"g ({inputs}) => (y) {{ {nodes} }}", w=(1, 1, 1)), tmp_path))


def test_a_constant_that_keeps_doubling_is_not_computed_while_loading(tmp_path):
    nodes = " ".join(f"c{k + 1} = Concat <axis = 0> (c{k}, c{k})" for k in range(45))
    proto = model(f"g (int64[1] x) => (y) {{ {nodes}  y = Add (x, c45) }}", c0=np.array([1]))
    with pytest.raises(InputError, match="memory"):
        run(saved(proto, tmp_path), {})
