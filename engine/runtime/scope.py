"""Running an op on a dictionary of named tensors."""

from collections.abc import Collection, Mapping, MutableMapping
from typing import Any

import numpy as np

from ...kernels.arrays import Array, is_floating, module_of, to_host
from ...kernels.devices import device_of
from ...kernels.errors import located, require
from ...kernels.spec import Spec
from ...kernels.variable import cast, check_offsets
from ..graph.assignment import assign
from ..graph.net import NetOp
from ..graph.op import Op
from .call import Context
from .executor import Program
from .feed import OFFSETS, read_offsets, require_room_for_offsets


def run(op: Op | NetOp, scope: MutableMapping[str, Any], *, seed: int = 0) -> None:
    """Run `op` on the NumPy or CuPy arrays in `scope`, and put its outputs there.

    The offsets of a batch of sequences are under `NAME@OFFSETS`. Each output has memory of its own.
    """
    require(isinstance(op, Op) or op.sealed, "seal a net before running it")
    net, overwrites = assign(NetOp([op]).seal())
    used = {*net.inputs, *net.outputs}
    # What the net does not read still tells a grad op the shapes of its gradients.
    written = set(net.outputs)
    given = (name for name in scope if name not in written)
    values = {name: _as_array(scope[name]) for name in given}
    inputs = {name: values[name] for name in net.inputs if name in values}
    specs = _specs(values, inputs, used)

    device = device_of(inputs)
    with device.current():
        program = Program(net.leaves(), specs, net.outputs, Context(device, seed=seed))
        program.feed({name: _converted(name, inputs[name], specs[name]) for name in inputs})
        results = program.run()
        last = {overwrites.get(version, version): version for version in net.outputs}
        offsets = {name: program.specs[version].offsets for name, version in last.items()}
        require_room_for_offsets(filter(offsets.get, offsets), used)
        # A kernel may return its input, a view of it, or one array for two outputs.
        scope.update({name: results[version].copy() for name, version in last.items()})
    for name, starts in offsets.items():
        if starts:
            scope[name + OFFSETS] = np.array(starts)
        elif name + OFFSETS not in used:
            scope.pop(name + OFFSETS, None)


def _as_array(value: Any) -> Array:
    """CuPy's `asarray` would copy an array to the current GPU."""
    return np.asarray(value) if module_of(value) is np else value


def _specs(
    values: Mapping[str, Array], inputs: Mapping[str, Array], used: Collection[str]
) -> dict[str, Spec]:
    """Kernels know int64, float32 and float64. A narrower float joins the widest that is read."""
    is_double = any(is_floating(x.dtype) and x.dtype.itemsize >= 8 for x in inputs.values())

    def working_type(dtype: np.dtype[Any]) -> np.dtype[Any]:
        if not is_floating(dtype):
            return np.dtype("int64") if dtype.kind in "biu" else dtype
        wide = is_double if dtype.itemsize < 4 else dtype.itemsize >= 8
        return np.dtype("float64" if wide else "float32")

    specs = {}
    for name, value in values.items():
        starts, key = None, name + OFFSETS
        if key in values and key not in used:
            with located(repr(key)):
                starts = read_offsets(to_host(values[key]))
                check_offsets(starts, value.shape)
        specs[name] = Spec(value.shape, working_type(value.dtype), starts)
    return specs


def _converted(name: str, value: Array, spec: Spec) -> Array:
    if (xp := module_of(value)) is not np:
        return xp.asarray(value, spec.dtype, order="C")
    with located(repr(name)):
        return cast(value, spec.dtype)
