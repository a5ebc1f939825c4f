"""The network to train, for batches of any size.

A network file serves them all. An ONNX model is converted for each, since its sizes are folded.
"""

import fnmatch
import functools
import zlib
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from msgspec.structs import replace as changed

from ...kernels.arrays import Array
from ...kernels.errors import InputError, located, require, unknown
from ...kernels.spec import Shape, Spec
from ...kernels.variable import cast
from ..graph.descriptions import describe
from ..graph.network import Network
from ..io.netfile import load_for
from ..io.onnx import is_model, open_model
from ..runtime.feed import OFFSETS, Fed, by_own_names, settle_inputs
from ..runtime.needs import unfed_and_idle, without_readers
from ..runtime.runner import Settings
from .modes import in_training_mode
from .objective import LABEL, Objective

Open = tuple[int | None, ...]


class Sizing:
    """`network` declares the examples as its file does, with None for a size that is open."""

    def __init__(
        self,
        net: str,
        feed: Mapping[str, Fed],
        settings: Settings,
        objective: Objective,
        freeze: Sequence[str] = (),
        resumed: Collection[str] = (),
    ) -> None:
        """`resumed` names the state in a checkpoint, whose run goes on with just those tensors."""
        self._settings, self.objective, self.freeze = settings, objective, freeze
        self._converted = functools.lru_cache(4)(self._convert)
        self.model = None
        if not is_model(Path(net)):
            bare = load_for(net, feed, settings)
            self.feed = by_own_names(feed, bare.variables, {})
            declared = {name: variable.shape or () for name, variable in bare.variables.items()}
        else:
            with located(net):
                self.model = open_model(Path(net), feed, resumed)
                if resumed:
                    self.model.record.moving_means.intersection_update(resumed)
                self.feed, declared = self.model.feed, self.model.declared
                shapes = {name: self._trial_shape(name, declared) for name in self.feed}
                bare = self.model.network({**settings.shapes, **shapes}, settings.batch)
        self._keys = {key: fed.alias for key, fed in feed.items() if fed.alias}
        with located(net):
            network = self._completed(bare)
            self._inputs = [
                name
                for name, v in bare.variables.items()
                if v.value is None and v.fill is None and name in network.variables
            ]
            self.network = self._opened(network, bare, declared)
        self.notes = [f"{net}: {doubt}" for doubt in objective.doubts(bare)]

    def at(
        self, specs: Mapping[str, Spec], values: Mapping[str, Array]
    ) -> tuple[Network, dict[str, Array]]:
        """For examples of these specs. `values` comes back with the constants of that size."""
        if self.model is None:
            return self.network, dict(values)
        network = self._converted(tuple((k, specs[k].shape) for k in self._inputs if k in specs))
        constants = {
            name: cast(
                v.value, np.dtype(self._settings.dtype or v.dtype if v.is_float else v.dtype)
            )
            for name, v in network.variables.items()
            if v.value is not None and not v.parameter
        }
        return network, {**values, **constants}

    def fixed_batch(self, axes: Mapping[str, int]) -> int | None:
        """The number of examples that a model was exported for, unless it left that open."""
        name, axis = next(iter(axes.items()))
        return (self.network.variables[name].shape or ())[axis] if self.model else None

    def checksum(self) -> int:
        """Of the ops, and of the values that the file states and the feed leaves alone."""
        crc = zlib.crc32(ascii(describe(self.network.net)).encode())
        for name, variable in self.network.variables.items():
            if variable.value is not None and name not in self.feed:
                crc = zlib.crc32(variable.value.tobytes(), crc)
        return crc

    def _convert(self, shapes: tuple[tuple[str, Shape], ...]) -> Network:
        assert self.model is not None
        with located(self.network.source):
            network = self._completed(self.model.network(dict(shapes), strict=False))
            others = {*_parameters(network)} ^ {*_parameters(self.network)}
            require(
                not others, f"uses {min(others, default='')!r} only for some sizes of its inputs"
            )
        same = {name: v for name, v in self.network.variables.items() if v.parameter}  # one copy
        return replace(network, variables={k: same.get(k, v) for k, v in network.variables.items()})

    def _trial_shape(self, name: str, declared: Mapping[str, Open]) -> Shape:
        """Where the model fixes a size, the feed may hold more examples than that."""
        shape, sizes = self.feed[name].array.shape, declared.get(name, ())
        fits = len(sizes) == len(shape)
        return (
            tuple(n if size is None else size for size, n in zip(sizes, shape)) if fits else shape
        )

    def _completed(self, network: Network) -> Network:
        specs: Mapping[str, Spec] = {}
        label: Shape = ()
        if self.objective.head:
            require(LABEL in self.feed, f"--head needs a fed {LABEL!r}")
            specs, label = self._specs(network), self.feed[LABEL].array.shape
        network = self.objective.of(network, specs, label)
        frozen = self._frozen(network)
        if self.model:
            network = in_training_mode(network, self.model, frozen)
        results = [network.tensors[name] for name in (network.loss or "", *_parameters(network))]
        idle = unfed_and_idle(network, results, self.feed)
        variables = {name: v for name, v in network.variables.items() if name not in idle}
        network = without_readers(network, idle)
        return replace(network, variables=variables, no_grad=(*network.no_grad, *frozen))

    def _frozen(self, network: Network) -> list[str]:
        """A parameter goes by each of its names, and by those of what it was folded from."""
        statistics = (op.reads[3:] for op in network.net.leaves() if op.type == "batch_norm")
        own = [*_parameters(network), *(name for each in statistics for name in each)]
        named = defaultdict[str, list[str]](list, {name: [name] for name in own})
        others = [*network.aliases.items(), *self._keys.items()]
        if self.model:
            origins = self.model.record.origins.items()
            others += ((origin, name) for name, each in origins for origin in each)
        for other, name in others:
            if name in named:
                named[other].append(name)
        frozen: list[str] = []
        for pattern in self.freeze:
            if not (names := matching(list(named), pattern)):
                raise InputError(f"--freeze: {unknown('parameter', pattern, named)}")
            frozen += (name for each in names for name in named[each])
        return frozen

    def _specs(self, network: Network) -> dict[str, Spec]:
        """With the sizes that it declares, and the feed's for those that it leaves open."""
        is_open = {name for name, v in network.variables.items() if None in (v.shape or ())}
        feed = {k: fed for k, fed in self.feed.items() if k.removesuffix(OFFSETS) in is_open}
        return settle_inputs(network, feed, self._settings.dtype).specs

    def _opened(self, network: Network, bare: Network, declared: Mapping[str, Open]) -> Network:
        """A label's size is open where it is that of an open size of an input."""
        shapes = {
            k: declared.get(k, (None,) * len(bare.variables[k].shape or ())) for k in self._inputs
        }
        if self.objective.head:
            specs = self._specs(bare)
            sizes = {
                n for k, shape in shapes.items() for d, n in zip(shape, specs[k].shape) if d is None
            }
            sizes |= {len(spec.offsets) - 1 for spec in specs.values() if spec.offsets}
            shapes[LABEL] = tuple(
                None if n in sizes else n for n in network.variables[LABEL].shape or ()
            )
        opened = {k: changed(network.variables[k], shape=shape) for k, shape in shapes.items()}
        return replace(network, variables={**network.variables, **opened})


def matching(names: Sequence[str], pattern: str) -> list[str]:
    return [pattern] if pattern in names else fnmatch.filter(names, pattern)


def _parameters(network: Network) -> list[str]:
    return [name for name, variable in network.variables.items() if variable.parameter]
