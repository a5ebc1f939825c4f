"""PyTorch's recorded graph, and a backward for the graphs that `autograd.grad` cannot run."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.utils.weak import WeakTensorKeyDictionary

from ..definitions import Definition
from ..patching import patched_on_this_thread
from .plain import Tensor


class _Reentered(Exception):
    pass


def nodes_behind(outputs: Iterable[Tensor | GradientEdge]) -> Iterator[Any]:
    pending = [_node_of(y) for y in outputs]
    seen = set()
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += (earlier for earlier, _ in node.next_functions)
            yield node


def leaves_behind(outputs: Iterable[Tensor | GradientEdge]) -> list[Tensor]:
    kind = torch._C._functions.AccumulateGrad
    return [node.variable for node in nodes_behind(outputs) if isinstance(node, kind)]


def native_definition(node: Any) -> Definition | None:
    """Of a function in C++. PyTorch's own nodes have Python classes, or are in its namespaces."""
    if isinstance(node, BackwardCFunction) or type(node).__name__ in vars(torch._C._functions):
        return None
    name = re.sub(r"^torch::autograd::CppNode<(.*)>$", r"\1", node.name())
    return None if name.startswith(("torch::", "at::", "c10d::")) else Definition(name, "", 0)


def is_reentrant(outputs: Sequence[Tensor]) -> bool:
    """Whether a backward behind them runs a `backward()` of its own, as a checkpoint does.

    That shows only by running it, which uses up the graph.
    """
    live, found = [y for y in outputs if y.requires_grad], list[bool]()
    if not any(isinstance(node, BackwardCFunction) for node in nodes_behind(live)):
        return False

    def reentered(*_: object) -> None:
        found.append(True)
        raise _Reentered

    def run_backward(run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return reentered() if kwargs.get("accumulate_grad") else run(*args, **kwargs)

    with (
        patched_on_this_thread(torch.autograd, "_is_checkpoint_valid", reentered),
        patched_on_this_thread(torch.autograd, "_engine_run_backward", run_backward),
        suppress(Exception),  # the check proper reports what else goes wrong
    ):
        dys = list(map(torch.ones_like, live))
        torch.autograd.grad(live, leaves_behind(live), dys, allow_unused=True)
    return bool(found)


def accumulated(
    outputs: Sequence[Tensor], inputs: Sequence[Tensor], dys: Sequence[Tensor], retain: bool
) -> list[Tensor | None]:
    """The gradients by way of `backward()`."""
    with grads_set_aside(inputs):
        torch.autograd.backward(outputs, dys, retain_graph=retain)
        return [tensor.grad for tensor in inputs]


@contextmanager
def grads_set_aside(leaves: Iterable[Tensor]) -> Iterator[None]:
    """Their `.grad`s, and every other that a `backward()` fills, start empty and are put back."""
    held = WeakTensorKeyDictionary()  # each probe makes leaves of its own

    def set_aside(leaves: Iterable[Tensor]) -> None:
        for leaf in leaves:
            if leaf not in held:
                held[leaf], leaf.grad = leaf.grad, None

    def run_backward(run: Callable[..., Any], outputs: Any, /, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("accumulate_grad"):  # a checkpoint's leaves are on no graph until now
            set_aside(leaves_behind(outputs))
        return run(outputs, *args, **kwargs)

    try:
        set_aside(leaves)
        with patched_on_this_thread(torch.autograd, "_engine_run_backward", run_backward):
            yield
    finally:
        for leaf, gradient in held.items():
            leaf.grad = gradient


def _node_of(output: Tensor | GradientEdge) -> Any:
    if isinstance(output, GradientEdge):
        return output.node
    return output.grad_fn or (get_gradient_edge(output).node if output.requires_grad else None)
