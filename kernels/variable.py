"""How a network file or a sample describes a tensor, and the values drawn from that."""

import itertools
import math
import zlib
from collections.abc import Sequence
from typing import Annotated, Any, Literal

import msgspec
import numpy as np

from .arrays import Array, is_floating
from .errors import InputError, require
from .spec import Spec

Int64 = Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]
Size = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]
MAX_AXES = 32
NON_FINITE = ("nan", "inf", "-inf")
_CHUNK = 1 << 16


class Variable(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """A tensor that a net reads: its shape, and its values unless they are fed."""

    shape: Annotated[tuple[Size | None, ...], msgspec.Meta(max_length=MAX_AXES)] | None = None
    value: Any = None
    dtype: Literal["float32", "float64", "int64"] = "float32"
    parameter: bool = False
    range: tuple[float, float] | None = None
    fill: Int64 | float | Literal["nan", "inf", "-inf"] | None = None
    offsets: tuple[Size, ...] | None = None

    @property
    def is_float(self) -> bool:
        return self.dtype != "int64"

    @property
    def can_be_drawn(self) -> bool:
        return self.is_float or self.range is not None

    def validated(self) -> "Variable":
        """This variable with its shape filled in and its literal value as an array."""
        sources = [key for key in ("value", "range", "fill") if getattr(self, key) is not None]
        require(len(sources) <= 1, f"has both {' and '.join(map(repr, sources))}; keep one")
        if self.range is not None:
            low, high = self.range
            require(0 < high - low < math.inf, f"range [{low:g}, {high:g}] must rise, finitely")
            cast(np.array(self.range), np.dtype(self.dtype))
        if self.fill is not None:
            cast(_literal(self.fill), np.dtype(self.dtype))

        shape, value = self.shape, self.value
        if value is not None:
            value = _literal(value)
            cast(value, np.dtype(self.dtype))
            require(
                shape is None or shape == value.shape,
                f"value has shape {list(value.shape)}, but shape says {list(shape or ())}",
            )
            shape = value.shape
        if shape is None:
            raise InputError("needs a 'shape' or a 'value'")
        if self.offsets is not None:
            check_offsets(self.offsets, shape)
        return msgspec.structs.replace(self, shape=shape, value=value)

    def draw(self, name: str, spec: Spec, seed: int) -> Array:
        """Host values that depend on `seed` and `name` alone, not on the device or float type."""
        if self.value is not None:
            return cast(self.value, spec.dtype)
        if self.fill is not None:
            return np.full(spec.shape, _literal(self.fill), spec.dtype)
        rng = np.random.default_rng([seed, name_seed(name)])
        if not self.is_float:
            if self.range is None:
                raise InputError("is an integer tensor with no 'range' to draw from; feed it")
            return rng.integers(int(self.range[0]), int(self.range[1]), spec.shape)

        fan_in = math.prod(spec.shape[1:] if spec.ndim == 4 else spec.shape[:1])
        deviation = max(fan_in, 1) ** -0.5 if self.parameter else 1.0
        values = np.empty(spec.size, spec.dtype)
        for start in range(0, spec.size, _CHUNK):  # so that no float64 copy of it all exists
            part = values[start : start + _CHUNK]
            if self.range is None:
                part[:] = rng.normal(0, deviation, len(part))
            else:
                low, high = np.array(self.range, spec.dtype)
                # Rounding to float32 could reach the excluded end.
                np.minimum(rng.uniform(*self.range, len(part)), np.nextafter(high, low), out=part)
        return values.reshape(spec.shape)


def name_seed(name: str) -> int:
    return zlib.crc32(name.encode(errors="backslashreplace"))


def check_offsets(offsets: Sequence[int], shape: Sequence[int | None]) -> None:
    require(len(shape) > 0, "a scalar has no rows to split into sequences")
    require(len(offsets) > 0 and offsets[0] == 0, "offsets must start at 0")
    for before, after in itertools.pairwise(offsets):
        require(before <= after, f"offsets must never fall, but {after} follows {before}")
    require(
        shape[0] in (None, offsets[-1]),
        f"offsets end at {offsets[-1]}, but there are {shape[0]} rows",
    )


def cast(array: Array, dtype: np.dtype[Any]) -> Array:
    """`array` in native C order as `dtype`. Only rounding to a narrower float may lose anything."""
    is_real = array.dtype.kind in "biu" or is_floating(array.dtype)
    require(is_real, f"holds {array.dtype.name} values, not real numbers")
    with np.errstate(all="ignore"):
        result = np.require(array, dtype, ["C_CONTIGUOUS", "ALIGNED", "ENSUREARRAY"])
    if np.can_cast(array.dtype, dtype):
        return result
    lost = np.isinf(result) & np.isfinite(array) if dtype.kind == "f" else result != array
    if lost.any():
        raise InputError(f"holds {array[lost].flat[0]}, which {dtype.name} cannot represent")
    return result


def _literal(value: Any) -> Array:
    if isinstance(value, np.ndarray):
        return value
    entries = np.array(value, object)
    require(entries.ndim <= MAX_AXES, f"value has more than {MAX_AXES} axes")
    for entry in entries.flat:
        require(not isinstance(entry, list), "value has rows of different lengths")
        if type(entry) not in (int, float) and entry not in NON_FINITE:
            raise InputError(f"value holds {entry!r}, which is not a number")
    whole = all(type(entry) is int and abs(entry) < 2**63 for entry in entries.flat)
    try:
        return entries.astype(np.int64 if whole else np.float64)
    except OverflowError:
        raise InputError("value holds a number too large for any type") from None
