"""Recording a function's forward and backward, at the caller's inputs and in its own types."""

import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np

from ....kernels.arrays import Array, module_of, to_host
from ....kernels.errors import UserCodeError, user_code
from ..pair import copies, results_of
from ..precision import is_float, is_ordinary
from ..replay.base import Replay, ReplayResult, Unreplayable
from ..weights import random_dys
from .function import FunctionPair

POSITIVE = 0.75
"""This share of dy is positive, so that sums grow as in training, and a narrow one stalls."""
SHRINKING = 1 / 16
"""A second record is made with everything up to this much nearer to zero."""


@dataclass(frozen=True)
class Recording:
    replay: Replay
    inputs: list[Array]
    """Those whose gradients are wanted. These and the rest are in float64, on the host."""
    dys: list[Array]
    shipped: ReplayResult
    is_as_shipped: bool
    """Whether recording it changed no result, as it may by running compiled code uncompiled."""


def record(function: FunctionPair, seed: int) -> Recording:
    """Raises `Unreplayable` unless the record is whole."""
    kinds = [*(leaf.kind for leaf in function.signature.leaves), *function.output_kinds]
    if any(kind.is_complex for kind in kinds):
        raise Unreplayable("it uses complex numbers")
    if not all(kind.is_float for kind in function.output_kinds):
        raise Unreplayable("its backward takes a dy for integers")
    outputs = results_of(function.forward, function.inputs, "forward")
    dys = _leaning(random_dys(outputs, seed), seed)
    gradients = results_of(function.backward, [*function.inputs, *dys], "backward")
    wanted = [gradients[k] for k in function.wrt]
    if any(
        dx is None or dx.shape != function.inputs[k].shape for k, dx in zip(function.wrt, wanted)
    ):
        raise Unreplayable("a gradient is missing or misshapen")
    shipped = ReplayResult(_wide(outputs), _wide(wanted))
    try:
        is_torch = function.adapter.package == "torch"
        replay, recorded = (
            _on_a_tape(function, dys) if is_torch else (_traced(function, dys), shipped)
        )
    except UserCodeError:
        raise Unreplayable("it does not run while it is recorded") from None
    pairs = zip([*recorded.outputs, *recorded.gradients], [*shipped.outputs, *shipped.gradients])
    is_same = all(a is None or np.array_equal(a, b, equal_nan=True) for a, b in pairs)
    inputs = _wide([function.inputs[k] for k in function.wrt])
    return Recording(replay, inputs, _wide(dys), shipped, is_same)


def _traced(function: FunctionPair, dys: Sequence[Array]) -> Replay:
    from ..replay.jax_replay import JaxprReplay

    with function.tensors(copies(function.inputs)) as tensors:
        given = tensors, function.wrt, function.dys(dys)
        return JaxprReplay(function.call, function.trace, *given)


def _on_a_tape(function: FunctionPair, dys: Sequence[Array]) -> tuple[Replay, ReplayResult]:
    from ..replay.torch_record import record
    from ..replay.torch_replay import TapeReplay, outline, require_no_leak

    def recorded(share: float) -> Any:
        inputs = [_shrunk(x, share * (k in function.wrt)) for k, x in enumerate(function.inputs)]
        with function.tensors(inputs) as tensors, _uncompiled(), user_code("the function"):
            given = function.dys([_shrunk(dy, share) for dy in dys])
            return record(function.trace, tensors, function.wrt, given)

    tape, run = recorded(0)
    for share in SHRINKING, 2 * function.eps:
        try:
            other, _ = recorded(share)
        except UserCodeError:  # that is outside its domain
            continue
        if outline(other) == outline(tape):
            require_no_leak(tape, other)
            return TapeReplay(tape), run
    raise Unreplayable("the ops that it runs depend on the last digits of its inputs")


def _uncompiled() -> AbstractContextManager[Any]:
    if "torch._dynamo" not in sys.modules:
        return nullcontext()
    stance: AbstractContextManager[Any] = sys.modules["torch"].compiler.set_stance("force_eager")
    return stance


def _leaning(dys: Sequence[Array], seed: int) -> list[Array]:
    """A loss gets a negative one, which a backward that expects 1 is least ready for."""
    rng = np.random.default_rng([seed, 0x1E])
    ups = (rng.random(dy.shape) < POSITIVE * (dy.size > 1) for dy in dys)
    signs = (np.where(up, 1, -1).astype(dy.dtype) for up, dy in zip(ups, dys))
    return [module_of(dy).asarray(abs(dy) * module_of(dy).asarray(s)) for dy, s in zip(dys, signs)]


def _shrunk(array: Array, share: float) -> Array:
    """Each element by its own amount, and equal ones alike, which keeps ties and symmetry."""
    if not (share and is_float(array)):
        return array.copy()
    xp, wide = module_of(array), array.astype(np.float64)
    shrunk = wide * (1 - share * (0.75 + 0.25 * xp.cos(1e3 * wide)))
    return xp.where(is_ordinary(array), shrunk, wide).astype(array.dtype)


def _wide(arrays: Sequence[Array]) -> list[Array]:
    return [to_host(array).astype(np.float64) for array in arrays]
