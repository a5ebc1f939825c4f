"""Resize, as weighted sums of the neighbours along one axis after another."""

import functools
import operator
from collections.abc import Callable

import numpy as np

from .....kernels.arrays import Array
from .....kernels.errors import require
from ..builder import NetTensor
from ..opsets import BEFORE_OPSET_11
from .registry import axes_of, converts, require_choice

_TIE = 1e-6
"""A place this near to halfway was halfway before it was rounded."""
_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda place: np.ceil(place.astype(float) - 0.5 - _TIE),
    "round_prefer_ceil": lambda place: np.floor(place.astype(float) + 0.5 + _TIE),
    "floor": np.floor,
    "ceil": np.ceil,
}


@converts("Resize")
def resize(
    x: NetTensor,
    roi: NetTensor | None = None,
    scales: NetTensor | None = None,
    sizes: NetTensor | None = None,
    *,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    cubic_coeff_a: float = -0.75,
    axes: list[int] | None = None,
    keep_aspect_ratio_policy: str = "stretch",
    antialias: int = 0,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
) -> NetTensor:
    """`roi` and `extrapolation_value` concern only tf_crop_and_resize."""
    require_choice("mode", mode, ("nearest", "linear", "cubic"))
    require_choice("nearest_mode", nearest_mode, [*_ROUNDINGS, BEFORE_OPSET_11])
    require_choice("keep_aspect_ratio_policy", keep_aspect_ratio_policy, ("stretch",))
    require(not antialias, "antialias is not supported")
    require(x.is_float or mode == "nearest", f"mode {mode!r} on integers is not supported")
    require(x.spec.size, f"cannot resize the empty shape {x.spec}")
    resized = axes_of(x, axes or range(x.ndim))
    old = [x.shape[axis] for axis in resized]

    for axis, size, (count, factor) in zip(resized, old, _targets(old, scales, sizes)):
        # Runtimes work in float32, and its rounding decides which pixel is the nearest.
        scale = np.float32(factor) if mode == "nearest" else np.float64(factor)
        places = _source_places(coordinate_transformation_mode, size, count, scale)
        if np.array_equal(places, np.arange(size)):
            continue
        if mode == "nearest":
            rounding = _ROUNDINGS.get(nearest_mode, np.ceil if scale < 1 else np.floor)
            x = x.take(rounding(places).clip(0, size - 1), axis)
            continue
        taps = np.floor(places) + np.array([0, 1] if mode == "linear" else [-1, 0, 1, 2])[:, None]
        distance = abs(taps - places)
        weights = 1 - distance if mode == "linear" else _cubic(distance, cubic_coeff_a)
        if exclude_outside:
            weights *= (taps >= 0) & (taps < size)
            weights /= weights.sum(0)
        along = count, *[1] * (x.ndim - axis - 1)
        terms = [
            x.take(t.clip(0, size - 1), axis) * w.reshape(along) for t, w in zip(taps, weights)
        ]
        x = functools.reduce(operator.add, terms)
    return x


def _targets(
    old: list[int], scales: NetTensor | None, sizes: NetTensor | None
) -> list[tuple[int, float]]:
    """Each axis's new size and scale. Opset 11 leaves an input out by making it empty."""
    given = [tensor for tensor in (scales, sizes) if tensor and tensor.spec.size]
    require(len(given) == 1, "needs either scales or sizes")
    values = given[0].known().ravel().tolist()
    require(
        len(values) == len(old) and all(0 < value < 2**31 for value in values),
        f"needs a positive scale or size for each of {len(old)} axes, not {values}",
    )
    if given[0] is sizes:
        return [(count, count / size) for size, count in zip(old, values)]
    return [(int(size * np.float32(scale)), scale) for size, scale in zip(old, values)]


def _source_places(transformation: str, size: int, count: int, factor: Array) -> Array:
    """Where on the old axis each new index lies."""
    index = np.arange(count, dtype=factor.dtype)
    centred = (index + 0.5) / factor - 0.5
    places = {
        "half_pixel": centred,
        "half_pixel_symmetric": centred + size / 2 * (1 - count / (size * factor)),
        "pytorch_half_pixel": centred if count > 1 else index,
        "align_corners": index * (size - 1) / max(count - 1, 1),
        "asymmetric": index / factor,
    }
    require_choice("coordinate_transformation_mode", transformation, places)
    return places[transformation]


def _cubic(distance: Array, a: float) -> Array:
    """Keys' kernel."""
    near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
    far = a * (((distance - 5) * distance + 8) * distance - 4)
    return np.where(distance <= 1, near, far)
