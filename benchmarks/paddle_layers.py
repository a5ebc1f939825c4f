"""Check every stock `paddle.nn` layer, and list whatever does not end as expected.

A layer must pass, unless its gradient is known to be wrong. A layer class with neither a case nor
a reason is an error, so that a new version of Paddle cannot add one unseen.

    python benchmarks/paddle_layers.py --seeds 3
    python benchmarks/paddle_layers.py LSTM Embedding
"""

import argparse
import itertools
import sys
from collections import Counter

import paddle
from paddle import nn

from paddle_netop.engine import gradcheck


def normal(*shape):
    return paddle.randn(shape)


def rows():
    return normal(8, 6)


def steps():
    return normal(2, 5, 8)


def signal(axes):
    return normal(2, 4, *[6] * axes)


def labels(*shape, classes=6):
    return paddle.randint(0, classes, shape or [8])


def signs(*shape):
    return normal(*shape).sign()


def probabilities():
    return paddle.uniform([8, 6], min=0.05, max=0.95)


def marked(x):
    """Inputs beside a marked one are constants, as a loss's labels are."""
    x.stop_gradient = False
    return x


def lengths(*values, dtype="int64"):
    return paddle.to_tensor(values, dtype)


def pooled(axes):
    return getattr(nn, f"MaxPool{axes}D")(2, return_mask=True)(signal(axes))


def transcripts():
    sizes = lengths(5, 4, dtype="int32"), lengths(3, 2, dtype="int32")
    return [normal(2, 5, 4, 7), 1 + labels(2, 3).astype("int32"), *sizes]


def encoder():
    return nn.TransformerEncoderLayer(8, 2, 12)


def decoder():
    return nn.TransformerDecoderLayer(8, 2, 12)


def case(name, inputs, *args, **settings):
    """`name` is a class, and then perhaps words for a variant."""
    return {name: lambda: (getattr(nn, name.split()[0])(*args, **settings), inputs())}


def each(names, inputs, *args, **settings):
    return {
        k: v for name in names.split() for k, v in case(name, inputs, *args, **settings).items()
    }


def of_each_rank(names, *args, **settings):
    return {
        name.format(axes): make
        for axes in (1, 2, 3)
        for name in names.split()
        for make in case(name.format(axes), lambda n=axes: [signal(n)], *args, **settings).values()
    }


ELEMENTWISE = """
    AlphaDropout CELU Dropout ELU GELU GLU Hardshrink Hardsigmoid Hardswish Hardtanh Identity
    LeakyReLU LogSigmoid LogSoftmax Mish PReLU RReLU ReLU ReLU6 SELU Sigmoid Silu Softmax Softplus
    Softshrink Softsign Swish Tanh Tanhshrink ThresholdedReLU
"""
PADS = "Pad{}D CircularPad{}D ReflectionPad{}D ReplicationPad{}D ZeroPad{}D"

