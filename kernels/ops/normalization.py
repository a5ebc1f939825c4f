"""Normalisation to unit variance, about the mean or about zero."""

from typing import Annotated

from msgspec import Meta

from .. import Array, Sample, Slot, Spec, operator, require, uniform
from ..attributes import Integer, NonNegative
from ..spec import Shape
from ..sums import mean_over, sum_over
from .broadcasting import unbroadcast

Axes = tuple[int, ...]


def _moments(x: Array, axes: Axes) -> tuple[Array, Array]:
    mean = mean_over(x, axes, keepdims=True)
    return mean, mean_over((x - mean) ** 2, axes, keepdims=True)


def _through_moments(dnormal: Array, normal: Array, axes: Axes) -> Array:
    """The gradient of the centred values, less what the mean and the variance take up."""
    slope = mean_over(dnormal * normal, axes, keepdims=True)
    return dnormal - mean_over(dnormal, axes, keepdims=True) - normal * slope


def _require_shapes(expected: Shape, x: Spec, **specs: Spec | None) -> None:
    for slot, spec in specs.items():
        problem = f"{slot} must have shape {list(expected)} to fit X {x}, not {spec}"
        require(spec is None or spec.shape == expected, problem)


@operator(
    ["X", Slot("Scale", optional=True), Slot("Bias", optional=True, grad_needs="shape")],
    samples=[
        Sample((3, 5), (5,), (5,)),
        Sample((2, 3, 4), (3, 4), begin_norm_axis=1, epsilon=1e-12),
        Sample((1, 2, 6)),
    ],
)
def layer_norm(
    x: Array,
    scale: Array | None,
    bias: Array | None,
    *,
    begin_norm_axis: Integer = -1,
    epsilon: NonNegative = 1e-5,
) -> Array:
    """Out = (X - mean) / √(variance + epsilon) · Scale + Bias, over `begin_norm_axis` and after."""
    mean, variance = _moments(x, tuple(range(begin_norm_axis % x.ndim, x.ndim)))
    y = (x - mean) * (variance + epsilon) ** -0.5
    y = y if scale is None else y * scale
    return y if bias is None else y + bias


@layer_norm.shape
def layer_norm_shape(
    x: Spec, scale: Spec | None, bias: Spec | None, *, begin_norm_axis: int
) -> Spec:
    normalized = x.shape[x.axis(begin_norm_axis) :]
    require(all(normalized), f"X {x} has nothing to normalise")
    _require_shapes(normalized, x, Scale=scale, Bias=bias)
    return x


@layer_norm.backward
def layer_norm_grad(
    x: Array,
    scale: Array | None,
    bias: Spec | None,
    dy: Array,
    *,
    begin_norm_axis: int,
    epsilon: float,
) -> tuple[Array, Array, Array]:
    axes = tuple(range(begin_norm_axis % x.ndim, x.ndim))
    mean, variance = _moments(x, axes)
    inverse = (variance + epsilon) ** -0.5
    normal = (x - mean) * inverse
    return (
        _through_moments(dy if scale is None else dy * scale, normal, axes) * inverse,
        None if scale is None else unbroadcast(dy * normal, scale.shape),
        None if bias is None else unbroadcast(dy, bias.shape),
    )


@operator(
    ["X", Slot("Scale", optional=True)],
    samples=[
        Sample((3, 5), (5,)),
        Sample((2, 3, 4), (3, 4), begin_norm_axis=1, epsilon=1e-12),
        Sample((1, 2, 6)),
    ],
)
def rms_norm(
    x: Array, scale: Array | None, *, begin_norm_axis: Integer = -1, epsilon: NonNegative = 1e-6
) -> Array:
    """Out = X / √(mean of X² + epsilon) · Scale, over `begin_norm_axis` and after."""
    axes = tuple(range(begin_norm_axis % x.ndim, x.ndim))
    y = x * (mean_over(x * x, axes, keepdims=True) + epsilon) ** -0.5
    return y if scale is None else y * scale


@rms_norm.shape
def rms_norm_shape(x: Spec, scale: Spec | None, *, begin_norm_axis: int) -> Spec:
    return layer_norm_shape(x, scale, None, begin_norm_axis=begin_norm_axis)


