"""Small faults with structure, which random directions miss, in the form of gradient_cases.py.

`single` and `half` mimic compiled kernels: they take one type only, so handing them float64 gains
nothing.
"""

from math import erfc

import gradient_cases
import numpy as np
from gradient_cases import bf16, softmax

BUILDERS = []


def case(build):
    BUILDERS.append(build)
    return build


def load(seed=0):
    return gradient_cases.load(seed, BUILDERS)


def cast(a, *types):
    if a is None or np.asarray(a).dtype.kind != "f":
        return a
    for dtype in types:
        a = np.asarray(a).astype(dtype)
    return a


def kernel(stored, inputs, *functions):
    """Inputs, outputs and gradients are held in `stored`; the arithmetic is float32."""

    def wrap(function):
        def run(*args):
            with np.errstate(all="ignore"):
                out = function(*(cast(a, stored, "f") for a in args))
                return (
                    tuple(cast(o, stored) for o in out)
                    if isinstance(out, tuple)
                    else cast(out, stored)
                )

        return run

    return tuple(cast(x, stored) for x in inputs), *map(wrap, functions)


def single(inputs, *functions):
    return kernel("f", inputs, *functions)


def half(inputs, *functions):
    return kernel("e", inputs, *functions)


def both(gradient):
    """The right and the wrong backward of a gradient that takes `bug`."""
    return (lambda *a: gradient(*a, bug=False)), (lambda *a: gradient(*a, bug=True))


def lse(x):
    m = x.max(-1)
    return m + np.log(np.exp(x - m[..., None]).sum(-1))


def through_softmax(p, dp):
    return p * (dp - (p * dp).sum(-1, keepdims=True))


def transposed(a):
    return a.swapaxes(-1, -2)


def pick(x, label):
    return x[np.arange(len(x)), label]


def minus_onehot(p, label, amount=1):
    p = p.copy()
    p[np.arange(len(p)), label] -= amount
    return p


@case
def float16_logits_loss_skips_vocabulary_tail(r):
    # 50,257 = 49 blocks of 1,024 and 81 more. The loss and its dy are float32.
    def forward(x, label):
        z = cast(x, "e", "f")
        return lse(z) - pick(z, label)

    def gradient(x, label, dy, bug):
        g = minus_onehot(softmax(cast(x, "e", "f")), label) * cast(dy, "f")[:, None]
        if bug:
            g[:, -81:] = 0
        return g.astype("e"), None

    return (
        ((r.normal(size=(8, 50_257)) * 2).astype("e"), r.integers(0, 50_000, 8)),
        forward,
        *both(gradient),
    )


@case
def float32_gelu_negative_tail_flushed(r):
    def cdf(x):
        return (np.vectorize(erfc)(-x / 2**0.5) / 2).astype("f")

    def gradient(x, dy, bug):
        g = cdf(x) + x * np.exp(-x * x / 2) * 0.3989422804014327
        return (dy * (g * (x > -4) if bug else g),)

    return single((r.normal(size=(32, 128)) * 1.5,), lambda x: x * cdf(x), *both(gradient))


@case
def float32_padding_mask_of_minus_1e4_added_to_input(r):
    # Padded rows are masked everywhere, so they stay a softmax, but of coarsely rounded scores.
    def gradient(x, dy, bug):
        dx = through_softmax(softmax(x), dy)
        if bug:
            dx[-8:] = 0
        return (dx,)

    x = r.normal(size=(64, 64))
    x[:, -8:] -= 1e4
    x[-8:, :-8] -= 1e4
    return single((x,), softmax, *both(gradient))


@case
def float16_attention_sink_gradient_of_one_head_lost(r):
    def weights(s, sink):
        return softmax(
            np.concatenate([s, np.broadcast_to(sink[:, None, None], (*s.shape[:2], 1))], -1)
        )

    def gradient(s, sink, v, dy, bug):
        p = weights(s, sink)
        ds = through_softmax(p, np.pad(dy @ transposed(v), [(0, 0), (0, 0), (0, 1)]))
        dsink = ds[..., -1].sum(1)
        if bug:
            dsink[-1] = 0
        return ds[..., :-1], dsink, transposed(p[..., :-1]) @ dy

    inputs = r.normal(size=(4, 64, 512)), r.normal(size=4) / 4, r.normal(size=(4, 512, 32))
    return half(inputs, lambda s, sink, v: weights(s, sink)[..., :-1] @ v, *both(gradient))


