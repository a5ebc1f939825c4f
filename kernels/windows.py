"""The geometry of a window that slides over NCHW images."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from .arrays import Array, ArrayModule
from .attributes import Count, Positive
from .errors import require
from .spec import Shape

Pair = tuple[int, int]
Sizes = tuple[Positive, Positive]
Margins = tuple[Count, Count]


@dataclass(frozen=True)
class Window:
    image: Shape
    size: Shape
    strides: Pair
    paddings: Pair
    dilations: Pair = (1, 1)

    @property
    def positions(self) -> Pair:
        """The output's height and width."""
        parts = zip(self.image, self.size, self.strides, self.paddings, self.dilations)
        height, width = ((n + 2 * p - d * (k - 1) - 1) // s + 1 for n, k, s, p, d in parts)
        return height, width

    @property
    def padded(self) -> Pair:
        (height, width), (top, left) = self.image, self.paddings
        return height + 2 * top, width + 2 * left

    def require_fit(self) -> None:
        require(
            min(*self.positions, *self.size, *self.image) > 0,
            f"a window of {list(self.size)} with dilations {list(self.dilations)} does not fit "
            f"an image of {list(self.image)} with paddings {list(self.paddings)}",
        )

    def canvas(self, like: Array, fill: float, xp: ArrayModule) -> Array:
        """Padded images, as many as `like` has, all of one value."""
        return xp.full((*like.shape[:2], *self.padded), fill, like.dtype)

    def interior(self, padded: Array) -> Array:
        (top, left), (height, width) = self.paddings, self.image
        return padded[:, :, top : top + height, left : left + width]

    def pad(self, x: Array, fill: float, xp: ArrayModule) -> Array:
        if not any(self.paddings):
            return x
        padded = self.canvas(x, fill, xp)
        self.interior(padded)[...] = x
        return padded

    def taps(self, padded: Array) -> Iterator[Array]:
        """For each place in the window, in reading order, a view of what it sees everywhere."""
        parts = zip(self.size, self.strides, self.dilations, self.positions)
        spans = [
            [
                slice(k * dilation, k * dilation + (count - 1) * stride + 1, stride)
                for k in range(size)
            ]
            for size, stride, dilation, count in parts
        ]
        for rows, columns in itertools.product(*spans):
            yield padded[:, :, rows, columns]