@rms_norm.backward
def rms_norm_grad(
    x: Array, scale: Array | None, dy: Array, *, begin_norm_axis: int, epsilon: float
) -> tuple[Array, Array]:
    axes = tuple(range(begin_norm_axis % x.ndim, x.ndim))
    inverse = (mean_over(x * x, axes, keepdims=True) + epsilon) ** -0.5
    normal, dnormal = x * inverse, dy if scale is None else dy * scale
    dx = (dnormal - normal * mean_over(dnormal * normal, axes, keepdims=True)) * inverse
    return dx, None if scale is None else unbroadcast(dy * normal, scale.shape)


def by_channel(x: Array) -> tuple[Axes, Shape]:
    """The axes that are not channels, and the shape in which a value per channel broadcasts."""
    return (0, *range(2, x.ndim)), (x.shape[1], *[1] * (x.ndim - 2))


@operator(
    [
        "X",
        "Scale",
        Slot("Bias", grad_needs="shape"),
        Slot("Mean", optional=True, differentiable=False),
        Slot("Variance", optional=True, differentiable=False),
    ],
    [
        "Out",
        Slot("MeanOut", optional=True, differentiable=False),
        Slot("VarianceOut", optional=True, differentiable=False),
    ],
    samples=[
        Sample((4, 3, 2, 5), (3,), (3,), (3,), uniform((3,), 0.5, 2)),
        Sample((1, 3, 2, 5), (3,), (3,), (3,), uniform((3,), 0.5, 2), is_test=True),
        Sample((6, 4), (4,), (4,)),
    ],
)
def batch_norm(
    x: Array,
    scale: Array,
    bias: Array,
    stored_mean: Array,
    stored_variance: Array,
    *,
    is_test: bool = False,
    epsilon: NonNegative = 1e-5,
    momentum: Annotated[float, Meta(ge=0, le=1)] = 0.9,
) -> tuple[Array, Array, Array]:
    """Out = (X - mean) / √(variance + epsilon) · Scale + Bias, for each index of axis 1.

    The statistics are the batch's, or with `is_test` the stored Mean and Variance, if given.
    MeanOut = momentum · Mean + (1 - momentum) · the mean used, and VarianceOut likewise; the
    batch's variance divides by n.
    """
    axes, column = by_channel(x)
    stored = stored_mean, stored_variance
    mean, variance = stored if is_test and stored_mean is not None else _moments(x, axes)
    gain = scale.reshape(column) * (variance.reshape(column) + epsilon) ** -0.5
    y = x - mean.reshape(column)
    y *= gain
    y += bias.reshape(column)
    mean_out, variance_out = (
        new.ravel() if old is None else old + (1 - momentum) * (new.ravel() - old)
        for old, new in zip(stored, (mean, variance))
    )
    return y, mean_out, variance_out


@batch_norm.shape
def batch_norm_shape(
    x: Spec, scale: Spec, bias: Spec, mean: Spec | None, variance: Spec | None
) -> tuple[Spec, Spec, Spec]:
    require(x.ndim >= 2 and x.size, f"X needs values, with channels on axis 1, but has shape {x}")
    require((mean is None) == (variance is None), "Mean and Variance come together")
    _require_shapes(x.shape[1:2], x, Scale=scale, Bias=bias, Mean=mean, Variance=variance)
    return x, x.with_shape(x.shape[1]), x.with_shape(x.shape[1])


@batch_norm.backward
def batch_norm_grad(
    x: Array,
    scale: Array,
    bias: Spec,
    stored_mean: Array,
    stored_variance: Array,
    dy: Array,
    *,
    is_test: bool,
    epsilon: float,
) -> tuple[Array, Array, Array, None, None]:
    axes, column = by_channel(x)
    frozen = is_test and stored_mean is not None
    mean, variance = (stored_mean, stored_variance) if frozen else _moments(x, axes)
    inverse = (variance.reshape(column) + epsilon) ** -0.5
    normal = (x - mean.reshape(column)) * inverse
    dx = (dy if frozen else _through_moments(dy, normal, axes)) * (scale.reshape(column) * inverse)
    return dx, sum_over(dy * normal, axes), sum_over(dy, axes), None, None
