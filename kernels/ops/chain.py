"""Several elementwise operators as one. Each step runs that operator's own plain kernels."""

import functools
from collections.abc import Sequence
from typing import Annotated, Any, Literal

import msgspec
import numpy as np

from .. import Array, ArrayModule, Operator, Sample, Slot, Spec, operator, require, tied, uniform
from ..attributes import Count
from ..symbols import Symbol
from . import activation, arithmetic, broadcasting, functions, selection
from .broadcasting import broadcast_shape, unbroadcast

LINKS: dict[str, Operator] = {
    declared.type: declared
    for declared in (
        *(broadcasting.elementwise_add, broadcasting.elementwise_sub, broadcasting.elementwise_mul),
        *(broadcasting.elementwise_div, selection.elementwise_max, arithmetic.scale),
        *(activation.relu, activation.sigmoid, activation.tanh, functions.gelu, functions.clip),
        *(functions.exp, functions.log, functions.sqrt, functions.erf, functions.absolute),
        *(functions.hardtanh, functions.softplus),
    )
}
"""The operators that a chain may hold."""

Activation = Literal["relu", "clip", "sigmoid", "tanh"]
ACTIVATIONS = {"relu": "relu", "hardtanh": "clip", "sigmoid": "sigmoid", "tanh": "tanh"}
"""The operators whose gradient follows from their output, and what `add_activation` calls them."""


