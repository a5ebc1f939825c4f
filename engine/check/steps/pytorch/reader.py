"""From a live tensor to a view on a step's tape, with the stop-gradient that it is read through.

The tape holds only what depends on a parameter. All else is a constant, copied when it is read.
"""

import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from ...frameworks.layout import dense_strides, extent
from ...frameworks.plain import Tensor
from ...frameworks.torch_graph import native_definition
from ...replay.base import place
from ...replay.shadows import flat_of, is_dense, view_of
from ...replay.tape import (
    AtenOp,
    Buffer,
    Given,
    KernelLaunch,
    Line,
    StopGradient,
    Tap,
    TapeEntry,
    View,
    copying,
)
from ...replay.torch_record import TapeWriter, aten
from .places import CodeLocation, Places
from .record import EntryContext, Node, Receive, Send, StepTape

LeafKey = tuple[int, int]
"""The addresses of a tensor and of its storage."""


@dataclass(frozen=True)
class Moment:
    """The circumstances of an op."""

    place: CodeLocation = field(default_factory=CodeLocation)
    is_taping: bool = False
    call: Node | None = None
    node: Node | None = None
    """The one whose backward is running."""
    is_backward: bool = False
    is_transformed: bool = False
    """Under `torch.func`, whose wrappers hide which tensors require gradients."""


@dataclass(frozen=True)
class _Tag:
    """On one tensor and its views, unlike others on the same storage."""

    storage: int
    stop: StopGradient | None = None
    alias: Buffer | None = None
    """A copy that stands for its storage, so that it has an adjoint of its own."""
    is_stand_in: bool = False
    is_transformed: bool = False


class _ReaderState(threading.local):
    def __init__(self) -> None:
        self.moment = Moment()
        self.calls: list[Node] = []
        self.region: Node | None = None
        """The ops since gradients were last on: `no_grad`, or a function in C++."""


