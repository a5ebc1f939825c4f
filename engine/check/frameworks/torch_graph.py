"""PyTorch's recorded graph, and a backward for the graphs that `autograd.grad` cannot run."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch.utils.weak import WeakTensorKeyDictionary

from .plain import Tensor


def nodes_behind(outputs: Sequence[Tensor]) -> Iterator[Any]:
    pending = [torch.autograd.graph.get_gradient_edge(y).node for y in outputs if y.requires_grad]
    seen = set()
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += (earlier for earlier, _ in node.next_functions)
            yield node


def is_reentrant(outputs: Sequence[Tensor]) -> bool:
    """Whether a checkpoint will run a backward of its own, which only fills `.grad`s."""
    return any("Checkpoint" in node.name() for node in nodes_behind(outputs))


def accumulated(
    outputs: Sequence[Tensor], inputs: Sequence[Tensor], dys: Sequence[Tensor], retain: bool
) -> list[Tensor | None]:
    """The gradients by way of `backward()`."""
    with grads_set_aside(inputs):
        torch.autograd.backward(outputs, dys, retain_graph=retain)
        return [tensor.grad for tensor in inputs]


@contextmanager
def grads_set_aside(leaves: Iterable[Tensor] = ()) -> Iterator[None]:
    """Their `.grad`s, and every other that a `backward()` fills, start empty and are put back."""
    held = WeakTensorKeyDictionary()  # each probe makes leaves of its own
    backward = torch.autograd.backward

    def set_aside(leaves: Iterable[Tensor]) -> None:
        for leaf in leaves:
            if leaf not in held:
                held[leaf], leaf.grad = leaf.grad, None

    def guarded(tensors: Any, *args: Any, **kwargs: Any) -> None:
        # A checkpoint's own leaves are on no graph until it recomputes.
        nodes = nodes_behind([tensors] if isinstance(tensors, torch.Tensor) else tensors)
        set_aside(node.variable for node in nodes if hasattr(node, "variable"))
        backward(tensors, *args, **kwargs)

    try:
        set_aside(leaves)
        with mock.patch.object(torch.autograd, "backward", guarded):
            yield
    finally:
        for leaf, gradient in held.items():
            leaf.grad = gradient
