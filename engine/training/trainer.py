"""Minibatch SGD with momentum, as `sgd` ops after the generated backward."""

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from ...kernels.arrays import Array, is_finite, to_host
from ...kernels.declaration import GRAD
from ...kernels.errors import InputError, located, require
from ..graph.descriptions import create_op
from ..graph.names import Names
from ..graph.network import Network
from ..graph.op import Op
from ..graph.subnets import for_evaluation
from ..runtime.executor import Program
from ..runtime.feed import Fed, unused_notes
from ..runtime.runner import Settings
from .axes import batch_size, find_examples
from .dataset import Batch, Dataset, example_names

_VELOCITY, _NEXT = "@VELOCITY", "@NEXT"


@dataclass(frozen=True)
class Evaluation:
    examples: int
    loss: float
    accuracy: float | None
    """None unless some op scores rows against a Label."""


class Trainer:
    def __init__(
        self,
        network: Network,
        feed: Mapping[str, Fed],
        settings: Settings,
        learning_rate: float,
        momentum: float,
    ) -> None:
        if network.loss is None:
            raise InputError(f"{network.source}: training needs a 'loss'")
        self.network, self.settings = network, settings
        self.notes = unused_notes(network, feed)
        self.data = find_examples(network, feed, settings)
        self.batch = batch_size(network, self.data.axes, settings)
        self._loss = network.tensors[network.loss]
        self.steps = 0
        self._programs: dict[bool, Program] = {}

        whole = network.with_backward().net
        parameters = [name for name, variable in network.variables.items() if variable.parameter]
        gradients = set(whole.outputs).difference(network.net.outputs)
        learnt = [name for name in parameters if name + GRAD in gradients]
        require(learnt, f"{network.source}: no variable marked 'parameter' gets a gradient")
        names = Names([*network.variables, *whole.outputs])
        velocities = {name: names.fresh(name + _VELOCITY) for name in learnt}
        # A parameter that the net overwrites, such as a running mean, keeps its last value.
        self._next = {name: network.tensors[name] for name in parameters}
        self._next |= {v: names.fresh(v + _NEXT) for pair in velocities.items() for v in pair}
        self._ops = [*whole.leaves(), *_updates(velocities, self._next, learning_rate, momentum)]

        inputs = self.data.inputs
        values = inputs.values(settings.seed, without=self.data.names)
        values |= {velocity: np.zeros_like(values[name]) for name, velocity in velocities.items()}
        self._specs = inputs.specs | {v: inputs.specs[name] for name, v in velocities.items()}
        self._state = {name: settings.device.xp.asarray(value) for name, value in values.items()}

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(self.data.count / self.batch)

    def parameters(self) -> dict[str, Array]:
        """As the last whole step left them."""
        return {k: self._state[k] for k, v in self.network.variables.items() if v.parameter}

    def epoch(self, number: int) -> Iterator[float]:
        """Step through the shuffled examples, yielding each batch's loss."""
        order = np.random.default_rng([self.settings.seed, number]).permutation(self.data.count)
        keep = [self._loss, *self._next.values()]
        for index, batch in enumerate(self.data.batches(self.batch, order)):
            with located(f"{self.network.source}: epoch {number}, step {index + 1}"):
                program = self._program(batch, self._ops, keep, True)
                results = program.run()
                if not is_finite(*(results[name] for name in keep)):
                    raise InputError(program.first_non_finite())
            # One assignment, so that an interrupt never sees half an update.
            self._state = self._state | {k: results[new].copy() for k, new in self._next.items()}
            self.steps += 1
            yield float(results[self._loss].mean())

    def held_out(self, feed: Mapping[str, Fed]) -> Dataset:
        axes = {name: self.data.axes[name] for name in example_names(self.network)}
        return Dataset(self.network, axes, feed, self.settings.dtype, "--eval", self._state)

    def evaluate(self, data: Dataset) -> Evaluation:
        """The forward alone, with `is_test` set on each op that has it."""
        ops = list(for_evaluation(self.network.net).leaves())
        scorer = next((op for op in reversed(ops) if {"X", "Label"} <= op.input_slots.keys()), None)
        scored = [scorer.input("X"), scorer.input("Label")] if scorer else []
        loss, right, rows = 0.0, 0, 0
        for index, batch in enumerate(data.batches(self.batch, np.arange(data.count))):
            with located(self.network.source):
                results = self._program(batch, ops, [self._loss, *scored], False).run()
            loss += float(results[self._loss].mean()) * min(
                self.batch, data.count - index * self.batch
            )
            if scored:
                scores, labels = (to_host(results[name]) for name in scored)
                right += int((scores.argmax(-1).ravel() == labels.ravel()).sum())
                rows += labels.size
        return Evaluation(data.count, loss / data.count, right / rows if rows else None)

    def _program(
        self, batch: Batch, ops: list[Op], keep: Collection[str], training: bool
    ) -> Program:
        values, specs = batch
        program, specs = self._programs.get(training), self._specs | specs
        if program is None or program.inputs != specs:
            kept = keep if self.settings.optimize else None
            program = self._programs[training] = Program(ops, specs, kept, self.settings.context())
        program.context.step = self.steps
        program.feed(self._state | values)
        return program


def _updates(
    velocities: Mapping[str, str], updated: Mapping[str, str], learning_rate: float, momentum: float
) -> Iterator[Op]:
    for name, velocity in velocities.items():
        description = {
            "type": "sgd",
            "name": name,
            "inputs": [name, name + GRAD, velocity],
            "outputs": [updated[name], updated[velocity]],
            "attrs": {"learning_rate": learning_rate, "momentum": momentum},
        }
        yield from create_op(description).leaves()
