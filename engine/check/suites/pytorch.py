"""`torch.autograd.gradcheck` and `gradgradcheck`."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch.autograd.gradcheck import GradcheckError

from ....kernels.errors import require
from ..budget import Budget
from ..entry import gradcheck as check
from ..frameworks.plain import Tensor
from ..frameworks.torch_graph import nodes_behind
from ..functions import trees
from ..functions.batched import OVER_DYS
from ..options import UserFunction
from ..report import Mode
from .answer import Answer, Question, answer_to

SUCCESS, FAILURE = True, GradcheckError


def gradcheck(call: Mapping[str, Any], budget: Budget) -> Answer:
    flags = {
        Mode.REVERSE: call["check_backward_ad"],
        Mode.FORWARD: call["check_forward_ad"],
        Mode.BATCHED: call["check_batched_grad"],
    }
    answer = _covered(call, answer_to(_questions(call, flags), budget))
    if call["check_batched_forward_grad"]:
        return answer.left_to_original("vmap of forward mode is not checked")
    return answer


def gradgradcheck(call: Mapping[str, Any], budget: Budget) -> Answer:
    of_gradient = {
        Mode.FORWARD: call["check_fwd_over_rev"],
        Mode.BATCHED: call["check_batched_grad"],
    }
    flags = {Mode.SECOND: call["check_rev_over_rev"]}
    return _covered(call, answer_to(_questions(call, flags, of_gradient), budget))


def _questions(
    call: Mapping[str, Any],
    flags: Mapping[Mode, bool],
    of_gradient: Mapping[Mode, bool] | None = None,
) -> Iterator[Question]:
    function, inputs = call["func"], trees.spread(call["inputs"])
    wrt = [k for k, x in enumerate(inputs) if _is_marked(x)]
    require(wrt, "no input requires a gradient")
    outputs = _outputs_on_copies(function, inputs, wrt)
    waive = [] if call["check_undefined_grad"] else ["partial dy"]
    modes = [mode for mode, is_asked in flags.items() if is_asked]
    further = [mode for mode, is_asked in (of_gradient or {}).items() if is_asked]
    require(modes or further, "no derivative is asked for")
    if modes:
        yield "", partial(check, function, inputs, wrt=wrt, modes=modes, waive=waive)
    if further:
        generator = torch.Generator().manual_seed(0)
        dys = [torch.randn(y.shape, dtype=y.dtype, generator=generator).to(y) for y in outputs]
        arguments = [*inputs, *dys]
        moving = [*wrt, *range(len(inputs), len(arguments))]
        gradient = partial(_gradient, function, wrt, len(inputs))
        subject = "second derivative, of backward with its dys as the last inputs"
        yield subject, partial(check, gradient, arguments, wrt=moving, modes=further)


def _covered(call: Mapping[str, Any], answer: Answer) -> Answer:
    return answer.covering("partial dy", *([OVER_DYS] if call["check_batched_grad"] else []))


def _outputs_on_copies(
    function: UserFunction, inputs: Sequence[Any], wrt: Sequence[int]
) -> list[Tensor]:
    """The original moves its inputs in place, so a function may ignore its arguments."""
    passed = [k for k in wrt if not isinstance(inputs[k], torch.nn.Parameter)]
    copies = {k: inputs[k].detach().clone().requires_grad_().clone() for k in passed}
    outputs = _marked_in(function(*(copies.get(k, x) for k, x in enumerate(inputs))))
    own = {torch.autograd.graph.get_gradient_edge(inputs[k]).node for k in passed}
    require(own.isdisjoint(nodes_behind(outputs)), "the function reaches an input by itself")
    return outputs


def _gradient(function: UserFunction, wrt: Sequence[int], count: int, *args: Any) -> list[Tensor]:
    moving = [args[k].requires_grad_() for k in wrt]
    outputs = _marked_in(function(*args[:count]))
    found = torch.autograd.grad(outputs, moving, args[count:], create_graph=True, allow_unused=True)
    return [gradient for gradient in found if gradient is not None]


def _marked_in(tree: Any) -> list[Tensor]:
    return [value for _, value in trees.leaves(tree) if _is_marked(value)]


def _is_marked(value: object) -> bool:
    return isinstance(value, torch.Tensor) and bool(value.requires_grad)
