"""Activations, and the other functions of one float."""

import functools
import math

import numpy as np

from ..builder import NetTensor
from ..exporters.dynamo import SourceOp
from .arithmetic import at_least, at_most, maximum
from .registry import CONVERTERS, converts, number, require_choice


def _same(kind: str, x: NetTensor) -> NetTensor:
    return x.op(kind)


for _kind in ("Atan", "Cos", "Erf", "Exp", "Log", "Sigmoid", "Sin", "Softplus", "Sqrt", "Tanh"):
    CONVERTERS[_kind] = functools.partial(_same, _kind.lower())


@converts("Gelu")
def gelu(x: NetTensor, *, approximate: str = "none") -> NetTensor:
    require_choice("approximate", approximate, ("none", "tanh"))
    return x.op("gelu", approximate=approximate == "tanh")


@converts("LeakyRelu")
def leaky_relu(x: NetTensor, *, alpha: float = 0.01) -> NetTensor:
    return x.op("prelu", x.like(np.array([alpha])))


@converts("PRelu")
def prelu(x: NetTensor, slope: NetTensor) -> NetTensor:
    return _positive(x).op("where", x, x * slope)


@converts("Elu")
def elu(x: NetTensor, *, alpha: float = 1.0) -> NetTensor:
    positive = _positive(x)
    # The branch that is not taken must not overflow, or its gradient would be 0 · inf.
    below = (positive.op("where", x.like(0), x).op("exp") - 1) * alpha
    return positive.op("where", x, below)


@converts("Selu")
def selu(
    x: NetTensor, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323
) -> NetTensor:
    return elu(x, alpha=alpha) * gamma


@converts("Identity")
def identity(x: NetTensor, *, call: SourceOp) -> NetTensor:
    return x.detach() if call.operator == "detach.default" else x


@converts("HardSigmoid")
def hard_sigmoid(x: NetTensor, *, alpha: float = 0.2, beta: float = 0.5) -> NetTensor:
    return (x * alpha + beta).op("hardtanh", min=0.0, max=1.0)


@converts("Clip")
def clip(
    x: NetTensor, low: NetTensor | None = None, high: NetTensor | None = None, *, call: SourceOp
) -> NetTensor:
    if x.is_float and all(bound.is_stated for bound in (low, high) if bound):
        least, most = number(low) if low else -math.inf, number(high) if high else math.inf
        if least < most:
            bounds = {"min": least, "max": most}
            # These two pass no gradient at a bound. Where no call is recorded, 0 and 6 are ReLU6.
            is_relu = call.operator.startswith(("relu6", "hardtanh"))
            is_relu |= not call.operator and (least, most) == (0, 6)
            kind = "hardtanh" if is_relu else "clip"
            return x.op(kind, **{key: v for key, v in bounds.items() if math.isfinite(v)})
    x = at_least(x, low) if low else x
    return at_most(x, high) if high else x


@converts("Softmax")
def softmax(x: NetTensor, *, axis: int | None = None, opset: int) -> NetTensor:
    return _along(x, axis, opset, "softmax")


@converts("LogSoftmax")
def log_softmax(x: NetTensor, *, axis: int | None = None, opset: int) -> NetTensor:
    return _along(x, axis, opset, "log_softmax")


def _along(x: NetTensor, axis: int | None, opset: int, rowwise: str) -> NetTensor:
    if opset < 13:  # all axes from `axis` on count as one
        axis = x.spec.axis(1 if axis is None else axis)
        return x.reshape(*x.shape[:axis], math.prod(x.shape[axis:])).op(rowwise).reshape(*x.shape)
    order = list(range(x.ndim))
    axis = x.spec.axis(-1 if axis is None else axis)
    order[axis], order[-1] = order[-1], order[axis]
    return x.transpose(*order).op(rowwise).transpose(*order)


def _positive(x: NetTensor) -> NetTensor:
    return x.like(0).compare("less", x)


CONVERTERS.update(
    Relu=lambda x: x.op("relu") if x.is_float else maximum(x, x.like(0)),
    HardSwish=lambda x: x * hard_sigmoid(x, alpha=1 / 6),
    Swish=lambda x, alpha=1.0: x * (x * alpha).op("sigmoid"),
    Mish=lambda x: x * x.op("softplus").op("tanh"),
    Celu=lambda x, alpha=1.0: elu(x * (1 / alpha)) * alpha,
    ThresholdedRelu=lambda x, alpha=1.0: x.like(alpha).compare("less", x).op("where", x, x.like(0)),
    Tan=lambda x: x.op("sin") / x.op("cos"),
    Floor=lambda x: x.op("round", mode="floor"),
    Ceil=lambda x: x.op("round", mode="ceil"),
    Round=lambda x: x.op("round"),
    Sign=lambda x: _positive(x).cast(x.dtype) - x.compare("less", 0).cast(x.dtype),
    Softsign=lambda x: x / (x.op("abs") + 1),
)
