"""Running an op on a dictionary of named tensors."""

from collections.abc import Iterable, MutableMapping
from typing import Any

import numpy as np

from ...kernels.arrays import Array, module_of
from ...kernels.devices import CPU, Device
from ...kernels.errors import require
from ...kernels.spec import Spec
from ...kernels.variable import check_offsets
from ..graph.assignment import single_assignment
from ..graph.net import NetOp
from ..graph.op import Op
from .call import Context
from .executor import Program
from .feed import OFFSETS


def run(op: Op | NetOp, scope: MutableMapping[str, Any], *, seed: int = 0) -> None:
    """Run `op` on the NumPy or CuPy arrays in `scope`, and put its outputs there.

    The offsets of a batch of sequences are under `NAME@OFFSETS`.
    """
    require(isinstance(op, Op) or op.sealed, "seal a net before running it")
    original = NetOp([op]).seal()
    net = single_assignment(original)
    values = {k: module_of(v).asarray(v) for k, v in scope.items() if not k.endswith(OFFSETS)}
    specs = {name: _spec(value, scope.get(name + OFFSETS)) for name, value in values.items()}
    specs = {k: spec for k, spec in specs.items() if k in net.inputs or k not in net.outputs}
    device = device_of(values.values())

    program = Program(net.leaves(), specs, context=Context(device, seed=seed))
    program.feed({name: values[name] for name in specs})
    results = program.run()
    last = {
        old: new
        for a, b in zip(original.leaves(), net.leaves())
        for old, new in zip(a.writes, b.writes)
    }
    for name, version in last.items():
        scope[name] = results[version]
        scope.pop(name + OFFSETS, None)
        if offsets := program.specs[version].offsets:
            scope[name + OFFSETS] = np.array(offsets)


def device_of(arrays: Iterable[Array]) -> Device:
    on_gpu = (array for array in arrays if module_of(array) is not np)
    return next((Device("gpu", array.device.id, module_of(array)) for array in on_gpu), CPU)


def _spec(value: Array, offsets: Any) -> Spec:
    if offsets is None:
        return Spec(value.shape, value.dtype)
    starts = tuple(map(int, offsets))
    check_offsets(starts, value.shape)
    return Spec(value.shape, value.dtype, starts)
