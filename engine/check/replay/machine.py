"""Running a tape's entries in float64, and differentiating them."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from math import inf
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map

from ....kernels.errors import printable
from ..frameworks.layout import extent, may_overlap
from ..frameworks.plain import Tensor
from ..precision import DOUBLE, Precision
from .base import Manner, Uninterpretable, Unreplayable, place
from .tape import AtenOp, Buffer, Given, KernelLaunch, StopGradient, TapeEntry, View, views_of
from .triton.memory import UNWRITTEN, UNWRITTEN_INDEX, Storage, TensorArgument


class Machine:
    """One replay: a flat tensor for each buffer, and for a derivative another for its adjoint."""

    def __init__(self, entries: Iterable[TapeEntry], manner: Manner) -> None:
        """`entries` are all that it may be asked to run."""
        self.manner = manner
        self.pulls: list[Callable[[], None]] | None = None
        """None unless it is differentiating."""
        self.moving: set[Buffer] = set()
        """The buffers that depend on what it differentiates by."""
        self.stops: Collection[StopGradient] = ()
        """Those that hold."""
        self.breaches: dict[str, str] = {}
        self.precision = DOUBLE
        """The coarsest that its kernels have computed in."""
        self.narrow_ops: dict[str, None] | None = None
        self._memory: dict[Buffer, Tensor] = {}
        self._adjoints: dict[Buffer, Tensor] = {}
        self._rewritten = _rewritten(entries)

    def run(self, entries: Sequence[TapeEntry], kept: Iterable[View] = ()) -> None:
        """A buffer is freed after its last entry, unless it is `kept`."""
        last_use: dict[Buffer, object] = {x.buffer: e for e in entries for x in views_of(e)}
        last_use |= dict.fromkeys(view.buffer for view in kept)
        for entry in entries:
            self.run_entry(entry)
            for view in views_of(entry):
                if last_use[view.buffer] is entry:
                    self._memory.pop(view.buffer, None)

    def run_entry(self, entry: TapeEntry) -> None:
        if isinstance(entry, AtenOp):
            with in_float64(entry):
                self._run_op(entry)
        elif isinstance(entry, Given):
            self.write(entry.target, entry.values)
            self.on_pull(partial(self.taken, entry.target), entry.target)
        elif isinstance(entry, KernelLaunch):
            self._run_kernel(entry)

    def pull_back(self) -> None:
        with in_float64("its derivative"), np.errstate(all="ignore"):
            while self.pulls:
                self.pulls.pop()()

    def values(self, view: View) -> Tensor:
        """They stay as they are."""
        values = view.of(self._flat(view.buffer))
        return values.clone() if view.buffer in self._rewritten else values

    def write(self, view: View, values: Tensor) -> None:
        if tuple(values.shape) != view.shape:
            raise Unreplayable("the shape of a tensor depends on rounding")
        target = view.of(self._flat(view.buffer))[view.distinct]
        target.copy_(values.detach()[view.distinct].to(target.dtype))

    def adjoint(self, view: View) -> Tensor | None:
        """None stands for zeros."""
        flat = self._adjoints.get(view.buffer)
        return None if flat is None else view.of(flat)

    def taken(self, view: View) -> Tensor | None:
        """The adjoint of what was written there. What it replaced has none from then on."""
        if (target := self.adjoint(view)) is None:
            return None
        if view.is_whole and view.buffer not in self._rewritten:
            del self._adjoints[view.buffer]
            return target
        adjoint = target.clone()
        target[view.distinct] = 0
        return adjoint

    def accumulate(self, view: View, adjoint: Tensor) -> None:
        """A branch that `where` drops gives 0 times infinity, which counts as 0."""
        is_adopted = view.buffer not in self._adjoints and _is_laid_out_as(view, adjoint)
        if is_adopted or adjoint.sum().isnan():
            adjoint = adjoint.nan_to_num(0, inf, -inf)
        if is_adopted and _is_laid_out_as(view, adjoint):
            self._adjoints[view.buffer] = adjoint.as_strided((view.buffer.size,), (1,))
        elif may_overlap(view.shape, view.strides):
            elements = view.of(torch.arange(view.buffer.size, device="cpu")).reshape(-1)
            self._flat_adjoint(view.buffer).index_add_(0, elements, adjoint.reshape(-1))
        else:
            view.of(self._flat_adjoint(view.buffer)).add_(adjoint)

    def on_pull(self, pull: Callable[[], Any], *written: View) -> None:
        if self.pulls is not None and any(view.buffer in self.moving for view in written):
            self.pulls.append(pull)

    # What a kind of replay may do its own way

    def initial(self, buffer: Buffer) -> Tensor:
        assert buffer.initial is not None
        return buffer.initial.to(widened(buffer.dtype), copy=True)

    def results(
        self, op: AtenOp, function: Callable[..., Any], args: Any, kwargs: Any
    ) -> list[Any]:
        returned: list[Any] = tree_leaves(function(*args, **kwargs))
        return returned

    def is_kept(self, decision: Tensor) -> bool:
        return self.manner.keeps_decisions

    def on_answer(self, op: AtenOp, answer: object) -> None:
        """Python asked the op for a value, and may have branched on it."""

    def _flat(self, buffer: Buffer) -> Tensor:
        if buffer not in self._memory:
            flat = _unwritten(buffer) if buffer.initial is None else self.initial(buffer)
            if len(flat) < buffer.size:
                flat = torch.cat([flat, _unwritten(buffer)[len(flat) :]])
            self._memory[buffer] = flat
        return self._memory[buffer]

    def _flat_adjoint(self, buffer: Buffer) -> Tensor:
        if buffer not in self._adjoints:
            self._adjoints[buffer] = torch.from_numpy(np.zeros(buffer.size))
        return self._adjoints[buffer]

    def _moves(self, view: View) -> bool:
        is_stopped = view.stop in self.stops
        return self.pulls is not None and view.buffer in self.moving and not is_stopped

    def _run_op(self, op: AtenOp) -> None:
        is_narrow = bool(self.manner.rounds) and label_of(op) in self.manner.rounds
        sources: list[tuple[View, Tensor]] = []
        changed: dict[View, Tensor] = {}

        def argument(value: Any) -> Any:
            if not isinstance(value, View):
                return value if is_narrow and isinstance(value, torch.dtype) else widened(value)
            is_saved = self.pulls is not None  # by autograd, while the buffer may be written again
            tensor = self.values(value) if is_saved else value.of(self._flat(value.buffer))
            if self._moves(value) and tensor.is_floating_point():
                sources.append((value, tensor := tensor.detach().requires_grad_()))
            if self.manner.keeps_decisions and value in op.choices and tensor.is_floating_point():
                tensor = op.choices[value].double() + (tensor - tensor.detach()).nan_to_num()
            if is_narrow or value in op.mutated:
                tensor = tensor.to(value.buffer.dtype if is_narrow else tensor.dtype, copy=True)
            tensor = value.typed(tensor)
            if value in op.mutated:
                changed.setdefault(value, tensor)
            return tensor

        function, args, kwargs = _callable(op, is_narrow)
        with torch.enable_grad():
            args, kwargs = tree_map(argument, (args, kwargs))
            returned, written = self.results(op, function, args, kwargs), dict(changed)
            for view, value, decision in zip(op.results, returned, op.decisions):
                if view and value is not None:
                    is_kept = decision is not None and self.is_kept(decision)
                    written[view] = decision if is_kept else value
                elif decision is not None:
                    self.on_answer(op, value)
            written = {view: view.untyped(y) for view, y in written.items()}
        for view, value in written.items():
            self._keep(view, value)
        # Autograd does not see a write through a stop-gradient, and takes it for the identity.
        unseen = [view for view in changed if view.stop in self.stops]
        floats = {x: y for x, y in written.items() if y.is_floating_point() and x not in unseen}
        self.moving |= {view.buffer for view, y in floats.items() if y.requires_grad}
        self.on_pull(partial(self._pull, sources, floats), *floats)

    def _keep(self, view: View, result: Tensor) -> None:
        """Without a copy, if nothing else is ever written there."""
        buffer = view.buffer
        is_own = buffer not in self._rewritten and buffer not in self._memory
        if is_own and result.dtype == widened(buffer.dtype) and _is_laid_out_as(view, result):
            self._memory[buffer] = result.detach().as_strided((buffer.size,), (1,))
        else:
            self.write(view, result)

    def _pull(self, sources: Sequence[tuple[View, Tensor]], written: dict[View, Tensor]) -> None:
        pairs = [(y, self.taken(view)) for view, y in written.items()]
        if live := [(y, dy) for y, dy in pairs if y.requires_grad and dy is not None and dy.any()]:
            outputs, adjoints = zip(*live)
            # `autograd.grad` would import SymPy to compare the shapes.
            inputs, engine = tuple(x for _, x in sources), torch.autograd.Variable._execution_engine
            found = engine.run_backward(outputs, adjoints, False, False, inputs, True, False)
            for (view, _), adjoint in zip(sources, found):
                if adjoint is not None:
                    self.accumulate(view, adjoint.to_dense())

    def _run_kernel(self, entry: KernelLaunch) -> None:
        from .triton.arithmetic import Arithmetic

        storages: dict[Buffer, Storage] = {}
        flowing = {view.buffer for view in entry.reads if view.stop not in self.stops}

        def operand(name: str, view: View) -> TensorArgument:
            buffer, adjoint = view.buffer, None
            if self.pulls is not None:
                is_open = buffer in flowing or buffer not in self.moving
                adjoint = self._flat_adjoint(buffer).numpy() if is_open else np.zeros(buffer.size)
            storage = Storage(self._flat(buffer).numpy(), adjoint, self._moves(view))
            size = extent(view.shape, view.strides) if all(view.shape) else 0
            dtype = str(buffer.dtype).removeprefix("torch.")
            return TensorArgument(
                name, storages.setdefault(buffer, storage), view.offset, size, dtype
            )

        arithmetic = Arithmetic(self.manner.rounds, self.pulls is not None)
        arithmetic.narrow_ops = self.narrow_ops
        try:
            breaches = entry.launch.mapped(View, operand).run(arithmetic)
        except (Unreplayable, MemoryError):
            raise
        except Exception as error:  # it has run on a GPU
            why = printable(f"{entry.launch.kernel.__name__} cannot be interpreted: {error!r}")
            raise Uninterpretable(why) from error
        self.breaches = {**breaches, **self.breaches}
        self.precision = max(self.precision, arithmetic.precision, key=lambda p: p.eps)
        self.moving |= {buffer for buffer, storage in storages.items() if storage.moves}
        if self.pulls is not None:
            self.pulls += arithmetic.tape or ()


@contextmanager
def in_float64(what: AtenOp | str) -> Iterator[None]:
    try:
        yield
    except (Unreplayable, MemoryError):
        raise
    except Exception as error:
        if isinstance(what, AtenOp):
            what = f"{what.overload.overloadpacket.__name__} near {place(*what.line)}"
        raise Unreplayable(f"{what} cannot run in float64 on the host") from error


def widened(value: Any) -> Any:
    if isinstance(value, torch.dtype) and (value.is_floating_point or value.is_complex):
        return torch.complex128 if value.is_complex else torch.float64
    return torch.device("cpu") if isinstance(value, torch.device) else value


def label_of(entry: TapeEntry) -> str:
    """Of an op that rounds, and else empty."""
    if not (isinstance(entry, AtenOp) and entry.results and (view := entry.results[0])):
        return ""
    if not view.buffer.dtype.is_floating_point or view.buffer.dtype == torch.float64:
        return ""
    floats = (x.buffer.dtype for x in views_of(entry) if x.buffer.dtype.is_floating_point)
    precision = max(map(precision_of, floats), key=lambda each: each.eps)
    name = entry.overload.overloadpacket.__name__.strip("_").replace("to_copy", "a cast")
    return f"{name} in {precision.name} at {place(*entry.line)}"


def precision_of(dtype: Any) -> Precision:
    limits = torch.finfo(dtype)
    return Precision(str(dtype).removeprefix("torch."), limits.eps, limits.tiny)


def _rewritten(entries: Iterable[TapeEntry]) -> set[Buffer]:
    """The buffers whose values may change after they have been read."""
    writes = Counter[Buffer]()
    for entry in entries:
        is_in_place = isinstance(entry, KernelLaunch) or (
            isinstance(entry, AtenOp) and bool(entry.mutated)
        )
        for view in entry.reads if isinstance(entry, KernelLaunch) else entry.writes:
            writes[view.buffer] += 1 + is_in_place + (view.buffer.initial is not None)
    return {buffer for buffer, count in writes.items() if count > 1}


def _is_laid_out_as(view: View, tensor: Tensor) -> bool:
    if not (view.is_whole and tuple(tensor.shape) == view.shape and not tensor.storage_offset()):
        return False
    return all(n < 2 or a == b for n, a, b in zip(view.shape, view.strides, tensor.stride()))


def _callable(
    op: AtenOp, is_narrow: bool
) -> tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]:
    """Without `out=`, which has no derivative, and with no type left to a default."""
    schema, args, kwargs = op.overload._schema, list(op.args), dict(op.kwargs)
    outs = [x.name for x in schema.arguments if x.is_out]
    is_real = all(x and x.buffer.dtype.is_floating_point and not x.is_complex for x in op.results)
    for k, parameter in enumerate(() if is_narrow else schema.arguments):
        if parameter.name == "half_to_float":
            args[k] = False
        elif parameter.name == "dtype" and parameter.kwarg_only and is_real:
            kwargs["dtype"] = torch.float64
    function = op.overload.overloadpacket if outs else op.overload
    if function is torch.ops.aten._foreach_copy_.default:  # which has no derivative
        function = _copy_each
    return function, tuple(args), {name: x for name, x in kwargs.items() if name not in outs}


def _copy_each(targets: list[Tensor], sources: list[Tensor], non_blocking: bool = False) -> None:
    for target, source in zip(targets, sources):
        target.copy_(source)


def _unwritten(buffer: Buffer) -> Tensor:
    if buffer.dtype.is_floating_point:
        return torch.from_numpy(np.full(buffer.size, UNWRITTEN).view(np.float64))
    filler = UNWRITTEN_INDEX if buffer.dtype in (torch.int32, torch.int64) else 0
    return torch.full((buffer.size,), filler, dtype=buffer.dtype, device="cpu")
