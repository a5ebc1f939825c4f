"""Following each leaf's gradient from the passes that make it to the optimizer that uses it."""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch._C import _functorch

from ...frameworks.layout import dense_strides
from ...frameworks.plain import Tensor
from ...replay.shadows import is_dense
from ...replay.tape import AtenOp, Buffer, Given, Tap, View
from ...replay.torch_record import aten
from .reader import address_of, is_freed, leaf_of, local_of
from .record import BackwardPass, Parameter
from .scribe import Scribe

_TRANSFERS = {aten.copy_, aten._foreach_copy_}
_SCALINGS = {aten.mul_, aten.div_, aten._foreach_mul_, aten._foreach_div_}
EDITED = 2e-2
"""A gradient is no multiple of what it was if this share is left. bfloat16 rounds by less."""


@dataclass(eq=False)
class Pending:
    """A leaf whose gradient has not yet been judged."""

    leaf: Tensor
    before: Tensor | None = None
    is_stale: bool = False
    name: str = ""
    backwards: list[BackwardPass] = field(default_factory=list)
    dropped: list[BackwardPass] = field(default_factory=list)
    """Those whose gradient was reset before anything used it."""
    gradient: Tap | None = None
    shipped: Tensor | None = None
    values: Tensor | None = None
    scale: float = 1.0
    """Of the loss, if the optimizer is yet to undo it."""
    is_final: bool = False
    """Whether it was taken before an edit, such as a clip, that is no part of the derivative."""
    is_outside: bool = False
    """Whether some of it comes through nodes that are older than the tape."""

    def take(self, scribe: Scribe, holder: Tensor | None = None) -> None:
        """The gradient as it is now, in the leaf or else in its master copy."""
        gradient = (self.leaf if holder is None else holder).grad
        is_there = gradient is not None and not is_freed(gradient)
        self.gradient, self.shipped = tapped(scribe, gradient) if is_there else (None, None)

    def take_for_good(self, scribe: Scribe) -> None:
        if not self.is_final:
            self.take(scribe)
        self.is_final = True

    def notice_reset(self) -> None:
        """A gradient that was not finite is meant to be dropped, as by a loss scaler."""
        if self.shipped is not None and self.shipped.any() and on_host(self.leaf.grad) is None:
            self.dropped += self.backwards if self.shipped.isfinite().all() else ()
            self.backwards, self.before, self.is_stale = [], None, False

    @property
    def is_parameter(self) -> bool:
        return isinstance(self.leaf, torch.nn.Parameter)

    def keep_values(self) -> None:
        if self.values is None and not is_freed(self.leaf):
            self.values = local_of(self.leaf).detach().to("cpu", copy=True)

    def as_parameter(self, scribe: Scribe, holder: Tensor | None) -> Parameter:
        """`holder` is what an optimizer is about to update, if one is."""
        key, local = leaf_of(self.leaf), local_of(self.leaf)
        parameter = Parameter(self.name, tuple(local.shape), list(scribe.origins[key]))
        parameter.retired, parameter.values = list(scribe.retired[key]), self.values
        parameter.gradient, parameter.shipped = self.gradient, self.shipped
        parameter.before, parameter.is_stale = self.before, self.is_stale and holder is not None
        parameter.hooks = scribe.leaf_hooks.get(self.leaf._cdata, [])
        layouts = getattr(self.leaf, "placements", ())
        parameter.shard_axis = next((x.dim for x in layouts if x.is_shard()), None)
        parameter.is_replicated = any(not x.is_shard() for x in layouts)
        parameter.is_partial = any(
            x.is_partial() for x in getattr(self.leaf.grad, "placements", ())
        )
        names, shapes = (getattr(self.leaf, name, ()) for name in ("_fqns", "_shapes"))
        owner = self.name.rpartition(".")[0]
        parameter.members = [(f"{owner}.{x}".lstrip("."), tuple(y)) for x, y in zip(names, shapes)]
        if holder is not None:
            parameter.is_held = True
            parameter.factor, parameter.is_edited = edit_of(self.shipped, holder.grad)
            parameter.factor /= self.scale
            if parameter.is_edited and scribe.draws is not None:
                parameter.edited = scribe.constant_values(local_of(holder.grad)) / self.scale
        return parameter


def is_linear(op: Any, args: Sequence[Any]) -> bool:
    """Whether a write in place only moves gradients, or scales them by a number."""
    if op is None or op.overloadpacket in _TRANSFERS:
        return True
    return op.overloadpacket in _SCALINGS and isinstance(args[1], int | float)


def on_host(gradient: Tensor | None) -> Tensor | None:
    """A copy as real numbers, or None for zeros."""
    if (
        gradient is None
        or is_freed(gradient)
        or not (dense := local_of(gradient).detach().to_dense()).any()
    ):
        return None
    dense = dense.to("cpu", copy=True)
    return torch.view_as_real(dense.resolve_conj()) if dense.is_complex() else dense


