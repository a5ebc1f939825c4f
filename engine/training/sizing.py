"""The network to train, for batches of any size.

A network file serves them all. An ONNX model is converted for each, since its sizes are folded.
"""

import fnmatch
import functools
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from msgspec.structs import replace as changed

from ...kernels.arrays import Array
from ...kernels.errors import InputError, located, require, unknown
from ...kernels.spec import Shape, Spec
from ...kernels.variable import cast
from ..graph.descriptions import describe
from ..graph.names import Names
from ..graph.network import Network
from ..graph.op import Op
from ..io.netfile import is_onnx, load_for
from ..io.onnx import open_model
from ..runtime.feed import OFFSETS, Fed, settle_inputs
from ..runtime.runner import Settings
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
    ) -> None:
        self._feed, self._settings = feed, settings
        self._objective, self._freeze = objective, freeze
        self._values = {name: fed.array for name, fed in feed.items()}
        self._converted = functools.lru_cache(4)(self._convert)
        self.model = None
        if not is_onnx(Path(net)):
            bare = load_for(net, feed, settings)
            declared = {name: variable.shape or () for name, variable in bare.variables.items()}
        else:
            with located(net):
                self.model = open_model(Path(net))
                declared = self.model.declared
                shapes = {name: self._trial_shape(name, declared) for name in feed}
                bare = self.model.network(
                    {**settings.shapes, **shapes}, settings.batch, self._values
                )
        self._inputs = [
            name for name, v in bare.variables.items() if v.value is None and v.fill is None
        ]
        with located(net):
            self.network = self._opened(self._completed(bare), bare, declared)
        self.notes = [f"{net}: {doubt}" for doubt in objective.doubts(bare)]
        if self.model and (folded := self.model.folded_parameters()):
            self.notes.append(
                f"{net}: the exporter folded or merged parameters, such as {folded[0]!r}, so tied "
                "ones may train apart and equal ones as one; docs/onnx.md says how to export"
            )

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
            if variable.value is not None and name not in self._feed:
                crc = zlib.crc32(variable.value.tobytes(), crc)
        return crc

    def _convert(self, shapes: tuple[tuple[str, Shape], ...]) -> Network:
        assert self.model is not None
        with located(self.network.source):
            network = self._completed(
                self.model.network(dict(shapes), None, self._values, strict=False)
            )
        same = {name: v for name, v in self.network.variables.items() if v.parameter}  # one copy
        return replace(network, variables={k: same.get(k, v) for k, v in network.variables.items()})

    def _trial_shape(self, name: str, declared: Mapping[str, Open]) -> Shape:
        """Where the model fixes a size, the feed may hold more examples than that."""
        shape, sizes = self._values[name].shape, declared.get(name, ())
        fits = len(sizes) == len(shape)
        return (
            tuple(n if size is None else size for size, n in zip(sizes, shape)) if fits else shape
        )

    def _completed(self, network: Network) -> Network:
        specs: Mapping[str, Spec] = {}
        label: Shape = ()
        if self._objective.head:
            require(LABEL in self._feed, f"--head needs a fed {LABEL!r}")
            specs, label = self._specs(network), self._values[LABEL].shape
        network = self._objective.of(network, specs, label)
        if self.model:
            network = _with_running_statistics(network, self._freeze)
        parameters = [name for name, variable in network.variables.items() if variable.parameter]
        for pattern in self._freeze:
            if not (names := _matching(parameters, pattern)):
                raise InputError(f"--freeze: {unknown('parameter', pattern, parameters)}")
            network = replace(network, no_grad=(*network.no_grad, *names))
        return network

    def _specs(self, network: Network) -> dict[str, Spec]:
        """With the sizes that it declares, and the feed's for those that it leaves open."""
        is_open = {name for name, v in network.variables.items() if None in (v.shape or ())}
        feed = {k: fed for k, fed in self._feed.items() if k.removesuffix(OFFSETS) in is_open}
        return settle_inputs(network, feed, self._settings.dtype).specs

    def _opened(self, network: Network, bare: Network, declared: Mapping[str, Open]) -> Network:
        """A label's size is open where it is that of an open size of an input."""
        shapes = {
            k: declared.get(k, (None,) * len(bare.variables[k].shape or ())) for k in self._inputs
        }
        if self._objective.head:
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


def _matching(names: Sequence[str], pattern: str) -> list[str]:
    return [pattern] if pattern in names else fnmatch.filter(names, pattern)


def _with_running_statistics(network: Network, freeze: Sequence[str]) -> Network:
    """A batch norm that was exported in training mode overwrites its stored mean and variance."""
    names, overwrites = Names([*network.variables, *network.net.outputs]), dict[str, str]()
    latest: dict[str, str] = {}

    def updating(op: Op) -> Op:
        stored = op.reads[3:] if op.type == "batch_norm" and not op.attrs["is_test"] else ()
        is_frozen = any(_matching(stored, pattern) for pattern in freeze)
        if is_frozen or not (stored and all(name in network.variables for name in stored)):
            return op
        op = op.renamed(lambda name: latest.get(name, name), str)  # a layer may be called twice
        mean, variance = (names.fresh(name) for name in stored)
        latest.update(zip(stored, (mean, variance)))
        overwrites.update(zip((mean, variance), stored))
        outputs = {**op.output_slots, "MeanOut": (mean,), "VarianceOut": (variance,)}
        return replace(op, output_slots=outputs)

    net, variables = network.net.map(updating), dict(network.variables)
    variables |= {name: changed(variables[name], parameter=True) for name in latest}
    return replace(network, net=net, variables=variables, overwrites=overwrites)
