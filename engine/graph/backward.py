"""The backward pass, as a net of ordinary ops."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import replace

from ...kernels.declaration import GRAD, Slot
from ...kernels.errors import InputError, require, unknown
from ...kernels.registry import standard_name
from .assignment import first_overwrite
from .descriptions import create_op
from .hygiene import with_distinct_seeds
from .names import Names
from .net import NetOp
from .op import EMPTY, Generated, Op

ZERO = "@ZERO"
RENAME = "@RENAME@"
Path = tuple[int, ...]
"""An op's position in each net on the way down to it."""


def grad_op(op: Op) -> Op:
    """`T_grad` for an op of type T, reading every output's gradient and giving every input's."""
    require(not op.is_grad, f"{op}: a grad op cannot be differentiated again")
    operator, grad = op.operator, op.operator.grad
    if grad is None:
        raise InputError(f"{op}: has no backward; declare one, or list its output in no_grad")

    def gradients(names: tuple[str, ...], exist: bool) -> tuple[str, ...]:
        return tuple(name + GRAD if exist else EMPTY for name in names)

    forward = {**op.input_slots, **op.output_slots}
    inputs = {
        slot.name: (EMPTY,) * len(names) if slot.reads == "nothing" else names
        for slot, names in zip(grad.inputs, forward.values())
    }
    for slot in operator.outputs:
        if slot.has_gradient:
            inputs[slot.name + GRAD] = gradients(forward[slot.name], True)
    outputs = {
        slot.name + GRAD: gradients(forward[slot.name], slot.has_gradient)
        for slot in operator.inputs
    }
    return Op(grad, inputs, outputs, op.attrs, op.name, op.place)


def backward(op: Op | NetOp, no_grad: Collection[str] = (), loss: str | None = None) -> Op | NetOp:
    """The op that turns the gradients of `starts(op, no_grad, loss)` into those of op's inputs."""
    return backward_among(op, (), no_grad, loss)


def backward_among(
    op: Op | NetOp, declared: Iterable[str], no_grad: Collection[str], loss: str | None
) -> Op | NetOp:
    """`backward`, keeping clear of `declared` names too, which `op` may never read."""
    require(isinstance(op, Op) or op.sealed, "seal a net before differentiating it")
    for leaf in op.leaves():
        require(not leaf.is_grad, f"{leaf}: a grad op cannot be differentiated again")
    overwritten = first_overwrite(op)
    require(overwritten is None, f"{overwritten!r} is overwritten; apply single_assignment first")
    if isinstance(op, NetOp):
        op = with_distinct_seeds(op)  # as when it runs
    taken = {*declared, *(name for leaf in op.leaves() for name in leaf.reads + leaf.writes)}
    return _Mirror(op, _varying(op, no_grad), starts(op, no_grad, loss), taken).build(op)


def starts(op: Op | NetOp, no_grad: Collection[str] = (), loss: str | None = None) -> list[str]:
    """The variables whose gradients the backward reads: the loss, else each unread output."""
    written = [name for leaf in op.leaves() for name in leaf.writes]
    if loss is not None and loss not in written:
        raise InputError(f"loss: {unknown('output', loss, written)}")
    read = {name for leaf in op.leaves() for name in leaf.reads}
    ends = [name for name in written if name not in read] if loss is None else [loss]
    varying = _varying(op, no_grad)
    return [name for name in ends if name in varying]


def generated_op(kind: str, inputs: list[str], output: str, purpose: Generated) -> Op:
    op = create_op({"type": standard_name(kind), "inputs": inputs, "outputs": [output]})
    assert isinstance(op, Op)
    return replace(op, generated=purpose)


def _differentiable(entries: Iterable[tuple[Slot, str]]) -> list[str]:
    return [name for slot, name in entries if slot.has_gradient]


def _varying(op: Op | NetOp, no_grad: Collection[str]) -> set[str]:
    """The variables that may have a gradient: those that some unfrozen input can move."""
    frozen = set(no_grad)
    varying: set[str] = set()
    for leaf in op.leaves():
        live = [name for name in _differentiable(leaf.input_entries()) if name not in frozen]
        moved = set(_differentiable(leaf.output_entries())) - frozen if live else set()
        varying.update(live, moved)
        frozen.update(set(leaf.writes) - moved)
    return varying


