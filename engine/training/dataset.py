"""Fed examples, cut into minibatches."""

import functools
import zlib
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

import msgspec
import numpy as np

from ...kernels.arrays import Array
from ...kernels.errors import InputError, require
from ...kernels.spec import Spec
from ..graph.network import Network
from ..runtime.feed import OFFSETS, Fed, settle_inputs

Batch = tuple[dict[str, Array], dict[str, Spec]]
Axes = Mapping[str, int]
"""For each variable that holds examples, the axis along which they lie."""


def example_names(network: Network) -> list[str]:
    """The variables that change from batch to batch: those with no values of their own."""
    return [name for name in network.inputs if network.variables[name].shape]


def _with_open_batch(network: Network, axes: Axes) -> Network:
    """The network with a null axis of examples, so that a feed may hold any number."""
    variables = dict(network.variables)
    for name, axis in axes.items():
        shape = tuple(None if k == axis else n for k, n in enumerate(variables[name].shape or ()))
        variables[name] = msgspec.structs.replace(variables[name], shape=shape)
    return replace(network, variables=variables)


def _open_fills(network: Network) -> dict[str, int]:
    """Each `fill` that has a null size, and the first such axis."""
    return {
        name: v.shape.index(None)
        for name, v in network.variables.items()
        if v.shape and None in v.shape and v.fill is not None and not v.parameter
    }


def specs_of(values: Mapping[str, Array], declared: Mapping[str, Spec]) -> dict[str, Spec]:
    """With the offsets that were `declared`."""
    offsets = {name: spec.offsets for name, spec in declared.items()}
    return {name: Spec(x.shape, x.dtype, offsets.get(name)) for name, x in values.items()}


class Dataset:
    """An example is a slice along its variable's axis, or a whole sequence.

    A `fill` with a null size, such as a first memory, is sized for each batch. If it is fed for
    every example, it is cut with them. Neither holds for `constants`.
    """

    def __init__(
        self,
        network: Network,
        axes: Axes,
        feed: Mapping[str, Fed],
        dtype: str | None,
        flag: str,
        constants: Collection[str] = (),
    ) -> None:
        require(axes, f"{network.source}: has no input for examples")
        if missing := [repr(name) for name in axes if name not in feed]:
            raise InputError(f"{network.source}: {flag} gives no examples of {', '.join(missing)}")
        network, self._dtype = _with_open_batch(network, axes), dtype
        self.inputs = inputs = settle_inputs(network, feed, dtype)
        """Every variable of the net, with all the examples as one batch."""
        self._offsets = {k: np.array(s.offsets) for k in axes if (s := inputs.specs[k]).offsets}
        self.axes = {name: 0 if name in self._offsets else axis for name, axis in axes.items()}

        counts = {name: inputs.specs[name].shape[axis] for name, axis in self.axes.items()}
        counts |= {name: len(offsets) - 1 for name, offsets in self._offsets.items()}
        first, self.count = next(iter(counts.items()))
        self.source = feed[first].source
        listed = ", ".join(f"{count} of {name!r}" for name, count in counts.items())
        problem = f"{self.source}: needs the same number of each input, but has {listed}"
        require(self.count and set(counts.values()) == {self.count}, problem)

        open_fills = {k: axis for k, axis in _open_fills(network).items() if k not in constants}
        self._fills = [name for name in open_fills if name not in feed]
        for name, axis in open_fills.items():
            spec = inputs.specs[name]
            if name in feed and spec.shape[axis] == self.count and not spec.offsets:
                self.axes[name] = axis
        self._values = {name: inputs.fed[name] for name in self.axes}
        self.names = [*self.axes, *self._fills]
        """All that a batch gives."""
        self._batch_network = replace(
            network, variables={k: network.variables[k] for k in self.names}
        )

    def checksum(self) -> int:
        arrays = (*self._values.values(), *self._offsets.values())
        return functools.reduce(lambda crc, x: zlib.crc32(x.reshape(-1).data, crc), arrays, 0)

    def batches(self, size: int, order: Array) -> Iterator[Batch]:
        for start in range(0, self.count, size):
            yield self.take(order[start : start + size])

    def take(self, examples: Array) -> Batch:
        values, specs = {}, {}
        for name, everything in self._values.items():
            rows, offsets = examples, None
            if name in self._offsets:
                starts, ends = self._offsets[name][examples], self._offsets[name][examples + 1]
                offsets = (0, *np.cumsum(ends - starts).tolist())
                rows = np.arange(offsets[-1]) + np.repeat(starts - offsets[:-1], ends - starts)
            values[name] = everything.take(rows, self.axes[name])
            specs[name] = Spec(values[name].shape, everything.dtype, offsets)
        return self._with_fills(values, specs, len(examples)) if self._fills else (values, specs)

    def _with_fills(self, values: dict[str, Array], specs: dict[str, Spec], count: int) -> Batch:
        """They get the sizes that they would in a run that is fed just this batch."""
        feed = {name: Fed(value) for name, value in values.items()}
        feed |= {name + OFFSETS: Fed(np.array(specs[name].offsets)) for name in self._offsets}
        inputs = settle_inputs(self._batch_network, feed, self._dtype, count)
        return inputs.values(0), inputs.specs
