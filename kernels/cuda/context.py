"""Context projection. Both gradients gather, so neither needs atomics."""

from ..arrays import Array, ArrayModule
from ..ops.context import context_projection
from ..spec import Sequences, Spec
from .channel_sums import launch_sums, with_channel_sums
from .launch import Kernels, read, servable

_SOURCE = read("context")


def _kernels(
    x: Array | Spec, padding: Array | Spec | None, start: int, length: int, xp: ArrayModule
) -> Kernels:
    channels = 1 if padding is None else padding.size
    sizes = {"WIDTH": x.shape[1], "START": start, "LENGTH": length}
    return with_channel_sums(_SOURCE, xp, x.dtype, channels, 1, **sizes)


@context_projection.fast("gpu", when=servable)
def forward(
    x: Array,
    padding: Array | None,
    *,
    context_start: int,
    context_length: int,
    sequences: Sequences,
    xp: ArrayModule,
    out: Array,
) -> None:
    kernels = _kernels(x, padding, context_start, context_length, xp)
    kernels.each("context", out.size, out, x, padding, sequences.offsets, sequences.owner)


@context_projection.fast_backward("gpu", when=servable)
def backward(
    x: Spec,
    padding: Spec | None,
    dy: Array,
    *,
    context_start: int,
    context_length: int,
    sequences: Sequences,
    xp: ArrayModule,
    out: tuple[Array, Array],
) -> None:
    kernels = _kernels(x, padding, context_start, context_length, xp)
    (dx, dpadding), offsets = out, sequences.offsets
    if dx is not None:
        kernels.each("context_data_grad", dx.size, dx, dy, offsets, sequences.owner)
    if dpadding is not None:
        launch_sums(kernels, "context_weight_grad", len(offsets) - 1, dpadding, dy, offsets)
