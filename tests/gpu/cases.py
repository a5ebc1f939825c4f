"""The registry's samples, and more for the paths that only large or odd tensors take."""

import math

import numpy as np
from support import sample_network

from paddle_netop.engine.check.operators.samples import samples_of
from paddle_netop.kernels import Sample, Variable, ids, registry, sequences, tied, uniform

SAMPLES = {k: samples_of(v) for k, v in registry.registered().items() if k == v.type}
_POOL_TYPES = ("sum", "average", "max", "first", "last")
_POINTWISE = ("sigmoid", "tanh", "relu", "erf")
_LARGEST = 2**31 - 1

_PADDING = Variable(value=np.where(np.arange(9) < np.array([[[[9]]], [[[4]]]]), 0, -math.inf))

HARD_CASES = {
    "attention": [
        Sample((2, 300, 3), (2, 270, 3), (2, 270, 2), causal=True),
        Sample((11, 300), (19, 300), (19, 37), scale=0.05, causal=True),
        Sample((2, 3, 7, 20), (2, 3, 9, 20), (2, 3, 9, 33), _PADDING, scale=0.2),
        Sample((2, 3, 7, 2), (2, 3, 9, 2), (2, 3, 9, 1), (3, 7, 1)),
        Sample((1, 2), (1, 2), (1, 2), ()),
        Sample((0, 3, 2), (0, 4, 2), (0, 4, 2)),
    ],
    "prelu": [
        Sample((70, 301), [0.25]),
        Sample((9, 3, 33, 35), (3,), mode="channel"),
        Sample((700, 37, 3), (37,), mode="channel"),
        Sample((5, 7, 11), (7, 11), mode="element"),
        Sample((), [0.25]),
        Sample((0, 3), (3,), mode="channel"),
    ],
    "rowwise_add": [Sample((600, 70), (70,)), Sample((3, 2000, 3), (3,)), Sample((0, 4), (4,))],
    "mean": [Sample((3, 7001)), Sample(())],
    **{kind: [Sample((3, 200)), Sample(()), Sample((0,))] for kind in _POINTWISE},
    "gelu": [Sample(uniform((3, 200), -9, 9), approximate=flag) for flag in (False, True)],
    "sgd": [Sample(*[(3, 200)] * 3, learning_rate=1, momentum=0.5)],
    "lstm_unit": [Sample((9, 4 * 37), (9, 37), forget_bias=1)],
    "layer_norm": [
        Sample((70, 33), (33,), (33,)),
        Sample(uniform((3, 5, 300), 5, 7), (5, 300), begin_norm_axis=1),
    ],
    "rms_norm": [Sample((70, 33), (33,)), Sample(uniform((3, 5, 300), 5, 7), begin_norm_axis=1)],
    "add_activation": [Sample([(5, 7, 9, 11), (7, 1, 1)], activation="clip", max=0.5)],
    "elementwise_chain": [
        Sample(
            [(7, 3, 50), (7, 1, 50), ()],
            steps=[
                {"type": "elementwise_mul", "inputs": [0, 1]},
                {"type": "gelu", "inputs": [3], "approximate": True},
                {"type": "elementwise_sub", "inputs": [4, 2]},
            ],
        )
    ],
    "softmax": [Sample((300, 1)), Sample((3, 5, 130)), Sample(uniform((3, 2500), -90, 90))],
    "softmax_with_cross_entropy": [
        Sample((301, 10), ids((301,), 10)),
        Sample((7, 300), ids((7, 1), 300)),
        Sample(uniform((3, 2500), -500, 500), ids((3,), 2500)),
        Sample((0, 3), ids((0,), 3)),
    ],
    "cross_map_normal": [
        Sample((3, 11, 5, 7), size=4, scale=0.3),
        Sample((2, 3, 5), size=_LARGEST, scale=1, pow=2),
        Sample((0, 3, 2)),
    ],
    "pool2d": [
        *(
            Sample(tied((3, 5, 11, 13)), pool_type=kind, **window)
            for kind in ("max", "average")
            for window in (
                {"ksize": [3, 4], "strides": [1, 2], "paddings": [2, 3]},
                {"ksize": [2, 1], "strides": [4, 3]},
                {"ksize": [11, 13]},
                {"ksize": [2, 2], "strides": [_LARGEST, _LARGEST]},
            )
        ),
        Sample((0, 2, 4, 4), ksize=[2, 2]),
    ],
    "conv2d": [
        Sample((9, 2, 33, 35), (3, 2, 3, 3), (3,), paddings=[1, 1]),
        Sample((3, 6, 9, 11), (4, 3, 2, 3), (4,), groups=2, strides=[3, 2], dilations=[2, 3]),
        Sample((2, 2, 3, 4), (3, 2, 1, 2), paddings=[3, 4], strides=[2, 5]),
        Sample((1, 1, 3, 3), (1, 1, 3, 3), (1,)),
        Sample((0, 2, 4, 4), (3, 2, 2, 2), (3,)),
    ],
    "context_projection": [
        Sample(sequences([3, 0, 1, 7] * 80, 13), (4, 13), context_start=-2, context_length=5),
        Sample(sequences([3, 5], 2), context_start=-_LARGEST, context_length=2),
        Sample(sequences([3, 5], 2), (0, 2), context_start=0, context_length=1),
        Sample(sequences([0, 0], 2), (2, 2), context_start=-1, context_length=3),
    ],
    "sequence_pool": [
        *(Sample(sequences([70, 0, 1, 9], 45), pool_type=kind) for kind in _POOL_TYPES),
        Sample(sequences([600, 2, 0], ties=True), pool_type="max"),
        Sample(sequences([90, 40], 37, ties=True), pool_type="max"),
        Sample(sequences([0, 0], 3), pool_type="max"),
    ],
}


def _spoilt(shape, value, **more):
    """`value` at the start, so that it fills whole windows, and at one place further on."""
    values = np.random.default_rng(0).normal(size=shape)
    values.flat[: 2 * shape[-1]] = values.flat[-3] = value
    return Variable(value=values, **more)


_VALUES = (math.nan, math.inf, -math.inf)
NON_FINITE_CASES = {
    "prelu": [Sample(_spoilt((5, 3), v), [0.25, -0.3, 0.0], mode="channel") for v in _VALUES],
    "sigmoid": [Sample(_spoilt((5, 3), v)) for v in _VALUES],
    "relu": [Sample(_spoilt((5, 3), v)) for v in _VALUES],
    "softmax": [Sample(_spoilt((4, 9), v)) for v in _VALUES],
    "softmax_with_cross_entropy": [Sample(_spoilt((4, 9), v), ids((4,), 9)) for v in _VALUES],
    "cross_map_normal": [Sample(_spoilt((3, 9, 2), v), size=3) for v in _VALUES],
    "pool2d": [Sample(_spoilt((1, 2, 4, 5), v), ksize=[2, 2], paddings=[1, 1]) for v in _VALUES],
    "sequence_pool": [
        Sample(_spoilt((7, 3), v, offsets=(0, 2, 4, 7)), pool_type=kind)
        for v in _VALUES
        for kind in _POOL_TYPES
    ],
}


def networks(kind, table):
    return [sample_network(registry.find(kind), sample) for sample in table[kind]]
