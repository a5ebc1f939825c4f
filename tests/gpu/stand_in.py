"""A strict stand-in for CuPy that computes with NumPy and runs raw kernels in the harness.

It keeps no list of what CuPy offers: each name and each call's arguments are checked against
the installed package as they are used. The rules that signatures do not show are spelt out here.
"""

import ast
import functools
import inspect
import math
import os
import re
from collections import Counter
from types import ModuleType, SimpleNamespace

import cupy as real
import numpy as np
from gpu.harness import poisoned

traffic = Counter()
"""Counts "upload", "download", "wait" (any other synchronisation) and "launch" (raw kernels)."""

card = SimpleNamespace(count=1, current=0, memory=1 << 32, capability="80", harness=None)

_WAITING = {
    *("argwhere", "bincount", "compress", "delete", "extract", "flatnonzero", "histogram"),
    *("nanmax", "nanmin", "nonzero", "percentile", "place", "quantile", "ravel_multi_index"),
    *("sliding_window_view", "unique", "unravel_index"),
}
_NEED_NO_ARRAY = {"arange", "empty", "eye", "full", "identity", "indices", "linspace", "ones"}
_NEED_NO_ARRAY |= {"zeros", "tri", "einsum", "random", "standard_normal", "integers", "uniform"}
_ATOMIC = {"add": "ilILefd", "subtract": "iI", "maximum": "ilILfd", "minimum": "ilILfd"}
_shuffler = np.random.default_rng(0)


@functools.cache
def signature_of(function):
    """Compiled functions have theirs only as the first line of the docstring, in Cython."""
    try:
        return inspect.signature(function)
    except ValueError:
        listed = re.match(r"[\w.]+\((.*)\)", function.__doc__.strip())[1].replace("\\*", "*")
        listed = re.sub(r"\b\w+ (?=\w)", "", re.sub(r"\[.*\]|=\(.*?\)", "", listed))
        stub = ast.parse(f"lambda {listed}: 0", mode="eval")
        return inspect.signature(eval(compile(stub, "<signature>", "eval"), {}))


def _on_host(value):
    """The arguments of a call, as NumPy takes them."""
    if isinstance(value, ndarray):
        if value._card != card.current:  # as between cards without peer access
            raise ValueError("The device where the array resides is not the current device")
        return value._host
    if isinstance(value, np.ndarray):
        raise TypeError("Unsupported type <class 'numpy.ndarray'>")
    if isinstance(value, dict):
        return {key: _on_host(entry) for key, entry in value.items()}
    return type(value)(map(_on_host, value)) if type(value) in (list, tuple) else value


def _on_device(value):
    """A result. Even a reduction to one number stays on the device."""
    if isinstance(value, np.ndarray | np.generic):
        return ndarray(np.asarray(value))
    return type(value)(map(_on_device, value)) if type(value) in (list, tuple) else value


def _compute(function, *args, **kwargs):
    with np.errstate(all="ignore"):  # a GPU raises no floating-point errors
        result = _on_device(function(*_on_host(args), **_on_host(kwargs)))
    return kwargs["out"] if kwargs.get("out") is not None else result


def _checked(name, theirs, ours, *, skip=0):
    def call(*args, **kwargs):
        signature_of(theirs).bind(*[None] * skip, *args, **kwargs)
        given = [*args, *kwargs.values()]
        arrays = given[0] if given and type(given[0]) in (list, tuple) else given[:1]
        if name not in _NEED_NO_ARRAY and not all(isinstance(a, ndarray) for a in arrays):
            raise TypeError(f"cupy.{name} needs an array on the device")
        by_counts = name == "repeat" and isinstance(given[1], ndarray)
        if name in _WAITING or by_counts or (name == "where" and len(given) == 1):
            traffic["wait"] += 1
        result = _compute(ours, *args, **kwargs)
        return _on_device(np.asarray(result)) if type(result) in (bool, int) else result

    return call


