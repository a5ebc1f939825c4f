"""Small cases for the method's rules, where the other case files have none.

The builders have the form of those in `gradient_cases`. A model wrote them.
"""

import numpy as np
from gradient_cases import bf16, scaled, tanh_grad


def label_on_a_jump(rng):
    x = rng.normal(size=(6, 7))

    def backward(slope):
        def gradients(scale, labels, dy):
            return (dy * (x + slope * (labels == 1))).sum(keepdims=True), 0 * labels

        return gradients

    def forward(scale, labels):
        return scale * (x + 0.1 * (labels == 1))

    return (np.ones((1, 1)), np.sign(x)), forward, backward(0.1), backward(0.101)


def weight_near_one_rounded_or_forgotten(rng):
    def backward(seen):
        return lambda x, w, dy: (dy * seen(w) * np.cos(x), (dy * np.sin(x)).sum(0))

    inputs = rng.normal(size=(6, 7)), 1 + 1e-3 * rng.normal(size=7)
    return inputs, lambda x, w: np.sin(x) * w, backward(bf16), backward(np.ones_like)


def weight_rounded_in_backward(rng):
    def backward(x, w, dy):
        return dy * bf16(w) * np.cos(x), (dy * np.sin(x)).sum(0)

    return (rng.normal(size=(6, 7)), rng.normal(size=7)), lambda x, w: np.sin(x) * w, backward


def fine_stairs(rng):
    return (rng.normal(size=(16, 24)),), lambda x: x.round(3), lambda x, dy: (0 * dy,)


def small_slope_on_a_large_offset(rng):
    def forward(x):
        return (1 + 1e-5 * np.tanh(x)).astype("f")

    def backward(factor):
        return lambda x, dy: (factor * tanh_grad(x, dy)[0],)

    return (rng.normal(size=24).astype("f"),), forward, backward(1e-5), backward(2e-5)


def huge_gradient_at_zero_rows(rng):
    def length(x):
        return np.maximum(np.linalg.norm(x, axis=-1, keepdims=True), 1e-12)

    def backward(x, dy):
        y = x / length(x)
        return ((dy - y * (dy * y).sum(-1, keepdims=True)) / length(x),)

    x = rng.normal(size=(4, 12)).astype("f")
    x[-1] = 0
    return (x,), lambda x: x / length(x), backward, scaled(backward, -1, 1.00001)


def gradient_underflows_in_float16(rng):
    def backward(x, dy):
        return ((1e-9 * dy).astype(x.dtype),)

    return (rng.normal(size=24).astype("e"),), lambda x: 1e-9 * x.astype("d"), backward


def flushed_tail_in_float16(rng):
    def forward(x):
        return np.exp(x.astype("e"))

    def backward(least):
        return lambda x, dy: (dy * np.where(forward(x) > least, forward(x), 0),)

    return (
        ((3 * rng.normal(size=256)).clip(-9, 9).astype("e"),),
        forward,
        backward(0),
        backward(0.01),
    )


def projection_dropped_in_float16(rng):
    def forward(x):
        x = x.astype("e").astype("f")
        return (x / np.sqrt((x * x).mean(-1, keepdims=True))).astype("e")

    def backward(share):
        def gradient(x, dy):
            x, dy = x.astype("f"), dy.astype("f")
            y = x / (rms := np.sqrt((x * x).mean(-1, keepdims=True)))
            return (((dy - share * y * (dy * y).mean(-1, keepdims=True)) / rms).astype("e"),)

        return gradient

    return (rng.normal(size=(2, 1024)).astype("e"),), forward, backward(1), backward(0.99)


def tied_inputs_each_get_all(rng):
    def right(a, b, dy):
        return dy * (a >= b), dy * (b > a)

    def wrong(a, b, dy):
        return dy * (a >= b), dy * (b >= a)

    x = rng.normal(size=12)
    return (x, x.copy()), np.maximum, right, wrong


def few_elements_on_an_offset(rng):
    return (rng.normal(size=3),), lambda x: 1e8 + np.tanh(x), tanh_grad


def sort_of_ties(rng):
    return (rng.integers(1, 4, 12).astype("d"),), np.sort, sort_grad


def one_wrong_element(rng):
    return (rng.normal(size=4096),), np.tanh, tanh_grad, scaled(tanh_grad, -1, 1.01)


def times_of_a_huge_scale(rng):
    x = np.concatenate([rng.normal(size=30), 1e7 * (2 + rng.random(2))])

    return (x,), np.arcsinh, arcsinh_grad, scaled(arcsinh_grad, -1, 2)


def arcsinh_grad(x, dy):
    return (dy / np.sqrt(1 + x * x),)


def sort_grad(x, dy):
    dx = np.zeros_like(x)
    dx[x.argsort(kind="stable")] = dy
    return dx


def softmax(x):
    return np.exp(x - x.max()) / np.exp(x - x.max()).sum()


SORT = np.sort, sort_grad
SOFTMAX = softmax, lambda x, dy: softmax(x) * (dy - (dy * softmax(x)).sum())
SAWTEETH = lambda x: (x - np.floor(x)).sum(), lambda x, dy: dy + 0 * x
RAMPS = lambda x: x * np.floor(x), lambda x, dy: dy * np.floor(x)
SOFT_SIGN = (
    lambda x: x / np.sqrt(x * x + 1e-2),
    lambda x, dy: (dy - dy * x * x / (x * x + 1e-2)) / np.sqrt(x * x + 1e-2),
)
