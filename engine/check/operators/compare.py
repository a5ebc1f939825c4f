"""Runs each op of a network on two devices, from the same inputs, and measures how they differ."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from ....kernels.arrays import Array, to_host
from ....kernels.devices import Device
from ....kernels.errors import located
from ....kernels.spec import Spec
from ...graph.network import Network
from ...graph.op import Op
from ...runtime.call import Context
from ...runtime.executor import Program
from ...runtime.feed import Fed
from ...runtime.runner import Run, Settings
from ..contracts import random_dys

_MARGIN = 32
"""How far a difference must stand above the reference's own rounding error."""
_TINY = float(np.finfo(np.float32).tiny)
"""CuPy flushes float32 numbers below this to zero."""


@dataclass(frozen=True)
class Difference:
    """Where one output differs most. Sizes are relative to its largest finite reference value."""

    variable: str
    index: tuple[int, ...]
    values: tuple[float, float]
    size: float
    allowed: float

    @property
    def diverges(self) -> bool:
        return self.size > self.allowed


@dataclass(frozen=True)
class OpComparison:
    op: Op
    in_backward: bool
    worst: Difference


@dataclass(frozen=True)
class Comparison:
    source: str
    ops: list[OpComparison]
    """In the order that they run, less those whose outputs are empty."""
    notes: list[str]

    @property
    def first_divergence(self) -> OpComparison | None:
        return next((entry for entry in self.ops if entry.worst.diverges), None)


def compare(
    network: Network, feed: Mapping[str, Fed], settings: Settings, devices: tuple[Device, Device]
) -> Comparison:
    """The first device is the reference, and runs the plain kernels, forward and backward.

    The second gets the reference's inputs at every op, so that one difference causes no others.
    """
    reference = replace(settings, device=devices[0], kernels="plain", optimize=False)
    kernels = "fast" if settings.kernels == "auto" else settings.kernels
    contexts = reference.context(), replace(settings, device=devices[1], kernels=kernels).context()
    differentiate = network.starts and not any(op.is_grad for op in network.net.leaves())
    devices[0].use()
    run = Run(network.with_backward() if differentiate else network, feed, reference)
    scope, specs, compared = run.program.scope, run.program.specs, []
    with located(network.source):
        for call in run.program.trace():
            op = call.op
            if op.generated == "seed":  # all ones would hide faults, such as all of softmax's
                seed = scope[op.writes[0]]
                seed[...] = random_dys([seed], settings.seed)[0]
            elif worst := _compare_op(op, scope, specs, *contexts):
                compared.append(OpComparison(op, op.is_grad or bool(op.generated), worst))
    return Comparison(network.source, compared, list(run.notes))


def _compare_op(
    op: Op,
    scope: Mapping[str, Array],
    specs: Mapping[str, Spec],
    reference: Context,
    other: Context,
) -> Difference | None:
    inputs = {name: to_host(scope[name]) for name in op.values_read}
    expected = {name: to_host(scope[name]) for name in op.writes if specs[name].size}
    input_specs = {name: specs[name] for name in op.reads}
    found = _outputs(op, inputs, input_specs, other)
    reference.device.use()
    differences = [_difference(name, a, found[name]) for name, a in expected.items()]
    if any(difference.diverges for difference in differences):
        twins = _outputs(op, inputs, _in_other_precision(input_specs), reference)
        differences = [
            replace(d, allowed=max(d.allowed, _rounding(expected[d.variable], twins[d.variable])))
            for d in differences
        ]
    return max(differences, key=lambda d: (d.diverges, d.size), default=None)


def _outputs(
    op: Op, inputs: Mapping[str, Array], specs: Mapping[str, Spec], context: Context
) -> dict[str, Array]:
    context.device.use()
    program = Program([op], specs, op.writes, context)
    with np.errstate(over="ignore"):
        program.feed(inputs)
    return {name: to_host(value) for name, value in program.run().items()}


def _difference(name: str, expected: Array, found: Array) -> Difference:
    is_float = expected.dtype.kind == "f"
    same = (expected == found) | (np.isnan(expected) & np.isnan(found))
    with np.errstate(all="ignore"):
        gaps = abs(np.subtract(expected, found, dtype=np.float64 if is_float else None))
    gaps = np.where(same, 0, np.where(np.isnan(gaps), math.inf, gaps))
    index = tuple(map(int, np.unravel_index(gaps.argmax(), gaps.shape)))
    scale = _scale(expected)
    allowed = float(np.finfo(expected.dtype).eps) ** (2 / 3) if is_float else 0.0
    if expected.dtype == np.float32:
        allowed = max(allowed, _TINY / scale)
    values = expected[index].item(), found[index].item()
    return Difference(name, index, values, float(gaps[index]) / scale, allowed)


def _scale(array: Array) -> float:
    return float(np.max(abs(array), where=np.isfinite(array), initial=0)) or 1.0


def _in_other_precision(specs: Mapping[str, Spec]) -> dict[str, Spec]:
    other = {"float32": "float64", "float64": "float32"}
    return {
        name: replace(spec, dtype=np.dtype(other.get(spec.dtype.name, spec.dtype.name)))
        for name, spec in specs.items()
    }


def _rounding(expected: Array, twin: Array) -> float:
    """What cancellation may cost. The same op in the other precision shows it, for float32."""
    if expected.dtype.kind != "f":
        return 0.0
    with np.errstate(all="ignore"):
        gaps = abs(np.subtract(expected, twin, dtype=np.float64))
    in_float32 = float(np.max(gaps, where=np.isfinite(gaps), initial=0)) / _scale(expected)
    return _MARGIN * in_float32 * float(np.finfo(expected.dtype).eps / np.finfo(np.float32).eps)
