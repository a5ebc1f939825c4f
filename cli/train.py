"""paddle-run --train, and --eval"""

import itertools
import statistics
import typing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import click
import msgspec

from ..engine.io.feedfile import read_feeds
from ..engine.io.files import (
    is_same_file,
    require_apart,
    require_storable,
    save_tensors,
    suffix_notes,
)
from ..engine.runtime.feed import unused_notes
from ..engine.runtime.runner import Settings
from ..engine.training import checkpoint
from ..engine.training.checkpoint import Epoch, Progress
from ..engine.training.evaluator import Evaluator
from ..engine.training.objective import Head, Objective
from ..engine.training.optimizers import LEARNING_RATES, Kind, Optimizer
from ..engine.training.resuming import evaluate_again, recipe_of, resume
from ..engine.training.sizing import Sizing
from ..engine.training.trainer import Trainer
from ..kernels.arrays import Array
from ..kernels.errors import located, require
from . import options
from .outputs import require_feeds_kept
from .terminal import Terminal
from .train_view import show_evaluation, show_training

training_options = options.stacked(
    click.option("--train", is_flag=True, help="Train on the examples in --feed."),
    click.option(
        "--eval",
        "evals",
        multiple=True,
        type=click.Path(readable=False),
        metavar="FILE",
        help="Examples to evaluate, with --train after each epoch.",
    ),
    click.option("--loss", metavar="NAME", help="The output to minimise, or to put --head on."),
    click.option(
        "--head",
        type=click.Choice(typing.get_args(Head)),
        help="Add this loss of the output against a fed 'label'.",
    ),
    click.option("--epochs", type=click.IntRange(1), default=10, show_default=True, metavar="N"),
    click.option(
        "--optimizer", type=click.Choice(typing.get_args(Kind)), default="sgd", show_default=True
    ),
    click.option(
        "--learning-rate",
        type=click.FloatRange(0),
        default=LEARNING_RATES["sgd"],
        show_default="0.02 for sgd, and else 0.001",
        metavar="X",
    ),
    click.option(
        "--momentum",
        type=click.FloatRange(0, 1),
        default=0.9,
        show_default=True,
        metavar="X",
        help="For sgd.",
    ),
    click.option(
        "--weight-decay",
        type=click.FloatRange(0),
        metavar="X",
        help="[default: 0.01 for adamw, and else 0]",
    ),
    click.option(
        "--freeze",
        multiple=True,
        metavar="GLOB",
        help="Leave these parameters as they are. Repeatable.",
    ),
    options.output_option(
        "--checkpoint",
        help="Write this after each epoch, and resume from it.",
        may_replace=["save", "feeds"],
    ),
)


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


def run_evaluation(
    terminal: Terminal, net: str, feeds: Sequence[str], settings: Settings, schedule: Schedule
) -> None:
    held_out = read_feeds(schedule.evals)
    objective = Objective(schedule.loss, schedule.head)
    sizing = Sizing(net, read_feeds(feeds) | held_out, settings, objective)
    evaluator = Evaluator(sizing, settings, "--eval")
    test = evaluator.held_out(held_out)
    for note in evaluator.notes:
        terminal.note(note)
    evaluator.validate(test)
    figures = asdict(evaluator.evaluate(test))
    if terminal.wants_json:
        terminal.json(_report(evaluator) | {"eval": figures})
    else:
        show_evaluation(terminal, evaluator.network.source, figures)