# Each gives a layer and its inputs.
CASES = {
    **each(ELEMENTWISE, lambda: [3 * rows()]),
    **each("Dropout2D FeatureAlphaDropout Flatten Softmax2D", lambda: [signal(2)]),
    **each("ChannelShuffle Maxout PixelShuffle PixelUnshuffle Unfold", lambda: [signal(2)], 2),
    **case("Dropout3D", lambda: [signal(3)]),
    **case("Fold", lambda: [normal(2, 12, 16)], [5, 5], 2),
    **case("Unflatten", lambda: [rows()], 1, [2, 3]),
    **each("Upsample UpsamplingBilinear2D UpsamplingNearest2D", lambda: [signal(2)], [9, 7]),
    **case("Upsample linear", lambda: [signal(1)], [9], mode="linear", data_format="NCW"),
    **case("Upsample bicubic", lambda: [signal(2)], [9, 7], mode="bicubic"),
    **case("Upsample trilinear", lambda: [signal(3)], [9, 7, 4], mode="trilinear"),
    **of_each_rank(PADS, 2),
    **of_each_rank("ConstantPad{}D", 2, 0.5),
    **case("Linear", lambda: [rows()], 6, 4),
    **case("Bilinear", lambda: [rows(), rows()], 6, 6, 4),
    **case("Embedding", lambda: [labels(12)], 6, 4),
    **case("Embedding sparse", lambda: [labels(12)], 6, 4, sparse=True),
    **case("Embedding padded", lambda: [labels(12)], 6, 4, padding_idx=1),
    **each("CosineSimilarity PairwiseDistance", lambda: [rows(), rows()]),
    **of_each_rank("Conv{}D Conv{}DTranspose", 4, 6, 3, stride=2, padding=1, groups=2),
    **of_each_rank("AvgPool{}D MaxPool{}D", 3, 2, 1),
    **of_each_rank("AdaptiveAvgPool{}D AdaptiveMaxPool{}D", 4),
    **case("FractionalMaxPool2D", lambda: [signal(2)], 4),
    **case("FractionalMaxPool3D", lambda: [signal(3)], 4),
    **case("LPPool1D", lambda: [signal(1)], 2, 2),
    **case("LPPool2D", lambda: [signal(2)], 2, 2),
    **case("MaxUnPool1D", lambda: pooled(1), 2),
    **case("MaxUnPool2D", lambda: pooled(2), 2),
    **case("MaxUnPool3D", lambda: pooled(3), 2),
    **of_each_rank("BatchNorm{}D InstanceNorm{}D", 4),
    **case("BatchNorm", lambda: [signal(2)], 4),
    **case("GroupNorm", lambda: [signal(2)], 2, 4),
    **case("LayerNorm", lambda: [rows()], 6),
    **case("LocalResponseNorm", lambda: [signal(2)], 3, alpha=0.5),
    **case("SpectralNorm", lambda: [rows()], [8, 6]),
    **each("GRU LSTM SimpleRNN", lambda: [steps()], 8, 4),
    **case("GRU deep", lambda: [steps()], 8, 4, 2, "bidirect", dropout=0.3),
    **case("LSTM deep", lambda: [steps()], 8, 4, 2, "bidirect", dropout=0.3),
    **case("SimpleRNN deep", lambda: [steps()], 8, 4, 2, "bidirect", dropout=0.3),
    **case(
        "LSTM ragged", lambda: [steps(), (normal(1, 2, 4), normal(1, 2, 4)), lengths(5, 3)], 8, 4
    ),
    **case("GRU ragged", lambda: [steps(), normal(1, 2, 4), lengths(5, 3)], 8, 4),
    **each("GRUCell SimpleRNNCell", lambda: [rows(), normal(8, 4)], 6, 4),
    **case("LSTMCell", lambda: [rows(), (normal(8, 4), normal(8, 4))], 6, 4),
    "RNN": lambda: (nn.RNN(nn.GRUCell(8, 4)), [steps()]),
    "BiRNN": lambda: (nn.BiRNN(nn.LSTMCell(8, 4), nn.LSTMCell(8, 4)), [steps()]),
    "Sequential": lambda: (nn.Sequential(nn.Linear(6, 4), nn.Tanh()), [rows()]),
    **case("MultiHeadAttention", lambda: [steps(), steps(), steps()], 8, 2),
    **case("Transformer", lambda: [steps(), steps()], 8, 2, 1, 1, 12),
    "TransformerEncoderLayer": lambda: (encoder(), [steps()]),
    "TransformerDecoderLayer": lambda: (decoder(), [steps(), steps()]),
    "TransformerEncoder": lambda: (nn.TransformerEncoder(encoder(), 2), [steps()]),
    "TransformerDecoder": lambda: (nn.TransformerDecoder(decoder(), 2), [steps(), steps()]),
    **each("L1Loss MSELoss SmoothL1Loss", lambda: [rows(), rows()]),
    **each("CrossEntropyLoss MultiMarginLoss NLLLoss", lambda: [rows(), labels()]),
    **each("BCEWithLogitsLoss KLDivLoss PoissonNLLLoss", lambda: [marked(rows()), probabilities()]),
    **each("HingeEmbeddingLoss SoftMarginLoss", lambda: [marked(rows()), signs(8, 6)]),
    **each("TripletMarginLoss TripletMarginWithDistanceLoss", lambda: [rows(), rows(), rows()]),
    **case("BCELoss", lambda: [marked(probabilities()), probabilities()]),
    **case("MultiLabelSoftMarginLoss", lambda: [marked(rows()), probabilities().round()]),
    **case("MultiLabelMarginLoss", lambda: [rows(), paddle.to_tensor([[3, 0, -1, 0, 0, 0]] * 8)]),
    **case("CosineEmbeddingLoss", lambda: [rows(), rows(), signs(8).astype("int64")]),
    **case("MarginRankingLoss", lambda: [marked(rows()), marked(rows()), signs(8, 6)]),
    **case("GaussianNLLLoss", lambda: [rows(), rows(), probabilities()]),
    **case(
        "GaussianNLLLoss of a fixed variance", lambda: [marked(rows()), rows(), probabilities()]
    ),
    **case("HSigmoidLoss", lambda: [rows(), labels(8, 1)], 6, 6),
    **case("AdaptiveLogSoftmaxWithLoss", lambda: [rows(), labels()], 6, 6, [2, 4], div_value=1.5),
    **case(
        "CTCLoss",
        lambda: [normal(9, 2, 7), 1 + labels(2, 3).astype("int32"), lengths(9, 7), lengths(3, 2)],
    ),
    **case("RNNTLoss", transcripts),
    **case("RNNTLoss without FastEmit", transcripts, fastemit_lambda=0.0),
}