class Reader(TapeWriter):
    def __init__(self) -> None:
        super().__init__()
        self.record, self.places, self.local = StepTape(), Places(), _ReaderState()
        self.entries = self.record.entries
        self.key = object()
        """Of its nodes, in the metadata of PyTorch's."""
        self.first_nodes = {threading.get_ident(): torch.autograd._get_sequence_nr()}
        self.tainted: set[Buffer] = set()
        self.sources: set[Buffer] = set()
        self.spent: set[Buffer] = set()
        """Those that the next step must not be traced through."""
        self.origins: dict[LeafKey, list[Tap]] = defaultdict(list)
        self.retired: dict[LeafKey, list[Tap]] = defaultdict(list)
        self.blanks: dict[int, tuple[StorageWeakRef, Line | None]] = {}
        """Storages that no op has written, with a line if a forward was under way there."""
        self.arrivals: dict[Buffer, list[tuple[Receive, EntryContext]]] = defaultdict(list)
        self.makers: dict[Buffer, Node] = {}
        """For results of a region or of an opaque op, whose node shows only later."""
        self.forward_leaves: set[LeafKey] = set()
        self.is_live = False
        """Whether a forward is under way."""
        self._leaves: dict[int, tuple[StorageWeakRef, dict[int, View]]] = {}
        self._tracked: set[Buffer] = set()
        self._unsettled: set[Buffer] = set()
        """Those that a collective may still be writing, as no op has used them yet."""
        self._tags: dict[int, _Tag] = {}
        self._aliases: dict[Buffer, set[Buffer]] = defaultdict(set)
        self._returned: dict[int, _Tag] = {}

    # The tape

    @property
    def scope(self) -> EntryContext:
        moment = self.local.moment
        node = moment.call or moment.node or self.local.region
        return EntryContext(moment.place.line, moment.place.module, node, moment.is_backward)

    def line(self) -> Line:
        return self.local.moment.place.line

    def add(self, entry: Any, scope: EntryContext | None = None) -> None:
        scope = scope or self.scope
        self.entries.append(entry)
        self.record.scopes.append(scope)
        if isinstance(entry, AtenOp | KernelLaunch):
            self._unsettled.difference_update(view.buffer for view in entry.reads)
        for view in changes_of(entry):
            self._aliases.pop(view.buffer, None)
        for view in entry.writes if isinstance(entry, KernelLaunch) else changes_of(entry):
            self.tainted.add(view.buffer)
            if scope.is_backward or not self.is_live or self.local.moment.place.is_sharding:
                self.spent.add(view.buffer)
            if scope.node and scope.node is self.local.region:
                self.makers[view.buffer] = scope.node
            else:
                self.makers.pop(view.buffer, None)

    def tap(self, view: View) -> Tap:
        self.add(tap := Tap(view))
        return tap

    def choices(self, read: Any) -> dict[View, Tensor]:
        """They would be most of a step's activations."""
        return {}

    def give(self, view: View, source: str) -> None:
        """Its values were computed out of sight."""
        moment = self.local.moment
        if node := moment.call or moment.node:
            node.opaque = node.opaque or f"it uses {source}"
        self.add(Given(view, self.shadows.values(view), source))

    def forget(self, buffer: Buffer) -> None:
        self.shadows.forget(buffer)
        for table in self._aliases, self.arrivals, self.makers:
            table.pop(buffer, None)

    def retire(self, parameters: Iterable[Tensor]) -> None:
        """An optimizer has updated them."""
        for parameter in parameters:
            leaf, local = leaf_of(parameter), local_of(parameter)
            self.retired[leaf] += self.origins.pop(leaf, [])
            if is_dense(local) and (buffer := self.shadows.find(local)):
                self.forget(buffer)
        for buffer in self.spent & self.shadows.known.keys():
            self.forget(buffer)
        self.spent.clear()

    @property
    def has_living_graph(self) -> bool:
        """Whether the script still holds anything on the tape but a number, such as its loss."""
        self.sweep()
        made = (self.tainted & self.shadows.known.keys()) - self.sources
        return any(buffer.size > 1 for buffer in made)

    def sweep(self) -> None:
        for buffer in self.shadows.freed():
            self.forget(buffer)
        for table in self.blanks, self._leaves:
            for address in [key for key, (storage, _) in table.items() if storage.expired()]:
                del table[address]

    # Tensors

    def is_wanted(self, tensor: Tensor) -> bool:
        """Whether what is made from it may depend on a parameter."""
        if not is_dense(tensor):
            return False
        address = address_of(tensor)
        is_foreign = address in self.blanks and self.blanks[address][1] is not None
        return is_foreign or address in self._leaves or self.shadows.find(tensor) in self.tainted

    def is_parameter(self, tensor: Tensor) -> bool:
        """Whether its storage is a leaf's, and does not come from anything on the tape."""
        buffer = self.shadows.find(tensor)
        return buffer in self.sources if buffer else address_of(tensor) in self._leaves

    def hold(self, leaf: Tensor) -> None:
        """From when its storage is next read, that depends on a parameter."""
        for part in filter(is_dense, parts_of(leaf)):
            storage = StorageWeakRef(part.untyped_storage())
            leaves = self._leaves.setdefault(address_of(part), (storage, {}))[1]
            leaves[leaf._cdata] = view_of(part, Buffer(part.dtype.to_real(), 0))

    def notice(self, tensor: Tensor) -> None:
        """What autograd knows of an op's argument: that it is a leaf, or which node made it."""
        moment = self.local.moment
        if torch._C._functorch.is_functorch_wrapped_tensor(tensor):
            tensor = local_of(tensor)
        if moment.is_transformed and not moment.is_backward and is_inexact(tensor):
            self._notice_transformed(tensor)
        if not (tensor.requires_grad and (moment.is_taping or moment.call)):
            return
        if is_wrapper(tensor):
            for part in filter(is_dense, parts_of(tensor)):
                self._tags[part._cdata] = _Tag(address_of(part))
        elif not is_dense(tensor) or (tensor._is_view() and not moment.is_taping):
            return
        if tensor.is_leaf:
            self._notice_leaf(tensor)
        elif not is_wrapper(tensor):
            self._notice_node(tensor)

    def read(self, tensor: Tensor, *, is_overwritten: bool = False, is_own: bool = False) -> View:
        """`is_own` asks for the storage's own buffer, as a write must."""
        shadows, moment, address = self.shadows, self.local.moment, address_of(tensor)
        if (buffer := shadows.find(tensor)) in self.arrivals:
            self._arrive(tensor, shadows.view(tensor))
        if buffer and not is_overwritten and not shadows.holds(tensor, shadows.view(tensor)):
            if buffer in self._unsettled:
                shadows.wrote(tensor)
            elif moment.call or (buffer in self.tainted and buffer not in self.sources):
                self.give(shadows.wrote(tensor), self._written_outside(moment.place.line))
            else:
                self.forget(buffer)
                buffer = None
        blank = None if buffer else self.blanks.pop(address, None)
        is_constant = not (buffer or blank or is_own or tensor.requires_grad)
        is_small = 4 * tensor.nbytes < tensor.untyped_storage().nbytes()
        if is_constant and is_small and address not in self._leaves:  # as a batch of a data set
            return self.constant(tensor)
        is_foreign = bool(blank and blank[1] and not is_overwritten and tensor.numel())
        view = shadows.view(tensor, is_new=bool(blank and (is_overwritten or is_foreign)))
        if blank and blank[1] and is_foreign:
            self.give(View.whole(view.buffer), self._written_outside(blank[1]))
        self._tap_leaves(address, view.buffer)
        if tensor.requires_grad:
            self._tracked.add(view.buffer)
        tag = self._tag_of(tensor)
        if tag and tag.alias and tag.alias in self._aliases.get(view.buffer, ()) and not is_own:
            return replace(view, buffer=tag.alias, stop=self._stop_of(tensor, view.buffer, tag))
        return replace(view, stop=self._stop_of(tensor, view.buffer, tag))

    def constant(self, tensor: Tensor) -> View:
        values = tensor.detach().to_dense().to("cpu", copy=True).contiguous()
        values = values.resolve_conj().resolve_neg()
        flat = flat_of(values)
        return view_of(values, Buffer(flat.dtype, len(flat), flat))

    def constant_values(self, tensor: Tensor) -> Tensor:
        view = self.constant(tensor)
        return view.of(view.buffer.initial)

    def stand_in(self, leaf: Tensor, tensor: Tensor) -> None:
        """The leaf is one for autograd alone."""
        tag = self._tag_of(tensor)
        self._tags[leaf._cdata] = _Tag(
            address_of(leaf), None, tag.alias if tag else None, is_stand_in=True
        )

    def track(self, view: View) -> None:
        """A tensor on this buffer that needs no gradient is cut off from it."""
        self._tracked.add(view.buffer)

    def on_results(self, op: Any, argument: Tensor | None, results: list[Tensor]) -> None:
        """Views inherit their tags, and other results lose any that their address had."""
        tag = self._passed_on(op, argument) if argument is not None and is_dense(argument) else None
        for result in filter(is_dense, results):
            if result is argument and op is not aten.detach_.default:
                continue
            if tag and address_of(result) == tag.storage:
                self._tags[result._cdata] = tag
            else:
                self._tags.pop(result._cdata, None)

    def _passed_on(self, op: Any, argument: Tensor) -> _Tag | None:
        """The tag of a view. A `detach` adds a stop, and so does `no_grad`."""
        moment, here = self.local.moment, self.local.moment.place
        if returned := self._returned.pop(argument._cdata, None):
            return returned
        tag = self._tag_of(argument)
        if tag and tag.stop and not argument.requires_grad:
            return tag
        bare = replace(tag, stop=None) if tag else _Tag(address_of(argument))
        if op.overloadpacket in (aten.detach, aten.detach_):
            is_users = bool(here.code) if moment.is_backward else not here.is_sharding
            is_real = is_users and (argument.requires_grad or self.is_wanted(argument))
            stop = StopGradient(here.line, is_inner=bool(moment.call)) if is_real else None
            return _Tag(bare.storage, stop, bare.alias, is_transformed=moment.is_transformed)
        if argument.requires_grad and not (moment.is_taping or moment.call or here.is_sharding):
            return replace(bare, stop=StopGradient(here.line, False))
        return bare if tag else None

    def cut_off(self, tensor: Tensor) -> None:
        """A detached tensor is about to get a gradient by a write, and its past must get none."""
        if (view := self.read(tensor, is_own=True)).stop:
            self.add(copying(view, replace(view, stop=None), self.line()))
            self._tags[tensor._cdata] = _Tag(address_of(tensor))

    def alias(self, tensor: Tensor, *, when_viewed: bool = False) -> View:
        """From now on it stands apart from the other tensors on its storage.

        PyTorch makes a view of an input that a function returns, and it is that which must.
        """
        own, view = self.read(tensor, is_own=True), self.read(tensor)
        copy = Buffer(view.buffer.dtype, view.buffer.size)
        tag = self._tag_of(tensor)
        stop = tag.stop if tag and tensor.is_leaf and not when_viewed else None
        self.add(
            copying(replace(View.whole(view.buffer), stop=stop), View.whole(copy), self.line())
        )
        self._aliases[own.buffer].add(copy)
        tags = self._returned if when_viewed else self._tags
        tags[tensor._cdata] = _Tag(address_of(tensor), stop, copy)
        return replace(view, buffer=copy, stop=None)

    def node_of(self, grad_fn: Any) -> Node | None:
        node: Node | None = grad_fn.metadata.get(self.key)
        return node

    def is_older(self, grad_fn: Any) -> bool:
        """Than the tape. Each thread numbers its own nodes."""
        first = self.first_nodes.get(threading.get_ident(), 0)
        return bool(grad_fn._sequence_nr() < first) and not self.node_of(grad_fn)

    def _notice_leaf(self, leaf: Tensor) -> None:
        moment, tag = self.local.moment, None if is_wrapper(leaf) else self._tag_of(leaf)
        if tag and tag.is_stand_in:
            return
        if not moment.is_backward:
            self.forward_leaves.add(leaf_of(leaf))
        if not (tag and tag.stop):
            self.hold(leaf)
        elif not (moment.call or moment.is_backward):  # as from `x.detach().requires_grad_()`
            buffer = self.read(leaf, is_own=True).buffer
            if tag.alias not in self._aliases.get(buffer, ()):
                self.origins[leaf_of(leaf)].append(self.tap(self.alias(leaf)))

    def _notice_transformed(self, tensor: Tensor) -> None:
        """Any tensor may be one that the transform differentiates by, even a detached one."""
        tag = self._tag_of(tensor) if is_dense(tensor) else None
        if tag and tag.stop and not tag.is_transformed:
            self.origins[leaf_of(tensor)].append(self.tap(self.alias(tensor)))
            self._tags[tensor._cdata] = replace(self._tags[tensor._cdata], stop=None)
        elif not tag or not (tag.stop or tag.alias):
            self.hold(tensor)

    def _notice_node(self, tensor: Tensor) -> None:
        grad_fn, slot = tensor.grad_fn, tensor.output_nr
        node = self.node_of(grad_fn)
        if (
            tensor._is_view()
            and self.is_wanted(tensor)
            and self.shadows.find(tensor) not in self.makers
        ):
            return
        was_wanted, view = self.is_wanted(tensor), replace(self.read(tensor), stop=None)
        if self.is_older(grad_fn):
            self.tainted.add(view.buffer)
            return
        if node and slot in node.outputs:
            if not tensor._is_view() and self._tag_of(tensor) is None:
                self._follow_data(node.outputs[slot].view, view, tensor)
            return
        if not was_wanted:
            self.give(View.whole(view.buffer), f"a result of {grad_fn.name()}")
        maker, native = self.makers.get(view.buffer), native_definition(grad_fn)
        if not node and maker and (native or (maker.opaque and not tensor._is_view())):
            node = maker
            if native:
                node.name, node.definition = native.name, native
                self.record.false_stops.append(StopGradient(node.line, False))
                self.record.nodes.append(node)
        elif tensor._is_view():
            return
        elif not node:
            scope = self._scope_of(view.buffer)
            node = Node(grad_fn.name(), scope.line, scope.module)
            self.record.nodes.append(node)
        grad_fn.metadata[self.key] = node
        if slot not in node.outputs:
            node.outputs[slot] = self.tap(view)

    def _scope_of(self, buffer: Buffer) -> EntryContext:
        """Of the op that made it, which is nearly always one of the last few."""
        recent = zip(self.entries[:-64:-1], self.record.scopes[:-64:-1])
        writers = (s for e, s in recent if any(x.buffer is buffer for x in changes_of(e)))
        return next(writers, self.scope)

    def _follow_data(self, old: View, new: View, tensor: Tensor) -> None:
        """After `x.data = y`, autograd takes y for the x that it was."""
        if old.buffer is not new.buffer and old.shape == new.shape:
            line, shape = self.line(), new.shape
            zeros = View(Buffer(new.buffer.dtype, tensor.numel()), 0, shape, dense_strides(shape))
            stopped = replace(old, stop=StopGradient(line))
            self.add(AtenOp(aten.sub.Tensor, (old, stopped), {}, [zeros], [], [None], line))
            self.add(AtenOp(aten.add_.Tensor, (new, zeros), {}, [new], [new], [None], line))
            self._tags[tensor._cdata] = _Tag(address_of(tensor))

    def _tap_leaves(self, address: int, buffer: Buffer) -> None:
        for leaf, layout in self._leaves[address][1].items() if address in self._leaves else ():
            taps = self.origins[leaf, address]
            fits = layout.offset + extent(layout.shape, layout.strides) <= buffer.size
            if (
                layout.buffer.dtype == buffer.dtype
                and fits
                and not (taps and taps[-1].view.buffer is buffer)
            ):
                if buffer not in self.tainted:
                    self.sources.add(buffer)
                self.tainted.add(buffer)
                taps.append(self.tap(replace(layout, buffer=buffer)))

    def _arrive(self, tensor: Tensor, view: View) -> None:
        """A collective may end long after its call. It has by the time that its result is used."""
        waiting = self.arrivals.pop(view.buffer)
        for receive, scope in waiting:
            if _overlap(receive.target, view):
                self.shadows.update(receive.target, flat_of(tensor))
                self.add(receive, scope)
                self._unsettled.add(view.buffer)
            else:
                self.arrivals[view.buffer].append((receive, scope))

    def _tag_of(self, tensor: Tensor) -> _Tag | None:
        tag = self._tags.get(tensor._cdata)
        return tag if tag and tag.storage == address_of(tensor) else None

    def _stop_of(self, tensor: Tensor, buffer: Buffer, tag: _Tag | None) -> StopGradient | None:
        moment, region = self.local.moment, self.local.region
        if buffer not in self.tainted or not is_inexact(tensor):
            return None
        is_saved = moment.is_transformed and moment.is_backward  # as it saves, it detaches
        if tag and tag.stop and not (tensor.requires_grad or is_saved):
            return tag.stop
        if moment.call:
            return StopGradient(moment.place.line, False, is_inner=True)
        if moment.place.is_sharding:
            return None
        if not moment.is_taping:
            return StopGradient(region.line if region else moment.place.line, False)
        is_followed = tensor.requires_grad or tag or moment.is_transformed
        return (
            StopGradient(moment.place.line) if buffer in self._tracked and not is_followed else None
        )

    def _written_outside(self, line: Line) -> str:
        near = f" near {place(*line)}" * bool(line[0])
        return f"a tensor that something other than PyTorch or Triton writes{near}"


