"""Every collective as sends and receives, so that the ranks' tapes can be joined into one."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import distributed
from torch.utils._pytree import tree_leaves

from ...definitions import callers
from ...frameworks.layout import dense_strides
from ...frameworks.plain import Tensor
from ...replay.base import Unreplayable
from ...replay.tape import AtenOp, Buffer, Given, Line, TapeEntry, View, copying
from ...replay.torch_record import aten, named
from .record import EntryContext, Receive, Send, Step, StepTape

_REDUCTIONS = "sum", "avg", "product", "min", "max"
"""In the order of `ReduceOp`."""
_SILENT = "barrier", "wait", "check_for_nan", "_wrap_tensor", "mesh_get"


class Channels:
    """Names each message alike on the ranks that send and receive it, by counting."""

    def __init__(self) -> None:
        self._counts = Counter[str]()

    def count(self, op: Any, args: Any, kwargs: Any) -> "Exchange | None":
        name, given = op.overloadpacket.__name__, named(op, args, kwargs)
        if any(word in name for word in _SILENT):
            return None
        group = given.get("process_group", given.get("group_name"))
        if isinstance(group, str):
            group = torch._C._distributed_c10d._resolve_process_group(group)
        elif isinstance(group, torch.ScriptObject) and name != "recv_any_source_":
            group = distributed.ProcessGroup.unbox(group)
        if not isinstance(group, distributed.ProcessGroup) or name == "batch_p2p_ops":
            raise Unreplayable(f"{name} cannot be matched with the other ranks' calls")
        stream, me = group.group_name, group.rank()
        if "tag" in given:
            stream += f" p2p {given.get('src', me)}>{given.get('dst', me)} {given['tag']}"
        self._counts[stream] += 1
        label = f"{stream} #{self._counts[stream]}"
        return Exchange(name.replace("_", ""), label, me, group.size(), args, given)


@dataclass(frozen=True)
class Exchange:
    kind: str
    label: str
    me: int
    size: int
    args: Sequence[Any]
    given: dict[str, Any]

    @property
    def operands(self) -> tuple[Any, Any]:
        """Its outputs and its inputs. A functional one has its outputs only once it has run."""
        is_in_place = self.kind.startswith(("allreduce", "broadcast", "send", "recv"))
        if "group_name" in self.given:
            return None, self.args[0]
        return self.args[0], self.args[0 if is_in_place or self.kind == "reduce" else 1]

    def sends(self) -> Iterator[tuple[str, Tensor]]:
        kind, inputs, me = self.kind, tree_leaves(self.operands[1]), self.me
        if "recv" in kind or (kind in ("broadcast", "scatter") and me != self._root):
            return
        if not self._is_scattering:
            yield from ((self._channel(me, k), x) for k, x in enumerate(inputs))
            return
        axis = self.given.get("shard_dim", 0)
        for k, parts in enumerate(self._shares(inputs, "input_split_sizes", axis)):
            yield from ((self._channel(me, k, rank), x) for rank, x in enumerate(parts))

    def receives(self, result: Any) -> Iterator[tuple[list[str], Tensor]]:
        kind, everyone = self.kind, range(self.size)
        outputs = tree_leaves(result if self.operands[0] is None else self.operands[0])
        if "send" in kind or (kind in ("reduce", "gather") and self.me != self._root):
            return
        to = self.me if self._is_scattering else None
        if "gather" in kind or "alltoall" in kind:
            axis = self.given.get("gather_dim", 0)
            for k, parts in enumerate(self._shares(outputs, "output_split_sizes", axis)):
                yield from (([self._channel(rank, k, to)], y) for rank, y in enumerate(parts))
        else:
            ranks = everyone if "reduce" in kind else [self._root]
            for k, y in enumerate(outputs):
                yield [self._channel(rank, k, to) for rank in ranks], y

    @property
    def reduction(self) -> str:
        """PyTorch 2.7 hides it from a dispatch mode, and its caller still has it."""
        given = self.given.get("reduce_op", "sum")
        if isinstance(given, torch.ScriptObject) and given._has_method("op"):
            given = (*_REDUCTIONS, *["another"] * 8)[given.op()]
        elif isinstance(given, torch.ScriptObject):
            frames = (x for x in callers() if x.f_code.co_filename.endswith("distributed_c10d.py"))
            op = next((x.f_locals["op"] for x in frames if "op" in x.f_locals), None)
            given = getattr(op, "op", op).name if op is not None else "sum"
        if given.lower() not in _REDUCTIONS:
            raise Unreplayable("it reduces over ranks in a way that is not known")
        return str(given.lower())

    @property
    def _root(self) -> int:
        return int(self.given.get("root_rank", self.given.get("src", 0)))

    @property
    def _is_scattering(self) -> bool:
        return "scatter" in self.kind or "alltoall" in self.kind

    def _channel(self, source: int, part: int, target: int | None = None) -> str:
        is_direct = "tag" in self.given
        return f"{self.label} {part}" if is_direct else f"{self.label} {part} {source}>{target}"

    def _shares(self, tensors: list[Tensor], sizes: str, axis: int) -> list[Sequence[Tensor]]:
        """Each list has a tensor for every rank."""
        if self.kind == "allgathercoalesced":
            count = len(tensors) // self.size
            return [tensors[k::count] for k in range(count)]
        is_listed = self.kind in ("allgather", "gather", "scatter", "reducescatter", "alltoall")
        if is_listed:
            return [tensors[k : k + self.size] for k in range(0, len(tensors), self.size)]
        if lengths := self.given.get(sizes):
            return [x.split(list(lengths)) for x in tensors]
        is_flat = "shard_dim" not in self.given
        return [(x.view(-1) if is_flat else x).tensor_split(self.size, axis) for x in tensors]


def joined(steps: Sequence[Step]) -> Step:
    """The ranks' steps as one, in which a message is a buffer like any other."""
    record, messages = StepTape(), dict[str, View]()
    pending = [
        [
            (e, replace(s, rank=x.rank) if x.rank else s)
            for e, s in zip(x.record.entries, x.record.scopes)
        ][::-1]
        for x in steps
    ]
    while any(pending):
        ready = [x for x in pending if x and _is_ready(x[-1][0], messages)]
        queue = (ready or list(filter(None, pending)))[0]
        while True:
            entry, scope = queue.pop()
            for each in _as_ops(entry, scope, messages):
                record.entries.append(each)
                record.scopes.append(scope)
            if not (queue and _is_ready(queue[-1][0], messages)):
                break
    for step in steps:
        record.nodes += step.record.nodes
        record.twins += step.record.twins
        record.escapes += step.record.escapes
        record.recomputed_stops += step.record.recomputed_stops
        record.false_stops += step.record.false_stops
    return replace(
        steps[0],
        record=record,
        backwards=[x for step in steps for x in step.backwards],
        parameters=[x for step in steps for x in step.parameters],
        activations=[x for step in steps for x in step.activations],
        draws=[x for step in steps for x in step.draws],
        notes=list(dict.fromkeys(x for step in steps for x in step.notes)),
        problem=next((step.problem for step in steps if step.problem), ""),
    )


