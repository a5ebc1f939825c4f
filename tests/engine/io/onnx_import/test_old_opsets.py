"""Opsets 7 to 10, whose operators took as attributes what later ones take as inputs."""

import numpy as np
import onnx
import pytest
from onnx_import.models import floats, model, run, saved

X = floats(1, 1, 2, 3)
SCALES = {"double": np.float32([1, 1, 2, 2]), "shrink": np.float32([1, 1, 1, 0.7])}
BETWEEN = np.interp(np.arange(6) / 2, range(3), X[0, 0, 0])


@pytest.mark.parametrize(
    ("opset", "node", "expected"),
    [
        (7, "Clip <min = -0.5, max = 0.5> (x)", X.clip(-0.5, 0.5)),
        (7, "Pad <pads = [0,0,0,1,0,0,0,0], value = 2.0> (x)", np.insert(X, 0, 2, 3)),
        (7, "Upsample <scales = [1.0, 1.0, 2.0, 2.0]> (x)", X.repeat(2, 2).repeat(2, 3)),
        (8, "Softmax <axis = 2> (x)", np.exp(X) / np.exp(X).sum()),
        (9, "Slice <axes = [3], starts = [1], ends = [3]> (x)", X[..., 1:]),
        (9, "Upsample (x, double)", X.repeat(2, 2).repeat(2, 3)),
        (9, 'Upsample <mode = "linear"> (x, double)', BETWEEN),
        (10, 'Resize <mode = "linear"> (x, double)', BETWEEN),
        (10, "Resize (x, shrink)", X[..., [0, 2]]),
        (10, "Dropout <ratio = 0.5> (x)", X),
    ],
)
def test_an_operator_means_what_it_did(opset, node, expected, tmp_path):
    proto = model(f"g (float[1,1,2,3] x) => (float[A,B,C,D] y) {{ y = {node} }}", opset, **SCALES)
    y = run(saved(proto, tmp_path), {"x": X})["y"]
    np.testing.assert_allclose(y[0, 0, 0] if expected is BETWEEN else y, expected, 1e-5)


def test_a_trained_model_keeps_its_opset(cli):
    text = """g (float[N, 3] x) => (float[N, 3] y) {
        h = Gemm (x, w, b)
        y = Clip <min = -9.0, max = 9.0> (h)
    }"""
    onnx.save(model(text, 7, w=(3, 3), b=(3,)), "m.onnx")
    np.savez("d.npz", x=X[0, 0], label=X[0, 0])
    for name in "w.npz", "t.onnx":
        assert cli(f"paddle-run m.onnx --train --head mse --feed d.npz --save {name}").status == 0
    trained = onnx.load("t.onnx")
    weights = {t.name: onnx.numpy_helper.to_array(t) for t in trained.graph.initializer}
    np.testing.assert_equal(weights, dict(np.load("w.npz")))
    assert trained.opset_import[0].version == 7
