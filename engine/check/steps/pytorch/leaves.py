"""The leaves whose gradients wait to be judged, and the optimizers that hold them."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any
from weakref import WeakSet

import torch

from ...frameworks.plain import Tensor
from ...replay.base import place
from ...replay.shadows import is_dense
from ..ledger import listed
from .gradients import Pending, edit_of, holds_gradient_in, is_linear, masters_for, on_host
from .reader import address_of, leaf_of
from .record import BackwardPass, Parameter
from .scribe import Scribe

Holders = dict[Pending, Tensor]
"""For each leaf that is about to be updated, what the optimizer holds of it."""


class Leaves:
    """Tensors are known by their addresses."""

    def __init__(self) -> None:
        self.optimizers, self.stepped = WeakSet[Any](), WeakSet[Any]()
        self.pending: dict[int, Pending] = {}
        self.returned: dict[int, Parameter] = {}
        """By `autograd.grad`, in this step."""
        self.judged: set[int] = set()
        self.updated: set[int] = set()
        self.has_stepped = self.is_updated_by_hand = False
        self._last_used: set[int] = set()
        self._used: set[int] = set()
        """Those whose gradients an optimizer has used, and that have not been reset since."""

    def held(self, optimizers: Iterable[Any] | None = None) -> dict[int, Tensor]:
        chosen = list(self.optimizers if optimizers is None else optimizers)
        found = (x for each in chosen for group in each.param_groups for x in group["params"])
        return {x._cdata: x for x in found if isinstance(x, torch.Tensor) and x.requires_grad}

    def enlist(
        self,
        scribe: Scribe,
        backward: BackwardPass,
        leaves: Iterable[Tensor],
        outside: Collection[int],
    ) -> None:
        """Before the pass adds to their gradients."""
        for leaf in leaves:
            pending = self.pending.get(leaf._cdata)
            if pending and backward in pending.backwards:
                continue
            if not pending:
                pending = self.pending[leaf._cdata] = Pending(leaf, on_host(leaf.grad))
                if pending.before is None:
                    self._used.discard(leaf._cdata)
                pending.is_stale = leaf._cdata in self._used
            elif not scribe.has_shards:  # a shard's gradient may be elsewhere until the end
                pending.notice_reset()
            pending.backwards.append(backward)
            pending.is_final = False
            pending.is_outside |= leaf._cdata in outside

    def after_backward(self, scribe: Scribe, backward: BackwardPass, keeps_values: bool) -> None:
        reached = self.reached_by(backward)
        if unnamed := [x for x in reached if not x.name]:
            names = scribe.places.names_of(x.leaf for x in unnamed)
            for k, pending in enumerate(unnamed):
                pending.name = names.get(id(pending.leaf), f"leaf {k}")
        for pending in reached:
            if not pending.is_final:
                pending.take(scribe)
            if keeps_values:
                pending.keep_values()

    def reached_by(self, backward: BackwardPass) -> list[Pending]:
        return [x for x in self.pending.values() if backward in x.backwards]

    def before_write(self, scribe: Scribe, op: Any, args: Any, written: Sequence[Tensor]) -> None:
        """Ranks may yet sum their gradients, so each is taken only as it is first edited."""
        addresses = {address_of(x) for x in written if is_dense(x)}
        for pending in self.pending.values():
            is_update = not self.optimizers and leaf_of(pending.leaf)[1] in addresses
            self.is_updated_by_hand |= is_update
            if not (is_update or holds_gradient_in(pending, addresses)):
                continue
            if is_update or not is_linear(op, args):
                pending.take_for_good(scribe)
            elif op is None or "copy" in op.name():
                pending.is_final = False

    def before_update(
        self, scribe: Scribe, optimizers: Sequence[Any], last: BackwardPass
    ) -> Holders:
        held, known = self.held(optimizers), self.held()
        unread = [x for x in held.values() if x.grad is not None and not scribe.origins[leaf_of(x)]]
        masters = masters_for(unread, (x for key, x in self.pending.items() if key not in known))
        own = held.keys() & self.pending.keys() - {x._cdata for x in masters.values()}
        holders = {self.pending[key]: x for key, x in held.items() if key in own} | masters
        backwards = [backward for x in holders for backward in x.backwards] or [last]
        lost = [x for key, x in held.items() if key not in self.pending and x.grad is None]
        names = scribe.places.names_of(lost) if lost else {}
        for k, leaf in enumerate(lost):
            name = names.get(id(leaf), f"parameter {k}")
            holders[Pending(leaf, name=name, backwards=backwards)] = leaf
        scale = getattr(optimizers[0], "grad_scale", None)  # a fused optimizer unscales by itself
        for pending, holder in holders.items():
            pending.scale = 1.0 if scale is None else float(scale)
            is_moved = pending in masters and not pending.gradient  # as by a hook
            if is_moved or (scribe.is_distributed and not pending.is_final):
                pending.take(scribe, holder)
        return holders

    def after_update(self, optimizer: Any) -> bool:
        """Whether it has updated any for the first time, and no checked step has covered them."""
        used = {key for key, x in self.held([optimizer]).items() if x.grad is not None}
        self._used, self._last_used, self.has_stepped = self._used | used, used, True
        is_news = bool(used - self.judged - self.updated)
        self.updated |= used
        return is_news

    def misassigned(self, optimizer: Any) -> Iterator[tuple[str, str]]:
        """Those that hold another gradient than was returned for them, and whose, if anyone's."""
        for key, leaf in self.held([optimizer]).items():
            if (own := self.returned.get(key)) and edit_of(own.shipped, leaf.grad)[1]:
                others = (
                    x for x in self.returned.values() if x.shipped is not None and x.shipped.any()
                )
                owners = (x.name for x in others if edit_of(x.shipped, leaf.grad) == (1, False))
                yield own.name, next(owners, "")

    def forget_earlier_uses(self) -> None:
        """Than the last step's. Unwatched passes may have reset those, and filled them again."""
        self._used = set(self._last_used)

    @property
    def awaits_an_optimizer(self) -> bool:
        """One that has yet to take a step, as a generator's does while its critic takes five."""
        waiting = (each for each in self.optimizers if each not in self.stepped)
        return bool(self.held(waiting).keys() - self.judged)

    def unused(self, scribe: Scribe) -> Iterator[str]:
        pending, held = self.pending, self.held()
        kept = {backward for x in pending.values() for backward in x.backwards}
        for backward in {backward for x in pending.values() for backward in x.dropped} - kept:
            where = place(*backward.line)
            yield f"the gradients of the backward at {where} are reset before any optimizer's step"
        has_masters = any(key not in pending and x.grad is not None for key, x in held.items())
        idle = [x.name for key, x in pending.items() if key not in held and x.is_parameter]
        if idle and not (has_masters or scribe.has_shards):
            yield f"no optimizer holds {listed(idle)}, so the gradient goes unused"

    def take_out(self, scribe: Scribe, first: Sequence[Pending], held_only: bool) -> list[Pending]:
        """These and, unless there are shards, every other leaf that the same passes reached."""
        held, chosen = self.held(), dict.fromkeys(first)
        backwards = {backward for x in first for backward in x.backwards}
        for key, pending in list(self.pending.items()):
            is_beside = backwards.issuperset(pending.backwards)
            if is_beside and not scribe.has_shards and (key in held or not held_only):
                chosen[pending] = None
            if pending in chosen or (key not in held if scribe.is_distributed else is_beside):
                del self.pending[key]
        if scribe.is_distributed and not held and any(x.is_parameter for x in chosen):
            return [x for x in chosen if x.is_parameter]  # each rank's data has a factor of its own
        return list(chosen)

    def as_parameters(
        self,
        scribe: Scribe,
        chosen: Sequence[Pending],
        backwards: Collection[BackwardPass],
        holders: Mapping[Pending, Tensor],
    ) -> Iterator[Parameter]:
        """Those whose gradients are the work of these passes, and wholly on the tape."""
        for pending in chosen:
            is_seen = pending.gradient and scribe.origins[leaf_of(pending.leaf)]
            is_outside = pending.is_outside or (scribe.has_older_nodes and not is_seen)
            if not (is_outside or any(x in backwards for x in pending.dropped)):
                yield pending.as_parameter(scribe, holders.get(pending))
                if pending.gradient:
                    self.judged |= {pending.leaf._cdata, holders.get(pending, pending.leaf)._cdata}
