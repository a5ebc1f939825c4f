"""Where a check's own arithmetic runs: on the device of the arrays that it mixes."""

from collections.abc import Mapping, Sequence

from ....kernels.arrays import Array
from ....kernels.devices import Device, device_of
from ....kernels.errors import require
from .signature import CallSignature


def device_for(signature: CallSignature, wrt: Sequence[int]) -> Device:
    """Inputs that are not checked, such as lengths, may stay on the host."""
    leaves, adapter = signature.leaves, signature.adapter
    arrays = [adapter.array(leaf.tensor) for leaf in leaves]
    device = device_of({leaf.name: array for leaf, array in zip(leaves, arrays)})
    require_on(device, {leaves[k].name: arrays[k] for k in wrt})
    return device


def require_on(device: Device, arrays: Mapping[str, Array]) -> None:
    for name, array in arrays.items():
        found = device_of({name: array})
        require(found == device, f"{name} is on {found}, and other arrays are on {device}; move it")
