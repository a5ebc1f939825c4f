"""`jax.test_util.check_grads`."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from ....kernels.errors import require
from ..budget import Budget
from ..entry import gradcheck
from ..frameworks.plain import Tensor
from ..options import UserFunction
from ..report import Mode
from .answer import Answer, Question, answer_to

SUCCESS, FAILURE = None, AssertionError
_MODES = {"fwd": Mode.FORWARD, "rev": Mode.REVERSE}


def check_grads(call: Mapping[str, Any], budget: Budget) -> Answer:
    modes = [mode for name, mode in _MODES.items() if name in call["modes"]]
    answer = answer_to(_questions(call["f"], call["args"], modes, call["order"]), budget)
    if "lin" in call["modes"]:
        return answer.left_to_original("linearize is not checked")
    return answer


def _questions(
    function: UserFunction, args: Any, modes: Sequence[Mode], order: int, path: Sequence[str] = ()
) -> Iterator[Question]:
    """Each mode on the function, and up to `order`, on each mode's derivative of it."""
    require(modes, "neither forward nor reverse mode is asked for")
    args = jax.tree.map(jnp.asarray, tuple(args))
    derivative = "second derivative" if len(path) == 1 else f"derivative of order {len(path) + 1}"
    subject = f"{derivative}, of the {' of the '.join(path)}" if path else ""
    yield subject, partial(gradcheck, function, args, modes=modes, contracts=not path)
    if order <= 1:
        return

    def floats(*args: Any) -> list[Tensor]:
        outputs = map(jnp.asarray, jax.tree.leaves(function(*args)))
        return [y for y in outputs if jnp.issubdtype(y.dtype, jnp.inexact)]

    def jvp(args: Any, tangents: Any) -> Any:
        return jax.jvp(floats, args, tangents)[1]

    def vjp(args: Any, dys: Any) -> Any:
        return jax.vjp(floats, *args)[1](dys)

    if Mode.FORWARD in modes:
        yield from _questions(jvp, (args, _random_like(args)), modes, order - 1, ("JVP", *path))
    if Mode.REVERSE in modes:
        dys = _random_like(floats(*args))
        yield from _questions(vjp, (args, dys), modes, order - 1, ("VJP", *path))


def _random_like(tree: Any) -> Any:
    leaves, structure = jax.tree.flatten(tree)
    keys = jax.random.split(jax.random.key(0), len(leaves))
    return structure.unflatten(jax.random.normal(k, x.shape, x.dtype) for k, x in zip(keys, leaves))
