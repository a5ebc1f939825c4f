"""Replaying a tape of PyTorch's work in float64, and differentiating it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map

from ....kernels.arrays import Array
from ....kernels.errors import printable
from ..frameworks.layout import extent, may_overlap
from ..frameworks.plain import Tensor
from ..precision import DOUBLE, TF32, Precision
from .base import (
    FEW,
    Manner,
    Opaque,
    Replay,
    Run,
    Uninterpretable,
    Unreplayable,
    place,
    rounded_among,
)
from .tape import Buffer, Entry, Given, Kernel, Op, Tape, View
from .triton.memory import UNWRITTEN, UNWRITTEN_INDEX, Operand, Storage


class TapeReplay(Replay):
    def __init__(self, tape: Tape) -> None:
        self.tape = tape
        ops = (entry for entry in tape.entries if isinstance(entry, Op))
        self.has_decisions = any(
            op.choices or any(x is not None for x in op.decisions) for op in ops
        )
        self.has_kernels = any(isinstance(entry, Kernel) for entry in tape.entries)
        floats = (x.dtype for x in tape.buffers if x.dtype.is_floating_point)
        precisions = [*map(_precision_of, floats), TF32 if tape.has_tf32 else DOUBLE]
        self.precision = max(precisions, key=lambda precision: precision.eps)
        self.typed_in = {x: found for x in tape.constants if (found := _rounded_in(x))}
        self.narrow_constants = sorted(set[float]().union(*self.typed_in.values()))
        self.breaches: dict[str, str] = {}
        self.branches: dict[int, Any] = {}
        """What each question from Python was first answered in float64."""

    @cached_property
    def narrow_ops(self) -> Sequence[str]:  # type: ignore[override]
        found = dict.fromkeys(filter(None, map(_label, self.tape.entries)))
        if self.has_kernels:
            _Machine(self, Manner(), found).run(None, None, self.tape.entries)
        return list(found)

    def run(self, inputs: Sequence[Array], dys: Sequence[Array] | None, manner: Manner) -> Run:
        tape, machine = self.tape, _Machine(self, manner)
        machine.run(inputs, dys, tape.forward, then=tape.backward if dys is not None else ())
        outputs = [machine.array(view) for view in tape.outputs]
        if dys is None:
            return Run(outputs)
        machine.run(None, None, tape.backward)
        gradients = zip(tape.gradients, inputs)
        return Run(outputs, [machine.array(dx) if dx else np.zeros(x.shape) for dx, x in gradients])

    def derivative(
        self, inputs: Sequence[Array], dys: Sequence[Array], manner: Manner
    ) -> list[Array]:
        tape, machine = self.tape, _Machine(self, manner)
        machine.pulls, machine.moving = [], {view.buffer for view in tape.inputs}
        machine.run(inputs, None, tape.forward)
        with _in_float64("its derivative"), np.errstate(all="ignore"):
            for view, dy in zip(tape.outputs, dys):
                machine.accumulate(view, torch.from_numpy(np.array(dy, np.float64)))
            while machine.pulls:
                machine.pulls.pop()()
        return [view.of(machine.adjoint(view.buffer)).clone().numpy() for view in tape.inputs]


class _Machine:
    """One replay: a flat tensor for each buffer, and for a derivative another for its adjoint."""

    def __init__(self, replay: TapeReplay, manner: Manner, narrow_ops: Any = None) -> None:
        self.replay, self.manner, self._narrow_ops = replay, manner, narrow_ops
        self.pulls: list[Callable[[], None]] | None = None
        self.moving: set[Buffer] = set()
        """The buffers that depend on the inputs, if it is differentiating."""
        self._memory: dict[Buffer, Tensor] = {}
        self._adjoints: dict[Buffer, Tensor] = {}

    def run(
        self,
        inputs: Sequence[Array] | None,
        dys: Sequence[Array] | None,
        entries: Sequence[Entry],
        then: Sequence[Entry] = (),
    ) -> None:
        tape = self.replay.tape
        ends = [*tape.outputs, *filter(None, tape.gradients), *(x for e in then for x in e.views)]
        last_use = {view.buffer: entry for entry in entries for view in entry.views}
        last_use |= dict.fromkeys(view.buffer for view in ends)  # type: ignore[arg-type]
        for view, array in [*zip(tape.inputs, inputs or ()), *zip(tape.dys, dys or ())]:
            self._write(view, torch.from_numpy(np.array(array, np.float64)))
        for entry in entries:
            if isinstance(entry, Op):
                with _in_float64(entry):
                    self._run_op(entry)
            elif isinstance(entry, Given):
                self._write(entry.target, entry.values)
                self._tape(partial(self._taken, entry.target), entry.target)
            else:
                self._run_kernel(entry)
            for view in entry.views:
                if last_use[view.buffer] is entry:
                    self._memory.pop(view.buffer, None)

    def array(self, view: View) -> Array:
        return view.of(self._flat(view.buffer)).clone().numpy()

    def adjoint(self, buffer: Buffer) -> Tensor:
        if buffer not in self._adjoints:
            self._adjoints[buffer] = torch.from_numpy(np.zeros(buffer.size))
        return self._adjoints[buffer]

    def accumulate(self, view: View, adjoint: Tensor) -> None:
        flat = self.adjoint(view.buffer)
        if may_overlap(view.shape, view.strides):
            elements = view.of(torch.arange(view.buffer.size, device="cpu")).reshape(-1)
            flat.index_add_(0, elements, adjoint.reshape(-1))
        else:
            view.of(flat).add_(adjoint)

    def _flat(self, buffer: Buffer) -> Tensor:
        if buffer not in self._memory:
            flat = self._memory[buffer] = _unwritten(buffer)
            if (initial := buffer.initial) is not None:
                flat[: len(initial)] = initial.to(flat.dtype)
            if buffer in self.replay.typed_in:
                given = flat.numpy(), _precision_of(buffer.dtype), self.replay.narrow_constants
                flat[:] = torch.from_numpy(self.manner.nudged(*given))
        return self._memory[buffer]

    def _write(self, view: View, values: Tensor) -> None:
        if tuple(values.shape) != view.shape:
            raise Unreplayable("the shape of a tensor depends on rounding")
        distinct = tuple(slice(None if step else 1) for step in view.strides)
        target = view.of(self._flat(view.buffer))[distinct]
        target.copy_(values.detach()[distinct].to(target.dtype))

    def _run_op(self, op: Op) -> None:
        is_narrow = bool(self.manner.rounds) and _label(op) in self.manner.rounds
        sources: list[tuple[View, Tensor]] = []
        changed: dict[View, Tensor] = {}

        def argument(value: Any) -> Any:
            if not isinstance(value, View):
                return value if is_narrow and isinstance(value, torch.dtype) else _widened(value)
            tensor = value.of(self._flat(value.buffer))
            if value.buffer in self.moving:  # a copy, as the buffer may be written again
                sources.append((value, tensor := tensor.clone().requires_grad_()))
            if self.manner.keeps_decisions and value in op.choices and tensor.is_floating_point():
                tensor = op.choices[value].double() + (tensor - tensor.detach()).nan_to_num()
            if is_narrow or value in op.mutated:
                tensor = tensor.to(value.buffer.dtype if is_narrow else tensor.dtype, copy=True)
            if value in op.mutated:
                changed.setdefault(value, tensor)
            return tensor

        function, args, kwargs = _callable(op, is_narrow)
        with torch.enable_grad():
            args, kwargs = tree_map(argument, (args, kwargs))
            returned = tree_leaves(function(*args, **kwargs))
        written = dict(changed)
        for view, value, decision in zip(op.results, returned, op.decisions):
            if view and value is not None:
                is_kept = self.manner.keeps_decisions and decision is not None
                written[view] = decision if is_kept else value
            elif decision is not None and not self._takes_the_same_branch(op, value):
                raise Unreplayable("the code would take another branch")
        for view, value in written.items():
            self._write(view, value)
        floats = {view: y for view, y in written.items() if y.is_floating_point()}
        self.moving |= {view.buffer for view, y in floats.items() if y.requires_grad}
        self._tape(partial(self._pull, sources, floats), *floats)

    def _takes_the_same_branch(self, op: Op, answer: object) -> bool:
        is_asked = not (self.manner.keeps_decisions or self.manner.rounds)
        return not is_asked or self.replay.branches.setdefault(id(op), answer) == answer

    def _tape(self, pull: Callable[[], Any], *written: View) -> None:
        if self.pulls is not None and any(view.buffer in self.moving for view in written):
            self.pulls.append(pull)

    def _taken(self, view: View) -> Tensor:
        """The adjoint of what was written there. What it replaced has none from then on."""
        target = view.of(self.adjoint(view.buffer))
        adjoint = target.clone()
        target[tuple(slice(None if step else 1) for step in view.strides)] = 0
        return adjoint

    def _pull(self, sources: Sequence[tuple[View, Tensor]], written: dict[View, Tensor]) -> None:
        pairs = [(y, self._taken(view)) for view, y in written.items()]
        if live := [(y, adjoint) for y, adjoint in pairs if y.requires_grad and adjoint.any()]:
            outputs, adjoints = zip(*live)
            found = torch.autograd.grad(
                outputs, [x for _, x in sources], adjoints, allow_unused=True
            )
            for (view, _), adjoint in zip(sources, found):
                if adjoint is not None:  # a branch that `where` drops gives 0 times infinity
                    self.accumulate(view, torch.where(adjoint.isnan(), 0, adjoint))

    def _run_kernel(self, entry: Kernel) -> None:
        from .triton.arithmetic import Arithmetic

        storages: dict[Buffer, Storage] = {}

        def operand(name: str, view: View) -> Operand:
            buffer = view.buffer
            adjoint = None if self.pulls is None else self.adjoint(buffer).numpy()
            storage = Storage(self._flat(buffer).numpy(), adjoint, buffer in self.moving)
            size = extent(view.shape, view.strides) if all(view.shape) else 0
            dtype = str(buffer.dtype).removeprefix("torch.")
            return Operand(name, storages.setdefault(buffer, storage), view.offset, size, dtype)

        arithmetic, replay = Arithmetic(self.manner.rounds, self.pulls is not None), self.replay
        arithmetic.narrow_ops = self._narrow_ops
        try:
            breaches = entry.launch.mapped(View, operand).run(arithmetic)
        except (Unreplayable, MemoryError):
            raise
        except Exception as error:  # it has run on a GPU
            why = printable(f"{entry.launch.kernel.__name__} cannot be interpreted: {error!r}")
            raise Uninterpretable(why) from error
        replay.breaches = {**breaches, **replay.breaches}
        replay.precision = max(replay.precision, arithmetic.precision, key=lambda p: p.eps)
        self.moving |= {buffer for buffer, storage in storages.items() if storage.moves}
        if self.pulls is not None:
            self.pulls += arithmetic.tape or ()


def require_no_leak(tape: Tape, other: Tape) -> None:
    """A value that leaves as a Python or NumPy number, and comes back, looks like a constant.

    So `other` is a record at other inputs, and its constants must be the same.
    """
    for mine, theirs in zip(tape.entries, other.entries):
        if _numbers_in(mine) != _numbers_in(theirs):
            near = f" near {place(*mine.line)}" if isinstance(mine, Op) else ""
            raise Unreplayable(f"a value leaves its tensor, and comes back as a number{near}")
    for before, after in zip(tape.constants, other.constants):
        if _bytes_of(after.initial) not in map(_bytes_of, [before.initial, before.final]):
            raise Opaque("some of its tensors are computed outside PyTorch")


def outline(tape: Tape) -> list[Any]:
    return [x.overload if isinstance(x, Op) else type(x) for x in tape.entries]


def _numbers_in(entry: Entry) -> list[str]:
    if isinstance(entry, Kernel):
        return list(map(repr, entry.launch.found(float)))
    given = tree_leaves([entry.args, entry.kwargs]) if isinstance(entry, Op) else []
    return [repr(x) for x in given if isinstance(x, float)]


def _bytes_of(tensor: Any) -> bytes:
    return bytes(tensor.view(torch.uint8).numpy().tobytes())


@contextmanager
def _in_float64(what: Op | str) -> Iterator[None]:
    try:
        yield
    except (Unreplayable, MemoryError):
        raise
    except Exception as error:
        if isinstance(what, Op):
            what = f"{what.overload.overloadpacket.__name__} near {place(*what.line)}"
        raise Unreplayable(f"{what} cannot run in float64 on the host") from error


def _callable(
    op: Op, is_narrow: bool
) -> tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]:
    """Without `out=`, which has no derivative, and with no type left to a default."""
    schema, args, kwargs = op.overload._schema, list(op.args), dict(op.kwargs)
    outs = [x.name for x in schema.arguments if x.is_out]
    is_float = all(view and view.buffer.dtype.is_floating_point for view in op.results)
    for k, parameter in enumerate(() if is_narrow else schema.arguments):
        if parameter.name == "half_to_float":
            args[k] = False
        elif parameter.name == "dtype" and parameter.kwarg_only and is_float:
            kwargs["dtype"] = torch.float64
    function = op.overload.overloadpacket if outs else op.overload
    return function, tuple(args), {name: x for name, x in kwargs.items() if name not in outs}


def _widened(value: Any) -> Any:
    if isinstance(value, torch.dtype) and value.is_floating_point:
        return torch.float64
    return torch.device("cpu") if isinstance(value, torch.device) else value


def _unwritten(buffer: Buffer) -> Tensor:
    if buffer.dtype.is_floating_point:
        return torch.from_numpy(np.full(buffer.size, UNWRITTEN).view(np.float64))
    filler = UNWRITTEN_INDEX if buffer.dtype in (torch.int32, torch.int64) else 0
    return torch.full((buffer.size,), filler, dtype=buffer.dtype, device="cpu")


def _label(entry: Entry) -> str:
    if not (isinstance(entry, Op) and entry.results and (view := entry.results[0])):
        return ""
    if not view.buffer.dtype.is_floating_point or view.buffer.dtype == torch.float64:
        return ""
    floats = (x.buffer.dtype for x in entry.views if x.buffer.dtype.is_floating_point)
    precision = max(map(_precision_of, floats), key=lambda each: each.eps)
    name = entry.overload.overloadpacket.__name__.strip("_").replace("to_copy", "a cast")
    return f"{name} in {precision.name} at {place(*entry.line)}"


def _precision_of(dtype: Any) -> Precision:
    limits = torch.finfo(dtype)
    return Precision(str(dtype).removeprefix("torch."), limits.eps, limits.tiny)


def _rounded_in(constant: Buffer) -> set[float]:
    assert constant.initial is not None
    values = constant.initial[: FEW + 1].double().numpy()
    return rounded_among(values, _precision_of(constant.dtype))
