"""Where tensors live and kernels run."""

import re
from dataclasses import dataclass

import numpy as np

from .arrays import ArrayModule
from .errors import InputError, require

_INSTALL = "install CuPy with pip install '.[cuda12]' or '.[cuda13]' in the project's folder"


@dataclass(frozen=True)
class Device:
    kind: str
    index: int
    xp: ArrayModule

    def synchronize(self) -> None:
        """Wait for queued kernels, as a timing must."""
        if self.kind == "gpu":
            self.xp.cuda.Device(self.index).synchronize()

    def __str__(self) -> str:
        return "cpu" if self.kind == "cpu" else f"gpu:{self.index}"


CPU = Device("cpu", 0, np)


def open_device(name: str) -> Device:
    """The device called `cpu`, `gpu` or `gpu:N`, made current."""
    if name == "cpu":
        return CPU
    match = re.fullmatch(r"gpu(?::(\d+))?", name)
    if match is None:
        raise InputError(f"unknown device {name!r}; the choices are cpu, gpu and gpu:N")
    try:
        import cupy
    except ImportError as error:
        raise InputError(f"no GPU: CuPy cannot be imported ({error}); {_INSTALL}") from None
    try:
        count = cupy.cuda.runtime.getDeviceCount()  # is_available() would hide the cause
    except Exception as error:
        raise InputError(f"no GPU: {error}; install or update the NVIDIA driver") from None
    index = int(match[1] or 0)
    require(index < count, f"no gpu:{index}: this machine has {count} GPUs")
    cupy.cuda.Device(index).use()
    return Device("gpu", index, cupy)
