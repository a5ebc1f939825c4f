"""The values that follow from a net's constants alone."""

from collections.abc import Iterator

import numpy as np

from ....kernels.arrays import Array
from ..op import Op, as_declared
from .flow import Flow

_ELEMENTWISE = {"where", "compare", "to_integer", "integer_binary", "cast_like", "expand", "scale"}
_ELEMENTWISE |= {f"elementwise_{name}" for name in ("add", "sub", "mul", "div")}
_DETERMINISTIC = {*_ELEMENTWISE, "reshape", "slice", "transpose", "sqrt", "elementwise_pow"}
_MOST_OPS = 32
_BAND_VALUES = 1 << 16


def is_constant(flow: Flow, name: str) -> bool:
    pending = [name]
    for _ in range(_MOST_OPS):
        if not (pending := [name for name in pending if name not in flow.constants]):
            return True
        op = flow.writer.get(pending.pop())
        if op is None or flow.kind(op) not in _DETERMINISTIC:
            break
        pending += op.values_read
    return False


def number(flow: Flow, name: str) -> float | None:
    """The value of a constant that has just one."""
    is_known = flow.specs[name].size == 1 and is_constant(flow, name)
    return float(_rows(flow, name, slice(None)).item()) if is_known else None


def bands(flow: Flow, name: str) -> Iterator[tuple[range, Array]]:
    """A constant's matrices, some rows at a time: a mask for a long sequence is never whole."""
    spec = flow.specs[name]
    rows = range(spec.shape[-2])
    height = max(_BAND_VALUES * len(rows) // spec.size, 1)
    for first in rows[::height]:
        band = slice(first, first + height)
        yield rows[band], _rows(flow, name, band)


def _rows(flow: Flow, name: str, band: slice) -> Array:
    spec = flow.specs[name]
    if spec.ndim < 2 or spec.shape[-2] == 1:
        band = slice(None)
    key = (..., band, slice(None)) if spec.ndim >= 2 else ...
    if name in flow.constants:
        return flow.constants[name].draw(name, spec, 0)[key]
    op = flow.writer[name]
    shape = np.broadcast_to(0, spec.shape)[key].shape
    if op.type == "reshape" and flow.specs[op.reads[0]].shape[-2:] == spec.shape[-2:]:
        return _rows(flow, op.reads[0], band).reshape(shape)
    if op.type in _ELEMENTWISE:
        return _computed(flow, op, band, np.empty(shape, spec.dtype))
    return _computed(flow, op, slice(None), np.empty(spec.shape, spec.dtype))[key]


@np.errstate(all="ignore")
def _computed(flow: Flow, op: Op, band: slice, out: Array) -> Array:
    arguments = [
        as_declared(
            slot,
            [
                _rows(flow, name, band) if slot.reads == "value" else flow.specs[name]
                for name in op.input_slots[slot.name]
            ],
        )
        for slot in op.operator.inputs
    ]
    result = op.operator.plain(arguments, {**op.attrs, "xp": np, "out": out})
    return out if result is None else np.asarray(result)
