"""Which axis of each input holds the examples.

A file can only hint at it: a first axis may be time, and a null one a length. But the order of
examples, unlike that of time steps or features, does not change the loss, and that can be tried.
"""

import numpy as np

from ...kernels.arrays import Array
from ...kernels.errors import InputError, UserCodeError
from ..graph.net import NetOp
from ..graph.network import Network
from ..graph.subnets import subnets
from ..runtime.runner import Settings
from .dataset import Axes, Dataset, example_names
from .sizing import Sizing
from .trial import Trial, differ

DEFAULT_BATCH = 64
_TRIAL_BATCH = 4


def find_examples(sizing: Sizing, settings: Settings, flag: str) -> Dataset:
    """Along each input's only null axis, or its first: whichever alone stands the trial."""
    network = sizing.network
    shapes = {name: network.variables[name].shape or () for name in example_names(network)}
    candidates = [dict.fromkeys(shapes, 0)]
    if all(shape.count(None) == 1 for shape in shapes.values()):
        marked = {name: shape.index(None) for name, shape in shapes.items()}
        candidates = [marked, *candidates] if any(marked.values()) else candidates

    errors, fitting = [], []
    for axes in candidates:
        try:
            data = Dataset(network, axes, sizing.feed, settings.dtype, flag)
            if _order_matters(sizing, data, settings):
                cause = f"the loss changes with the order along {_text(data.axes)}"
                raise _unclear(network, cause, "make the number of examples each input's only null")
            fitting.append(data)
        except InputError as error:
            errors.append(error)
    if not fitting:
        raise errors[0]
    if fitting[0].axes != fitting[-1].axes:
        cause = f"it could be {_text(fitting[0].axes)}, or else {_text(fitting[1].axes)}"
        raise _unclear(network, cause, "put the examples first, and make that size null")
    return fitting[0]


def batch_size(network: Network, axes: Axes, settings: Settings) -> int:
    name, axis = next(iter(axes.items()))
    first = network.variables[name]
    rows = (first.shape or ())[axis]
    declared = len(first.offsets) - 1 if rows and first.offsets else rows
    return settings.batch or declared or network.batch or DEFAULT_BATCH


def _order_matters(sizing: Sizing, data: Dataset, settings: Settings) -> bool:
    """Runs a batch in two orders, in float64. Shapes that do not fit raise."""
    network = sizing.network
    others = _revealing(network, data.inputs.values(settings.seed, without=data.names))
    trial = Trial(sizing, data, others, settings)
    examples = (
        np.arange(sizing.fixed_batch(data.axes) or min(_TRIAL_BATCH, data.count)) % data.count
    )
    try:
        net = trial.prepared(examples)[0].net
    except InputError:  # the net takes one size only
        examples = np.arange(min(batch_size(network, data.axes, settings), data.count))
        net = trial.prepared(examples)[0].net
    if _is_random(net):
        return False
    try:
        return differ(trial.loss(examples), trial.loss(np.roll(examples, 1)))
    except (InputError, UserCodeError, MemoryError):  # if training fails too, it will say where
        return False


def _revealing(network: Network, values: dict[str, Array]) -> dict[str, Array]:
    """Values under which only the order of the inputs shows, and does show."""
    rng = np.random.default_rng(0)
    for name, value in values.items():
        # Weights that start out equal, such as zeros, would hide any order.
        if network.variables[name].parameter and value.dtype.kind == "f" and _is_constant(value):
            values[name] = value + rng.uniform(-0.1, 0.1, value.shape)
    for op in network.net.leaves():
        # A first memory of fixed size has a row for each place in the batch, whoever is there.
        for name in op.input_slots.get("InitialMemory", ()):
            if name in values and values[name].ndim:
                values[name] = np.broadcast_to(values[name][:1], values[name].shape)
    return values


def _is_constant(value: Array) -> bool:
    return bool((value == value.flat[:1]).all())


def _is_random(net: NetOp) -> bool:
    """Whether an op draws even in evaluation, so that any change of order changes the loss."""
    return any(
        any(map(_is_random, held.values()))
        if (held := subnets(op))
        else "seed" in op.attrs and "is_test" not in op.attrs
        for op in net.leaves()
    )


def _text(axes: Axes) -> str:
    return " and ".join(f"axis {axis} of {name!r}" for name, axis in axes.items())


def _unclear(network: Network, cause: str, advice: str) -> InputError:
    return InputError(f"{network.source}: the axis of examples is unclear: {cause}; {advice}")
