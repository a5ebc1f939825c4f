"""An array as a kernel sees it. No index is checked."""

from dataclasses import dataclass, replace
from typing import Any

from llvmlite import ir

from .target import BYTES, INDEX, stage
from .values import Index, Mask, Size, Vector, index, splat, vector

_INT = ir.IntType(32)
_ANY_ALIGNMENT = _INT(1)


@dataclass(frozen=True)
class Tensor:
    """Indexing gives a view, as in NumPy, or one number. Vectors lie along the last axis."""

    address: Any
    shape: tuple[Size, ...]
    strides: tuple[Size, ...]
    """In bytes. For vectors, the last is the size of a float or 0, and is known."""
    is_float: bool = True

    @property
    def T(self) -> "Tensor":
        """With its last two axes swapped."""
        shape, strides = ((*x[:-2], x[-1], x[-2]) for x in (self.shape, self.strides))
        return replace(self, shape=shape, strides=strides)

    def dense(self, columns: int) -> "Tensor":
        """The same, with the length and the stride of its rows known to the compiler."""
        *outer, _, itemsize = self.strides
        strides = (*outer, columns * itemsize, itemsize)
        return replace(self, shape=(*self.shape[:-1], columns), strides=strides)

    def __getitem__(self, key: Any) -> Any:
        view = self._view(key)
        if view.shape:
            return view
        value = stage.builder.load(view._as(stage.float if self.is_float else INDEX), align=1)
        return splat(value) if self.is_float else Index(value)

    def __setitem__(self, key: Any, value: Vector) -> None:
        first = stage.builder.extract_element(value.code, INDEX(0))
        stage.builder.store(first, self._view(key)._as(stage.float), align=1)

    def nth(self, number: Index, axes: int) -> "Tensor":
        """Of the tensors that the last `axes` axes form, in reading order."""
        key: list[Size] = []
        for size in reversed(self.shape[1:-axes]):
            number, key = number // size, [number % size, *key]
        return self._view((number, *key)) if len(self.shape) > axes else self

    def load(self, start: Size = 0, mask: Mask = None) -> Any:
        """Lanes outside `mask` are 0, unless the axis is broadcast."""
        if self.strides == (0,):
            return self[0]
        address = self._view(start)._as(stage.floats)
        if mask is None:
            return Vector(stage.builder.load(address, align=1))
        arguments = address, _ANY_ALIGNMENT, mask.code, vector(0).code
        return Vector(stage.intrinsic("masked.load", stage.floats, *arguments, suffix=".p0"))

    def store(self, start: Size, value: Vector | float, mask: Mask = None) -> None:
        code, address = vector(value).code, self._view(start)._as(stage.floats)
        if mask is None:
            stage.builder.store(code, address, align=1)
        else:
            arguments = code, address, _ANY_ALIGNMENT, mask.code
            stage.intrinsic("masked.store", ir.VoidType(), *arguments, suffix=".p0")

    def add(self, start: Size, value: Vector, mask: Mask = None) -> None:
        self.store(start, self.load(start, mask) + value, mask)

    def prefetch(self, start: Size) -> None:
        """A hint, which may point anywhere."""
        kind = ir.FunctionType(ir.VoidType(), [BYTES, *[_INT] * 3])
        hint = stage.declared("llvm.prefetch.p0", kind)
        stage.builder.call(hint, [self._view(start).address, _INT(0), _INT(3), _INT(1)])

    def _view(self, key: Any) -> "Tensor":
        parts = key if isinstance(key, tuple) else (key,)
        offset, axes = index(0), []
        for part, size, stride in zip(parts, self.shape, self.strides):
            is_slice = isinstance(part, slice)
            start = (0 if part.start is None else part.start) if is_slice else part
            offset += index(start) * stride
            if is_slice:
                axes.append(((size if part.stop is None else part.stop) - start, stride))
        axes += list(zip(self.shape, self.strides))[len(parts) :]
        shape, strides = zip(*axes) if axes else ((), ())
        return Tensor(stage.builder.gep(self.address, [offset.code]), shape, strides, self.is_float)

    def _as(self, element: Any) -> Any:
        return stage.builder.bitcast(self.address, element.as_pointer())
