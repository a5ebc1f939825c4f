"""A network under construction, in which whatever depends on no input is computed at once."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ....kernels import registry
from ....kernels.arrays import Array
from ....kernels.errors import InputError, require
from ....kernels.spec import Shape, Spec
from ....kernels.variable import MAX_AXES, Variable
from ...graph.descriptions import create_op
from ...graph.infer import infer
from ...graph.limits import MAX_OPS
from ...graph.op import EMPTY, Op
from ...graph.pruning import prune
from ...runtime.call import Context
from ...runtime.executor import Program

_MOST_FOLDED = 1 << 18
_FLOAT_OPS = {
    "add": "elementwise_add",
    "subtract": "elementwise_sub",
    "multiply": "elementwise_mul",
    "divide": "elementwise_div",
    "maximum": "elementwise_max",
}


@dataclass(frozen=True, eq=False)
class NetTensor:
    """A value in the network. Its methods and arithmetic add ops."""

    builder: "Builder"
    name: str
    dtype: np.dtype[Any]
    """As ONNX has it. The network holds all but floats as int64."""

    @property
    def spec(self) -> Spec:
        return self.builder.specs[self.name]

    @property
    def shape(self) -> Shape:
        return self.spec.shape

    @property
    def ndim(self) -> int:
        return self.spec.ndim

    @property
    def is_float(self) -> bool:
        return self.spec.is_float

    @property
    def is_constant(self) -> bool:
        return self.name in self.builder.constants

    @property
    def is_stated(self) -> bool:
        """Whether it is a constant, or a stored value that is not learnt."""
        builder = self.builder
        return self.is_constant or (self.name in builder.stored and self.name not in builder.learnt)

    def known(self) -> Array:
        """The value, which must follow from shapes, constants and parameters alone."""
        return self.builder.evaluate(self.name)

    def like(self, value: "Operand") -> "NetTensor":
        """A number or an array as a constant of this tensor's type."""
        if isinstance(value, NetTensor):
            return value
        return self.builder.constant(np.asarray(value, self.dtype))

    def op(self, kind: str, *others: "NetTensor | None", **attrs: Any) -> "NetTensor":
        """The op of this type that has this tensor as its first input."""
        result: NetTensor = self.builder.apply(kind, [self, *others], attrs)
        return result

    def reshape(self, *shape: int) -> "NetTensor":
        return self if shape == self.shape else self.op("reshape", shape=list(shape))

    def transpose(self, *axes: int) -> "NetTensor":
        return self if axes == tuple(range(self.ndim)) else self.op("transpose", axes=list(axes))

    def take(self, indices: Array, axis: int) -> "NetTensor":
        return self.op("gather", self.builder.constant(np.asarray(indices, np.int64)), axis=axis)

    def part(self, axis: int, start: int, end: int) -> "NetTensor":
        return self.op("slice", axes=[axis], starts=[start], ends=[end], steps=[1])

    def flip(self, axis: int) -> "NetTensor":
        return self.op("slice", axes=[axis], starts=[-1], ends=[-self.shape[axis] - 1], steps=[-1])

    def pad(self, margins: Sequence[Sequence[int]], value: float = 0) -> "NetTensor":
        """`margins` are those of the last axes. A negative one crops."""
        padded = self
        pairs = [[0, 0]] * (self.ndim - len(margins)) + [list(pair) for pair in margins]
        if (added := np.maximum(pairs, 0)).any():
            padded = padded.op("pad", paddings=added.tolist(), value=value)
        for axis, (before, after) in enumerate(np.minimum(pairs, 0).tolist()):
            if before or after:
                require(-before - after <= padded.shape[axis], f"pads remove more than axis {axis}")
                padded = padded.part(axis, -before, padded.shape[axis] + after)
        return padded

    def detach(self) -> "NetTensor":
        copy = self.op("reshape", shape=list(self.shape))
        self.builder.detached.add(copy.name)
        return copy

    def cast(self, dtype: np.dtype[Any]) -> "NetTensor":
        if dtype == self.dtype:
            return self
        if dtype.kind == "f":
            return self.op("cast_like", self.builder.constant(np.zeros((), dtype)))
        return replace(self.op("to_integer", through=dtype.name), dtype=dtype)

    def binary(self, operation: str, other: "Operand") -> "NetTensor":
        if self.is_float:
            return self.op(_FLOAT_OPS[operation], self.like(other))
        wide = self.op("integer_binary", self.like(other), operation=operation)
        overflows = operation in ("add", "subtract", "multiply")
        return wide.cast(self.dtype) if overflows else replace(wide, dtype=self.dtype)

    def compare(self, relation: str, other: "Operand") -> "NetTensor":
        return replace(self.op("compare", self.like(other), relation=relation), dtype=np.dtype("?"))

    def __add__(self, other: "Operand") -> "NetTensor":
        return self.binary("add", other)

    def __sub__(self, other: "Operand") -> "NetTensor":
        return self.binary("subtract", other)

    def __mul__(self, other: "Operand") -> "NetTensor":
        if isinstance(other, float) and self.is_float:
            return self if other == 1 else self.op("scale", scale=other)
        return self.binary("multiply", other)

    def __truediv__(self, other: "Operand") -> "NetTensor":
        return self.binary("divide", other)

    __radd__, __rmul__ = __add__, __mul__

    def __rsub__(self, other: "Operand") -> "NetTensor":
        return self.like(other) - self

    def __rtruediv__(self, other: "Operand") -> "NetTensor":
        return self.like(other) / self

    def __neg__(self) -> "NetTensor":
        return self * -1.0 if self.is_float else self.like(0) - self