class Step(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """An operator, the values that it reads, and whichever attributes it has."""

    type: str
    inputs: tuple[Count, ...] = (0,)
    scale: float = 1.0
    min: float | None = None
    max: float | None = None
    approximate: bool = False

    def value(self, operands: list[Array], xp: ArrayModule) -> Array:
        kernel, out = LINKS[self.type].plain, None
        if "out" in kernel.keywords:
            out = _blank(operands, xp)
        result = kernel(operands, {**msgspec.structs.asdict(self), "xp": xp, "out": out})
        return result if out is None else out

    def gradients(self, operands: list[Array], y: Array, dy: Array, xp: ArrayModule) -> list[Array]:
        grad = LINKS[self.type].grad
        assert grad is not None
        given = [x for x, slot in zip([*operands, y, dy], grad.inputs) if slot.reads != "nothing"]
        offered = {**msgspec.structs.asdict(self), "xp": xp, "wanted": (True, True)}
        result = grad.plain(given, offered)
        return list(result) if len(operands) > 1 else [result]


def _blank(operands: list[Array], xp: ArrayModule) -> Array:
    if isinstance(operands[0], Symbol):
        return type(operands[0])(None)
    return xp.empty(np.broadcast_shapes(*(x.shape for x in operands)), operands[0].dtype)


def _values(xs: Sequence[Array], steps: Sequence[Step], xp: ArrayModule) -> list[Array]:
    values = list(xs)
    for step in steps:
        values.append(step.value([values[k] for k in step.inputs], xp))
    return values


def _sample(inputs: list[Any], *steps: tuple[Any, ...]) -> Sample:
    described = [{"type": kind, "inputs": reads, **dict(*more)} for kind, reads, *more in steps]
    return Sample(inputs, steps=described)


@operator(
    [Slot("X", variadic=True)],
    samples=[
        _sample(
            [(3, 4), (3, 4)],
            *[("sigmoid", [0]), ("elementwise_mul", [0, 2]), ("elementwise_mul", [3, 1])],
        ),
        _sample([(2, 3, 4), (4,)], ("elementwise_add", [0, 1]), ("gelu", [2])),
        _sample(
            [(2, 1, 4), uniform((3, 1), 0.5, 2), ()],
            *[("sqrt", [1]), ("elementwise_div", [0, 3]), ("erf", [4])],
            *[("elementwise_sub", [5, 2]), ("scale", [6], {"scale": -0.5}), ("exp", [7])],
        ),
        _sample(
            [tied((3, 5)), uniform((5,), 0.1, 3)],
            *[("abs", [0]), ("log", [1]), ("elementwise_max", [2, 3]), ("tanh", [4])],
            *[("clip", [5], {"max": 0.7}), ("relu", [0]), ("elementwise_add", [6, 7])],
        ),
    ],
)
def elementwise_chain(
    xs: list[Array],
    *,
    steps: Annotated[tuple[Step, ...], msgspec.Meta(min_length=1)],
    xp: ArrayModule,
) -> Array:
    """Out = the result of the last of `steps`. Backward computes the others again.

    A step is an elementwise operator's `type` and attributes, and its `inputs` as numbers, which
    count through X and then through the earlier steps.
    """
    return _values(xs, steps, xp)[-1]


@elementwise_chain.shape
def elementwise_chain_shape(xs: list[Spec], *, steps: Sequence[Step]) -> Spec:
    for number, step in enumerate(steps):
        require(step.type in LINKS, f"steps[{number}]: a chain holds only {', '.join(LINKS)}")
        arity, known = len(LINKS[step.type].inputs), len(xs) + number
        fits = len(step.inputs) == arity and max(step.inputs) < known
        require(fits, f"steps[{number}]: {step.type} needs {arity} inputs, numbered below {known}")
        functions.clip_shape(xs[0], min=step.min, max=step.max)
    unread = set(range(len(xs) + len(steps) - 1)).difference(*(step.inputs for step in steps))
    require(not unread, f"no step reads value {min(unread, default=0)}")
    return broadcast_shape(*xs)


@elementwise_chain.backward
def elementwise_chain_grad(
    xs: list[Array], dy: Array, *, steps: Sequence[Step], xp: ArrayModule
) -> list[Array]:
    values = _values(xs, steps, xp)
    gradients = {len(values) - 1: dy}
    for number, step in reversed(list(enumerate(steps, len(xs)))):
        operands = [values[k] for k in step.inputs]
        parts = step.gradients(operands, values.pop(), gradients.pop(number), xp)
        for k, part in zip(step.inputs, parts):
            gradients[k] = gradients[k] + part if k in gradients else part
    return [gradients[k] for k in range(len(xs))]


@operator(
    [Slot("X", variadic=True, grad_needs="shape")],
    [Slot("Out", grad_needs="value")],
    samples=[
        Sample([(3, 4), (4,)], activation="relu"),
        Sample([(2, 3, 4, 5), (3, 1, 1), (2, 3, 4, 5)], activation="clip", min=0.0, max=1.5),
        Sample([(2, 1, 4), (3, 1)], activation="tanh"),
        Sample([(5,)], activation="sigmoid"),
    ],
)
def add_activation(
    xs: list[Array],
    *,
    activation: Activation,
    min: float | None = None,
    max: float | None = None,
    xp: ArrayModule,
) -> Array:
    """Out = activation(X[0] + X[1] + …), broadcasting. `min` and `max` are those of `clip`.

    Backward needs only Out, which the next layer keeps anyway. So the gradient of `clip` stops at a
    bound, as that of `hardtanh` does.
    """
    return Step(activation, min=min, max=max).value([functools.reduce(xp.add, xs)], xp)


@add_activation.shape
def add_activation_shape(xs: list[Spec], *, min: float | None, max: float | None) -> Spec:
    return functions.clip_shape(broadcast_shape(*xs), min=min, max=max)


@add_activation.backward
def add_activation_grad(
    xs: list[Spec],
    y: Array,
    dy: Array,
    *,
    activation: str,
    min: float | None,
    max: float | None,
    xp: ArrayModule,
) -> list[Array]:
    # y lies strictly between the bounds of a clip just where its input does.
    kind = "hardtanh" if activation == "clip" else activation
    (dsum,) = Step(kind, min=min, max=max).gradients([y], y, dy, xp)
    return [unbroadcast(dsum, x.shape) for x in xs]
