"""Compiles CUDA source as host C++, and launches it as CuPy would."""

import ctypes
import itertools
import re
import subprocess
from pathlib import Path

import numpy as np

HERE = Path(__file__).parent
MARGIN = 1024
"""Elements of poison on each side of an array: a stray write shows there, a stray read spreads."""

_FLAGS = "-std=c++17 -shared -fPIC -pipe -U_FORTIFY_SOURCE -Werror=div-by-zero -Werror=overflow"


class KernelFault(AssertionError):
    """On a GPU, this launch would have had undefined results."""


def poisoned(shape, dtype):
    """What uninitialised memory holds here: NaN, or an integer that is no index."""
    dtype = np.dtype(dtype)
    filler = np.iinfo(dtype).max if dtype.kind in "iu" else np.nan
    return np.full(shape, filler, dtype)


class Harness:
    def __init__(self, folder):
        self.folder = folder
        self.libraries = {}
        """By source, everything that has been launched."""
        scheduler = self._build((HERE / "harness.cpp").read_text(), "-O2", mode=ctypes.RTLD_GLOBAL)
        self._launch = scheduler.launch
        self._launch.restype = ctypes.c_bool

    def _build(self, source, *flags, mode=ctypes.RTLD_LOCAL):
        path = self.folder / f"{len(list(self.folder.iterdir()))}.so"
        command = ["g++", *_FLAGS.split(), *flags, "-x", "c++", "-", "-o", path]
        done = subprocess.run(command, input=source, text=True, capture_output=True)
        assert done.returncode == 0, done.stderr
        return ctypes.CDLL(str(path), mode)

    def library(self, source):
        if source not in self.libraries:
            names = re.findall(r"^(?:KERNEL|.*__global__ void) (\w+)\(", source, re.MULTILINE)
            exports = "".join(f"\nEXPORT({name})" for name in names)
            flags = "-include", HERE / "harness.h", "-fno-gnu-unique", "-nostdlib", "-lm"
            self.libraries[source] = self._build(source + exports, "-Wl,--no-as-needed", *flags)
        return self.libraries[source]

    def launch(self, source, name, grid, block, arguments):
        """Run the threads in both orders, which must agree. Arrays are NumPy's."""
        columns, rows = (*grid, 1)[:2]
        (threads,) = block
        if not (0 < columns < 2**31 and 0 < rows < 2**16 and threads in range(32, 1025, 32)):
            raise KernelFault(f"{name}: cannot launch {grid} blocks of {block}")
        library = self.library(source)
        describe = library[f"{name}_parameters"]
        describe.restype = ctypes.c_char_p
        parameters = re.findall("..", describe().decode())
        _check_arguments(name, parameters, arguments)

        outcomes = []
        for backwards in (False, True):
            copies = [_with_margins(a) if isinstance(a, np.ndarray) else a for a in arguments]
            cells = [_cell(copy) for copy in copies]
            pointers = (ctypes.c_void_p * len(cells))(*(cell.ctypes.data for cell in cells))
            thread = library[f"{name}_thread"]
            if not self._launch(thread, pointers, columns, rows, threads, backwards):
                raise KernelFault(f"{name}: threads diverge at a barrier or a shuffle")
            outcomes.append(copies)
        for argument, first, second in zip(arguments, *outcomes):
            if isinstance(argument, np.ndarray):
                if not np.array_equal(first, second, equal_nan=True):
                    raise KernelFault(f"{name}: the result depends on the order of the threads")
                inside = first[MARGIN:-MARGIN].reshape(argument.shape)
                if first.tobytes() != _with_margins(inside).tobytes():
                    raise KernelFault(f"{name}: writes outside an array")
                if argument.flags.writeable:
                    argument[...] = inside


def _check_arguments(name, parameters, arguments):
    if len(parameters) != len(arguments):
        raise KernelFault(f"{name}: takes {len(parameters)} arguments, not {len(arguments)}")
    for position, ((access, code), argument) in enumerate(zip(parameters, arguments)):
        if isinstance(argument, np.ndarray):
            fits = access != "=" and argument.dtype == code and argument.flags.c_contiguous
        elif argument is None:
            fits = access != "="
        else:
            fits = access == "=" and _cell(argument).dtype == code
        if not fits:
            raise KernelFault(f"{name}: argument {position} does not fit its C type")
    arrays = [(p[0], a) for p, a in zip(parameters, arguments) if isinstance(a, np.ndarray)]
    for (access, a), (_, b) in itertools.permutations(arrays, 2):
        if access == "w" and np.may_share_memory(a, b):
            raise KernelFault(f"{name}: a __restrict__ output overlaps another argument")


def _with_margins(array):
    copy = poisoned(array.size + 2 * MARGIN, array.dtype)
    copy[MARGIN:-MARGIN] = array.reshape(-1)
    return copy


def _cell(argument):
    """The bytes that CuPy passes: an address, a null pointer, an int64 or a float64."""
    if isinstance(argument, np.ndarray):
        return np.array(argument[MARGIN:].ctypes.data, np.uintp)
    return np.array(0 if argument is None else argument)
