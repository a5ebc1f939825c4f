"""The commonest operators, without the type rules that take most of the interpreter's time.

They cover only operands whose result's type is plain. Triton's own operators get the rest.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import triton.language as tl

from .arithmetic import TritonBlock

_ARITHMETIC = {"add": np.add, "sub": np.subtract, "mul": np.multiply}
_COMPARISONS = {"lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal}
_LOGIC = {"and": np.bitwise_and, "or": np.bitwise_or}
_INTEGERS = "int32", "int64"
_tensors: dict[tuple[str, tuple[int, ...] | None], dict[str, Any]] = {}
"""The fields of a tensor of each type and shape."""


def operators(builder: Any) -> Iterator[tuple[str, Callable[..., Any]]]:
    """Methods for `tl.tensor`, by name."""
    for name in *_ARITHMETIC, *_COMPARISONS, *_LOGIC:
        yield f"__{name}__", _method(f"__{name}__", partial(_binary, builder, name))
    for name in _ARITHMETIC:
        yield f"__r{name}__", _method(f"__r{name}__", partial(_reflected, builder, name))


def _method(name: str, shortcut: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    own = getattr(tl.tensor, name)

    def method(tensor: Any, other: Any, **keywords: Any) -> Any:
        result = shortcut(tensor, other)
        return own(tensor, other, **keywords) if result is None else result

    return method


def _binary(builder: Any, name: str, left: Any, right: Any) -> Any:
    """None where there is no shortcut."""
    kinds = _kind(left), _kind(right)
    if kinds == ("fp32", "fp32") and name in _ARITHMETIC:
        handle = builder.arithmetic.applied(name, left.handle, right.handle)
    elif kinds == ("int1", "int1") and name in _LOGIC:
        handle = TritonBlock(_LOGIC[name](left.handle.data, right.handle.data), tl.int1)
    elif kinds[0] == "pointer" and kinds[1] in _INTEGERS and name == "add":
        handle = builder.create_addptr(left.handle, right.handle)
    elif {*kinds} <= {*_INTEGERS, "int"} and name not in _LOGIC:
        a, b = (x if type(x) is int else x.handle.data for x in (left, right))
        if name in _COMPARISONS:
            handle = TritonBlock(_COMPARISONS[name](a, b), tl.int1)
        else:
            handle = TritonBlock(
                _ARITHMETIC[name](a, b), tl.int64 if "int64" in kinds else tl.int32
            )
    else:
        return None
    is_block = any(type(x) is tl.tensor and x.type.is_block() for x in (left, right))
    dtype = left.dtype if kinds[0] == "pointer" else handle.dtype
    tensor = object.__new__(tl.tensor)
    vars(tensor).update(_fields(dtype, handle.data.shape if is_block else None), handle=handle)
    return tensor


def _reflected(builder: Any, name: str, right: Any, left: Any) -> Any:
    return _binary(builder, name, left, right)


def _kind(value: Any) -> str:
    if type(value) is tl.tensor:
        return "pointer" if value.dtype.is_ptr() else str(value.dtype.name)
    return "int" if type(value) is int and abs(value) < 2**31 else ""


def _fields(dtype: Any, shape: tuple[int, ...] | None) -> dict[str, Any]:
    if (dtype.name, shape) not in _tensors:
        kind = tl.block_type(dtype, list(shape)) if shape else dtype
        _tensors[dtype.name, shape] = vars(tl.tensor(None, kind))
    return _tensors[dtype.name, shape]
