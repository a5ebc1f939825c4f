"""The safetensors format, with the float types that NumPy lacks widened to ones that it has."""

from collections.abc import Callable, Mapping
from importlib import import_module
from importlib.util import find_spec

import numpy as np

from ...kernels.arrays import Array
from ...kernels.errors import InputError, require

SUFFIX = ".safetensors"
RESERVED_NAME = "__metadata__"
_NATIVE = {
    "BOOL": "?",
    "C64": "<c8",
    **{f"F{bits}": f"<f{bits // 8}" for bits in (16, 32, 64)},
    **{f"{kind}{bits}": f"<{kind.lower()}{bits // 8}" for kind in "IU" for bits in (8, 16, 32, 64)},
}


def _bfloat16(data: bytes) -> Array:
    """The upper half of a float32."""
    return (np.frombuffer(data, "<u2").astype(np.uint32) << 16).view(np.float32)


def _float8_e5m2(data: bytes) -> Array:
    """The upper half of a float16."""
    return (np.frombuffer(data, np.uint8).astype(np.uint16) << 8).view(np.float16)


def _float8_e4m3(data: bytes) -> Array:
    """A float16 whose exponent has one bit less, and a bias less by 8. All ones is NaN."""
    bits = np.frombuffer(data, np.uint8).astype(np.uint16)
    values = ((bits & 0x80) << 8 | (bits & 0x7F) << 7).view(np.float16) * 2**8
    return np.where(bits & 0x7F == 0x7F, np.nan, values)


_WIDENED: dict[str, Callable[[bytes], Array]] = {
    "BF16": _bfloat16,
    "F8_E5M2": _float8_e5m2,
    "F8_E4M3": _float8_e4m3,
}


def require_package() -> None:
    require(find_spec("safetensors"), "this format needs a package: pip install safetensors")


def decode(content: bytes) -> dict[str, Array]:
    require_package()
    safetensors = import_module("safetensors")

    try:
        entries = safetensors.deserialize(content)
    except safetensors.SafetensorError as error:
        raise InputError(f"cannot be read as safetensors ({error})") from None
    tensors = {}
    for name, entry in sorted(entries, key=lambda pair: pair[0]):
        kind, data = entry["dtype"], entry["data"]
        require(kind in _NATIVE or kind in _WIDENED, f"{name!r}: the type {kind} is not supported")
        values = np.frombuffer(data, _NATIVE[kind]) if kind in _NATIVE else _WIDENED[kind](data)
        tensors[name] = values.reshape(entry["shape"])
    return tensors


def encode(tensors: Mapping[str, Array]) -> bytes:
    from safetensors.numpy import save

    # It would take the bytes of a transposed array as they lie.
    return save({name: np.asarray(tensor, order="C") for name, tensor in tensors.items()})
