"""Scalar losses that sum over many kinks and compute in float32, whatever they are given.

With one output, no kink can be left out, and float32 forbids a step short enough to miss them all.
"""

import itertools

import numpy as np
from gradient_cases import Case

SHAPES = [(20, 20), (40, 50), (100, 100)]
LOSSES = {
    "mean_absolute_error": (lambda a, b: abs(a - b).mean(), lambda a, b: np.sign(a - b) / a.size),
    "hinge": (lambda a, b: np.maximum(0, 1 - a * b).sum(), lambda a, b: -b * (a * b < 1)),
    "weighted_relu": (lambda a, b: (np.maximum(0, a) * b).sum(), lambda a, b: b * (a > 0)),
    "mean_maximum": (lambda a, b: np.maximum(a, b).mean(), lambda a, b: (a > b) / a.size),
}


def case(name, shape, seed, factor=1):
    loss, gradient = LOSSES[name]
    a, b = np.random.default_rng(seed).normal(size=(2, *shape)).astype("f")

    def forward(a):
        return loss(a.astype("f"), b)

    def backward(a, dy):
        return ((factor * dy * gradient(a.astype("f"), b)).astype("f"),)

    correct = factor == 1
    label = f"{name}{list(shape)}:{'right' if correct else 'wrong'}"
    return Case(label, correct, forward, backward, (a,))


def load(seed):
    for name, shape, factor in itertools.product(LOSSES, SHAPES, [1, 1.02]):
        yield case(name, shape, seed, factor)