def tapped(scribe: Scribe, tensor: Tensor) -> tuple[Tap, Tensor]:
    local = local_of(tensor)
    if is_dense(local):
        view = scribe.read(local, is_own=True)
        known = scribe.shadows.find(local) is view.buffer
        return scribe.tap(view), scribe.shadows.values(view) if known else view.of(
            view.buffer.initial
        )
    view = scribe.constant(local)
    target = View(Buffer(view.buffer.dtype, view.buffer.size), 0, view.shape, view.strides)
    scribe.add(Given(target, values := view.of(view.buffer.initial), "a sparse gradient"))
    return scribe.tap(target), values


def aligned(
    scribe: Scribe, tensor: Tensor, like: Tensor, batches: dict[int, int]
) -> tuple[Tap, Tensor]:
    """Under `vmap`: summed over the batches that `like` lacks, and laid out as it is."""
    tap, values = tapped(scribe, tensor)
    if not batches:
        return tap, values
    own, wanted, view = _axes_of(tensor), _axes_of(like), tap.view
    sizes, strides = (dict(zip(own, each)) for each in (view.shape, view.strides))
    sizes = {-level: size for level, size in batches.items()} | sizes
    extra = [-level for level in batches if -level not in wanted]
    shape = tuple(sizes[axis] for axis in (*extra, *wanted))
    spread = View(
        view.buffer, view.offset, shape, tuple(strides.get(x, 0) for x in (*extra, *wanted))
    )
    if not extra:
        return scribe.tap(spread), values.as_strided(shape, spread.strides, view.offset)
    kept, axes = shape[len(extra) :], list(range(len(extra)))
    total = View(Buffer(view.buffer.dtype, torch.Size(kept).numel()), 0, kept, dense_strides(kept))
    scribe.add(AtenOp(aten.sum.dim_IntList, (spread, axes), {}, [total], [], [None], scribe.line()))
    summed = values.as_strided(shape, spread.strides, view.offset).double().sum(axes)
    return scribe.tap(total), summed.to(values.dtype)


def batches_of(tensors: Iterable[Tensor]) -> dict[int, int]:
    """The size at each level of `vmap`."""
    pairs = (pair for x in tensors for pair in zip(_axes_of(x), local_of(x).shape))
    return {-axis: size for axis, size in pairs if axis < 0}


def masters_for(masters: Collection[Tensor], pending: Iterable[Pending]) -> dict[Pending, Tensor]:
    """An optimizer may hold wider copies of the leaves, which round to them."""
    found, free = {}, list(masters)
    for each in (x for x in pending if not is_freed(x.leaf)):
        leaf = local_of(each.leaf).detach()
        for k, master in enumerate(free):
            wide = local_of(master).detach()
            if wide.shape == leaf.shape and torch.equal(wide.to(leaf), leaf):
                found[each] = free.pop(k)
                break
    return found


def holds_gradient_in(pending: Pending, addresses: Collection[int]) -> bool:
    local = None if pending.leaf.grad is None else local_of(pending.leaf.grad)
    return local is not None and is_dense(local) and address_of(local) in addresses


def _axes_of(tensor: Tensor) -> list[int]:
    """Of the tensor inside: its own from 0 up, and for each batch minus its level."""
    axes = list(range(tensor.ndim))
    while _functorch.is_functorch_wrapped_tensor(tensor):
        if _functorch.is_batchedtensor(tensor):
            axes.insert(_functorch.maybe_get_bdim(tensor), -_functorch.maybe_get_level(tensor))
        tensor = _functorch.get_unwrapped(tensor)
    return axes


def edit_of(shipped: Tensor | None, given: Tensor | None) -> tuple[float, bool]:
    """The factor between the two, and whether they differ by more than a positive one.

    The factor is NaN if only the second is not finite.
    """
    if shipped is None or given is None:
        return float(shipped is None), shipped is None and given is not None
    now = local_of(given).detach().to_dense().cpu()
    now = torch.view_as_real(now.resolve_conj()) if now.is_complex() else now
    if now.shape != shipped.shape or torch.equal(now, shipped.to(now.dtype)):
        return 1.0, now.shape != shipped.shape
    a, b = (x.reshape(-1).to(torch.promote_types(x.dtype, torch.float32)) for x in (shipped, now))
    old, new = (float(torch.linalg.vector_norm(x, dtype=torch.float64)) for x in (a, b))
    if not (0 < old < math.inf):
        return 1.0, bool(new)
    if not new < math.inf:
        return math.nan, True
    return new / old, float(torch.dist(a * (new / old), b.to(a.dtype))) > EDITED * new
