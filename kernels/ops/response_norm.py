"""Local response normalisation across channels."""

from .. import Array, Sample, Spec, operator, require
from ..attributes import NonNegative, Positive


def _channel_sums(x: Array, before: int, after: int) -> Array:
    """For each channel c, the sum of the channels from c - before to c + after."""
    total, last = x.copy(), x.shape[1] - 1
    for shift in range(1, min(before, last) + 1):
        total[:, shift:] += x[:, :-shift]
    for shift in range(1, min(after, last) + 1):
        total[:, :-shift] += x[:, shift:]
    return total


@operator(
    samples=[
        Sample((2, 6, 3, 4), size=3, scale=0.5, pow=0.75),
        Sample((1, 5, 2, 3), size=4, scale=1.5, pow=0.6),
        Sample((2, 3, 4, 5), size=8, scale=0.3, pow=1.0),
        Sample((3, 7, 2, 2)),
        Sample((3, 4), size=1, scale=2.0, pow=0.5),
    ]
)
def cross_map_normal(
    x: Array, *, size: Positive = 5, scale: NonNegative = 1e-4, pow: float = 0.75
) -> Array:
    """Out[c] = X[c] · (1 + scale · Σ X[k]²)^-pow, along axis 1.

    k runs from c - (size - 1) // 2 to c + size // 2, within the channels. `scale` is not divided
    by `size`.
    """
    return x * (1 + scale * _channel_sums(x * x, (size - 1) // 2, size // 2)) ** -pow


@cross_map_normal.shape
def cross_map_normal_shape(x: Spec) -> Spec:
    require(x.ndim >= 2, f"X needs its channels on axis 1, but has shape {x}")
    return x


@cross_map_normal.backward
def cross_map_normal_grad(x: Array, dy: Array, *, size: int, scale: float, pow: float) -> Array:
    before, after = (size - 1) // 2, size // 2
    base = 1 + scale * _channel_sums(x * x, before, after)
    direct = dy * base**-pow
    # The channels whose windows hold c mirror c's own window, which matters when size is even.
    return direct - 2 * scale * pow * x * _channel_sums(direct * x / base, after, before)
