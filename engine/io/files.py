"""Writing users' files, so that failures are named and nothing is lost."""

import errno
import os
import stat
import zipfile
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, BinaryIO

import numpy as np

from ...kernels.arrays import Array, to_host
from ...kernels.errors import InputError, located, require
from . import safetensors_file

_MAX_NAME_BYTES = 0xFFFF - len(".npy")  # of a member of a zip file


def save_tensors(path: Path, tensors: Mapping[str, Array]) -> None:
    """Write .safetensors, or .npy for one tensor, if the suffix says so, and otherwise .npz."""
    require_storable(path, tensors)
    with replacing(path) as file:
        if path.suffix.lower() == safetensors_file.SUFFIX:
            file.write(safetensors_file.encode({k: to_host(v) for k, v in tensors.items()}))
        elif _is_one_array(path, tensors):
            _write_array(file, *tensors.values())
        else:  # np.savez would take tensors named `file` or `allow_pickle` as options
            with zipfile.ZipFile(file, "w") as archive:
                for name, tensor in tensors.items():
                    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                        _write_array(member, tensor)


def require_storable(path: Path, names: Collection[str]) -> None:
    """Refuse tensors that the suffix's format cannot hold. The names tell, before any work."""
    with located(path):
        if _is_one_array(path, names):
            return
        reserved = None
        if path.suffix.lower() == safetensors_file.SUFFIX:
            safetensors_file.require_package()
            reserved = safetensors_file.RESERVED_NAME
        for name in names:
            text = name.encode(errors="replace")
            fits = text.decode() == name and b"\0" not in text and len(text) <= _MAX_NAME_BYTES
            require(fits and name != reserved, f"an archive cannot hold the name {name!r}")


def suffix_notes(path: Path, names: Collection[str]) -> list[str]:
    """What to tell a user whose suffix cannot be honoured. Version 0.1.0 took it, so it works."""
    if path.suffix.lower() == ".onnx":
        return [f"{path} will be an .npz archive, since only a trained ONNX model is saved as one"]
    if path.suffix.lower() == ".pdparams":
        return [f"{path} will be an .npz archive, which Paddle reads through numpy.load"]
    if path.suffix.lower() != ".npy" or len(names) == 1:
        return []
    return [f"{path} will be an .npz archive, since an .npy holds one tensor and not {len(names)}"]


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes `path`'s place only once it is whole."""
    with _writing(path):
        if _is_stream(path):
            with path.open("wb") as file:
                yield file
            return
        target = Path(os.path.realpath(path))  # through a link, not over it
        with _partial(target, replaces=True) as file:
            yield file


def require_writable(path: Path) -> None:
    """Refuse before the work what would fail after it, by trying all but the last step."""
    with _writing(path):
        with located(f"{path}: cannot be written"):
            require(path.parent.is_dir(), f"there is no folder {path.parent}")
            require(not path.is_dir(), "it is a folder")
        if not _is_stream(path):
            _try_beside(Path(os.path.realpath(path)))
        elif not os.access(path, os.W_OK):  # opening a pipe would wait for its reader
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))


def is_same_file(a: Path, b: Path) -> bool:
    """Under whichever names and links. A device or a pipe is not replaced, so it never is."""
    return os.path.isfile(a) and os.path.isfile(b) and a.samefile(b)  # noqa: PTH113  (never raises)


def require_apart(output: Path, flag: str, inputs: Iterable[Path], kind: str) -> None:
    for path in inputs:
        problem = f"{flag} {output} would replace {kind}; name another file"
        require(not is_same_file(output, path), problem)


def require_writable_folder(folder: Path) -> None:
    """The folder need not exist yet, and is not made."""
    with _writing(folder):
        nearest = next(p for p in (folder, *folder.parents) if p.exists() or p.is_symlink())
        _try_beside(nearest / _partial_name())


def _is_one_array(path: Path, names: Collection[str]) -> bool:
    return path.suffix.lower() == ".npy" and len(names) == 1


def _write_array(file: IO[bytes], tensor: Array) -> None:
    np.lib.format.write_array(file, to_host(tensor), allow_pickle=False)


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"{path}: cannot be written: {error.strerror or error}") from None


def _is_stream(path: Path) -> bool:
    """A device or a pipe is written to, and never replaced."""
    return path.exists() and not path.is_file()


@contextmanager
def _partial(target: Path, *, replaces: bool) -> Iterator[BinaryIO]:
    """A new file beside `target` and with its mode. It is removed unless it takes that place."""
    mode, partial = _writable_mode(target), target.with_name(_partial_name())
    try:
        with partial.open("xb") as file:
            if mode is not None:
                partial.chmod(mode)
            yield file
            file.flush()
            os.fsync(file.fileno())
        if replaces:
            partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def _partial_name() -> str:
    return f".paddle-netop-{os.urandom(6).hex()}.partial"


def _writable_mode(target: Path) -> int | None:
    """A rename asks only the folder for leave, so the file's own protection is honoured here."""
    try:
        mode = stat.S_IMODE(target.stat().st_mode)
    except FileNotFoundError:
        return None
    if not (mode & 0o222 and os.access(target, os.W_OK)):  # `access` lets root write anything
        raise PermissionError(errno.EACCES, "it is read-only")
    return mode


def _try_beside(target: Path) -> None:
    with _partial(target, replaces=False) as file:
        file.write(b"\0")  # a full disk still takes an empty file
