"""Files of tensors. No code is ever run from one."""

import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import IO

import numpy as np

from ...kernels.arrays import Array
from ...kernels.errors import InputError, located, require
from ..runtime.feed import Fed
from . import pdparams_file, safetensors_file

_ZIP_SIGNATURES = b"PK\3\4", b"PK\5\6"  # the second is an empty archive's


def read_feeds(arguments: Iterable[str]) -> dict[str, Fed]:
    """The tensors in each `FILE` or `NAME=FILE.npy`. A later one takes the place of an earlier."""
    feed: dict[str, Fed] = {}
    for argument in arguments:
        name, path = split_argument(argument)
        with located(path):
            tensors, aliases = _read(path, name)
        for key, array in tensors.items():
            feed.pop(key, None)  # the order tells which of a tied weight's names came last
            feed[key] = Fed(array, str(path), name is not None, aliases.get(key))
    return feed


def read_tensors(path: Path, name: str | None = None) -> dict[str, Array]:
    """An archive's tensors. With `name`, a file's only tensor goes under that."""
    with located(path):
        return _read(path, name)[0]


def split_argument(argument: str) -> tuple[str | None, Path]:
    """Names and paths may both hold `=`, so the split is the one that finds a file."""
    splits = [(argument[:i], argument[i + 1 :]) for i, char in enumerate(argument) if char == "="]
    if not splits or Path(argument).exists():
        return None, Path(argument)
    name, path = next((split for split in splits if Path(split[1]).exists()), splits[0])
    return name, Path(path)


def _read(path: Path, name: str | None) -> tuple[dict[str, Array], dict[str, str]]:
    """The tensors, and any second names of theirs.

    A zip file is an .npz whatever its suffix, as version 0.1.0 saved one under any name.
    """
    suffix, aliases = path.suffix.lower(), dict[str, str]()
    try:
        with path.open("rb") as file:
            is_zip = file.peek().startswith(_ZIP_SIGNATURES)
            if suffix == safetensors_file.SUFFIX and not is_zip:
                tensors = safetensors_file.decode(file.read())
            elif suffix == pdparams_file.SUFFIX and not is_zip:
                tensors, aliases = pdparams_file.decode(file)
            elif is_zip or suffix == ".npz" or (name is None and suffix != ".npy"):
                tensors = _read_archive(file)
                require(
                    name is None or len(tensors) == 1, "an archive names its tensors; drop NAME="
                )
            elif name is None:
                raise InputError(f"say whose values it holds: NAME={path}")
            else:
                tensors = {name: _read_array(file)}
    except OSError as error:
        raise InputError(f"cannot be read: {error.strerror or error}") from None
    is_named = name is not None and len(tensors) == 1
    return {str(name): tensors.popitem()[1]} if is_named else tensors, aliases


def _read_archive(file: IO[bytes]) -> dict[str, Array]:
    tensors = {}
    try:
        with zipfile.ZipFile(file) as archive:
            for member in archive.namelist():
                name = member.removesuffix(".npy")
                with located(repr(name)), archive.open(member) as content:
                    tensors[name] = _read_array(content)
    except InputError:
        raise
    except Exception as error:  # zipfile raises a different type for each kind of damage
        raise InputError(f"not an .npz archive, or a truncated one ({error})") from None
    return tensors


def _read_array(file: IO[bytes]) -> Array:
    try:
        return np.lib.format.read_array(file, allow_pickle=False)
    except Exception as error:  # and so does NumPy's header parser
        if "allow_pickle" in str(error):
            raise InputError("holds pickled objects, which are never loaded") from None
        raise InputError(f"not an .npy array, or a truncated one ({error})") from None
