"""A whole run, from files to files: an evaluation, or the epochs of a training."""

import statistics
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Protocol

from ...kernels.errors import located, require
from ..io.feedfile import read_feeds
from ..runtime.feed import unused_notes
from ..runtime.runner import Settings
from . import checkpoint
from .checkpoint import Epoch, Progress
from .dataset import Dataset
from .evaluator import Evaluation, Evaluator
from .objective import Head, Objective
from .optimizers import Kind, Optimizer
from .resuming import evaluate_again, recipe_of, resume
from .saving import Saver
from .sizing import Sizing
from .trainer import Trainer


class Observer(Protocol):
    """Hears of a run as it goes, since a long one cannot leave its notes to the end."""

    def note(self, content: str) -> None: ...

    def progress(self, title: str, total: int) -> AbstractContextManager[Callable[[str], None]]: ...


@dataclass(frozen=True)
class Schedule:
    evals: Sequence[str]
    loss: str | None
    head: Head | None
    epochs: int
    optimizer: Kind
    learning_rate: float
    momentum: float
    weight_decay: float | None
    freeze: Sequence[str]
    checkpoint: Path | None


def evaluate(
    net: str, feeds: Sequence[str], settings: Settings, schedule: Schedule, observer: Observer
) -> tuple[Evaluator, Evaluation]:
    held_out = read_feeds(schedule.evals)
    objective = Objective(schedule.loss, schedule.head)
    sizing = Sizing(net, read_feeds(feeds) | held_out, settings, objective)
    evaluator = Evaluator(sizing, settings, "--eval")
    test = evaluator.held_out(held_out)
    for note in evaluator.notes:
        observer.note(note)
    evaluator.validate(test)
    return evaluator, evaluator.evaluate(test)


def train(
    net: str,
    feeds: Sequence[str],
    settings: Settings,
    schedule: Schedule,
    save: Path | None,
    observer: Observer,
) -> tuple[Trainer, Progress]:
    """All that can be refused is refused before the first step."""
    if save and (path := schedule.checkpoint):
        require(save.resolve() != path.resolve(), f"{path}: is --save and --checkpoint at once")
    held_out = read_feeds(schedule.evals)
    trainer = _trainer(net, feeds, settings, schedule)
    saver = Saver(trainer, save, feeds) if save else None
    notes = saver.notes if saver else []
    for note in notes + trainer.notes + unused_notes(trainer.network, held_out):
        observer.note(note)
    test = trainer.held_out(held_out) if schedule.evals else None
    for data in filter(None, (trainer.data, test)):
        trainer.validate(data)
    progress = _resumed(trainer, schedule, bool(saver and saver.in_place), observer)
    if progress.epochs:
        evaluate_again(trainer, progress, test)

    try:
        _run_epochs(trainer, progress, test, schedule, observer)
        if saver:
            observer.note(saver.save(saver.path))
    except KeyboardInterrupt:
        if saver and not trainer.is_whole:
            observer.note("saved nothing, since a step was cut short")
        elif saver and trainer.steps:
            observer.note(saver.save(saver.unfinished_path(bool(schedule.checkpoint))))
        raise
    return trainer, progress


def _trainer(net: str, feeds: Sequence[str], settings: Settings, schedule: Schedule) -> Trainer:
    feed, path = read_feeds(feeds), schedule.checkpoint
    # Its tensors are read again later, since the trials before training need the room.
    resumed = list(checkpoint.load(path)[1]) if path and path.exists() else []
    objective = Objective(schedule.loss, schedule.head)
    sizing = Sizing(net, feed, settings, objective, schedule.freeze, resumed)
    rates = schedule.learning_rate, schedule.momentum, schedule.weight_decay
    return Trainer(sizing, settings, Optimizer.of(schedule.optimizer, *rates))


def _resumed(trainer: Trainer, schedule: Schedule, in_place: bool, observer: Observer) -> Progress:
    if (path := schedule.checkpoint) is None:
        return Progress({})
    checkpoint.require_fit(path, trainer.state)
    if not path.exists():
        return Progress(recipe_of(trainer))
    progress, state = checkpoint.load(path)
    done = len(progress.epochs)
    with located(path):
        resume(trainer, progress, state, in_place)
        past = f"is {done} epochs in, which is past --epochs {schedule.epochs}"
        require(done <= schedule.epochs, past)
    observer.note(f"resuming from {path} after epoch {done}")
    return progress


def _run_epochs(
    trainer: Trainer,
    progress: Progress,
    test: Dataset | None,
    schedule: Schedule,
    observer: Observer,
) -> None:
    """Adds to `progress` the epochs that it lacks."""
    losses, epochs = progress.losses, progress.epochs
    writer = checkpoint.Writer(schedule.checkpoint, progress) if schedule.checkpoint else None
    remaining = range(len(epochs) + 1, schedule.epochs + 1)
    with observer.progress("training", len(remaining) * trainer.steps_per_epoch) as advance:
        for number in remaining:
            for loss in trainer.epoch(number):
                losses.append(loss)
                advance(f"epoch {number}, loss {loss:.4f}")
            mean = statistics.fmean(losses[-trainer.steps_per_epoch :])
            epochs.append(Epoch(number, mean, asdict(trainer.evaluate(test)) if test else None))
            if writer:
                writer.save(trainer.state)
