"""What PyTorch's backward passes show: how each function is used, and what went unseen."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any, NamedTuple
from weakref import WeakSet

import torch
from torch.autograd.function import BackwardCFunction
from torch.multiprocessing.reductions import StorageWeakRef

from ..definitions import Definition
from ..frameworks.plain import Tensor
from ..frameworks.torch_graph import native_definition, nodes_behind
from ..frameworks.versions import storage_users
from ..report import Mode
from ..steps.pytorch.mode import is_capturing
from ..usage import Usage, layout_of
from .gaps import Gap
from .recorder import Recorder
from .torch_functions import definition_of

COMPILED_EARLIER = Definition("code compiled before the watch", "", 0)
Unobserved = Callable[[Callable[..., Any]], Callable[..., Any]]


class Standing(NamedTuple):
    """What decides how many references PyTorch holds to a dy that nothing else needs."""

    began_the_pass: bool
    is_a_view: bool
    views_a_beginning: bool
    is_a_slice: bool
    """Then its base has other holders, as the other slices of a `cat`, which do not count."""


@dataclass
class _BackwardCall:
    definition: Definition
    usage: Usage
    positions: Mapping[int, int]
    """The position among the output tensors of each of the node's dys."""
    has_run: bool = False
    before: dict[int, tuple[str, Standing, int]] = field(default_factory=dict)
    """Of each dy, as the backward began: a fingerprint, its standing, and its holders."""


class Backwards:
    def __init__(self, recorder: Recorder, unobserved: Unobserved) -> None:
        self.recorder, self._unobserved = recorder, unobserved
        self.seen = WeakSet[Any]()
        """The nodes whose forward was."""
        self._compiled = WeakSet(filter(_is_compiled, torch.autograd.Function.__subclasses__()))
        self._starts = Counter[tuple[StorageWeakRef, int]]()
        """How many passes began with each dy. A weak reference to it would stop `swap_tensors`."""
        self._holders: dict[tuple[Definition, Standing], int] = {}
        """The most that an overwritten dy had."""

    def follow(self, node: Any, definition: Definition, positions: Mapping[int, int]) -> None:
        self.seen.add(node)
        if record := self.recorder.records.get(definition):
            call = _BackwardCall(definition, record.usage, positions)
            node.register_prehook(self._unobserved(partial(self._guarded, self._before, call)))
            node.register_hook(self._unobserved(partial(self._guarded, self._after, call)))

    def begin(self, outputs: Sequence[Any], dys: Sequence[Tensor | None]) -> None:
        """Give a row to whatever carries this pass's gradient, and has not been seen."""
        self._starts = Counter({key: n for key, n in self._starts.items() if not key[0].expired()})
        self._starts.update(_place_of(dy) for dy in dys if dy is not None and _is_plain(dy))
        for node in nodes_behind(outputs):
            if unseen := self._unseen(node):  # if it runs: a pass may want only some gradients
                node.register_prehook(lambda _, unseen=unseen: self.recorder.miss(*unseen))

    def settle(self) -> None:
        """Afterwards, as it runs backward passes of its own."""
        for (definition, standing), holders in self._holders.items():
            usage = self.recorder.records[definition].usage
            usage.shares_dy |= holders > _holders_of_a_private_dy().get(standing, holders)

    def _unseen(self, node: Any) -> tuple[Definition, Gap] | None:
        if not isinstance(node, BackwardCFunction):
            native = native_definition(node)
            return (native, Gap.NATIVE) if native else None
        if node._forward_cls in self._compiled:
            return COMPILED_EARLIER, Gap.COMPILED
        definition = None if node in self.seen else definition_of(node._forward_cls)
        return (definition, Gap.EARLIER) if definition else None

    def _guarded(self, hook: Callable[..., None], call: _BackwardCall, *args: Any) -> None:
        try:
            if self.recorder.is_recording:
                hook(call, *args)
        except Exception:  # nothing may be raised into the script's backward
            call.usage.is_known = False

    def _before(self, call: _BackwardCall, dys: Sequence[Tensor | None]) -> None:
        usage = call.usage
        usage.repeats |= call.has_run
        usage.has_run = call.has_run = True
        if torch.is_grad_enabled():
            usage.modes.add(Mode.SECOND)
        given = {slot: dy for slot in call.positions if (dy := dys[slot]) is not None}
        usage.dy_subsets.add(subset := tuple(call.positions[slot] for slot in given))
        usage.weighted.update(subset)
        for slot, dy in given.items():
            if _is_plain(dy) and not dy.is_contiguous():
                usage.dy_layouts.add(layout_of(dy.shape, dy.stride()))
            if _is_plain(dy) and not is_capturing():
                standing = _standing(dy, self._starts)
                holders = _holders(dy, standing)
                call.before[slot] = _fingerprint(dy), standing, holders

    def _after(self, call: _BackwardCall, _dxs: Any, dys: Sequence[Tensor]) -> None:
        while call.before:
            slot, (fingerprint, standing, holders) = call.before.popitem()
            if _fingerprint(dys[slot]) != fingerprint:
                call.usage.shares_dy |= self._starts[_place_of(dys[slot])] > 1
                key = call.definition, standing
                self._holders[key] = max(self._holders.get(key, 0), holders)


