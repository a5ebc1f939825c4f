"""Whether a checkpoint is of this very run, and going on from it."""

import functools
import math
import zlib
from collections.abc import Mapping
from dataclasses import asdict, astuple
from typing import Any

import numpy as np

from ...kernels.arrays import Array, to_host
from ...kernels.errors import InputError, require
from .checkpoint import Progress
from .dataset import Dataset
from .sizing import matching
from .trainer import Trainer

_OPTIMIZER_FLAGS = "--optimizer", "--learning-rate", "--momentum", "--weight-decay"
_NET, _START, _CONSTANTS, _FREEZE = "the net", "the starting weights", "the constants", "--freeze"
_ROUNDING = 1e-5
"""How far a float32 loss may move with the kernels and the number of threads."""


def recipe_of(trainer: Trainer) -> dict[str, Any]:
    """What a checkpoint must agree on, by the names that a user knows. Ask before any step."""
    variables = trainer.network.variables
    fills = {name: (v.fill, v.offsets) for name, v in variables.items() if v.fill is not None}
    return {
        _NET: trainer.sizing.checksum(),
        _START: _checksum(trainer.parameters()),
        _CONSTANTS: zlib.crc32(ascii(fills).encode(), _checksum(trainer.constants)),
        "the examples": trainer.data.checksum(),
        "--loss": trainer.network.loss,
        _FREEZE: zlib.crc32(" ".join(trainer.slots).encode(errors="replace")),
        **{"--batch": trainer.batch, "--seed": trainer.settings.seed},
        **dict(zip(_OPTIMIZER_FLAGS, astuple(trainer.optimizer))),
    }


def resume(
    trainer: Trainer, progress: Progress, state: Mapping[str, Array], in_place: bool
) -> None:
    """Refuses what another command wrote, which would neither continue nor be kept.

    A run is `in_place` if it saves over the weights that it starts from.
    """
    recipe, start = recipe_of(trainer), trainer.parameters()
    stated = dict(progress.recipe)
    if _START not in stated:
        state = _with_copies(trainer, state)
        stated |= _of_first_release(trainer, progress, state, recipe, in_place)
    if all(k in state and np.array_equal(to_host(v), state[k]) for k, v in start.items()):
        stated[_START] = recipe[_START]  # it is fed what it ended with
    if others := [key for key, value in recipe.items() if stated.get(key) != value]:
        raise InputError(
            f"is from a run that differs in {', '.join(others)}; "
            "repeat that run's command, or name another file"
        )
    # What an earlier version trained, though it is a constant, goes on with the value that it has.
    like = {k: v for k, v in trainer.constants.items() if k in state} | trainer.state
    for name, value in like.items():
        alike = name in state and (state[name].shape, state[name].dtype) == (
            value.shape,
            value.dtype,
        )
        require(alike, f"does not hold {name!r} as this net has it")
    trainer.restore({name: state[name] for name in like}, len(progress.losses))
    progress.recipe = recipe


def evaluate_again(trainer: Trainer, progress: Progress, test: Dataset | None) -> None:
    """The figures of earlier epochs stay only if `test` gives those of the last one again."""
    last, figures = progress.epochs[-1], test and asdict(trainer.evaluate(test))
    if not (figures and last.eval and _agree(figures, last.eval)):
        for epoch in progress.epochs:
            epoch.eval = None
    last.eval = figures or None


def _agree(new: Mapping[str, Any], old: Mapping[str, Any]) -> bool:
    return all(
        old.get(key) == value
        or (key == "loss" and isinstance(old.get(key), float) and _is_close(value, old[key]))
        for key, value in new.items()
    )


def _is_close(a: float, b: float) -> bool:
    return math.isclose(a, b, rel_tol=_ROUNDING)


def _checksum(tensors: Mapping[str, Array]) -> int:
    arrays = (np.ascontiguousarray(to_host(tensors[name])).reshape(-1) for name in sorted(tensors))
    return functools.reduce(lambda crc, x: zlib.crc32(x.data, crc), arrays, 0)


def _of_first_release(
    trainer: Trainer,
    progress: Progress,
    state: Mapping[str, Array],
    recipe: Mapping[str, Any],
    in_place: bool,
) -> dict[str, Any]:
    """The entries of `recipe` that a checkpoint of version 0.1.0 can be shown to agree with.

    It has no checksum of the starting values, and the ops that a model or a head becomes have
    changed. But the loss of its first step follows from both, and what it froze is as it started.
    """
    start, network = {name: x.copy() for name, x in trainer.state.items()}, trainer.network
    try:
        starts_alike = _is_close(next(trainer.epoch(1)), progress.losses[0])
    finally:
        trainer.restore(start, 0)
    learnt = {name for name in network.variables if name + trainer.optimizer.slots[0] in state}
    still = (v for v in trainer.parameters() if v not in learnt and network.tensors[v] == v)
    stays = all(np.array_equal(to_host(start[v]), state[v]) for v in still if v in state)
    frozen = (name for each in trainer.sizing.freeze for name in matching(sorted(learnt), each))
    is_generated = bool(trainer.sizing.model or trainer.sizing.objective.head)
    agrees = {
        _NET: is_generated and (starts_alike or in_place),
        _START: stays and (starts_alike or in_place),
        _CONSTANTS: True,
        _FREEZE: learnt.issuperset(trainer.slots) and not any(frozen),
        "--loss": trainer.sizing.objective.head == "cross-entropy"
        and str(progress.recipe.get("--loss")).endswith("@softmax_with_cross_entropy@mean"),
    }
    return {key: recipe[key] for key, holds in agrees.items() if holds}


def _with_copies(trainer: Trainer, state: Mapping[str, Array]) -> dict[str, Array]:
    """Version 0.1.0 trained as one the tensors that an exporter had merged."""
    copies = trainer.sizing.model.record.copies if trainer.sizing.model else {}
    added = {name: to_host(trainer.state[name]) for name in copies if name in trainer.state}
    for name in list(added):
        suffixes = ("", *(trainer.optimizer.slots if name in trainer.slots else ()))
        added |= {name + s: state[copies[name] + s] for s in suffixes if copies[name] + s in state}
    return added | dict(state)