class TensorSequence(tuple[NetTensor, ...]):
    """An ONNX sequence. It exists only while loading."""


Operand = NetTensor | float | np.ndarray[Any, Any]


class Builder:
    def __init__(self, reserved: Iterable[str]) -> None:
        self.specs: dict[str, Spec] = {}
        self.constants: dict[str, Array] = {}
        self.stored: dict[str, Array] = {}
        """The model's own floats. A feed may replace them, so nothing is computed from them yet."""
        self.learnt: set[str] = set()
        self.fixed: set[str] = set()
        """The stored values that a node had to know while loading: constants, in every use."""
        self.detached: set[str] = set()
        """The values that pass no gradient on."""
        self.ops: list[Op] = []
        self.stem = ""
        """What the names of new tensors start with."""
        self.node_name = ""
        self._taken = set(reserved)
        self._counts: dict[str, int] = {}

    def declare(self, name: str, shape: Shape, dtype: np.dtype[Any]) -> NetTensor:
        require(len(shape) <= MAX_AXES, f"a tensor may have at most {MAX_AXES} axes")
        self.specs[name] = Spec(shape, dtype if dtype.kind == "f" else np.dtype("int64"))
        return NetTensor(self, name, dtype)

    def constant(self, value: Array, name: str = "") -> NetTensor:
        tensor = self.declare(name or self.fresh_name("constant"), value.shape, value.dtype)
        self.constants[tensor.name] = np.asarray(value, tensor.spec.dtype, order="C")
        return tensor

    def store(self, value: Array, name: str, *, learnt: bool) -> NetTensor:
        self.stored[name] = value
        self.learnt.update([name] if learnt else [])
        return self.declare(name, value.shape, value.dtype)

    def apply(self, kind: str, inputs: Sequence[NetTensor | None], attrs: Mapping[str, Any]) -> Any:
        """Gives a tensor, or a list for an operator that must have several outputs."""
        slots = registry.find(registry.standard_name(kind)).outputs
        names = [self.fresh_name(kind) for k, slot in enumerate(slots) if not (k and slot.optional)]
        ops = self._create(kind, inputs, names, attrs)
        if len(ops) == len(names) == 1 and self._is_foldable(ops[0]):
            return self.constant(self._run(ops, names[0]), names[0])
        for op in ops:
            self._append(op)
        tensors = [NetTensor(self, name, self.specs[name].dtype) for name in names]
        return tensors if len(tensors) > 1 else tensors[0]

    def named(self, tensor: NetTensor, name: str, *, computed: bool = False) -> NetTensor:
        """`tensor` under another name. If `computed`, an op writes it even if it is a constant."""
        if tensor.is_constant and not computed:
            self.constants[name], self.specs[name] = self.constants[tensor.name], tensor.spec
        else:
            self._append(*self._create("reshape", [tensor], [name], {"shape": list(tensor.shape)}))
        return replace(tensor, name=name)

    def rename(self, names: Mapping[str, str], first_op: int) -> None:
        """Rename what the ops from `first_op` on write."""

        def renamed(slots: Mapping[str, tuple[str, ...]]) -> dict[str, tuple[str, ...]]:
            return {slot: tuple(names.get(v, v) for v in held) for slot, held in slots.items()}

        self.ops[first_op:] = (
            replace(op, input_slots=renamed(op.input_slots), output_slots=renamed(op.output_slots))
            for op in self.ops[first_op:]
        )
        self.specs |= {new: self.specs.pop(old) for old, new in names.items()}
        self.detached.update(new for old, new in names.items() if old in self.detached)

    def require_room(self, count: int, purpose: str) -> None:
        """Before a loop is unrolled into this many ops, or more."""
        require(
            len(self.ops) + count <= MAX_OPS,
            f"{purpose} would take {count:,} ops or more; a network may have at most {MAX_OPS:,}",
        )

    def evaluate(self, name: str) -> Array:
        if name in self.constants:
            return self.constants[name]
        ops = prune(self.ops, [name])
        written = {write for op in ops for write in op.writes}
        require(
            not any("seed" in op.attrs for op in ops),
            f"{name!r} must be known while loading, but is drawn",
        )
        for read in (name, *(read for op in ops for read in op.values_read)):
            if not (read in written or read in self.constants or read in self.stored):
                cause = "is an input" if read == name else f"depends on the input {read!r}"
                raise InputError(f"{name!r} must be known while loading, but {cause}")
            self.fixed.update(self.stored.keys() & {read})
        return self._run(ops, name)

    def variables(self, needed: Collection[str]) -> dict[str, Variable]:
        """The parameters and constants among `needed`."""
        return {
            name: _variable(value, parameter=name in self.learnt and name not in self.fixed)
            for name, value in (self.stored | self.constants).items()
            if name in needed
        }

    def own_name(self, name: str) -> str:
        """For a tensor of a subgraph, which keeps its name unless another has it."""
        if name in self._taken or name in ("", EMPTY):
            return self.fresh_name(name)
        self._taken.add(name)
        return name

    def fresh_name(self, purpose: str) -> str:
        name = base = f"{self.stem}@{purpose}"
        while name in self._taken:
            self._counts[base] = self._counts.get(base, 0) + 1
            name = f"{base}{self._counts[base]}"
        self._taken.add(name)
        return name

    def _is_foldable(self, op: Op) -> bool:
        """Not if it swells, as a causal mask does: fused attention never builds that."""
        if "seed" in op.attrs or not all(read in self.constants for read in op.values_read):
            return False
        size = infer([op], {name: self.specs[name] for name in op.reads})[op.writes[0]].size
        return size <= max([_MOST_FOLDED, *(self.specs[name].size for name in op.values_read)])

    def _create(
        self,
        kind: str,
        inputs: Sequence[NetTensor | None],
        outputs: list[str],
        attrs: Mapping[str, Any],
    ) -> list[Op]:
        names = [tensor.name if tensor else EMPTY for tensor in inputs]
        entry = {"inputs": names, "outputs": outputs, "attrs": attrs}
        return list(create_op({"type": registry.standard_name(kind), **entry}).leaves())

    def _append(self, op: Op) -> None:
        require(len(self.ops) < MAX_OPS, f"a network may have at most {MAX_OPS:,} ops")
        self.specs |= infer([op], {name: self.specs[name] for name in op.reads})
        self.ops.append(replace(op, name=self.node_name))

    def _run(self, ops: list[Op], name: str) -> Array:
        reads = {name, *(read for op in ops for read in op.reads)}
        reads -= {write for op in ops for write in op.writes}
        program = Program(ops, {v: self.specs[v] for v in reads}, [name], Context(kernels="plain"))
        for held in (self.constants, self.stored):
            program.feed({read: held[read] for read in reads if read in held})
        return program.run()[name]


def _variable(value: Array, *, parameter: bool) -> Variable:
    dtype: Any = value.dtype.name
    if value.size == 0:  # a JSON list could not tell [0, 3] from [0]
        return Variable(value.shape, dtype=dtype, parameter=parameter, fill=0)
    return Variable(value.shape, value, dtype, parameter)
