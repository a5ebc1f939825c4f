"""Refuses before the first step what would stop a later one: a batch's size, or an illegal id."""

import math
from collections.abc import Mapping

import numpy as np

from ...kernels.arrays import Array
from ...kernels.errors import located, require
from ...kernels.spec import Spec
from ..graph.infer import infer, legal_ids
from ..graph.network import Network
from ..runtime.executor import Program
from ..runtime.runner import Settings
from .dataset import Dataset, specs_of
from .sizing import Sizing
from .trial import Trial, differ


def validate(
    sizing: Sizing, data: Dataset, batch: int, others: Mapping[str, Array], settings: Settings
) -> None:
    """`others` are the values of the variables that hold no examples."""
    checked: dict[str, Spec] = {}
    for first in range(0, data.count, batch):
        count = min(batch, data.count - first)
        values, specs = data.take(np.arange(first, first + count))
        which = f"a last batch of {count}" if count < batch else "a batch"
        place = f"{data.source}: {which} (examples {first} to {first + count - 1})"
        with located(place):
            if is_new := specs != checked:
                network, constants = sizing.at(checked := specs, others)
                with located(network.source):
                    program = _id_check(
                        network, specs_of(constants, data.inputs.specs) | specs, settings
                    )
                program.feed(constants)
            sizing.objective.require_classes(values, network, program.specs)
            if is_new:
                _require_free_size(Trial(sizing, data, others, settings), first, count)
            program.feed(values)
            program.run()


def _require_free_size(trial: Trial, first: int, count: int) -> None:
    """An exporter may write a fixed batch size into constants, whose shapes then fit by chance.

    So these examples are also run in batches of that size, each of them equally often.
    """
    fixed, examples = trial.sizing.fixed_batch(trial.data.axes), np.arange(first, first + count)
    if fixed and fixed != count:
        batches = np.resize(examples, (math.lcm(count, fixed) // fixed, fixed))
        weights = [trial.sizing.objective.weight(trial.data.take(b)[0], fixed) for b in batches]
        mean = np.dot(weights, list(map(trial.loss, batches))) / max(sum(weights), 1)
        require(
            not differ(trial.loss(examples), mean),
            f"{trial.sizing.network.source} was exported for batches of {fixed}, and gives another "
            f"loss for one of {count}; export it with an open batch size",
        )


def _id_check(network: Network, inputs: dict[str, Spec], settings: Settings) -> Program:
    """It computes, and so validates, the ids that follow from integers alone."""
    ops, whole = list(network.net.leaves()), {k for k, spec in inputs.items() if not spec.is_float}
    specs = infer(ops, inputs)
    for op in ops:
        whole.update(op.writes if whole.issuperset(op.values_read) else ())
    ids = [name for op in ops for name, _ in legal_ids(op, specs) if name in whole]
    return Program(ops, inputs, ids, settings.context())
