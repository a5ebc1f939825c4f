"""Runs each op of a network on two devices, from the same inputs, and measures how they differ."""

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
from ..closeness import Difference, largest
from ..weights import random_dys

_MARGIN = 32
"""How far a difference must stand above the baseline's own rounding error."""
_TINY = float(np.finfo(np.float32).tiny)
"""CuPy flushes float32 numbers below this to zero."""


@dataclass(frozen=True)
class OutputDeviation:
    """Where one output differs most. Sizes are relative to its largest finite baseline value."""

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
    worst: OutputDeviation


@dataclass(frozen=True)
class NetComparison:
    source: str
    ops: list[OpComparison]
    """In the order that they run, less those whose outputs are empty."""
    notes: list[str]

    @property
    def first_divergence(self) -> OpComparison | None:
        return next((entry for entry in self.ops if entry.worst.diverges), None)


def compare(
    network: Network, feed: Mapping[str, Fed], settings: Settings, devices: tuple[Device, Device]
) -> NetComparison:
    """The first device is the baseline, and runs the plain kernels, forward and backward.

    The second gets the baseline's inputs at every op, so that one difference causes no others.
    """
    baseline = replace(settings, device=devices[0], kernels="plain", optimize=False)
    kernels = "fast" if settings.kernels == "auto" else settings.kernels
    contexts = baseline.context(), replace(settings, device=devices[1], kernels=kernels).context()
    differentiate = network.starts and not any(op.is_grad for op in network.net.leaves())
    devices[0].use()
    run = Run(network.with_backward() if differentiate else network, feed, baseline)
    scope, specs, compared = run.program.scope, run.program.specs, []
    with located(network.source):
        for call in run.program.trace():
            op = call.op
            if op.generated == "seed":  # all ones would hide faults, such as all of softmax's
                seed = scope[op.writes[0]]
                seed[...] = random_dys([seed], settings.seed)[0]
            elif worst := _compare_op(op, scope, specs, *contexts):
                compared.append(OpComparison(op, op.is_grad or bool(op.generated), worst))
    return NetComparison(network.source, compared, list(run.notes))


def _compare_op(
    op: Op,
    scope: Mapping[str, Array],
    specs: Mapping[str, Spec],
    baseline: Context,
    other: Context,
) -> OutputDeviation | None:
    inputs = {name: to_host(scope[name]) for name in op.values_read}
    expected = {name: to_host(scope[name]) for name in op.writes if specs[name].size}
    input_specs = {name: specs[name] for name in op.reads}
    found = _outputs(op, inputs, input_specs, other)
    baseline.device.use()
    deviations = [_deviation(name, a, found[name]) for name, a in expected.items()]
    if any(d.diverges for d in deviations):
        twins = _outputs(op, inputs, _in_other_precision(input_specs), baseline)
        deviations = [
            replace(d, allowed=max(d.allowed, _rounding(expected[d.variable], twins[d.variable])))
            for d in deviations
        ]
    return max(deviations, key=lambda d: (d.diverges, d.size), default=None)


def _outputs(
    op: Op, inputs: Mapping[str, Array], specs: Mapping[str, Spec], context: Context
) -> dict[str, Array]:
    context.device.use()
    program = Program([op], specs, op.writes, context)
    with np.errstate(over="ignore"):
        program.feed(inputs)
    return {name: to_host(value) for name, value in program.run().items()}


def _deviation(name: str, expected: Array, found: Array) -> OutputDeviation:
    is_float, difference = expected.dtype.kind == "f", Difference(found, expected)
    index, gaps = difference.worst, difference.gaps
    scale = _scale(expected)
    allowed = float(np.finfo(expected.dtype).eps) ** (2 / 3) if is_float else 0.0
    if expected.dtype == np.float32:
        allowed = max(allowed, _TINY / scale)
    values = expected[index].item(), found[index].item()
    return OutputDeviation(name, index, values, float(gaps[index]) / scale, allowed)


def _scale(array: Array) -> float:
    return largest(array) or 1.0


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
    in_float32 = largest(Difference(twin, expected).gaps) / _scale(expected)
    return _MARGIN * in_float32 * float(np.finfo(expected.dtype).eps / np.finfo(np.float32).eps)
