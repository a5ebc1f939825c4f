"""Small models in ONNX's text form, written as exporters write them."""

import numpy as np
import onnx
from onnx import helper, numpy_helper, parser

from paddle_netop.engine.io.netfile import load_for
from paddle_netop.engine.runtime.feed import Fed
from paddle_netop.engine.runtime.runner import Run, Settings


def model(text, opset=18, **weights):
    """A weight is an array, or a shape for random values."""
    rng = np.random.default_rng(0)
    graph = parser.parse_graph(text)
    for name, weight in weights.items():
        if isinstance(weight, tuple):
            weight = (rng.normal(size=weight) / 2).astype(np.float32)
        graph.initializer.append(numpy_helper.from_array(np.asarray(weight), name))
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)])


def saved(proto, folder):
    onnx.save(proto, folder / "model.onnx")
    return folder / "model.onnx"


def run(path, feed, *, backward=False, fetch=(), **settings):
    fed, settings = (
        {name: Fed(np.asarray(value)) for name, value in feed.items()},
        Settings(**settings),
    )
    network = load_for(str(path), fed, settings)
    return Run(network.with_backward() if backward else network, fed, settings, fetch).step()


def floats(*shape):
    return np.random.default_rng(1).normal(size=shape).astype(np.float32)


CNN = model(
    """cnn (float[N, 3, 11, 12] image) => (float[N, 5] scores) {
        c1 = Conv <pads = [0, 1, 1, 2], strides = [1, 1]> (image, f1, b1)
        n1 = BatchNormalization (c1, gain, shift, mean, variance)
        r1 = Relu (n1)
        p1 = MaxPool <kernel_shape = [3, 3], strides = [2, 2], ceil_mode = 1> (r1)
        c2 = Conv <group = 4, auto_pad = "SAME_UPPER"> (p1, f2)
        r2 = Clip (c2, zero, six)
        squeezed = GlobalAveragePool (r2)
        gate = HardSigmoid (squeezed)
        gated = Mul (r2, gate)
        p2 = AveragePool <kernel_shape = [3, 3], pads = [1, 1, 1, 1], count_include_pad = 1> (p1)
        joined = Concat <axis = 1> (gated, p2)
        h = HardSwish (joined)
        pooled = GlobalAveragePool (h)
        flat = Flatten (pooled)
        kept = Dropout (flat)
        logits = Gemm <transB = 1, alpha = 0.5> (kept, w, b)
        scores = LogSoftmax (logits)
    }""",
    **dict.fromkeys(["b1", "gain", "shift", "mean"], (4,)),
    f1=(4, 3, 3, 3),
    f2=(4, 1, 2, 2),
    variance=np.float32([0.5, 1, 2, 3]),
    zero=np.float32(0),
    six=np.float32(6),
    w=(5, 8),
    b=(5,),
)

DECODER = model(
    """decoder (float[1, 4, 3, 4] x) => (float[1, 2, H, W] y) {
        up = ConvTranspose <strides = [2, 2], pads = [1, 0, 0, 1]> (x, f)
        normal = InstanceNormalization (up, gain, shift)
        a, unused, b = Split <axis = 1, num_outputs = 3> (normal)
        leaky = PRelu (a, slope)
        smooth = Softplus (b)
        bent = Elu (a)
        mixed = Max (leaky, smooth)
        both = Add (mixed, bent)
        pads = Constant <value_ints = [0, 0, 1, 2, 0, 0, 2, 1]> ()
        framed = Pad <mode = "reflect"> (both, pads)
        y = Resize <mode = "linear"> (framed, , scales)
    }""",
    f=(4, 6, 3, 3),
    gain=(6,),
    shift=(6,),
    slope=(2, 1, 1),
    scales=np.float32([1, 1, 2, 1.5]),
)

