"""A model file, which becomes a network for each size of its inputs."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx

from ....kernels.spec import Shape
from ...graph.network import Network
from ...runtime.feed import Fed, by_own_names
from . import notes, reader
from .exporters import Record
from .functions import inlined
from .importer import StoragePolicy, convert_model, require_supported
from .inputs import dimensions, input_shapes
from .opsets import upgraded
from .parameters import ParameterRule
from .writer import ModelWriter


class Model:
    """With the values of `feed` in place of those that it stores."""

    def __init__(
        self, path: Path, saved: onnx.ModelProto, record: Record, feed: Mapping[str, Fed]
    ) -> None:
        self.path, self.record, self._saved = path, record, saved
        self._proto = upgraded(inlined(saved))
        require_supported(self._proto.graph)
        self._inputs = reader.inputs_of(self._proto.graph)

        shapes = {place[-1]: tuple(t.dims) for place, t in reader.stored_tensors(saved.graph)}
        self._aliases = record.aliases | _placed_by_shape(record, shapes, feed)
        self.feed = by_own_names(feed, {*shapes, *(e.name for e in self._inputs)}, self._aliases)
        values = {name: fed.array for name, fed in self.feed.items()}
        # Weights that were trained while two tensors were merged hold for both.
        merged = {name: values[kept] for name, kept in record.copies.items() if kept in values}
        self._storage = StoragePolicy(ParameterRule(saved, record), merged | values)

    @property
    def declared(self) -> dict[str, tuple[int | None, ...]]:
        """The shapes of the inputs that have one, with None for an open size."""
        shaped = (entry for entry in self._inputs if entry.type.tensor_type.HasField("shape"))
        return {
            e.name: tuple(n if isinstance(n, int) else None for n in dimensions(e)) for e in shaped
        }

    @property
    def stored(self) -> Collection[str]:
        """The variables that are saved with it, of the networks that it has become so far."""
        return set(self._storage.names.values())

    def network(
        self, shapes: Mapping[str, Shape], batch: int | None = None, strict: bool = True
    ) -> Network:
        """Of `shapes` only the inputs count."""
        sizes = input_shapes(self._inputs, shapes, batch, strict)
        network = convert_model(self._proto, self.path, self._storage, sizes)
        return replace(
            network,
            aliases={k: v for k, v in self._aliases.items() if v in network.variables},
            notes=tuple(f"{self.path}: {note}" for note in self._notes(network)),
            files=(self.path, *self.record.files, *reader.data_files(self._saved, self.path)),
        )

    def training_notes(self, learnt: list[str]) -> list[str]:
        return [f"{self.path}: {note}" for note in notes.on_training(self._storage.rule, learnt)]

    def writer(self, new: Collection[str]) -> ModelWriter:
        return ModelWriter(self._saved, self.path, self._storage.names, new)

    def _notes(self, network: Network) -> Iterator[str]:
        types = set(self._types())
        if halves := " and ".join(name for code, name in reader.HALVES.items() if code in types):
            yield f"its {halves} values are widened to float32"
        frozen = network.frozen
        yield from notes.on_gradients(
            self.record, [v for v in network.variables if v not in frozen]
        )

    def _types(self) -> Iterator[int]:
        graph = self._proto.graph
        yield from (entry.type.tensor_type.elem_type for entry in self._inputs)
        yield from (tensor.data_type for tensor in reader.all_tensors(graph))
        for node in reader.all_nodes(graph):
            yield from (each.i for each in node.attribute if each.name in ("to", "dtype"))


def _placed_by_shape(
    record: Record, shapes: Mapping[str, Shape], feed: Mapping[str, Fed]
) -> dict[str, str]:
    """Nothing says what a name is tied to if its layer is never called, as T5's `shared` is not.

    It is the one tensor that its fed value fits, of those that are tied or lie within that layer.
    """
    aliases, tied = dict[str, str](), set(record.aliases.values())
    for name in feed.keys() & record.unplaced:
        (layer, dot, leaf), value = name.rpartition("."), feed[name].array
        near = (v for v in shapes if v in tied or (v.startswith(layer + dot) and v.endswith(leaf)))
        if len(fitting := [v for v in near if shapes[v] == value.shape]) == 1:
            others = (fed for k, fed in feed.items() if record.aliases.get(k, k) == fitting[0])
            if all(np.array_equal(fed.array, value) for fed in others):
                aliases[name] = fitting[0]
    return aliases
