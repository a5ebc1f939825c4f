"""Normalisations."""

import numpy as np

from .....kernels.errors import require
from ..builder import NetTensor
from ..reader import dtype_of
from .registry import converts


@converts("BatchNormalization")
def batch_norm(
    x: NetTensor,
    scale: NetTensor,
    bias: NetTensor,
    mean: NetTensor,
    variance: NetTensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
) -> list[NetTensor]:
    attrs = {"epsilon": epsilon, "momentum": min(max(momentum, 0.0), 1.0)}
    if not training_mode:
        return [x.op("batch_norm", scale, bias, mean, variance, is_test=True, **attrs)]
    y = x.op("batch_norm", scale, bias, mean, variance, **attrs)
    seen = _moments(x, [0, *range(2, x.ndim)])
    return [
        y,
        *(
            stored * momentum + new.reshape(*stored.shape) * (1 - momentum)
            for stored, new in zip((mean, variance), seen)
        ),
    ]


@converts("LayerNormalization")
def layer_norm(
    x: NetTensor,
    scale: NetTensor,
    bias: NetTensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    outputs: int,
) -> list[NetTensor]:
    axis = x.spec.axis(axis)
    if all(tensor.shape == x.shape[axis:] for tensor in (scale, bias) if tensor):
        y = x.op("layer_norm", scale, bias, begin_norm_axis=axis, epsilon=epsilon)
    else:
        y = x.op("layer_norm", begin_norm_axis=axis, epsilon=epsilon) * scale
        y = y + bias if bias else y
    if outputs == 1:
        return [y]
    mean, variance = _moments(x, list(range(axis, x.ndim)))
    inverse = x.like(1) / (variance + epsilon).op("sqrt")
    return [y, *(tensor.cast(dtype_of(stash_type)) for tensor in (mean, inverse))]


@converts("InstanceNormalization")
def instance_norm(
    x: NetTensor, scale: NetTensor, bias: NetTensor, *, epsilon: float = 1e-5
) -> NetTensor:
    normal = x.op("layer_norm", begin_norm_axis=2, epsilon=epsilon)
    per_channel = x.shape[1], *[1] * (x.ndim - 2)
    return normal * scale.reshape(*per_channel) + bias.reshape(*per_channel)


@converts("LRN")
def response_norm(
    x: NetTensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> NetTensor:
    require(size > 0 and bias > 0, f"size {size} with bias {bias:g} is not supported")
    scaled = x.op("cross_map_normal", size=size, scale=alpha / size / bias, pow=beta)
    return scaled * float(np.float64(bias) ** -beta)


def _moments(x: NetTensor, axes: list[int]) -> tuple[NetTensor, NetTensor]:
    mean = x.op("reduce_mean", axes=axes, keep_dims=True)
    centred = x - mean
    return mean, (centred * centred).op("reduce_mean", axes=axes, keep_dims=True)
