"""The pickles that `paddle.save` writes of a state dict, read with no code run from them."""

import collections
import pickle
from typing import IO, Any

import numpy as np

from ...kernels.arrays import Array
from ...kernels.errors import InputError, require

SUFFIX = ".pdparams"
_NAMES, _PARTS = "StructuredToParameterName@@", "UnpackBigParamInfor@@"


class _Type:
    """Stands in for a dtype. NumPy's own would take any flags, and so read bytes as objects."""

    def __init__(self, code: str, *_options: object) -> None:
        self.dtype = np.dtype(code)
        require(self.dtype.kind in "biuf", f"holds {self.dtype} values, not real numbers")

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class _ArrayStandIn:
    """Stands in for an array."""

    array: Array = None

    def __init__(self, *_blank: object) -> None:
        pass

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _, shape, kind, is_fortran, data = state
        self.array = np.frombuffer(data, kind.dtype).reshape(
            shape, order="F" if is_fortran else "C"
        )


def _latin1(text: str, _encoding: str) -> bytes:
    """How protocol 2 spells bytes."""
    return text.encode("latin1")


class _StateUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        stand_ins = {
            "numpy.dtype": _Type,
            "numpy.ndarray": None,
            "numpy.core.multiarray._reconstruct": _ArrayStandIn,
            "numpy._core.multiarray._reconstruct": _ArrayStandIn,
            "collections.OrderedDict": collections.OrderedDict,
            "builtins.tuple": tuple,
            "__builtin__.tuple": tuple,
            "_codecs.encode": _latin1,
        }
        found = f"{module}.{name}"
        require(found in stand_ins, f"holds more than tensors: {found!r} is code, and is never run")
        return stand_ins[found]


def decode(file: IO[bytes]) -> tuple[dict[str, Array], dict[str, str]]:
    """The tensors by their keys, and the name that each has in a saved model."""
    try:
        entries = _StateUnpickler(file).load()
        require(isinstance(entries, dict), "holds no state dict")
        names, parts = dict(entries.pop(_NAMES, {})), entries.pop(_PARTS, {})
        tensors = {}
        for key, entry in entries.items():
            if isinstance(entry, tuple):  # a tensor outside a plain state dict
                names[key], entry = entry
            require(
                isinstance(entry, _ArrayStandIn), f"{key!r} is no tensor; save just the state dict"
            )
            tensors[str(key)] = _widened(entry.array)
        for key, cut in parts.items():
            whole = np.concatenate([tensors.pop(part) for part in cut["slices"]])
            tensors[key] = whole.reshape(cut["OriginShape"])
        return tensors, {str(key): str(name) for key, name in names.items()}
    except InputError:
        raise
    except Exception as error:  # a damaged pickle can raise anything
        raise InputError(f"not a file of paddle.save, or a truncated one ({error})") from None


def _widened(array: Array) -> Array:
    """Paddle has no uint16, and saves bfloat16 as that."""
    return (array.astype(np.uint32) << 16).view(np.float32) if array.dtype == np.uint16 else array