_ENCODER = """encoder (int64[N, T] ids, int64[N, T] mask) => (float[N, T, 8] y) {
    zero = Constant <value_ints = [0]> ()
    one = Constant <value_ints = [1]> ()
    heads = Constant <value_ints = [2, -1]> ()
    size = Shape (ids)
    length = Gather (size, one)
    positions = Slice (position_ids, zero, length, one)
    words = Gather (vocabulary, ids)
    places = Gather (places_table, positions)
    embedded = Add (words, places)
    x = LayerNormalization <epsilon = 1e-12> (embedded, gain, shift)
    packed = MatMul (x, qkv)
    q, k, v = Split <axis = -1, num_outputs = 3> (packed)
    by_head = Concat <axis = 0> (size, heads)
    q4 = Reshape (q, by_head)
    k4 = Reshape (k, by_head)
    v4 = Reshape (v, by_head)
    queries = Transpose <perm = [0, 2, 1, 3]> (q4)
    values = Transpose <perm = [0, 2, 1, 3]> (v4)
    middle = Constant <value_ints = [1, 2]> ()
    mask4 = Unsqueeze (mask, middle)
    ATTENTION
    by_token = Transpose <perm = [0, 2, 1, 3]> (mixed)
    flat = Constant <value_ints = [0, 0, -1]> ()
    merged = Reshape (by_token, flat)
    bent = Erf (merged)
    y = Add (bent, x)
}"""
_ATTENTIONS = {
    "eager": """
        keys = Transpose <perm = [0, 2, 3, 1]> (k4)
        raw = MatMul (queries, keys)
        two = Constant <value_float = 2.0> ()
        scaled = Div (raw, two)
        unit = Constant <value_float = 1.0> ()
        present = Cast <to = 1> (mask4)
        absent = Sub (unit, present)
        penalty = Mul (absent, lowest)
        masked = Add (scaled, penalty)
        weights = Softmax (masked)
        mixed = MatMul (weights, values)""",
    "sdpa": """
        depth = Shape <start = -1> (queries)
        real = Cast <to = 1> (depth)
        root = Sqrt (real)
        inverse = Reciprocal (root)
        factor = Sqrt (inverse)
        keys = Transpose <perm = [0, 2, 3, 1]> (k4)
        left = Mul (queries, factor)
        right = Mul (keys, factor)
        raw = MatMul (left, right)
        full = Shape (raw)
        wide = Expand (mask4, full)
        allowed = Cast <to = 9> (wide)
        nothing = Constant <value_float = 0.0> ()
        penalty = Where (allowed, nothing, lowest)
        masked = Add (raw, penalty)
        soft = Softmax (masked)
        broken = IsNaN (soft)
        weights = Where (broken, nothing, soft)
        mixed = MatMul (weights, values)""",
    "fused": """
        keys = Transpose <perm = [0, 2, 1, 3]> (k4)
        square = Concat <axis = 0> (length, length)
        wide = Expand (mask4, square)
        allowed = Cast <to = 9> (wide)
        mixed = Attention (queries, keys, values, allowed)""",
}
ENCODERS = {
    name: model(
        _ENCODER.replace("ATTENTION", attention),
        23,
        vocabulary=(20, 8),
        places_table=(40, 8),
        position_ids=np.arange(40)[None],
        gain=(8,),
        shift=(8,),
        qkv=(8, 24),
        lowest=np.finfo(np.float32).min,
    )
    for name, attention in _ATTENTIONS.items()
}
TOKENS = {
    "ids": np.array([[3, 19, 3, 7, 0], [1, 2, 5, 0, 0]]),
    "mask": np.array([[1, 1, 1, 1, 0], [1, 1, 1, 0, 0]]),
}
WITH_FEEDS = {
    "cnn": (CNN, {"image": floats(2, 3, 11, 12)}),
    "decoder": (DECODER, {"x": floats(1, 4, 3, 4)}),
    **{name: (encoder, TOKENS) for name, encoder in ENCODERS.items()},
}
