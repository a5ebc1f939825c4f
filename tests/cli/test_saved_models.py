"""Random models are trained and saved, and another runtime must get our last evaluation."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator

WIDTH = 4


class RandomModel:
    def __init__(self, seed):
        self.rng, self.count, self.fed = np.random.default_rng(seed), 0, {}
        self.nodes, self.tensors = [], []
        y = self.linear("x")
        for layer in self.rng.choice(LAYERS, 5):
            y = getattr(self, layer)(y)
        self.nodes.append(helper.make_node("Identity", [y], ["y"]))
        graph = helper.make_graph(self.nodes, "g", [matrix("x")], [matrix("y")], self.tensors)
        self.proto = helper.make_model(graph, opset_imports=OPSETS, ir_version=9)
        self.proto.functions.append(onnx.parser.parse_function(FUNCTION))

    def name(self):
        self.count += 1
        return f"v{self.count}"

    def add(self, kind, *inputs, outputs=1, **attrs):
        names = [self.name() for _ in range(outputs)]
        self.nodes.append(helper.make_node(kind, inputs, names, **attrs))
        return names[0]

    def store(self, value, name=None):
        tensor = numpy_helper.from_array(value, name or self.name())
        if not name and self.rng.random() < 0.3:
            return self.add("Constant", value=tensor)
        self.tensors.append(tensor)
        return tensor.name

    def drawn(self, *shape):
        return self.rng.uniform(0.2, 0.6, shape).astype("f4")

    def linear(self, x, name=None):
        return self.add("Tanh", self.add("MatMul", x, self.store(self.drawn(4, 4) - 0.4, name)))

    def dropout(self, x):
        return self.add("Dropout", x, self.store(np.float32(0.3)), self.store(np.array(True)))

    def function(self, x):
        return self.add("Dropping", x, domain="local")

    def batch_norm(self, x):
        vectors = [self.store(self.drawn(WIDTH)) for _ in range(4)]
        return self.add("BatchNormalization", x, *vectors, outputs=3, training_mode=1)

    def shuffle(self, x):
        """By a fed buffer of integers, which is also computed with while loading."""
        order = self.store(np.arange(WIDTH, dtype="i4"))
        self.fed[order] = self.rng.permutation(WIDTH)
        shifted = self.add("Add", x, self.add("Cast", order, to=TensorProto.FLOAT))
        return self.add("Gather", shifted, order, axis=1)

    def branch(self, x):
        """Every branch calls its weight `w`."""
        condition, bodies = self.store(np.array(self.rng.random() < 0.5)), {}
        outer = self.nodes, self.tensors
        for key in "then_branch", "else_branch":
            self.nodes, self.tensors = [], []
            y = getattr(self, self.rng.choice(["dropout", "batch_norm"]))(self.linear(x, "w"))
            bodies[key] = helper.make_graph(self.nodes, key, [], [matrix(y)], self.tensors)
        self.nodes, self.tensors = outer
        return self.add("If", condition, **bodies)


LAYERS = ["linear", "dropout", "function", "batch_norm", "shuffle", "branch", "branch"]
OPSETS = [helper.make_opsetid("", 18), helper.make_opsetid("local", 1)]
FUNCTION = """<domain: "local", opset_import: ["" : 18]> Dropping (a) => (b) {
    share = Constant <value = float {0.5}> ()
    on = Constant <value = bool {1}> ()
    b = Dropout (a, share, on)
}"""


def matrix(name):
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, ["n", WIDTH])


def onnx_runtime(path):
    import onnxruntime

    return onnxruntime.InferenceSession(path)


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize(
    "runtime", [ReferenceEvaluator, pytest.param(onnx_runtime, marks=pytest.mark.pretrained)]
)
def test_the_saved_model_is_the_one_that_was_evaluated(runtime, seed, cli):
    drawn = RandomModel(seed)
    onnx.save(drawn.proto, "m.onnx")
    x, label = drawn.rng.normal(size=(2, 10, WIDTH)).astype("f4")
    np.savez("d.npz", x=x, label=label)
    np.savez("buffers.npz", **drawn.fed)
    flags = "--feed d.npz --feed buffers.npz --eval d.npz --batch 6 --epochs 3 --kernels plain"
    outcome = cli(f"paddle-run m.onnx --train --head mse {flags} --save t.onnx --json")
    assert outcome.status == 0 and "not used" not in outcome.err, outcome.err

    onnx.checker.check_model("t.onnx", full_check=True)
    (y,) = runtime("t.onnx").run(None, {"x": x})
    assert ((y - label) ** 2).mean() == pytest.approx(outcome.json["eval"]["loss"], 1e-4)
    again = cli("paddle-run t.onnx --head mse --eval d.npz --json").json
    assert again["eval"]["loss"] == pytest.approx(outcome.json["eval"]["loss"], 1e-5)
