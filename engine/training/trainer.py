"""Minibatch training, as optimizer ops after the generated backward."""

import math
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import astuple, dataclass, replace
from typing import Any

import numpy as np

from ...kernels.arrays import Array, is_finite, to_host
from ...kernels.concurrency import cached_property
from ...kernels.declaration import GRAD
from ...kernels.errors import InputError, located, require
from ...kernels.spec import Spec
from ..graph.fusion import fused
from ..graph.names import Names
from ..graph.op import Op
from ..graph.subnets import for_evaluation
from ..runtime.executor import Program
from ..runtime.feed import Fed, unused_notes
from ..runtime.non_finite import NonFinite
from ..runtime.runner import Settings
from .axes import batch_size, find_examples
from .dataset import Batch, Dataset, example_names, specs_of
from .optimizers import Optimizer
from .sizing import Sizing
from .validation import validate

_NEXT = "@NEXT"
_OPTIMIZER_FLAGS = "--optimizer", "--learning-rate", "--momentum", "--weight-decay"


@dataclass(frozen=True)
class Evaluation:
    examples: int
    loss: float
    accuracy: float | None
    """None unless some op scores rows against a Label."""


class Trainer:
    def __init__(
        self, sizing: Sizing, feed: Mapping[str, Fed], settings: Settings, optimizer: Optimizer
    ) -> None:
        self.network = network = sizing.network
        self.settings, self.optimizer = settings, optimizer
        self._sizing, self._fed = sizing, set(feed)
        self.notes = [*network.notes, *sizing.notes, *unused_notes(network, feed)]
        self.data = find_examples(sizing, feed, settings)
        self.batch = batch_size(network, self.data.axes, settings)
        self.steps = 0
        self._programs: dict[bool, tuple[dict[str, Spec], Program]] = {}

        self._whole = whole = network.with_backward()
        parameters = [name for name, variable in network.variables.items() if variable.parameter]
        gradients = set(whole.net.outputs).difference(network.net.outputs)
        learnt = [name for name in parameters if name + GRAD in gradients]
        require(learnt, f"{network.source}: no variable marked 'parameter' gets a gradient")
        names = Names([*network.variables, *whole.net.outputs])
        kept = {
            name: [name, *(names.fresh(name + slot) for slot in optimizer.slots)] for name in learnt
        }
        self._step = names.fresh("@STEP")
        # A parameter that the net overwrites, such as a running mean, keeps its last value.
        self._next = {name: network.tensors[name] for name in parameters}
        self._next |= {name: names.fresh(name + _NEXT) for state in kept.values() for name in state}
        self._updates = [
            optimizer.update(state, name + GRAD, self._step, [self._next[each] for each in state])
            for name, state in kept.items()
        ]

        self._values = self.data.inputs.values(settings.seed, without=self.data.names)
        state = {name: self._values.pop(name) for name in parameters}
        state |= {
            slot: np.zeros_like(state[name]) for name, *slots in kept.values() for slot in slots
        }
        self.restore(state, 0)

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(self.data.count / self.batch)

    @property
    def recipe(self) -> dict[str, Any]:
        """What a checkpoint must agree on, by the names that a user knows."""
        frozen = " ".join(op.name for op in self._updates)
        return {
            "the net": self._sizing.checksum(),
            "the examples": self.data.checksum(),
            "--loss": self.network.loss,
            "--freeze": zlib.crc32(frozen.encode(errors="replace")),
            **{"--batch": self.batch, "--seed": self.settings.seed},
            **dict(zip(_OPTIMIZER_FLAGS, astuple(self.optimizer))),
        }

    def restore(self, state: Mapping[str, Array], steps: int) -> None:
        self.state = {name: self.settings.device.xp.asarray(value) for name, value in state.items()}
        """The parameters and what the optimizer keeps, as the last whole step left them."""
        self.steps = steps

    def parameters(self) -> dict[str, Array]:
        return {k: self.state[k] for k, v in self.network.variables.items() if v.parameter}

    def epoch(self, number: int) -> Iterator[float]:
        """Step through the shuffled examples, yielding each batch's loss."""
        order = np.random.default_rng([self.settings.seed, number]).permutation(self.data.count)
        for index, batch in enumerate(self.data.batches(self.batch, order)):
            with located(f"{self.network.source}: epoch {number}, step {index + 1}"):
                results = self._ready(batch, training=True).run()
                keep = [self._loss, *self._next.values()]
                if not is_finite(*(results[name] for name in keep)):
                    program = self._ready(batch, training=True, as_written=True)
                    raise InputError(str(NonFinite(program).behind(keep) or "it has overflowed"))
            # One assignment, so that an interrupt never sees half an update.
            self.state = {name: results[new].copy() for name, new in self._next.items()}
            self.steps += 1
            yield float(results[self._loss].mean())

    def held_out(self, feed: Mapping[str, Fed]) -> Dataset:
        axes = {name: self.data.axes[name] for name in example_names(self.network)}
        return Dataset(
            self.network, axes, feed, self.settings.dtype, "--eval", [*self._values, *self.state]
        )

    def validate(self, data: Dataset) -> None:
        validate(self._sizing, data, self.batch, {**self._values, **self.state}, self.settings)

    def evaluate(self, data: Dataset) -> Evaluation:
        """The forward alone, with `is_test` set on each op that has it."""
        loss, right, rows = 0.0, 0, 0
        for index, batch in enumerate(data.batches(self.batch, np.arange(data.count))):
            with located(self.network.source):
                results = self._ready(batch, training=False).run()
            loss += float(results[self._loss].mean()) * min(
                self.batch, data.count - index * self.batch
            )
            if self._scored:
                scores, labels = (to_host(results[name]) for name in self._scored)
                right += int((scores.argmax(-1).ravel() == labels.ravel()).sum())
                rows += labels.size
        return Evaluation(data.count, loss / data.count, right / rows if rows else None)

    @property
    def _loss(self) -> str:
        return self.network.tensors[self.network.loss or ""]

    @cached_property
    def _scored(self) -> list[str]:
        ops = reversed(list(self.network.net.leaves()))
        scorer = next((op for op in ops if {"X", "Label"} <= op.input_slots.keys()), None)
        return [scorer.input("X"), scorer.input("Label")] if scorer else []

    def _ready(self, batch: Batch, *, training: bool, as_written: bool = False) -> Program:
        values, specs = batch
        if as_written or training not in self._programs or self._programs[training][0] != specs:
            self._programs.pop(training, None)  # first, so that its memory is free
            self._programs[training] = specs, self._compiled(specs, training, as_written)
        _, program = self._programs[training]
        program.context.step = self.steps
        program.feed({**self.state, **values, self._step: np.array(self.steps + 1)})
        return program

    def _compiled(self, batch: dict[str, Spec], training: bool, as_written: bool) -> Program:
        network, constants = self._sizing.at(batch, self._values)
        specs = specs_of({**constants, **self.state}, self.data.inputs.specs) | batch
        specs |= {self._step: Spec((), np.dtype("int64"))}
        keep = [self._loss, *(self._next.values() if training else self._scored)]
        if not training:
            network = replace(network, net=for_evaluation(network.net))
        if self.settings.optimize and not as_written:
            network = fused(network, specs, keep, {*self._fed, *batch, *self.state})
        ops: list[Op] = list(network.net.leaves())
        if training:
            whole = self._whole if network is self.network else network.with_backward()
            ops = [*whole.net.leaves(), *self._updates]
        program = Program(
            ops, specs, keep if self.settings.optimize else None, self.settings.context()
        )
        program.feed(constants)
        return program
