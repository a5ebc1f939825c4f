"""Sine, cosine and arctangent."""

from .. import Array, ArrayModule, Sample, operator, uniform

_SAMPLES = [Sample((3, 4)), Sample(uniform((2, 5), -9, 9))]


@operator(samples=_SAMPLES)
def sin(x: Array, *, xp: ArrayModule) -> Array:
    """Out = sin(X)."""
    return xp.sin(x)


@sin.backward
def sin_grad(x: Array, dy: Array, *, xp: ArrayModule) -> Array:
    return dy * xp.cos(x)


@operator(samples=_SAMPLES)
def cos(x: Array, *, xp: ArrayModule) -> Array:
    """Out = cos(X)."""
    return xp.cos(x)


@cos.backward
def cos_grad(x: Array, dy: Array, *, xp: ArrayModule) -> Array:
    return -dy * xp.sin(x)


@operator(samples=_SAMPLES)
def atan(x: Array, *, xp: ArrayModule) -> Array:
    """Out = the angle whose tangent is X."""
    return xp.arctan(x)


@atan.backward
def atan_grad(x: Array, dy: Array) -> Array:
    return dy / (1 + x * x)