class Ufunc:
    def __init__(self, name):
        self.name, self.ours = name, getattr(np, name)

    def __call__(self, *args, **kwargs):
        if extra := kwargs.keys() - {"out", "dtype", "casting"}:
            raise TypeError(f"Wrong arguments {extra}")
        for operand in args:
            if not isinstance(operand, ndarray | np.generic | int | float):
                raise TypeError(f"Unsupported type {type(operand)}")
        return _compute(_UNLIKE_NUMPY.get(self.name, self.ours), *args, **kwargs)

    def at(self, array, key, values):
        """Atomic, so the order of a sum changes from call to call."""
        if self.name not in _ATOMIC:
            raise NotImplementedError(f"`cupy_{self.name}.at` is not supported yet")
        if array.dtype.char not in _ATOMIC[self.name]:
            raise TypeError(f"cupy.{self.name}.at does not support {array.dtype}")
        combine = self.ours
        if self.name in ("maximum", "minimum") and array.dtype.kind == "f":
            combine = getattr(np, f"f{self.name[:3]}")  # fmaxf and fminf, even for doubles
        places = np.arange(array.size).reshape(array.shape)[_key(key)]
        values = np.broadcast_to(asarray(values, array.dtype)._host, places.shape)
        order, flat = _shuffler.permutation(places.size), _on_host(array).flatten()
        with np.errstate(all="ignore"):
            combine.at(flat, places.ravel()[order], values.ravel()[order])
            if combine is not self.ours:
                flat[places] = flat[places].astype(np.float32)
        array._host[...] = flat.reshape(array.shape)


def _matmul(a, b, out=None):
    if a.dtype == b.dtype == np.float32 and int(os.getenv("CUPY_TF32", "0")) > 0:
        a, b = (((m.view(np.int32) + 0x1000) & ~0x1FFF).view(np.float32) for m in (a, b))
    return np.matmul(a, b, out=out)


def _fmod(a, b, **options):
    """Integers go through doubles."""
    dtype = np.result_type(a, b)
    if dtype.kind == "f":
        return np.fmod(a, b, **options)
    return np.where(b == 0, 0, np.fmod(a, b, dtype=np.float64)).astype(dtype)


_UNLIKE_NUMPY = {"matmul": _matmul, "fmod": _fmod}


def _key(key):
    """CuPy uploads a host index, and waits to count a mask. Where it would wrap, NumPy raises."""
    parts = []
    for part in key if isinstance(key, tuple) else (key,):
        if isinstance(part, list | np.ndarray):
            part = asarray(part)
        if isinstance(part, ndarray) and part.dtype == bool:
            traffic["wait"] += 1
        parts.append(_on_host(part))
    return tuple(parts)


def _downloading(convert):
    return lambda self, *args: convert(self.get(), *args)


class ndarray(np.lib.mixins.NDArrayOperatorsMixin):
    __slots__ = ("_card", "_host")
    __hash__ = None

    def __init__(self, host):
        if host.dtype.kind not in "biufc":
            raise ValueError(f"Unsupported dtype {host.dtype}")
        self._host, self._card = host, card.current

    def __array__(self, *args, **kwargs):
        raise TypeError("Implicit conversion to a NumPy array is not allowed")

    def __array_ufunc__(self, ufunc, method, *args, out=(), **kwargs):
        kwargs |= {"out": out[0]} if out else {}
        return getattr(getattr(cupy, ufunc.__name__), method)(*args, **kwargs)

    def __array_function__(self, function, types, args, kwargs):
        if function in (np.shape, np.ndim, np.size, np.result_type):
            return function(*_on_host(args), **kwargs)
        path = [*function.__module__.split(".")[1:], function.__name__]
        return functools.reduce(getattr, path, cupy)(*args, **kwargs)

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        theirs, ours = getattr(real.ndarray, name), getattr(np.ndarray, name)
        if callable(theirs):
            return functools.partial(_checked(name, theirs, ours), self)
        return _on_device(getattr(self._host, name))

    @property
    def device(self):
        return Device(self._card)

    @property
    def flat(self):
        return self.ravel()

    def get(self):
        traffic["download"] += 1
        return self._host.copy()

    def set(self, array):
        if (type(array), array.dtype, array.shape) != (np.ndarray, self.dtype, self.shape):
            raise TypeError("set takes a NumPy array of the same shape and type")
        traffic["upload"] += 1
        self._host[...] = array

    def __imatmul__(self, other):
        return self @ other  # CuPy has no such method, so Python makes a new array

    def __len__(self):
        return len(self._host)

    def __iter__(self):
        return (self[i] for i in range(len(self)))

    def __getitem__(self, key):
        return _on_device(_on_host(self)[_key(key)])

    def __setitem__(self, key, value):
        key = _key(key)
        if not any(isinstance(part, np.ndarray) for part in key):
            if isinstance(value, list | tuple):
                raise ValueError("a sequence cannot be used for fill")
            _on_host(self)[key] = _on_host(value)
            return
        _on_host(self)[key] = value = asarray(value, self.dtype)._host.copy()
        stored = self._host[key]
        if not np.array_equal(stored, np.broadcast_to(value, stored.shape), equal_nan=True):
            raise ValueError("assignment to a repeated index has no defined winner")

    __bool__, __int__, __float__ = map(_downloading, (bool, int, float))
    __format__, __repr__ = map(_downloading, (format, repr))
    item, tolist = _downloading(lambda a: a.item()), _downloading(lambda a: a.tolist())
    tobytes = _downloading(lambda a: a.tobytes())