def run_training(
    terminal: Terminal,
    net: str,
    feeds: Sequence[str],
    settings: Settings,
    schedule: Schedule,
    save: Path | None,
) -> None:
    feed, held_out, resumed = read_feeds(feeds), read_feeds(schedule.evals), list[str]()
    if path := schedule.checkpoint:
        is_apart = not save or save.resolve() != path.resolve()
        require(is_apart, f"{path}: is --save and --checkpoint at once")
        # Its tensors are read again later, since the trials before training need the room.
        resumed = list(checkpoint.load(path)[1]) if path.exists() else []
    objective = Objective(schedule.loss, schedule.head)
    sizing = Sizing(net, feed, settings, objective, schedule.freeze, resumed)
    rates = schedule.learning_rate, schedule.momentum, schedule.weight_decay
    trainer = Trainer(sizing, settings, Optimizer.of(schedule.optimizer, *rates))
    network = trainer.network
    save_parameters = _saver(terminal, trainer, feeds, save)
    for note in trainer.notes + unused_notes(network, held_out):
        terminal.note(note)
    test = trainer.held_out(held_out) if schedule.evals else None
    for data in filter(None, (trainer.data, test)):
        trainer.validate(data)
    in_place = save is not None and _starts_from(trainer, save)
    progress = _resumed(terminal, trainer, schedule, in_place)
    if progress.epochs:
        evaluate_again(trainer, progress, test)
    losses, epochs = progress.losses, progress.epochs
    writer = checkpoint.Writer(schedule.checkpoint, progress) if schedule.checkpoint else None

    try:
        remaining = range(len(epochs) + 1, schedule.epochs + 1)
        with terminal.progress("training", len(remaining) * trainer.steps_per_epoch) as advance:
            for number in remaining:
                for loss in trainer.epoch(number):
                    losses.append(loss)
                    advance(f"epoch {number}, loss {loss:.4f}")
                mean = statistics.fmean(losses[-trainer.steps_per_epoch :])
                epochs.append(Epoch(number, mean, asdict(trainer.evaluate(test)) if test else None))
                if writer:
                    writer.save(trainer.state)
        if save:
            save_parameters(save)
    except KeyboardInterrupt:
        if save and not trainer.is_whole:
            terminal.note("saved nothing, since a step was cut short")
        elif save and trainer.steps:
            # A checkpoint needs the starting weights as they are, to know its run by.
            save_parameters(_unfinished_path(save, in_place and not schedule.checkpoint))
        raise

    report = _report(trainer) | {"steps": len(losses)}
    report |= {"loss": epochs[-1].loss, "eval": epochs[-1].eval}
    if terminal.wants_json:
        terminal.json(report | {"epochs": msgspec.to_builtins(epochs)})
    else:
        show_training(terminal, network.source, losses, epochs)


def _report(evaluator: Evaluator) -> dict[str, Any]:
    settings = evaluator.settings
    report = {"network": evaluator.network.source, "device": str(settings.device)}
    return report | {"seed": settings.seed, "batch": evaluator.batch}


def _saver(
    terminal: Terminal, trainer: Trainer, feeds: Sequence[str], save: Path | None
) -> Callable[[Path], None]:
    """Whatever could refuse the file does so now."""
    write: Callable[[Path, Mapping[str, Array]], None] = save_tensors
    network, model, fed = trainer.network, trainer.sizing.model, dict[str, Array]()
    sources, names = network.files, list(trainer.parameters())
    if save and model and save.suffix.lower() == ".onnx":
        write, names = model.writer(set(names)).save, []
        fed = trainer.data.inputs.fed  # a constant too may be replaced
        sources = () if is_same_file(save, model.path) else sources
    elif save:
        require_storable(save, names)
    if save:
        require_apart(save, "--save", sources, f"what {network.source} is read from")
        require_feeds_kept(save, feeds, network, names)
        for note in suffix_notes(save, names) if names else ():
            terminal.note(note)

    def save_parameters(path: Path) -> None:
        trainer.finish()
        write(path, fed | trainer.parameters())
        terminal.note(f"saved the parameters after {trainer.steps} steps in {path}")

    return save_parameters


def _resumed(terminal: Terminal, trainer: Trainer, schedule: Schedule, in_place: bool) -> Progress:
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
    terminal.note(f"resuming from {path} after epoch {done}")
    return progress


def _starts_from(trainer: Trainer, path: Path) -> bool:
    starts = (trainer.sizing.feed.get(name) for name in trainer.parameters())
    return all(fed and is_same_file(Path(fed.source), path) for fed in starts)


def _unfinished_path(save: Path, replaces: bool) -> Path:
    """A file may hold better weights than an unfinished run's."""
    if replaces or not save.is_file():
        return save
    others = (save.with_stem(f"{save.stem}.interrupted-{n}") for n in itertools.count(1))
    return next(path for path in others if not path.exists())
