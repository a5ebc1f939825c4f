"""The values of a kernel: integers, and vectors of floats that follow NumPy's rules."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from llvmlite import ir

from ...symbols import Symbol
from .target import INDEX, stage


def _integer_operator(instruction: str, *relation: str) -> Callable[["Index", "Size"], "Index"]:
    def method(self: "Index", other: "Size") -> "Index":
        return Index(getattr(stage.builder, instruction)(*relation, self.code, index(other).code))

    return method


class Index:
    """A size, a position, or the truth of a comparison. Division is for those above zero."""

    def __init__(self, code: Any) -> None:
        self.code = code

    __add__ = __radd__ = _integer_operator("add")
    __mul__ = __rmul__ = _integer_operator("mul")
    __sub__ = _integer_operator("sub")
    __floordiv__ = _integer_operator("udiv")
    __mod__ = _integer_operator("urem")
    __lt__ = _integer_operator("icmp_signed", "<")
    __gt__ = _integer_operator("icmp_signed", ">")

    def __rsub__(self, other: int) -> "Index":
        return index(other) - self

    def __bool__(self) -> bool:
        raise TypeError("its value is not known yet; use `when`")


Size = Index | int


def index(value: Size) -> Index:
    return value if isinstance(value, Index) else Index(INDEX(value))


def least(a: Size, b: Size) -> Index:
    return Index(stage.builder.select((index(a) < b).code, index(a).code, index(b).code))


class Vector(Symbol):
    """A float in each lane, or a truth. One number is held as the same value in all lanes."""

    def emit(self, function: Callable[..., Any], *operands: Any) -> "Vector":
        return FORMS[function](*map(vector, operands))

    def shuffled(self, other: "Vector", order: Iterable[int]) -> "Vector":
        """The lanes that `order` names, counting on through those of `other`."""
        positions = ir.VectorType(ir.IntType(32), stage.lanes)(list(order))
        return Vector(stage.builder.shuffle_vector(self.code, other.code, positions))

    def across(self, join: Callable[["Vector", "Vector"], "Vector"]) -> "Vector":
        """All lanes joined."""
        joined = self
        for bit in range(stage.lanes.bit_length() - 1):
            partners = (lane ^ 1 << bit for lane in range(stage.lanes))
            joined = join(joined, joined.shuffled(joined, partners))
        return joined


Mask = Vector | None
"""The lanes that count. None is all of them."""


def vector(value: Vector | Index | float) -> Vector:
    if isinstance(value, Vector):
        return value
    if isinstance(value, Index):
        return splat(stage.builder.sitofp(value.code, stage.float))
    with np.errstate(over="ignore"):
        return Vector(stage.floats([float(stage.dtype.type(value))] * stage.lanes))


def splat(scalar: Any) -> Vector:
    blank = ir.VectorType(scalar.type, stage.lanes)(ir.Undefined)
    first = Vector(stage.builder.insert_element(blank, scalar, INDEX(0)))
    return first.shuffled(first, [0] * stage.lanes)


def first_lanes(count: Size) -> Vector:
    """True in the first `count` lanes. It may be negative, or more than there are."""
    limit = stage.builder.trunc(least(count, stage.lanes).code, stage.bits.element)
    numbers = stage.bits(list(range(stage.lanes)))
    return Vector(stage.builder.icmp_signed("<", numbers, splat(limit).code))


def _instruction(name: str, *relation: str, **options: Any) -> Callable[..., Vector]:
    def form(*operands: Vector) -> Vector:
        return Vector(
            getattr(stage.builder, name)(*relation, *(x.code for x in operands), **options)
        )

    return form


def _intrinsic(name: str) -> Callable[..., Vector]:
    return lambda *xs: Vector(stage.intrinsic(name, stage.floats, *(x.code for x in xs)))


_FMA = {"flags": ["contract"]}
FORMS: dict[Callable[..., Any], Callable[..., Vector]] = {
    np.add: _instruction("fadd", **_FMA),
    np.subtract: _instruction("fsub", **_FMA),
    np.multiply: _instruction("fmul", **_FMA),
    np.divide: _instruction("fdiv"),
    np.negative: _instruction("fneg"),
    np.less: _instruction("fcmp_ordered", "<"),
    np.less_equal: _instruction("fcmp_ordered", "<="),
    np.greater: _instruction("fcmp_ordered", ">"),
    np.greater_equal: _instruction("fcmp_ordered", ">="),
    np.equal: _instruction("fcmp_ordered", "=="),
    np.not_equal: _instruction("fcmp_unordered", "!="),
    np.bitwise_and: _instruction("and_"),
    np.bitwise_or: _instruction("or_"),
    np.where: _instruction("select"),
    np.sqrt: _intrinsic("sqrt"),
    np.absolute: _intrinsic("fabs"),
    np.copysign: _intrinsic("copysign"),
}
"""How each NumPy function is written. `functions.py` adds those that are no one instruction."""


def where(condition: Any, chosen: Any, otherwise: Any) -> Any:
    return np.where(condition, chosen, otherwise)