def asarray(a, dtype=None, order=None):
    if isinstance(a, ndarray):
        host = np.asarray(a._host, dtype, order, copy=a._card != card.current or None)
        return a if host is a._host else ndarray(host)
    if type(a) in (list, tuple) and a and all(isinstance(entry, ndarray) for entry in a):
        return ndarray(np.array(_on_host(a), dtype))
    traffic["upload"] += 1
    return ndarray(np.array(a, dtype, order=order or "K"))


def empty(shape, dtype=float):
    nbytes = math.prod(np.atleast_1d(shape).tolist()) * np.dtype(dtype).itemsize
    if nbytes > card.memory:
        raise real.cuda.memory.OutOfMemoryError(nbytes, 0)
    return ndarray(poisoned(shape, dtype))


class RawKernel:
    def __init__(self, code, name):
        self.code, self.name = code, name

    def __call__(self, grid, block, args):
        if not (type(grid) is type(block) is tuple):
            raise TypeError("the grid and the block must be tuples")
        traffic["launch"] += 1
        card.harness.launch(self.code, self.name, grid, block, _on_host(args))


class Device:
    def __init__(self, device=None):
        self.id = card.current if device is None else device

    def __enter__(self):
        self._before, card.current = card.current, self.id
        return self

    def __exit__(self, *_):
        card.current = self._before

    compute_capability = property(lambda self: card.capability)
    mem_info = property(lambda self: (card.memory, card.memory))

    def use(self):
        card.current = self.id
        return self

    def synchronize(self):
        traffic["wait"] += 1


class Mirror(ModuleType):
    """The names that both `theirs` and `ours` have, and replacements for some of theirs."""

    def __init__(self, theirs, ours, **replaced):
        super().__init__(theirs.__name__)
        for name in replaced:
            getattr(theirs, name)
        vars(self).update(replaced, _theirs=theirs, _ours=ours)

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        theirs, ours = getattr(self._theirs, name), getattr(self._ours, name)
        if theirs is ours or not (callable(ours) or inspect.ismodule(ours)):
            found = ours  # types, constants and functions of shapes
        elif inspect.ismodule(ours):
            found = Mirror(theirs, ours)
        elif isinstance(ours, np.ufunc):
            found = Ufunc(name)
        else:
            found = _checked(name, theirs, ours, skip=inspect.isclass(self._theirs))
        setattr(self, name, found)
        return found


def _properties(index):
    return {"name": b"Stand-in", "totalGlobalMem": card.memory, "major": 8, "minor": 0}


_runtime = Mirror(
    real.cuda.runtime,
    None,
    getDeviceCount=lambda: card.count,
    getDeviceProperties=_properties,
)
cupy = Mirror(
    real,
    np,
    ndarray=ndarray,
    asarray=asarray,
    array=lambda a, dtype=None: asarray(a, dtype).copy(),
    asnumpy=lambda a: a.get() if isinstance(a, ndarray) else np.asarray(a),
    empty=empty,
    empty_like=lambda a, dtype=None: empty(a.shape, dtype or a.dtype),
    RawKernel=RawKernel,
    cuda=Mirror(real.cuda, None, Device=Device, runtime=_runtime),
    random=Mirror(
        real.random,
        None,
        default_rng=lambda seed: Mirror(real.random.Generator, np.random.default_rng(seed)),
    ),
)