NOT_CHECKED = {
    **dict.fromkeys(["Layer", "RNNCellBase"], "a base class"),
    **dict.fromkeys(["LayerDict", "LayerList", "ParameterDict", "ParameterList"], "has no forward"),
    "SyncBatchNorm": "has no CPU kernel",
}

# For each, the input whose gradient is not the derivative, and why.
WRONG = {
    "GaussianNLLLoss": (2, "the variance is clipped under no_grad, and so gets no gradient"),
    "RNNTLoss": (0, "FastEmit, which is on by default, scales part of the gradient on purpose"),
    "SpectralNorm": (0, "it is off even when the power iteration has converged"),
}


def uncovered():
    """The layer classes that have no case and no reason. An alias counts as its class."""
    stock = {x for x in vars(nn).values() if isinstance(x, type) and issubclass(x, nn.Layer)}
    covered = {getattr(nn, name.split()[0]) for name in [*CASES, *NOT_CHECKED]}
    return sorted(layer.__name__ for layer in stock - covered)


def drawn(name, seed):
    paddle.seed(seed)
    layer, inputs = CASES[name]()
    return layer, list(inputs)


def surprise(name, seed):
    """The report, unless all passes but a gradient that is known to be wrong."""
    report = gradcheck(*drawn(name, seed), seed=seed)
    if name not in WRONG:
        return "" if report else str(report)
    others = {entry.name: entry.verdict for entry in report.inputs if entry.verdict != "pass"}
    return "" if others == {f"input {WRONG[name][0]}": "fail"} else str(report)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("names", nargs="*", default=list(CASES))
    parser.add_argument("--seeds", type=int, default=1)
    options = parser.parse_args()

    counts = Counter()
    for name, seed in itertools.product(options.names, range(options.seeds)):
        if found := surprise(name, seed):
            print(f"seed {seed}: {name}\n{found}", flush=True)
        counts["unexpected" if found else "rightly fail" if name in WRONG else "pass"] += 1
    for name in (missing := uncovered()):
        print(f"{name} has no case, and no reason for that")
    print(", ".join(f"{count} {outcome}" for outcome, count in counts.items()))
    return int(bool(missing or counts["unexpected"]))


if __name__ == "__main__":
    sys.exit(main())
