"""What PyTorch's backward passes show: how each function is used, and what went unseen."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any
from weakref import WeakSet

import torch
from torch.autograd.function import BackwardCFunction
from torch.utils.weak import WeakIdKeyDictionary

from ..frameworks.plain import Tensor
from ..frameworks.torch_graph import nodes_behind
from ..frameworks.versions import storage_users
from ..report import Mode
from ..usage import Usage, layout_of
from .definitions import Definition
from .gaps import Gap
from .recorder import Recorder
from .torch_functions import definition_of

COMPILED_EARLIER = Definition("code compiled before the watch", "", 0)
Standing = tuple[bool, bool, bool]
"""Whether a dy is one that the pass began with, is a view, and is a view of such a one."""
Unobserved = Callable[[Callable[..., Any]], Callable[..., Any]]


class Backwards:
    def __init__(self, recorder: Recorder, unobserved: Unobserved) -> None:
        self.recorder, self._unobserved = recorder, unobserved
        self.seen = WeakSet[Any]()
        """The nodes whose forward was."""
        self._compiled = WeakSet(filter(_is_compiled, torch.autograd.Function.__subclasses__()))
        self._starts = WeakIdKeyDictionary()
        """How many passes began with each dy."""
        self._holders: dict[tuple[Definition, Standing], int] = {}

    def follow(self, node: Any, definition: Definition, positions: Mapping[int, int]) -> None:
        """`positions` has the position among the output tensors of each of the node's dys."""
        self.seen.add(node)
        if record := self.recorder.records.get(definition):
            hook = partial(self._before, definition, record.usage, positions, [])
            node.register_prehook(self._unobserved(hook))

    def begin(self, outputs: Sequence[Any], dys: Sequence[Tensor | None]) -> None:
        """Give a row to whatever carries this pass's gradient, and has not been seen."""
        for dy in dys:
            if dy is not None:
                self._starts[dy] = self._starts.get(dy, 0) + 1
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
            native = _native(node)
            return (native, Gap.NATIVE) if native else None
        if node._forward_cls in self._compiled:
            return COMPILED_EARLIER, Gap.COMPILED
        definition = None if node in self.seen else definition_of(node._forward_cls)
        return (definition, Gap.EARLIER) if definition else None

    def _before(
        self,
        definition: Definition,
        usage: Usage,
        positions: Mapping[int, int],
        runs: list[None],
        dys: Sequence[Tensor | None],
    ) -> None:
        if not self.recorder.is_recording:
            return
        usage.has_run, usage.repeats = True, usage.repeats or bool(runs)
        runs[:] = [None]
        if torch.is_grad_enabled():
            usage.modes.add(Mode.SECOND)
        for slot, position in positions.items():
            if (dy := dys[slot]) is None:
                continue
            usage.weighted.add(position)
            try:
                self._look_at(dy, definition, usage)
            except Exception:  # nothing may be raised into the script's backward
                usage.is_known = False

    def _look_at(self, dy: Tensor, definition: Definition, usage: Usage) -> None:
        if not _is_plain(dy):
            return
        if not dy.is_contiguous():
            usage.dy_layouts.add(layout_of(dy.shape, dy.stride()))
        elif dy.nbytes >= dy.untyped_storage().nbytes():  # the slices of a `cat` are apart
            usage.shares_dy |= self._starts.get(dy, 0) > 1
            key = definition, _standing(dy, self._starts)
            self._holders[key] = max(self._holders.get(key, 0), _holders(dy))


def _is_compiled(kind: Any) -> bool:
    return hasattr(kind, "_aot_id")


def _native(node: Any) -> Definition | None:
    """PyTorch gives each of its own nodes a Python class, or else has it in its own namespace."""
    if type(node).__name__ in vars(torch._C._functions):
        return None
    name = re.sub(r"^torch::autograd::CppNode<(.*)>$", r"\1", node.name())
    return None if name.startswith(("torch::", "at::", "c10d::")) else Definition(name, "", 0)


def _is_plain(dy: Tensor) -> bool:
    is_wrapped = torch._C._functorch.is_functorch_wrapped_tensor(dy) or not torch._C._has_storage(
        dy
    )
    return (
        type(dy) is torch.Tensor and dy.layout == torch.strided and not (dy.is_nested or is_wrapped)
    )


def _standing(dy: Tensor, starts: Mapping[Tensor, int]) -> Standing:
    return dy in starts, dy._base is not None, dy._base is not None and dy._base in starts


def _holders(dy: Tensor) -> int:
    """The references to its memory from inside PyTorch, such as from a residual's other branch."""
    of_storage = storage_users(torch, dy)
    return int(dy._use_count() + of_storage + (0 if dy._base is None else dy._base._use_count()))


class _Probe(torch.autograd.Function):  # type: ignore[misc]
    forward = staticmethod(lambda _, x: x + 0)
    backward = staticmethod(lambda _, dy: dy)


@cache
def _holders_of_a_private_dy() -> dict[Standing, int]:
    """The engine's own references, which differ between versions."""
    found, starts = {}, WeakIdKeyDictionary()

    def before(dys: Sequence[Tensor]) -> None:
        found[_standing(dys[0], starts)] = _holders(dys[0])

    with torch.inference_mode(False), torch.enable_grad():
        for after in lambda y: y, lambda y: 2 * y, lambda y: y.view(2), lambda y: 2 * y.view(2):
            x = torch.ones(2, 1, device="cpu", requires_grad=True)
            (y := _Probe.apply(x)).grad_fn.register_prehook(before)
            starts[dy := torch.ones_like(end := after(y))] = 1  # type: ignore[no-untyped-call]
            torch.autograd.grad(end, x, dy)
    return found
