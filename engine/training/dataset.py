"""Fed examples, cut into minibatches."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import msgspec
import numpy as np

from ...kernels.arrays import Array
from ...kernels.errors import InputError, require
from ...kernels.spec import Spec
from ..graph.network import Network
from ..runtime.feed import Fed, settle_inputs

Batch = tuple[dict[str, Array], dict[str, Spec]]


def example_names(network: Network) -> list[str]:
    """The variables that change from batch to batch: those with no values of their own."""
    return [
        name
        for name, v in network.variables.items()
        if v.shape and not v.parameter and v.value is None and v.fill is None
    ]


def with_open_batch(network: Network) -> Network:
    """The network with a null first axis on its examples, so that a feed may hold any number."""
    variables = dict(network.variables)
    for name in example_names(network):
        shape = (None, *(variables[name].shape or ())[1:])
        variables[name] = msgspec.structs.replace(variables[name], shape=shape)
    return replace(network, variables=variables)


class Dataset:
    """An example is a row, or in a batch of sequences a whole sequence."""

    def __init__(self, network: Network, feed: Mapping[str, Fed], dtype: str | None, flag: str):
        names = example_names(network)
        require(names, f"{network.source}: has no input for examples")
        if missing := [repr(name) for name in names if name not in feed]:
            raise InputError(f"{network.source}: {flag} gives no examples of {', '.join(missing)}")
        inputs = settle_inputs(with_open_batch(network), feed, dtype)
        self.values = {name: inputs.fed[name] for name in names}
        self.specs = {name: inputs.specs[name] for name in names}
        self._offsets = {name: np.array(s.offsets) for name, s in self.specs.items() if s.offsets}

        counts = {name: len(self.values[name]) for name in names}
        counts |= {name: len(offsets) - 1 for name, offsets in self._offsets.items()}
        self.count = counts[names[0]]
        listed = ", ".join(f"{count} of {name!r}" for name, count in counts.items())
        problem = f"{feed[names[0]].source}: needs the same number of each input, but has {listed}"
        require(self.count and set(counts.values()) == {self.count}, problem)

    def batches(self, size: int, order: Array) -> Iterator[Batch]:
        for start in range(0, self.count, size):
            yield self._take(order[start : start + size])

    def _take(self, examples: Array) -> Batch:
        values, specs = {}, {}
        for name, everything in self.values.items():
            rows, offsets = examples, None
            if name in self._offsets:
                starts, ends = self._offsets[name][examples], self._offsets[name][examples + 1]
                offsets = (0, *np.cumsum(ends - starts).tolist())
                rows = np.arange(offsets[-1]) + np.repeat(starts - offsets[:-1], ends - starts)
            values[name] = everything[rows]
            specs[name] = Spec(values[name].shape, everything.dtype, offsets)
        return values, specs
