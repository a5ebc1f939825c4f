"""Operators that draw. A node's `seed` goes unused: each op has a stream of its own already."""

from typing import Any

import numpy as np

from .....kernels.errors import require
from .....kernels.variable import name_seed
from ..builder import Builder, NetTensor
from ..reader import dtype_of
from .registry import CONVERTERS, converts, number

_FLOAT = 1


def _drawn(builder: Builder, shape: Any, dtype: np.dtype[Any], distribution: str) -> NetTensor:
    like = builder.constant(np.zeros((), dtype))
    return like.op("random", shape=list(shape), distribution=distribution)


@converts("RandomNormal")
def normal(
    *,
    shape: list[int],
    mean: float = 0.0,
    scale: float = 1.0,
    dtype: int = _FLOAT,
    seed: float = 0.0,
    builder: Builder,
) -> NetTensor:
    return _spread(_drawn(builder, shape, dtype_of(dtype), "normal"), mean, scale)


@converts("RandomUniform")
def uniform(
    *,
    shape: list[int],
    low: float = 0.0,
    high: float = 1.0,
    dtype: int = _FLOAT,
    seed: float = 0.0,
    builder: Builder,
) -> NetTensor:
    return _spread(_drawn(builder, shape, dtype_of(dtype), "uniform"), low, high - low)


def _spread(x: NetTensor, offset: float, scale: float) -> NetTensor:
    return x * scale + offset if offset else x * scale


def _like(x: NetTensor, dtype: int | None, distribution: str) -> NetTensor:
    return _drawn(x.builder, x.shape, dtype_of(dtype) if dtype else x.dtype, distribution)


CONVERTERS.update(
    RandomNormalLike=lambda x, mean=0.0, scale=1.0, dtype=None, seed=0: _spread(
        _like(x, dtype, "normal"), mean, scale
    ),
    RandomUniformLike=lambda x, low=0.0, high=1.0, dtype=None, seed=0: _spread(
        _like(x, dtype, "uniform"), low, high - low
    ),
)


@converts("Bernoulli")
def bernoulli(x: NetTensor, *, dtype: int | None = None, seed: float = 0.0) -> NetTensor:
    return _like(x, None, "uniform").compare("less", x).cast(dtype_of(dtype) if dtype else x.dtype)


@converts("Multinomial")
def multinomial(
    x: NetTensor, *, sample_size: int = 1, dtype: int = 6, seed: float = 0.0
) -> NetTensor:
    """The largest of the log-probabilities, after Gumbel noise is added to each."""
    require(x.ndim == 2, f"needs a matrix, not {x.spec}")
    draws = _drawn(x.builder, [x.shape[0], sample_size, x.shape[1]], x.dtype, "uniform")
    noise = -(-draws.op("log")).op("log")
    return (x.reshape(x.shape[0], 1, x.shape[1]) + noise).op("argmax", axis=2)


@converts("Dropout")
def dropout(
    x: NetTensor,
    ratio: Any = 0.5,
    training_mode: NetTensor | None = None,
    *,
    seed: int = 0,
    outputs: int,
) -> list[NetTensor]:
    """`ratio` is an attribute before opset 12, and then there is no training mode."""
    is_training = training_mode and number(training_mode)
    share = (number(ratio) if isinstance(ratio, NetTensor) else 0.5) if is_training else 0
    if not share:
        kept = x.builder.constant(np.array(True))
        return [x, kept.op("expand", shape=list(x.shape))] if outputs > 1 else [x]
    attrs = {"dropout_prob": share, "seed": name_seed(x.builder.fresh_name("mask")) >> 1}
    y = x.op("dropout", **attrs)
    if outputs == 1:
        return [y]
    ones = x.like(1).op("expand", shape=list(x.shape))
    return [y, ones.op("dropout", **attrs).compare("not_equal", 0)]
