"""Registered operators with a fault planted in the gradient of one input."""

import functools
from dataclasses import replace

import numpy as np

from paddle_netop.kernels import registry
from paddle_netop.kernels.kernel import Kernel


def _one_element(gradient):
    wrong = gradient.copy()
    wrong.flat[gradient.size // 2 :: gradient.size or 1] *= 1.5
    return wrong


FAULTS = {
    "scale": lambda right, _: right * 1.01,
    "sign": lambda right, _: -right,
    "one element": lambda right, _: _one_element(right),
    "dropped term": lambda _, without_a_term: without_a_term(),
}


def _without_first(dy):
    """Each element of dy adds one term to a gradient."""
    if isinstance(dy, list):
        return [_without_first(dy[0]), *dy[1:]]
    dy = dy.copy()
    dy.flat[:1] = 0
    return dy


def plant(declared, slot, fault, only=lambda *args: True):
    """Registers the faulty operator. Gives a list that grows whenever the fault changes a value."""
    grad, changes = declared.grad, []
    position = [each.name for each in declared.inputs].index(slot)

    def entries(result):
        slots = list(result) if len(declared.inputs) > 1 else [result]
        variadic = declared.inputs[position].variadic
        return slots, list(slots[position] or [None]) if variadic else [slots[position]]

    def right(args, keywords):
        result = grad.plain.function(*args, **keywords)
        return entries(keywords.get("out", result))

    @functools.wraps(grad.plain.function)
    def faulty(*args, **keywords):
        def without_a_term():
            value = np.array(right([*args[:-1], _without_first(args[-1])], keywords)[1][0])
            right(args, keywords)  # the other buffers must hold right values again
            return value

        slots, gradients = right(args, keywords)
        if gradients[0] is not None and only(*args):
            before = np.array(gradients[0])
            wrong = FAULTS[fault](before, without_a_term)
            if not np.allclose(wrong, before, rtol=1e-9, atol=1e-12):
                changes.append(fault)
            if "out" in keywords:
                gradients[0][...] = wrong
            gradients[0] = wrong
            slots[position] = gradients if declared.inputs[position].variadic else wrong
        return tuple(slots) if len(slots) > 1 else slots[0]

    mutant = replace(declared, variants=[])
    mutant.grad = replace(grad, plain=Kernel(faulty), variants=[], forward=mutant)
    registry._registered[declared.type] = mutant
    return changes