def _is_compiled(kind: Any) -> bool:
    return hasattr(kind, "_aot_id")


def _is_plain(dy: Tensor) -> bool:
    is_wrapped = torch._C._functorch.is_functorch_wrapped_tensor(dy) or not torch._C._has_storage(
        dy
    )
    return (
        type(dy) is torch.Tensor and dy.layout == torch.strided and not (dy.is_nested or is_wrapped)
    )


def _place_of(dy: Tensor) -> tuple[StorageWeakRef, int]:
    return StorageWeakRef(dy.untyped_storage()), dy.storage_offset()


def _standing(dy: Tensor, starts: Collection[tuple[StorageWeakRef, int]]) -> Standing:
    is_a_view, is_in_a_start = dy._base is not None, _place_of(dy) in starts
    is_a_slice = dy.nbytes < dy.untyped_storage().nbytes()
    if is_a_slice:
        return Standing(is_in_a_start and not is_a_view, True, False, True)
    return Standing(is_in_a_start and not is_a_view, is_a_view, is_in_a_start and is_a_view, False)


def _holders(dy: Tensor, standing: Standing) -> int:
    """The references to its memory from inside PyTorch, such as from a residual's other branch."""
    if standing.is_a_slice:
        return int(dy._use_count())
    of_base = 0 if dy._base is None else dy._base._use_count()
    return int(dy._use_count() + storage_users(torch, dy) + of_base)


def _fingerprint(dy: Tensor) -> str:
    """A kernel's writes leave no trace in a tensor's version."""
    dy = dy.detach()
    total = dy.sum(dtype=torch.promote_types(dy.dtype, torch.float32))
    return repr([total.item(), torch.linalg.vector_norm(dy).item()])


class _HookProbe(torch.autograd.Function):  # type: ignore[misc]
    forward = staticmethod(lambda _, x: x + 0)
    backward = staticmethod(lambda _, dy: dy)


@lru_cache(1)
def _holders_of_a_private_dy() -> dict[Standing, int]:
    """The engine's own references, which differ between versions."""
    found, starts = {}, set[tuple[StorageWeakRef, int]]()

    def before(dys: Sequence[Tensor]) -> None:
        standing = _standing(dys[0], starts)
        found[standing] = _holders(dys[0], standing)

    endings: list[Callable[[Tensor], Tensor]] = [
        lambda y: y,
        lambda y: 2 * y,
        lambda y: y.view(2),
        lambda y: 2 * y.view(2),
        lambda y: 2 * torch.cat([y, y.detach()]),
    ]
    with torch.inference_mode(False), torch.enable_grad():
        for ending in endings:
            x = torch.ones(2, 1, device="cpu", requires_grad=True)
            (y := _HookProbe.apply(x)).grad_fn.register_prehook(before)
            starts.add(_place_of(dy := torch.ones_like(end := ending(y))))
            torch.autograd.grad(end, x, dy)
    return found
