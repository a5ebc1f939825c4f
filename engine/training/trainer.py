"""Minibatch training, as optimizer ops after the generated backward."""

import math
from collections.abc import Iterator, Mapping

import numpy as np

from ...kernels.arrays import Array, is_finite
from ...kernels.declaration import GRAD
from ...kernels.errors import InputError, located, require
from ...kernels.spec import Spec
from ..graph.names import Names
from ..graph.network import Network
from ..runtime.executor import Program
from ..runtime.non_finite import NonFinite
from ..runtime.runner import Settings
from .dataset import Batch
from .evaluator import Evaluator
from .optimizers import Optimizer
from .sizing import Sizing

_NEXT = "@NEXT"


class Trainer(Evaluator):
    def __init__(self, sizing: Sizing, settings: Settings, optimizer: Optimizer) -> None:
        super().__init__(sizing, settings, "--feed")
        self.optimizer, network = optimizer, self.network
        self._whole = whole = network.with_backward()
        gradients = set(whole.net.outputs).difference(network.net.outputs)
        learnt = [name for name in self.state if name + GRAD in gradients]
        require(learnt, f"{network.source}: no variable marked 'parameter' gets a gradient")
        self.notes += sizing.model.training_notes(learnt) if sizing.model else []

        names = Names([*network.variables, *whole.net.outputs])
        self.slots = {name: [names.fresh(name + s) for s in optimizer.slots] for name in learnt}
        """For each parameter that is learnt, the names of what the optimizer keeps."""
        kept = {name: [name, *slots] for name, slots in self.slots.items()}
        self._step = names.fresh("@STEP")
        # A parameter that the net overwrites, such as a running mean, keeps its last value.
        self._next = {name: network.tensors[name] for name in self.state}
        self._next |= {name: names.fresh(name + _NEXT) for state in kept.values() for name in state}
        self._updates = [
            optimizer.update(state, name + GRAD, self._step, [self._next[each] for each in state])
            for name, state in kept.items()
        ]
        for name, slots in self.slots.items():
            self.state |= {slot: settings.device.xp.zeros_like(self.state[name]) for slot in slots}

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(self.data.count / self.batch)

    def restore(self, state: Mapping[str, Array], steps: int) -> None:
        self.state = {name: self.settings.device.xp.asarray(value) for name, value in state.items()}
        self.steps = steps
        self._programs.clear()

    def parameters(self) -> dict[str, Array]:
        return {name: self.state[name] for name in self.network.variables if name in self.state}

    def epoch(self, number: int) -> Iterator[float]:
        """Step through the shuffled examples, yielding each batch's loss."""
        order = np.random.default_rng([self.settings.seed, number]).permutation(self.data.count)
        for index, batch in enumerate(self.data.batches(self.batch, order)):
            with located(f"{self.network.source}: epoch {number}, step {index + 1}"):
                results = self._ready("training", self._counted(batch), self._for_training).run()
                if not is_finite(*(results[name] for name in self._keep)):
                    self._programs.clear()
                    program = self._ready("tracing", self._counted(batch), self._as_written)
                    origin = NonFinite(program).behind(self._keep)
                    raise InputError(str(origin or "it has overflowed"))
            # One assignment, so that an interrupt never sees half an update.
            self.state = self.state | {k: results[new].copy() for k, new in self._next.items()}
            self.steps += 1
            yield float(results[self._loss].mean())

    @property
    def _keep(self) -> list[str]:
        return [self._loss, *self._next.values()]

    def _counted(self, batch: Batch) -> Batch:
        """With the number of the step, which an optimizer may need."""
        (values, specs), number = batch, np.array(self.steps + 1, np.int64)
        return values | {self._step: number}, specs | {self._step: Spec((), number.dtype)}

    def _for_training(self, network: Network, specs: dict[str, Spec]) -> Program:
        return self._as_written(self._fused(network, specs, self._keep), specs)

    def _as_written(self, network: Network, specs: dict[str, Spec]) -> Program:
        whole = self._whole if network is self.network else network.with_backward()
        return self._program([*whole.net.leaves(), *self._updates], specs, self._keep)
