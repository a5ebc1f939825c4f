"""Minibatch training, with the optimizer's updates among the ops of the generated backward."""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import nullcontext

import numpy as np

from ...kernels.arrays import Array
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
from .interrupts import interrupts_held
from .optimizers import Optimizer
from .sizing import Sizing
from .updates import Updates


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
        # A parameter that the net overwrites, such as a running mean, keeps its last value.
        self._next = {name: network.tensors[name] for name in self.state if name not in self.slots}
        self._results = [self._loss, *self._next.values()]
        self._updates = Updates(optimizer, self.slots, self._results, settings.context())
        examples = [x for name, x in self.data.inputs.fed.items() if name in self.data.names]
        self.state |= _unshared(self.state, learnt, [*self.constants.values(), *examples])
        for name, slots in self.slots.items():
            like = self.state[name]
            self.state |= {slot: settings.device.xp.zeros(like.shape, like.dtype) for slot in slots}

    @property
    def is_whole(self) -> bool:
        """Whether `state` is as the last whole step left it. Only then may it be saved."""
        return not self._updates.has_written

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(self.data.count / self.batch)

    def restore(self, state: Mapping[str, Array], steps: int) -> None:
        """It may keep and change the arrays that it is given."""
        state = {name: self.settings.device.xp.asarray(value) for name, value in state.items()}
        for name in self.slots:  # the net holds on to these arrays, so they may as well serve
            self.state[name][...] = state[name]
            state[name] = self.state[name]
        self.state = state | _unshared(state, itertools.chain(*self.slots.values()))
        self.steps = steps
        self._programs.clear()

    def parameters(self) -> dict[str, Array]:
        return {name: self.state[name] for name in self.network.variables if name in self.state}

    def finish(self) -> None:
        """Free what only further steps would need, to make room for saving."""
        self._programs.clear()
        for slot in itertools.chain(*self.slots.values()):
            self.state.pop(slot, None)

    def epoch(self, number: int) -> Iterator[float]:
        """Step through the shuffled examples, yielding each batch's loss."""
        order = np.random.default_rng([self.settings.seed, number]).permutation(self.data.count)
        for index, batch in enumerate(self.data.batches(self.batch, order)):
            with located(f"{self.network.source}: epoch {number}, step {index + 1}"):
                program = self._ready("training", batch, self._for_training)
                # Until a step has ended there is nothing to save, and kernels are being compiled.
                with interrupts_held() if self.steps else nullcontext():
                    loss, fault = self._step(program)
                del program
                if fault:
                    raise InputError(self._explained(fault, batch))
            yield loss

    def _step(self, program: Program) -> tuple[float, str | None]:
        """The loss, and what got a NaN or an infinity, if anything did."""
        updates = self._updates
        updates.begin(self.state, self.steps + 1)
        program.run()
        if fault := updates.first_fault():
            return math.nan, fault
        self.state |= {name: updates.results[new] for name, new in self._next.items()}
        self.steps += 1
        updates.has_written = False
        return float(updates.results[self._loss].mean()), None

    def _explained(self, fault: str, batch: Batch) -> str:
        """What lies before a faulty gradient in the net has not been updated, so it fails again."""
        self._programs.clear()
        gradients = [name + GRAD for name in self.slots]

        def as_written(network: Network, specs: dict[str, Spec]) -> Program:
            ops = self._with_backward(network).net.leaves()
            return self._program(ops, specs, [*self._results, *gradients])

        origin = self._updates.origin(fault)
        if origin is None:
            found = NonFinite(self._ready("tracing", batch, as_written))
            origin = found.behind([fault]) or found.behind([*self._results, *gradients])
        return str(origin or f"{fault!r} has overflowed")

    def _for_training(self, network: Network, specs: dict[str, Spec]) -> Program:
        whole = self._with_backward(self._fused(network, specs, self._results))
        ops, keep = self._updates.among(list(whole.net.leaves()), specs)
        return self._program(ops, specs, keep)

    def _with_backward(self, network: Network) -> Network:
        return self._whole if network is self.network else network.with_backward()


def _unshared(
    arrays: Mapping[str, Array], names: Iterable[str], others: Iterable[Array] = ()
) -> dict[str, Array]:
    """These of `arrays`, fit to be written to. Each is copied only if it must be."""
    users = Counter(id(_owner(x)) for x in (*arrays.values(), *others))

    def is_fit(x: Array) -> bool:
        is_writable = not isinstance(x, np.ndarray) or x.flags.writeable
        return is_writable and x.flags.c_contiguous and users[id(_owner(x))] == 1

    return {name: arrays[name] if is_fit(arrays[name]) else arrays[name].copy() for name in names}


def _owner(x: Array) -> object:
    while isinstance(x, np.ndarray) and x.base is not None:
        x = x.base
    return x
