"""From a Python function to machine code that is called without the GIL."""

import functools
import struct
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
from llvmlite import ir

from ...concurrency import compiling, loading
from .jobs import Job
from .target import BYTES, INDEX, stage
from .tensors import Tensor
from .values import Index, splat

_DATA, _SHAPE, _STRIDES = (object.__basicsize__ + 8 * word for word in (0, 2, 3))
"""Where NumPy's C API has these in an array. Reading them there spares microseconds a call."""
_CODES = {int: "q", float: "d"}


def staged(kernel: Callable[..., None]) -> Callable[..., Job]:
    """Compile `kernel` for each kind of arguments that it is given. A call makes a job to `run`.

    It gets a `Tensor` for an array, an `Index` for an int, a `Vector` for a float, and None and its
    keywords as they are. Its floats have the type of the first array. An array that it writes must
    be dense along its last axis; any other that is neither dense nor broadcast there is copied.
    """

    def prepare(*arguments: Any, **constants: Hashable) -> Job:
        kinds: list[Any] = []
        words, arrays = [], []
        for value in arguments:
            if isinstance(value, np.ndarray):
                step = value.strides[-1] if value.ndim and value.shape[-1] > 1 else value.itemsize
                arrays.append(value if step in (0, value.itemsize) else np.ascontiguousarray(value))
                kinds.append((value.dtype, value.ndim, step == 0 < value.size))
                words.append(id(arrays[-1]))
            else:
                kinds.append(None if value is None else type(value))
                words.append(value or 0)
        engine, address, layout = _compiled(kernel, tuple(kinds), **constants)
        return Job(layout.pack(address, *words), (engine, arrays))

    return prepare


@functools.lru_cache(1024)
def _compiled(kernel: Callable[..., None], kinds: tuple[Any, ...], **constants: Hashable) -> Any:
    dtype = next(kind[0] for kind in kinds if isinstance(kind, tuple))
    with loading:
        compiling(kernel)
        (words,) = stage.begin(dtype, [BYTES])
        kernel(
            *(kind and _argument(kind, words, k) for k, kind in enumerate(kinds, 1)), **constants
        )
        engine = stage.finish(keep=True)
    layout = struct.Struct("q" + "".join(_CODES.get(kind, "q") for kind in kinds))
    return engine, engine.get_function_address("kernel"), layout


def _argument(kind: Any, words: Any, position: int) -> Any:
    if kind is int:
        return Index(_field(words, 8 * position, INDEX))
    if kind is float:
        number = _field(words, 8 * position, ir.DoubleType())
        return splat(stage.builder.fptrunc(number, stage.float))
    (dtype, ndim, is_broadcast), array = kind, _field(words, 8 * position, BYTES)
    shape, strides = (
        [Index(_field(_field(array, offset, BYTES), 8 * axis, INDEX)) for axis in range(ndim)]
        for offset in (_SHAPE, _STRIDES)
    )
    steps = (*strides[:-1], 0 if is_broadcast else dtype.itemsize)[:ndim]
    return Tensor(_field(array, _DATA, BYTES), tuple(shape), steps, dtype.kind == "f")


def _field(address: Any, offset: int, kind: Any) -> Any:
    place = stage.builder.gep(address, [INDEX(offset)])
    return stage.builder.load(stage.builder.bitcast(place, kind.as_pointer()))