def changes_of(entry: TapeEntry | Send | Receive) -> list[View]:
    if isinstance(entry, Send | Receive):
        return [entry.target] if isinstance(entry, Receive) else []
    return entry.changes if isinstance(entry, KernelLaunch) else entry.writes


def address_of(tensor: Tensor) -> int:
    return int(torch._C._storage_address(tensor))


def leaf_of(tensor: Tensor) -> LeafKey:
    local = local_of(tensor)
    return tensor._cdata, address_of(local) if is_dense(local) else 0


def is_wrapper(tensor: Tensor) -> bool:
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def is_freed(tensor: Tensor) -> bool:
    """As FSDP leaves a parameter between its uses. Interpretation it would crash."""
    local = local_of(tensor)
    if not (is_dense(local) and local.numel()):
        return False
    end = local.storage_offset() + extent(local.shape, local.stride())
    return bool(local.untyped_storage().nbytes() < end * local.itemsize)


def is_inexact(tensor: Tensor) -> bool:
    return bool(tensor.is_floating_point() or tensor.is_complex())


def parts_of(tensor: Tensor) -> Iterator[Tensor]:
    """The plain tensors inside a subclass, such as a DTensor's local one."""
    if is_traceable_wrapper_subclass(tensor):
        inner = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
        yield from (part for x in inner if isinstance(x, torch.Tensor) for part in parts_of(x))
    else:
        yield tensor


def local_of(tensor: Tensor) -> Tensor:
    """Under the wrappers of `torch.func` too."""
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return next(parts_of(tensor), tensor)


def _overlap(a: View, b: View) -> bool:
    ends = (x.offset + extent(x.shape, x.strides) for x in (a, b))
    return max(a.offset, b.offset) < min(ends)
