"""LSTM, GRU and RNN.

The forms that PyTorch writes become one `rnn` op for each direction. Others are unrolled.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from .....kernels.cells import CELLS
from .....kernels.errors import require
from ..builder import NetTensor
from .registry import CONVERTERS, require_choice

_USUAL = {"LSTM": ["Sigmoid", "Tanh", "Tanh"], "GRU": ["Sigmoid", "Tanh"], "RNN": ["Tanh"]}
_ACTIVATIONS = ("Sigmoid", "Tanh", "Relu", "HardSigmoid", "Softsign", "Softplus")
ActivationFunction = Callable[[NetTensor], NetTensor]


@dataclass(frozen=True)
class _Direction:
    kind: str
    weights: NetTensor
    bias: NetTensor | None
    peepholes: NetTensor | None
    activations: Sequence[str]
    clip: float | None
    linear_before_reset: int

    def states(self, x: NetTensor, initial: list[NetTensor], active: NetTensor | None) -> NetTensor:
        """As [state, step, batch, width]."""
        cell = self.activations[0].lower() if self.kind == "RNN" else self.kind.lower()
        is_usual = list(self.activations) in (_USUAL[self.kind], ["Relu"])
        is_usual &= self.kind != "GRU" or bool(self.linear_before_reset)
        if is_usual and not self.peepholes and self.clip is None:
            return x.op("rnn", self.weights, _stack(initial), self.bias, active, cell=cell)
        history, before = [initial], len(x.builder.ops)
        for t in range(x.shape[0]):
            if t == 1:
                count = (len(x.builder.ops) - before) * (x.shape[0] - 1)
                x.builder.require_room(count, f"unrolling {x.shape[0]:,} steps")
            new = self._step(x.take(t, 0), history[-1])
            if active:
                moves = active.take(t, 0).reshape(-1, 1)
                new = [moves.op("where", *pair) for pair in zip(new, history[-1])]
            history.append(new)
        return _stack([_stack(each) for each in zip(*history[1:])])

    def _step(self, x: NetTensor, states: list[NetTensor]) -> list[NetTensor]:
        h, width = states[0], states[0].shape[1]
        f, *others = (functools.partial(self._activated, name) for name in self.activations)

        def given(gate: int, source: NetTensor = x) -> NetTensor:
            return source.part(source.ndim - 1, gate * width, (gate + 1) * width)

        def recalled(gate: int, state: NetTensor = h) -> NetTensor:
            product = state.op("matmul", given(gate, self.weights.transpose(1, 0)))
            return product + given(gate, self.bias) if self.bias else product

        def peeping(gate: int, c: NetTensor) -> NetTensor:
            total = given(gate) + recalled(gate)
            return f(total + c * given(gate, self.peepholes) if self.peepholes else total)

        if self.kind == "RNN":
            return [f(given(0) + recalled(0))]
        if self.kind == "GRU":
            z, r = f(given(0) + recalled(0)), f(given(1) + recalled(1))
            n = others[0](
                given(2) + (r * recalled(2) if self.linear_before_reset else recalled(2, r * h))
            )
            return [n + z * (h - n)]
        c = states[1]
        c = peeping(2, c) * c + peeping(0, c) * others[0](given(3) + recalled(3))
        return [peeping(1, c) * CONVERTERS[self.activations[2]](c), c]

    def _activated(self, name: str, x: NetTensor) -> NetTensor:
        clipped = x if self.clip is None else x.op("clip", min=-self.clip, max=self.clip)
        result: NetTensor = CONVERTERS[name](clipped)
        return result


def _stack(parts: Sequence[NetTensor], axis: int = 0) -> NetTensor:
    first, *others = (x.reshape(*x.shape[:axis], 1, *x.shape[axis:]) for x in parts)
    return first.op("concat", *others, axis=axis) if others else first


def _nth(x: NetTensor, k: int) -> NetTensor:
    """As a view, which a gather would not be."""
    return (x if x.shape[0] == 1 else x.part(0, k, k + 1)).reshape(*x.shape[1:])


def _layer(
    kind: str,
    x: NetTensor,
    w: NetTensor,
    r: NetTensor,
    b: NetTensor | None = None,
    lengths: NetTensor | None = None,
    initial_h: NetTensor | None = None,
    initial_c: NetTensor | None = None,
    peepholes: NetTensor | None = None,
    *,
    hidden_size: int | None = None,
    direction: str = "forward",
    layout: int = 0,
    activations: Sequence[bytes] = (),
    clip: float | None = None,
    linear_before_reset: int = 0,
    input_forget: int = 0,
) -> list[NetTensor]:
    require_choice("direction", direction, ("forward", "reverse", "bidirectional"))
    require(not input_forget, "input_forget is not supported")
    backwards = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[direction]
    usual = _USUAL[kind]
    names = [name.decode(errors="replace") for name in activations] or usual * len(backwards)
    require(len(names) >= len(usual) * len(backwards), f"activations {names} are too few")
    for name in names:
        require_choice("activation", name, _ACTIVATIONS)
    starts = [initial_h, initial_c][: CELLS["lstm" if kind == "LSTM" else "gru"].states]
    ranks = zip((x, w, r, b, peepholes, *starts), (3, 3, 3, 2, 2, 3, 3))
    require(all(t.ndim == rank for t, rank in ranks if t), "an input has the wrong number of axes")
    if layout:
        x, starts = x.transpose(1, 0, 2), [each and each.transpose(1, 0, 2) for each in starts]
    (steps, batch, _), (_, gates, width) = x.shape, r.shape
    fits = all(t.shape[0] == len(backwards) for t in (w, r, b, peepholes, *starts) if t)
    require(fits and hidden_size in (None, width), "its weights do not fit its attributes")
    require(steps, "a sequence of no steps is not supported")
    active = lengths and x.builder.constant(np.arange(steps)[:, None]).compare("less", lengths)

    outputs, finals = [], []
    for k, is_backward in enumerate(backwards):
        own = names[k * len(usual) : (k + 1) * len(usual)]
        order = functools.partial(NetTensor.flip, axis=0) if is_backward else lambda tensor: tensor
        given = order(x).op("matmul", _nth(w, k).transpose(1, 0))
        given, bias = (
            (given + _nth(b, k).part(0, 0, gates), _nth(b, k).part(0, gates, 2 * gates))
            if b
            else (given, None)
        )
        layer = _Direction(
            kind, _nth(r, k), bias, peepholes and _nth(peepholes, k), own, clip, linear_before_reset
        )
        initial = [_nth(each, k) if each else x.like(np.zeros((batch, width))) for each in starts]
        states = layer.states(given, initial, active and order(active))
        y = order(_nth(states, 0))
        outputs.append(active.reshape(steps, batch, 1).op("where", y, y.like(0)) if active else y)
        finals.append(states.part(1, steps - 1, steps).reshape(len(starts), batch, width))
    last = [_stack([_nth(final, k) for final in finals], layout) for k in range(len(starts))]
    y = _stack(outputs, 1)
    return [y.transpose(2, 0, 1, 3) if layout else y, *last]


for _kind in _USUAL:
    CONVERTERS[_kind] = functools.partial(_layer, _kind)
