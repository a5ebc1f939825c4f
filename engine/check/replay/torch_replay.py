"""Replaying a tape of PyTorch's work in float64, and differentiating it."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from ....kernels.arrays import Array
from ..frameworks.plain import Tensor
from ..precision import DOUBLE, TF32
from .base import FEW, Manner, Opaque, Replay, ReplayResult, Unreplayable, place, rounded_among
from .machine import Machine, label_of, precision_of
from .tape import AtenOp, Buffer, KernelLaunch, Tape, TapeEntry, View, views_of


class TapeReplay(Replay):
    def __init__(self, tape: Tape) -> None:
        self.tape = tape
        ops = (entry for entry in tape.entries if isinstance(entry, AtenOp))
        self.has_decisions = any(
            op.choices or any(x is not None for x in op.decisions) for op in ops
        )
        self.has_kernels = any(isinstance(entry, KernelLaunch) for entry in tape.entries)
        floats = (x.dtype for x in tape.buffers if x.dtype.is_floating_point)
        precisions = [*map(precision_of, floats), TF32 if tape.has_tf32 else DOUBLE]
        self.precision = max(precisions, key=lambda precision: precision.eps)
        self.typed_in = {x: found for x in tape.constants if (found := _rounded_in(x))}
        self.narrow_constants = sorted(set[float]().union(*self.typed_in.values()))
        self.breaches: dict[str, str] = {}
        self.branches: dict[int, Any] = {}
        """What each question from Python was first answered in float64."""

    @cached_property
    def narrow_ops(self) -> Sequence[str]:  # type: ignore[override]
        found = dict.fromkeys(filter(None, map(label_of, self.tape.entries)))
        if self.has_kernels:
            machine = _FunctionMachine(self, Manner())
            machine.narrow_ops = found
            machine.run(self.tape.entries)
        return list(found)

    def run(
        self, inputs: Sequence[Array], dys: Sequence[Array] | None, manner: Manner
    ) -> ReplayResult:
        tape, machine = self.tape, _FunctionMachine(self, manner, inputs, dys or ())
        ends = [*tape.outputs, *filter(None, tape.gradients)]
        later = () if dys is None else (x for entry in tape.backward for x in views_of(entry))
        machine.run(tape.forward, [*ends, *later])
        outputs = [machine.array(view) for view in tape.outputs]
        if dys is None:
            return ReplayResult(outputs)
        machine.run(tape.backward, ends)
        gradients = zip(tape.gradients, inputs)
        return ReplayResult(
            outputs, [machine.array(dx) if dx else np.zeros(x.shape) for dx, x in gradients]
        )

    def derivative(
        self, inputs: Sequence[Array], dys: Sequence[Array], manner: Manner
    ) -> list[Array]:
        tape, machine = self.tape, _FunctionMachine(self, manner, inputs)
        machine.pulls, machine.moving = [], {view.buffer for view in tape.inputs}
        machine.run(tape.forward)
        for view, dy in zip(tape.outputs, dys):
            machine.accumulate(view, _tensor(dy))
        machine.pull_back()
        found = ((view, machine.adjoint(view)) for view in tape.inputs)
        return [np.zeros(x.shape) if dx is None else dx.clone().numpy() for x, dx in found]


class _FunctionMachine(Machine):
    def __init__(
        self,
        replay: TapeReplay,
        manner: Manner,
        inputs: Sequence[Array] = (),
        dys: Sequence[Array] = (),
    ) -> None:
        super().__init__(replay.tape.entries, manner)
        self.replay = replay
        for view, array in [*zip(replay.tape.inputs, inputs), *zip(replay.tape.dys, dys)]:
            self.write(view, _tensor(array))

    def run_entry(self, entry: TapeEntry) -> None:
        super().run_entry(entry)
        if isinstance(entry, KernelLaunch):
            replay = self.replay
            replay.breaches = {**self.breaches, **replay.breaches}
            replay.precision = max(replay.precision, self.precision, key=lambda p: p.eps)

    def array(self, view: View) -> Array:
        return self.values(view).clone().numpy()

    def initial(self, buffer: Buffer) -> Tensor:
        flat = super().initial(buffer)
        if buffer not in self.replay.typed_in:
            return flat
        given = flat.numpy(), precision_of(buffer.dtype), self.replay.narrow_constants
        return torch.from_numpy(self.manner.nudged(*given))

    def on_answer(self, op: AtenOp, answer: object) -> None:
        is_asked = not (self.manner.keeps_decisions or self.manner.rounds)
        if is_asked and self.replay.branches.setdefault(id(op), answer) != answer:
            raise Unreplayable("the code would take another branch")


def require_no_leak(tape: Tape, other: Tape) -> None:
    """A value that leaves as a Python or NumPy number, and comes back, looks like a constant.

    So `other` is a record at other inputs, and its constants must be the same.
    """
    for mine, theirs in zip(tape.entries, other.entries):
        if _numbers_in(mine) != _numbers_in(theirs):
            near = f" near {place(*mine.line)}" if isinstance(mine, AtenOp) else ""
            raise Unreplayable(f"a value leaves its tensor, and comes back as a number{near}")
    for before, after in zip(tape.constants, other.constants):
        if _bytes_of(after.initial) not in map(_bytes_of, [before.initial, before.final]):
            raise Opaque("some of its tensors are computed outside PyTorch")


def outline(tape: Tape) -> list[Any]:
    return [x.overload if isinstance(x, AtenOp) else type(x) for x in tape.entries]


def _numbers_in(entry: TapeEntry) -> list[str]:
    if isinstance(entry, KernelLaunch):
        return list(map(repr, entry.launch.found(float)))
    given = tree_leaves([entry.args, entry.kwargs]) if isinstance(entry, AtenOp) else []
    return [repr(x) for x in given if isinstance(x, float)]


def _bytes_of(tensor: Any) -> bytes:
    return bytes(tensor.view(torch.uint8).numpy().tobytes())


def _tensor(array: Array) -> Tensor:
    return torch.from_numpy(np.array(array, np.float64))


def _rounded_in(constant: Buffer) -> set[float]:
    assert constant.initial is not None
    values = constant.initial[: FEW + 1].double().numpy()
    return rounded_among(values, precision_of(constant.dtype))
