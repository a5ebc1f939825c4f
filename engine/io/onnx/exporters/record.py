"""What is known of the module behind a model."""

from dataclasses import dataclass, field
from pathlib import Path

import onnx


@dataclass
class Record:
    """Its keys are the names of tensors in the model."""

    parameters: set[str] | None = None
    """All of them, if the exporter tells them from buffers and constants."""
    constants: set[str] = field(default_factory=set)
    """Failing that, the tensors that are surely none."""
    frozen: set[str] = field(default_factory=set)
    """What belongs with the module's weights, but does not train."""
    aliases: dict[str, str] = field(default_factory=dict)
    """For each other name of a tied weight, the one that it is stored under."""
    unplaced: list[str] = field(default_factory=list)
    """Parameters that nothing reads by their name: unused, or tied to who knows which."""
    origins: dict[str, list[str]] = field(default_factory=dict)
    """The module's tensors that each was folded from."""
    copies: dict[str, str] = field(default_factory=dict)
    """For each that is apart again, the equal tensor that the exporter kept in its place."""
    lost: list[str] = field(default_factory=list)
    """Parameters that the module used, and the model has in no form of their own."""
    rescaled: list[str] = field(default_factory=list)
    """Weights that kept their names when a batch norm was folded into them."""
    moving_means: set[str] = field(default_factory=set)
    """Of the batch norms that were exported for inference, but take the batch's in training."""
    dropouts: dict[str, float] = field(default_factory=dict)
    """Where the exporter left out a dropout, and its probability."""
    files: list[Path] = field(default_factory=list)
    """That the weights came from, if not the model's own."""


def add_copy(graph: onnx.GraphProto, record: Record, kept: str, name: str) -> None:
    graph.initializer.append(next(tensor for tensor in graph.initializer if tensor.name == kept))
    graph.initializer[-1].name = name
    record.copies[name] = kept