def _shared(a: Path, b: Path) -> int:
    """How many nets down the two paths go together."""
    return next((depth for depth, (i, j) in enumerate(zip(a, b)) if i != j), min(len(a), len(b)))


class _Mirror:
    """Finds who writes each gradient, then builds the nets in reverse."""

    def __init__(
        self, root: Op | NetOp, varying: set[str], starts: list[str], taken: set[str]
    ) -> None:
        self.varying = varying
        self.supplied = set(starts)
        self.producers: dict[str, Path] = {}
        self.writers: defaultdict[str, list[Path]] = defaultdict(list)
        self._find_writers(root, ())
        # Users ask for a gradient by its name, so that one cannot give way.
        if clashes := taken.intersection(name + GRAD for name in self.supplied):
            raise InputError(f"{min(clashes)!r} is the name that backward gives to a gradient")
        self.names = Names(taken)

        self.parts: dict[str, list[str]] = {}
        self.sums: defaultdict[Path, list[Op]] = defaultdict(list)
        shared = (name for name, paths in self.writers.items() if len(paths) > 1)
        for uid, name in enumerate(shared):
            paths = self.writers[name]
            parts = [self.names.fresh(f"{name}{GRAD}{RENAME}{uid}@{i}") for i in range(len(paths))]
            # The sum follows the last writer, in the innermost net that holds the first too. It
            # goes deeper if that would put it after the grad op that reads it.
            last = paths[-1]
            depth = max(_shared(paths[0], last), _shared(self.producers.get(name, ()), last))
            self.sums[last[: depth + 1]].append(generated_op("add", parts, name + GRAD, "sum"))
            self.parts[name] = parts[::-1]

    def _find_writers(self, op: Op | NetOp, path: Path) -> None:
        if isinstance(op, NetOp):
            for index, child in reversed(list(enumerate(op.ops))):
                self._find_writers(child, (*path, index))
        elif self.supplied.intersection(op.writes):
            self.producers |= dict.fromkeys(op.writes, path)
            for name in _differentiable(op.input_entries()):
                if name in self.varying:
                    self.writers[name].append(path)
                    self.supplied.add(name)

    def build(self, op: Op | NetOp) -> Op | NetOp:
        ops = [*self._expand(op, ()), *self.sums[()]]
        return ops[0] if len(ops) == 1 else NetOp(ops).seal()

    def _expand(self, op: Op | NetOp, path: Path) -> list[Op | NetOp]:
        if isinstance(op, Op):
            active = self.supplied.intersection(op.writes)
            return self._grad_ops(op) if active else [NetOp(name=op.name).seal()]
        net = NetOp(name=op.name, type="net" if op.type == "net" else f"{op.type}_grad")
        for index, child in reversed(list(enumerate(op.ops))):
            for mirrored in (*self._expand(child, (*path, index)), *self.sums[*path, index]):
                net.append(mirrored)
        return [net.seal() if any(net.leaves()) else NetOp(name=net.name, type=net.type).seal()]

    def _grad_ops(self, op: Op) -> list[Op | NetOp]:
        grad = grad_op(op)
        missing = [v for v in _differentiable(op.output_entries()) if v not in self.supplied]
        zeros = {name + GRAD: self.names.fresh(name + ZERO) for name in missing}
        inputs = {
            slot: tuple(zeros.get(name, name) for name in names)
            for slot, names in grad.input_slots.items()
        }
        outputs = {
            slot: tuple(map(self._target, names)) for slot, names in grad.output_slots.items()
        }
        fills = [
            generated_op("fill_zeros_like", [name], zeros[name + GRAD], "zeros") for name in missing
        ]
        return [*fills, replace(grad, input_slots=inputs, output_slots=outputs)]

    def _target(self, gradient: str) -> str:
        name = gradient.removesuffix(GRAD)
        if name not in self.varying:
            return EMPTY
        return self.parts[name].pop() if name in self.parts else gradient