class Message(Buffer):
    """What one rank sends. It is `is_direct` if it goes to one other, as in a pipeline."""

    is_direct = False


def _is_ready(entry: TapeEntry | Send | Receive, messages: dict[str, View]) -> bool:
    return not isinstance(entry, Receive) or all(name in messages for name in entry.channels)


def _as_ops(
    entry: TapeEntry | Send | Receive, scope: EntryContext, messages: dict[str, View]
) -> list[TapeEntry]:
    if isinstance(entry, Send):
        view = entry.view
        buffer = Message(view.buffer.dtype, torch.Size(view.shape).numel())
        buffer.is_direct = " p2p " in entry.channel
        messages[entry.channel] = _dense(buffer, view)
        return [copying(view, messages[entry.channel], scope.line)]
    if not isinstance(entry, Receive):
        return [entry]
    target, count = entry.target, torch.Size(entry.target.shape).numel()
    if not all(name in messages and messages[name].buffer.size == count for name in entry.channels):
        return [Given(target, torch.zeros(target.shape), "a message that no rank was seen to send")]
    parts = [_dense(messages[name].buffer, target) for name in entry.channels]
    if len(parts) == 1:
        return [copying(parts[0], target, scope.line)]
    return _reduced(parts, target, entry.reduction, scope.line)


def _reduced(parts: list[View], target: View, reduction: str, line: Line) -> list[TapeEntry]:
    shape = len(parts), *target.shape
    buffer = Buffer(target.buffer.dtype, torch.Size(shape).numel())
    stack = View(buffer, 0, shape, dense_strides(shape), target.is_complex)
    reduce, axis = {
        "sum": (aten.sum.dim_IntList, [0]),
        "avg": (aten.mean.dim, [0]),
        "product": (aten.prod.dim_int, 0),
        "min": (aten.amin.default, [0]),
        "max": (aten.amax.default, [0]),
    }[reduction]
    return [
        AtenOp(aten.stack.default, (parts,), {}, [stack], [], [None], line),
        AtenOp(reduce, (stack, axis), {}, [target], [], [None], line),
    ]


def _dense(buffer: Buffer, like: View) -> View:
    return View(buffer, 0, like.shape, dense_strides(like.shape), like.is_complex)
