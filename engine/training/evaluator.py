"""A net's loss and accuracy on a data set, a batch at a time."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from ...kernels.arrays import to_host
from ...kernels.concurrency import cached_property
from ...kernels.errors import located
from ...kernels.spec import Spec
from ..graph.fusion import fused
from ..graph.network import Network
from ..graph.op import Op
from ..graph.subnets import for_evaluation
from ..runtime.executor import Program
from ..runtime.feed import Fed, unused_notes
from ..runtime.needs import drawn_notes
from ..runtime.runner import Settings
from .axes import batch_size, find_examples
from .dataset import Batch, Dataset, example_names, specs_of
from .sizing import Sizing
from .validation import validate


@dataclass(frozen=True)
class Evaluation:
    examples: int
    loss: float
    accuracy: float | None
    """None unless some op scores rows against a Label."""


class Evaluator:
    """`data` holds the examples that `flag` gave to `sizing`."""

    def __init__(self, sizing: Sizing, settings: Settings, flag: str) -> None:
        self.sizing, self.settings = sizing, settings
        self.network = network = sizing.network
        self.notes = [*network.notes, *sizing.notes, *unused_notes(network, sizing.feed)]
        self.data = find_examples(sizing, settings, flag)
        self.notes += drawn_notes(network, sizing.feed)
        self.batch = batch_size(network, self.data.axes, settings)
        self.steps = 0
        self._programs: dict[str, tuple[dict[str, Spec], Program]] = {}

        self.constants = self.data.inputs.values(settings.seed, without=self.data.names)
        parameters = [name for name, variable in network.variables.items() if variable.parameter]
        self.state = {k: settings.device.xp.asarray(self.constants.pop(k)) for k in parameters}
        """The parameters, and all else that training changes, as the last whole step left them."""

    def held_out(self, feed: Mapping[str, Fed]) -> Dataset:
        axes = {name: self.data.axes[name] for name in example_names(self.network)}
        constants = [*self.constants, *self.state]
        return Dataset(self.network, axes, feed, self.settings.dtype, "--eval", constants)

    def validate(self, data: Dataset) -> None:
        validate(self.sizing, data, self.batch, {**self.constants, **self.state}, self.settings)

    def evaluate(self, data: Dataset) -> Evaluation:
        """The forward alone, with `is_test` set on each op that has it."""
        objective, loss, weights, right, rows = self.sizing.objective, 0.0, 0, 0, 0
        inputs = data.inputs.fed.keys() & self.network.inputs
        scalars = {name: data.inputs.fed[name] for name in inputs.difference(data.names)}
        for index, batch in enumerate(data.batches(self.batch, np.arange(data.count))):
            with located(self.network.source):
                program = self._ready("evaluation", batch, self._for_evaluation)
                program.feed(scalars)
                results = program.run()
            weight = objective.weight(batch[0], min(self.batch, data.count - index * self.batch))
            loss, weights = loss + float(results[self._loss].mean()) * weight, weights + weight
            if self._scored:
                scores, labels = (to_host(results[name]) for name in self._scored)
                hits = scores.argmax(-1).ravel() == labels.ravel()
                hits = hits if (counted := objective.counted(batch[0])) is None else hits[counted]
                right, rows = right + int(hits.sum()), rows + hits.size
        return Evaluation(data.count, loss / max(weights, 1), right / rows if rows else None)

    @property
    def _loss(self) -> str:
        return self.network.tensors[self.network.loss or ""]

    @cached_property
    def _scored(self) -> list[str]:
        ops = reversed(list(self.network.net.leaves()))
        scorer = next((op for op in ops if {"X", "Label"} <= op.input_slots.keys()), None)
        return [scorer.input("X"), scorer.input("Label")] if scorer else []

    def _ready(
        self, purpose: str, batch: Batch, build: Callable[[Network, dict[str, Spec]], Program]
    ) -> Program:
        """With `batch` fed. One program is kept for each purpose, until the sizes change."""
        values, sizes = batch
        if purpose not in self._programs or self._programs[purpose][0] != sizes:
            self._programs.pop(purpose, None)  # first, so that its memory is free
            network, constants = self.sizing.at(sizes, self.constants)
            specs = specs_of({**constants, **self.state}, self.data.inputs.specs) | sizes
            self._programs[purpose] = sizes, build(network, specs)
            self._programs[purpose][1].feed(constants)
        _, program = self._programs[purpose]
        program.context.step = self.steps
        program.feed({**self.state, **values})
        return program

    def _for_evaluation(self, network: Network, specs: dict[str, Spec]) -> Program:
        keep = [self._loss, *self._scored]
        network = self._fused(replace(network, net=for_evaluation(network.net)), specs, keep)
        return self._program(network.net.leaves(), specs, keep)

    def _fused(self, network: Network, specs: dict[str, Spec], keep: Collection[str]) -> Network:
        fed = {*self.sizing.feed, *self.data.names, *self.state}
        return fused(network, specs, keep, fed) if self.settings.optimize else network

    def _program(self, ops: Iterable[Op], specs: dict[str, Spec], keep: Collection[str]) -> Program:
        return Program(
            ops, specs, keep if self.settings.optimize else None, self.settings.context()
        )
