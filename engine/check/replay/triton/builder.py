"""The interpreter's builder, with our own floats and memory. Integers are left to it."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial, partialmethod
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder, _get_np_dtype

from .....kernels.arrays import Array
from ..base import Uninterpretable
from .arithmetic import Arithmetic, TritonBlock
from .floats import HAVE_BITS, from_bits, to_bits
from .memory import Access, LaunchMemory

_FLOAT_OPS = {
    **{
        name: name
        for name in [
            "exp",
            "exp2",
            "log",
            "log2",
            "sin",
            "cos",
            "sqrt",
            "rsqrt",
            "erf",
            "floor",
            "ceil",
            "fma",
        ]
    },
    **{f"f{name}": name for name in ["add", "sub", "mul", "div", "neg", "abs"]},
    **{"frem": "fmod", "precise_divf": "div", "approx_divf": "div", "precise_sqrt": "sqrt"},
    **{"maxnumf": "max", "minnumf": "min", "maximumf": "maximum", "minimumf": "minimum"},
}
_ATOMICS: dict[str, Any] = {
    **{"ADD": np.add, "FADD": np.add, "AND": np.bitwise_and, "OR": np.bitwise_or},
    **{"MAX": np.maximum, "UMAX": np.maximum, "MIN": np.minimum, "UMIN": np.minimum},
    **{"XOR": np.bitwise_xor, "XCHG": lambda _, new: new},
}
_EVERY_LANE = TritonBlock(np.array([True]), tl.int1)


class TritonBuilder(InterpreterBuilder):  # type: ignore[misc]
    def __init__(self, arithmetic: Arithmetic) -> None:
        super().__init__()
        self.options: Any = replace(self.options, sanitize_overflow=False)  # as outside debugging
        self.arithmetic, self.memory = arithmetic, LaunchMemory(arithmetic.where)
        for op, name in _FLOAT_OPS.items():
            setattr(self, f"create_{op}", partial(arithmetic.applied, name))

    def refuse(self, what: str, *_: Any, **__: Any) -> Any:
        raise Uninterpretable(f"{self.arithmetic.where()} uses {what}, which needs a GPU")

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("create_"):
            raise AttributeError(name)
        return partial(self.refuse, name.removeprefix("create_"))

    create_inline_asm = partialmethod(refuse, "inline assembly")
    create_extern_elementwise = partialmethod(refuse, "an external function")
    create_dot_scaled = partialmethod(refuse, "dot_scaled")

    # Constants and casts

    def constant(self, dtype: Any, value: float) -> TritonBlock:
        return self.cast_impl(TritonBlock(np.array([value], np.float64), tl.float64), dtype)

    get_fp16, get_bf16 = partialmethod(constant, tl.float16), partialmethod(constant, tl.bfloat16)
    get_fp32, get_fp64 = partialmethod(constant, tl.float32), partialmethod(constant, tl.float64)

    def get_null_value(self, dtype: Any) -> Any:
        return self.constant(dtype, 0)

    def cast_impl(self, source: Any, dtype: Any, toward_zero: bool = False) -> TritonBlock:
        if not (dtype := dtype.scalar).is_floating():
            return TritonBlock(source.data.astype(_get_np_dtype(dtype)), dtype)
        values = source.data.astype(np.float64, copy=False)
        values = self.arithmetic.narrowed(values, dtype.name, "a cast", toward_zero)
        return self.arithmetic.result(values, dtype, [(source, lambda adjoint: adjoint)])

    def create_fp_to_fp(self, source: Any, dtype: Any, rounding: Any) -> TritonBlock:
        return self.cast_impl(source, dtype, getattr(rounding, "name", "") == "RTZ")

    def create_bitcast(self, source: Any, dtype: Any) -> TritonBlock:
        own, dtype = source.dtype.scalar, dtype.scalar
        floats = {each.name for each in (own, dtype) if each.is_floating()}
        if own == dtype:
            return self.arithmetic.rearranged(source, np.asarray)
        if getattr(source, "moves", False) or not floats <= HAVE_BITS:
            raise Uninterpretable(f"{self.arithmetic.where()} works on the bits of a float")
        bits = to_bits(source.data, own.name) if source.data.dtype.kind == "f" else source.data
        if dtype.is_floating():
            return TritonBlock(from_bits(np.ascontiguousarray(bits), dtype.name), dtype)
        return TritonBlock(bits.view(_get_np_dtype(dtype)), dtype)

    # Arithmetic that is not element by element on one type

    def create_clampf(self, x: Any, low: Any, high: Any, nans: Any) -> TritonBlock:
        lift, cap = ("max", "min") if nans.name == "NONE" else ("maximum", "minimum")
        return self.arithmetic.applied(cap, self.arithmetic.applied(lift, x, low), high)

    def create_select(self, condition: Any, first: Any, second: Any) -> TritonBlock:
        return self.arithmetic.chosen(condition.data, first, second)

    def create_dot(self, left: Any, right: Any, addend: Any, precision: Any, *rest: Any) -> Any:
        if not addend.dtype.scalar.is_floating():
            return super().create_dot(left, right, addend, precision, *rest)
        return self.arithmetic.product(left, right, addend, precision.name == "TF32")

    def binary_op(self, left: Any, right: Any, op: Callable[..., Array]) -> Any:
        """A comparison's result would have its operands' type."""
        if op in (np.less, np.less_equal, np.greater, np.greater_equal, np.equal, np.not_equal):
            return TritonBlock(op(left.data, right.data), tl.int1)
        return super().binary_op(left, right, op)

    # Shapes

    def create_reshape(self, block: Any, shape: Any, *_: Any) -> TritonBlock:
        return self.arithmetic.rearranged(block, lambda x: x.reshape(shape))

    def create_trans(self, block: Any, order: Any) -> TritonBlock:
        return self.arithmetic.rearranged(block, lambda x: x.transpose(order))

    def create_expand_dims(self, block: Any, axis: int) -> TritonBlock:
        return self.arithmetic.rearranged(block, lambda x: np.expand_dims(x, axis))

    def create_broadcast(self, block: Any, shape: Any) -> TritonBlock:
        return self.arithmetic.rearranged(block, lambda x: np.broadcast_to(x, shape))

    def create_splat(self, dtype: Any, block: Any) -> TritonBlock:
        shape = tuple(map(int, dtype.shape))
        return self.arithmetic.rearranged(block, lambda x: np.broadcast_to(x.reshape(()), shape))

    def create_unsplat(self, block: Any) -> TritonBlock:
        return self.create_reshape(block, (1,))

    def create_gather(self, block: Any, indices: Any, axis: int) -> TritonBlock:
        return self.arithmetic.rearranged(
            block, lambda x: np.take_along_axis(x, indices.data, axis)
        )

    def create_split(self, block: Any) -> tuple[TritonBlock, ...]:
        return tuple(
            self.arithmetic.rearranged(block, partial(np.take, indices=k, axis=-1)) for k in (0, 1)
        )

    def create_join(self, left: Any, right: Any) -> TritonBlock:
        pulls = [(left, lambda adjoint: adjoint[..., 0]), (right, lambda adjoint: adjoint[..., 1])]
        return self.arithmetic.result(
            np.stack([left.data, right.data], -1), left.dtype.scalar, pulls
        )

    def create_cat(self, left: Any, right: Any) -> TritonBlock:
        joined = self.create_join(left, right)
        return self.arithmetic.rearranged(joined, lambda x: np.concatenate([x[..., 0], x[..., 1]]))

    # Memory

    def create_load(self, pointers: Any, *_: Any) -> TritonBlock:
        return self.create_masked_load(pointers, _EVERY_LANE, None)

    def create_store(self, pointers: Any, block: Any, *_: Any) -> None:
        self.create_masked_store(pointers, block, _EVERY_LANE)

    def create_masked_load(
        self, pointers: Any, mask: Any, other: Any, *_: Any, **__: Any
    ) -> TritonBlock:
        dtype, accesses = pointers.get_element_ty(), self._accesses(pointers, mask, "loads")
        values = np.zeros(pointers.data.shape, _held_in(dtype))
        for access in accesses:
            values.reshape(-1)[access.lanes] = self.memory.read(access)
        block, tape = TritonBlock(values, dtype), self.arithmetic.tape
        if tape is not None and (moving := [x for x in accesses if x.operand.storage.moves]):
            block.moves = True
            tape += (partial(_unload, block, access) for access in moving)
        is_out = ~np.asarray(mask.data)  # Triton 3.8 gives a descriptor's mask as a bare array
        return block if other is None else self.arithmetic.chosen(is_out, other, block)

    def create_masked_store(self, pointers: Any, block: Any, mask: Any, *_: Any) -> None:
        values = np.broadcast_to(block.data, pointers.data.shape).reshape(-1)
        for access in self._accesses(pointers, mask, "stores to"):
            self.memory.write(access, values[access.lanes])
            self._tape_store(block, access, replaces=True)

    def create_atomic_rmw(
        self, op: Any, pointers: Any, block: Any, mask: Any, *_: Any
    ) -> TritonBlock:
        return self.atomic(op.name, pointers, block, mask)

    def atomic(self, op: str, pointers: Any, block: Any, mask: Any) -> TritonBlock:
        dtype = pointers.get_element_ty()
        given = np.broadcast_to(block.data, pointers.data.shape).reshape(-1)
        before = np.zeros(given.size, _held_in(dtype))
        if op == "XCHG":
            self.memory.holds_a_lock = bool(given.any())
        for access in self._accesses(pointers, mask, "stores to"):
            lanes, elements = access.lanes, access.elements
            while lanes.size:  # lanes that meet at one element take turns
                first = np.unique(elements, return_index=True)[1]
                turn = Access(access.operand, lanes[first], elements[first])
                before[turn.lanes] = self.memory.read(turn)
                values = _ATOMICS[op](before[turn.lanes], given[turn.lanes])
                if dtype.is_floating():
                    values = self.arithmetic.narrowed(values, dtype.name, "an atomic")
                self.memory.write(turn, values, is_atomic=True)
                if op != "FADD":  # the derivative is the winner's
                    won = values == given[turn.lanes]
                    turn = Access(access.operand, turn.lanes[won], turn.elements[won])
                self._tape_store(block, turn, replaces=op != "FADD")
                lanes, elements = np.delete(lanes, first), np.delete(elements, first)
        return TritonBlock(before.reshape(pointers.data.shape), dtype)

    def create_atomic_cas(self, pointers: Any, expected: Any, block: Any, *_: Any) -> TritonBlock:
        before = self.create_load(pointers)
        self.atomic("XCHG", pointers, block, TritonBlock(before.data == expected.data, tl.int1))
        return before

    def _accesses(self, pointers: Any, mask: Any, verb: str) -> list[Access]:
        dtype = pointers.get_element_ty()
        found = list(self.memory.accesses(pointers.data, mask.data, itemsize(dtype), verb))
        for operand in (access.operand for access in found):
            if dtype.is_floating() != (operand.storage.values.dtype.kind == "f"):
                where = self.arithmetic.where()
                raise Uninterpretable(f"{where} reads {operand.name} as another type")
        return found

    def _tape_store(self, block: Any, access: Access, replaces: bool) -> None:
        storage = access.operand.storage
        storage.moves |= getattr(block, "moves", False)
        if self.arithmetic.tape is not None and storage.moves:
            self.arithmetic.tape.append(partial(_unstore, block, access, replaces))


def itemsize(dtype: Any) -> int:
    return max(1, int(dtype.primitive_bitwidth) // 8)


def _held_in(dtype: Any) -> Any:
    return np.float64 if dtype.is_floating() else _get_np_dtype(dtype)


def _unload(block: TritonBlock, access: Access) -> None:
    if block.adjoint is not None:
        adjoint = block.adjoint.reshape(-1)[access.lanes]
        np.add.at(access.operand.storage.adjoint, access.elements, adjoint)  # type: ignore[arg-type]


def _unstore(block: Any, access: Access, replaces: bool) -> None:
    adjoint = access.operand.storage.adjoint
    assert adjoint is not None
    elements, first = np.unique(access.elements, return_index=True)
    if getattr(block, "moves", False):
        part = np.zeros(block.data.shape)
        part.reshape(-1)[access.lanes[first]] = adjoint[elements]
        block.receive(part)
    if replaces:
        adjoint[elements] = 0