@case
def float16_layer_norm_4096_drops_mean_of_dy(r):
    # The dropped term is constant along a row: 1/64 of the gradient.
    def scale(x):
        return 1 / np.sqrt(x.var(-1, keepdims=True) + 1e-5)

    def forward(x):
        return (x - x.mean(-1, keepdims=True)) * scale(x)

    def gradient(x, dy, bug):
        n = forward(x)
        return (
            scale(x)
            * (
                dy
                - (0 if bug else dy.mean(-1, keepdims=True))
                - n * (dy * n).mean(-1, keepdims=True)
            ),
        )

    return half((r.normal(size=(32, 4096)),), forward, *both(gradient))


@case
def float32_rotation_small_angle_branch_returns_zero(r):
    # Axis-angle to the vector part of a quaternion. Two of 4,096 rotations are almost the identity.
    def parts(v):
        t = np.sqrt((v * v).sum(1, keepdims=True))
        small = t < 1e-4
        t = np.where(small, 1, t)
        return small, t, np.where(small, 0.5, np.sin(t / 2) / t)

    def gradient(v, dy, bug):
        small, t, k = parts(v)
        dv = k * dy + np.where(small, 0, (np.cos(t / 2) / 2 - k) / t**2) * v * (v * dy).sum(
            1, keepdims=True
        )
        return (dv * ~small if bug else dv,)

    v = r.normal(size=(4096, 3))
    v[100], v[3000] = 0, v[3000] * 1e-6
    return single((v,), lambda v: v * parts(v)[2], *both(gradient))


@case
def float16_top_k_indices_saved_as_float16(r):
    # Indices above 2,048 are rounded. The 64 largest of 4,096 float16 values hold ties.
    def top(x):
        return np.argsort(-x, -1, kind="stable")[:, :64]

    def gradient(x, dy, bug):
        dx, index = np.zeros_like(x), top(x)
        np.put_along_axis(
            dx, np.minimum(index.astype("e").astype(int), 4095) if bug else index, dy, -1
        )
        return (dx,)

    return half(
        (r.normal(size=(8, 4096)),), lambda x: np.take_along_axis(x, top(x), -1), *both(gradient)
    )


@case
def event_times_near_1e9_last_gradient_doubled(r):
    # Seconds since 1970, with gaps of milliseconds.
    def gradient(t, rate, dy, bug):
        gap = np.diff(t)
        g = dy * np.exp(-rate * gap)
        dt = np.diff(np.pad(rate * g, 1))
        if bug:
            dt[-1] *= 2
        return dt, -(g * gap).sum().reshape(1)

    t = 1.7e9 + np.cumsum(r.uniform(0.002, 0.02, 200))
    return (t, np.array([100.0])), lambda t, rate: np.exp(-rate * np.diff(t)), *both(gradient)


@case
def rate_law_parameters_span_30_decades(r):
    # One vector holds 1e13, 1e-19 and an exponent at 0; the exponent's gradient uses log10.
    heat = np.linspace(300, 900, 40)

    def forward(p):
        return p[0] * heat ** p[2] * np.exp(-p[1] / (1.380649e-23 * heat))

    def gradient(p, dy, bug):
        g = dy * forward(p)
        return (
            np.array(
                [
                    g.sum() / p[0],
                    -(g / (1.380649e-23 * heat)).sum(),
                    g @ (np.log10 if bug else np.log)(heat),
                ]
            ),
        )

    return (np.array([1e13 * r.uniform(1, 2), 1.6e-19, 0.0]),), forward, *both(gradient)


@case
def bfloat16_rms_norm_treats_the_norm_as_constant(r):
    # Thousands of elements show it plainly together, and a hundred barely.
    def scale(x):
        return 1 / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6)

    def gradient(x, dy, bug):
        x, dy = bf16(x), bf16(dy)
        n = x * scale(x)
        return (bf16(scale(x) * (dy - (0 if bug else n * (dy * n).mean(-1, keepdims=True)))),)

    x = bf16(r.normal(size=(16, 4096)).astype("f"))
    return single((x,), lambda x: bf16(bf16(x) * scale(bf16(x))), *both(gradient))
