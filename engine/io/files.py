"""Reading and writing users' files, so that failures are named and nothing is lost."""

import os
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np

from ...kernels.arrays import Array, to_host
from ...kernels.errors import InputError, require


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes `path`'s place only once it is whole."""
    try:
        if path.exists() and not path.is_file():  # a device or a pipe must not be replaced
            with path.open("wb") as file:
                yield file
            return
        target = path.resolve()  # through a link, not over it
        partial = target.with_name(f".paddle-netop-{os.getpid()}.partial")
        try:
            with partial.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            if target.exists():
                partial.chmod(target.stat().st_mode)
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"{path}: cannot be written: {error.strerror}") from None


def require_writable(path: Path) -> None:
    """Refuse before the work what would fail after it."""
    require(path.parent.is_dir(), f"{path}: cannot be written: there is no folder {path.parent}")
    require(not path.is_dir(), f"{path}: cannot be written: it is a folder")


def save_tensors(path: Path, tensors: Mapping[str, Array]) -> None:
    """Write an .npz. `np.savez` would take tensors named `file` or `allow_pickle` as options."""
    for name in tensors:
        storable = "\0" not in name and name.encode(errors="replace").decode() == name
        require(storable, f"{path}: an archive cannot hold the name {name!r}")
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, tensor in tensors.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, to_host(tensor), allow_pickle=False)
