"""The parametric rectifier."""

from typing import Literal

from .. import Array, ArrayModule, Sample, Spec, operator, require, tied
from ..spec import Shape
from .broadcasting import unbroadcast


def _aligned(alpha: Array, x: Array, mode: str) -> Shape:
    """The shape in which Alpha broadcasts against X."""
    if mode == "channel":
        return (x.shape[1], *[1] * (x.ndim - 2))
    return () if mode == "all" else tuple(alpha.shape)


@operator(
    ["X", "Alpha"],
    samples=[
        Sample((4, 5), [0.25]),
        Sample((4, 5), [-0.3]),
        Sample((1, 5), [0.0]),
        Sample(tied((4, 5)), [-0.3]),
        Sample((5, 3), [0.25, -0.3, 0.0], mode="channel"),
        Sample((2, 3, 4, 5), [-1.5, 0.0, 0.25], mode="channel"),
        Sample((4, 2, 3), [[0.25, -0.3, 0.0], [0.0, 1.5, -2.0]], mode="element"),
    ],
)
def prelu(
    x: Array, alpha: Array, *, mode: Literal["all", "channel", "element"] = "all", xp: ArrayModule
) -> Array:
    """Out = X where X > 0, else Alpha · X.

    Alpha has one value (all), one for each index of axis 1 (channel), or X's shape less its
    first axis (element).
    """
    return xp.where(x > 0, x, alpha.reshape(_aligned(alpha, x, mode)) * x)


@prelu.shape
def prelu_shape(x: Spec, alpha: Spec, *, mode: str) -> Spec:
    require(mode == "all" or x.ndim >= 2, f"mode {mode!r} needs X with two axes or more, not {x}")
    expected = {"all": (1,), "channel": x.shape[1:2], "element": x.shape[1:]}[mode]
    require(
        alpha.shape == expected or (mode == "all" and alpha.size == 1),
        f"in mode {mode!r}, Alpha must have shape {list(expected)} to fit X {x}, not {alpha}",
    )
    return x


@prelu.backward
def prelu_grad(
    x: Array, alpha: Array, dy: Array, *, mode: str, xp: ArrayModule, wanted: tuple[bool, bool]
) -> tuple[Array, Array]:
    positive = x > 0  # of the input: a negative alpha makes the output positive too
    aligned = _aligned(alpha, x, mode)
    dx = dalpha = None
    if wanted[0]:
        dx = xp.where(positive, dy, alpha.reshape(aligned) * dy)
    if wanted[1]:
        dalpha = unbroadcast(xp.where(positive, 0, x * dy), aligned).reshape(alpha.shape)
    return dx, dalpha
