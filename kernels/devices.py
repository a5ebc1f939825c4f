"""Where tensors live and kernels run."""

import functools
import os
import re
import tempfile
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from .arrays import Array, ArrayModule, module_of
from .errors import InputError, require

_INSTALL = "install CuPy with pip install '.[cuda12]' or '.[cuda13]' in the project's folder"
_KERNEL_BYTES = 1 << 20  # room for the compiled kernels of a net
_TF32 = (
    "TF32 is on (CUPY_TF32), so float32 matrix products keep only about three digits; "
    "unset it before you judge accuracy"
)


@dataclass(frozen=True)
class Device:
    kind: str
    index: int
    xp: ArrayModule

    def use(self) -> None:
        """Make this the GPU that gets new arrays and kernels."""
        if self.kind == "gpu":
            self.xp.cuda.Device(self.index).use()

    def current(self) -> AbstractContextManager[object]:
        """`use`, for the length of a `with` block. CuPy works there, and not where an array is."""
        return self.xp.cuda.Device(self.index) if self.kind == "gpu" else nullcontext()

    def synchronize(self) -> None:
        """Wait for queued kernels, as a timing must."""
        if self.kind == "gpu":
            self.xp.cuda.Device(self.index).synchronize()

    @property
    def tf32(self) -> bool:
        """Whether CuPy lets cuBLAS round the factors of a float32 product to 10 bits."""
        asked = self.kind == "gpu" and int(os.getenv("CUPY_TF32", "0")) > 0
        return asked and int(self.xp.cuda.Device(self.index).compute_capability) >= 80

    @property
    def notes(self) -> list[str]:
        """What a user should know before trusting this device's numbers."""
        return [_TF32] if self.tf32 else []

    def __str__(self) -> str:
        return "cpu" if self.kind == "cpu" else f"gpu:{self.index}"


CPU = Device("cpu", 0, np)


@dataclass(frozen=True)
class Listing:
    device: str
    usable: bool
    detail: str
    """What it is, or why it cannot be used."""


def open_device(name: str) -> Device:
    """The device called `cpu`, `gpu` or `gpu:N`, made current."""
    if name == "cpu":
        return CPU
    match = re.fullmatch(r"gpu(?::(\d{1,9}))?", name)
    if match is None:
        raise InputError(f"unknown device {name!r}; the choices are cpu, gpu and gpu:N")
    gpus, index = _gpus(), int(match[1] or 0)
    require(index < len(gpus), f"no gpu:{index}: the GPUs here are {', '.join(map(str, gpus))}")
    _try_out_once(gpus[index])
    gpus[index].use()
    return gpus[index]


def device_of(arrays: Mapping[str, Array]) -> Device:
    """The one GPU that holds any of these, or else the CPU."""
    holders = {
        Device("gpu", array.device.id, module_of(array)): name
        for name, array in arrays.items()
        if module_of(array) is not np
    }
    places = " and ".join(f"{name!r} is on {device}" for device, name in holders.items())
    require(len(holders) <= 1, f"{places}; move them to one GPU")
    return next(iter(holders), CPU)


def list_devices() -> list[Listing]:
    cpu = Listing("cpu", True, f"{os.cpu_count()} cores, NumPy {np.__version__}")
    try:
        return [cpu, *map(_listing, _gpus())]
    except InputError as error:
        return [cpu, Listing("gpu", False, str(error))]


def _gpus() -> list[Device]:
    try:
        import cupy
    except ImportError as error:
        cause = " ".join(str(error).split())
        raise InputError(f"no GPU: CuPy cannot be imported ({cause}); {_INSTALL}") from None
    except OSError as error:  # it makes its cache's folder as it is imported
        raise InputError(f"CuPy cannot start: {error}; set CUPY_CACHE_DIR") from None
    _bypass_unwritable_cache()
    try:
        count = cupy.cuda.runtime.getDeviceCount()  # is_available() would hide the cause
    except RuntimeError as error:
        raise InputError(f"no GPU: {error}; check the NVIDIA driver with nvidia-smi") from None
    require(count, "no GPU: the driver shows none")
    require(re.fullmatch(r"\d+", os.getenv("CUPY_TF32", "0")), "CUPY_TF32 must be 0 or 1")
    return [Device("gpu", index, cupy) for index in range(count)]


def _bypass_unwritable_cache() -> None:
    """CuPy survives a damaged cache of kernels, but raises when it cannot add to one."""
    folder = os.getenv("CUPY_CACHE_DIR") or Path("~/.cupy/kernel_cache").expanduser()
    try:
        with tempfile.TemporaryFile(dir=folder) as trial:
            trial.write(bytes(_KERNEL_BYTES))
    except OSError:
        os.environ["CUPY_CACHE_IN_MEMORY"] = "1"


def _try_out(device: Device) -> None:
    """CuPy loads NVRTC and cuBLAS at first use, where a failure would be blamed on some op."""
    try:
        device.use()
        matrix = -device.xp.ones((2, 2), np.float32)
        device.xp.matmul(matrix, matrix)
        device.synchronize()
    except Exception as error:  # the driver, the compiler and the loader share no error type
        raise InputError(f"{device} cannot run a kernel: {' '.join(str(error).split())}") from None


_try_out_once = functools.cache(_try_out)


def _listing(device: Device) -> Listing:
    try:
        _try_out(device)
    except InputError as error:
        return Listing(str(device), False, str(error))
    card = device.xp.cuda.Device(device.index)
    name = device.xp.cuda.runtime.getDeviceProperties(device.index)["name"].decode()
    free, total = (count / 2**30 for count in card.mem_info)
    facts = [name, f"sm_{card.compute_capability}", f"{free:.1f} of {total:.1f} GiB free"]
    return Listing(str(device), True, ", ".join([*facts, f"TF32 {'on' if device.tf32 else 'off'}"]))
