"""A model file, which becomes a network for each size of its inputs."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from ....kernels.arrays import Array
from ....kernels.spec import Shape
from ...graph.network import Network
from . import reader
from .functions import inlined
from .importer import convert_model, require_supported
from .inputs import dimensions, input_shapes
from .parameters import ParameterRule, untie
from .writer import Writer


class Model:
    def __init__(self, path: Path) -> None:
        self.path, saved = path, reader.read_model(path)
        untie(saved)
        self._rule = ParameterRule(saved)
        self._proto = inlined(saved)
        require_supported(self._proto.graph)
        self._inputs = reader.inputs_of(self._proto.graph)

    @property
    def declared(self) -> dict[str, tuple[int | None, ...]]:
        """The shapes of the inputs that have one, with None for an open size."""
        shaped = (entry for entry in self._inputs if entry.type.tensor_type.HasField("shape"))
        return {
            e.name: tuple(n if isinstance(n, int) else None for n in dimensions(e)) for e in shaped
        }

    def network(
        self,
        shapes: Mapping[str, Shape],
        batch: int | None = None,
        fed: Mapping[str, Array] | None = None,
        strict: bool = True,
    ) -> Network:
        """Of `shapes` only the inputs count, and of `fed` only what the model stores."""
        sizes = input_shapes(self._inputs, shapes, batch, strict)
        network = convert_model(self._proto, self.path, self._rule, sizes, fed or {})
        notes = tuple(f"{self.path}: {note}" for note in self._notes(network))
        return replace(network, notes=notes) if notes else network

    def folded_parameters(self) -> list[str]:
        return self._rule.folded([tensor.name for tensor in self._proto.graph.initializer])

    def writer(self) -> Writer:
        return Writer(self.path)

    def _notes(self, network: Network) -> Iterator[str]:
        types = set(self._types())
        if halves := " and ".join(name for code, name in reader.HALVES.items() if code in types):
            yield f"its {halves} values are widened to float32"
        frozen = network.frozen
        for name in self._rule.split([name for name in network.variables if name not in frozen]):
            yield (
                f"the exporter copied {name!r} for some of its uses, so it gets only part of its "
                "gradient; export with optimize=False"
            )

    def _types(self) -> Iterator[int]:
        graph = self._proto.graph
        yield from (entry.type.tensor_type.elem_type for entry in self._inputs)
        yield from (tensor.data_type for tensor in reader.all_tensors(graph))
        for node in reader.all_nodes(graph):
            yield from (each.i for each in node.attribute if each.name in ("to", "dtype"))
