"""Layer and RMS norm a row at a time, and batch norm as generated loops."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ..arrays import Array
from ..ops.normalization import batch_norm, by_channel, layer_norm, rms_norm
from ..spec import Spec
from .elementwise import evaluate, has_values, same
from .vector import (
    Index,
    Mask,
    Tensor,
    Vector,
    accumulate,
    lanes,
    loop,
    parts,
    run,
    staged,
    total,
    vector,
)

Load = Callable[[Index, Mask], Any]


def _mean(like: Tensor, term: Load) -> Any:
    return total(like.shape[0], term) / vector(like.shape[0])


def _normal(x: Tensor, epsilon: Vector, centred: bool) -> tuple[Load, Any]:
    """What gives the normalised values, and the inverse deviation. It takes two passes, so that
    the variance does not cancel."""
    mean = _mean(x, x.load) if centred else 0
    inverse = 1 / np.sqrt(_mean(x, lambda *at: np.square(x.load(*at) - mean)) + epsilon)
    return lambda *at: (x.load(*at) - mean) * inverse, inverse


@staged
def _forward(
    x: Tensor,
    scale: Tensor | None,
    bias: Tensor | None,
    y: Tensor,
    epsilon: Vector,
    start: Index,
    stop: Index,
    *,
    centred: bool,
) -> None:
    for row in loop(start, stop):
        normal, _ = _normal(x[row], epsilon, centred)
        for at, mask in lanes(x.shape[1]):
            value = normal(at, mask) * (scale.load(at, mask) if scale else 1)
            y[row].store(at, value + bias.load(at, mask) if bias else value, mask)


@staged
def _backward(
    x: Tensor,
    scale: Tensor | None,
    dy: Tensor,
    dx: Tensor | None,
    sums: Tensor,
    epsilon: Vector,
    start: Index,
    stop: Index,
    *,
    centred: bool,
) -> None:
    """`sums` gathers the gradients of the scale and the bias, and then their rounding errors."""

    def one_row(x: Tensor, dy: Tensor, dx: Tensor | None) -> None:
        def dnormal(at: Index, mask: Mask) -> Any:
            return dy.load(at, mask) * (scale.load(at, mask) if scale else 1)

        normal, inverse = _normal(x, epsilon, centred)
        offset = _mean(x, dnormal) if centred else 0
        slope = _mean(x, lambda *at: dnormal(*at) * normal(*at))
        for at, mask in lanes(x.shape[0]):
            accumulate(sums[0], sums[2], at, dy.load(at, mask) * normal(at, mask), mask)
            accumulate(sums[1], sums[3], at, dy.load(at, mask), mask)
            if dx:
                dx.store(
                    at, (dnormal(at, mask) - offset - normal(at, mask) * slope) * inverse, mask
                )

    for row in loop(start, stop):
        one_row(x[row], dy[row], dx and dx[row])


def _shaped(shape: tuple[int, ...], *arrays: Array | None) -> list[Array]:
    return [None if x is None else x.reshape(shape) for x in arrays]


def _normalise(
    x: Array, scale: Array, bias: Array, y: Array, axis: int, epsilon: float, centred: bool
) -> None:
    width = math.prod(x.shape[axis:])
    (x, y), affine = _shaped((-1, width), x, y), _shaped((width,), scale, bias)
    spans = parts(len(x), 2 * x.size)
    run([_forward(x, *affine, y, float(epsilon), *span, centred=centred) for span in spans])


def _differentiate(
    x: Array, scale: Array, dy: Array, out: tuple[Array, ...], axis: int, epsilon: float
) -> None:
    width, centred = math.prod(x.shape[axis:]), len(out) == 3  # only layer norm has a bias
    (x, dy, dx), (scale,) = _shaped((-1, width), x, dy, out[0]), _shaped((width,), scale)
    spans = parts(len(x), 3 * x.size)
    sums = np.zeros((len(spans), 4, width), x.dtype)
    kernel = functools.partial(_backward, x, scale, dy, dx, centred=centred)
    run([kernel(own, float(epsilon), *span) for own, span in zip(sums, spans)])
    for target, summed in zip(out[1:], sums.sum(0)):
        if target is not None:
            target[...] = summed.reshape(target.shape)


@layer_norm.fast("cpu", when=has_values)
def fused_layer_norm(
    x: Array, scale: Array, bias: Array, *, begin_norm_axis: int, epsilon: float, out: Array
) -> None:
    _normalise(x, scale, bias, out, begin_norm_axis, epsilon, centred=True)


@layer_norm.fast_backward("cpu", when=has_values, overwrites="Out@GRAD")
def fused_layer_norm_grad(
    x: Array, scale: Array, bias: Spec, dy: Array, *, begin_norm_axis: int, epsilon: float, out: Any
) -> None:
    _differentiate(x, scale, dy, out, begin_norm_axis, epsilon)


@rms_norm.fast("cpu", when=has_values)
def fused_rms_norm(
    x: Array, scale: Array, *, begin_norm_axis: int, epsilon: float, out: Array
) -> None:
    _normalise(x, scale, None, out, begin_norm_axis, epsilon, centred=False)


@rms_norm.fast_backward("cpu", when=has_values, overwrites="Out@GRAD")
def fused_rms_norm_grad(
    x: Array, scale: Array, dy: Array, *, begin_norm_axis: int, epsilon: float, out: Any
) -> None:
    _differentiate(x, scale, dy, out, begin_norm_axis, epsilon)


def _statistics(x: Array, stored: list[Array], is_test: bool) -> list[Array]:
    """The mean and the variance, in the shape that broadcasts along the channels."""
    _, column = by_channel(x)
    if is_test and stored[0] is not None:
        return _shaped(column, *stored)
    mean, variance = np.empty((2, *column), x.dtype)
    evaluate(same, [x], [mean])
    mean /= x.size // len(mean)
    evaluate(_squared_distance, [x, mean], [variance])
    return [mean, variance / (x.size // len(mean))]


def _squared_distance(x: Array, mean: Array) -> list[Array]:
    return [np.square(x - mean)]


def _affine(x: Array, mean: Array, gain: Array, bias: Array) -> list[Array]:
    return [(x - mean) * gain + bias]


def _frozen_grad(x: Array, dy: Array, mean: Array, inverse: Array, gain: Array) -> list[Array]:
    return [dy * gain, dy * ((x - mean) * inverse), dy]


def _moving_grad(
    x: Array, dy: Array, mean: Array, inverse: Array, gain: Array, slope: Array, offset: Array
) -> list[Array]:
    return [(dy - offset - (x - mean) * inverse * slope) * gain]


@batch_norm.fast("cpu", when=has_values)
def fused_batch_norm(
    x: Array,
    scale: Array,
    bias: Array,
    *stored: Array,
    is_test: bool,
    epsilon: float,
    momentum: float,
    out: tuple[Array, ...],
) -> None:
    mean, variance = _statistics(x, list(stored), is_test)
    scale, bias = _shaped(mean.shape, scale, bias)
    evaluate(_affine, [x, mean, scale * (variance + epsilon) ** -0.5, bias], out[:1])
    for target, old, new in zip(out[1:], stored, (mean.ravel(), variance.ravel())):
        if target is not None:
            target[...] = new if old is None else old + (1 - momentum) * (new - old)


@batch_norm.fast_backward("cpu", when=has_values, overwrites="Out@GRAD")
def fused_batch_norm_grad(
    x: Array,
    scale: Array,
    bias: Spec,
    *others: Array,
    is_test: bool,
    epsilon: float,
    out: tuple[Array, ...],
) -> None:
    *stored, dy = others
    mean, variance = _statistics(x, stored, is_test)
    inverse = (variance + epsilon) ** -0.5
    inputs = [x, dy, mean, inverse, scale.reshape(mean.shape) * inverse]
    is_frozen, sums = is_test and stored[0] is not None, np.empty((2, *mean.shape), x.dtype)
    evaluate(_frozen_grad, inputs, [out[0] if is_frozen else None, *sums])
    if not is_frozen and out[0] is not None:
        evaluate(_moving_grad, [*inputs, *sums / (x.size // len(mean))], out[:1])
    for target, summed in zip(out[1:], sums):
        if target is not None:
            target[...] = summed.ravel()
