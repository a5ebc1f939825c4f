"""paddle-run --train"""

import itertools
import statistics
import typing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import click
import msgspec

from ..engine.io.feedfile import read_feeds
from ..engine.io.files import require_storable, save_tensors, suffix_notes
from ..engine.runtime.feed import Fed, unused_notes
from ..engine.runtime.runner import Settings
from ..engine.training import checkpoint
from ..engine.training.checkpoint import Epoch, Progress
from ..engine.training.objective import Head, Objective
from ..engine.training.optimizers import LEARNING_RATES, Kind, Optimizer
from ..engine.training.sizing import Sizing
from ..engine.training.trainer import Trainer
from ..kernels.arrays import Array
from ..kernels.errors import require
from . import options
from .terminal import Terminal
from .train_view import show_training

training_options = options.stacked(
    click.option("--train", is_flag=True, help="Train on the examples in --feed."),
    click.option(
        "--eval",
        "evals",
        multiple=True,
        type=click.Path(readable=False),
        metavar="FILE",
        help="Examples to evaluate after each epoch.",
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
    options.output_option("--checkpoint", help="Write this after each epoch, and resume from it."),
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


def run_training(
    terminal: Terminal,
    net: str,
    feed: Mapping[str, Fed],
    settings: Settings,
    schedule: Schedule,
    save: Path | None,
) -> None:
    sizing = Sizing(net, feed, settings, Objective(schedule.loss, schedule.head), schedule.freeze)
    rates = schedule.learning_rate, schedule.momentum, schedule.weight_decay
    trainer = Trainer(sizing, feed, settings, Optimizer.of(schedule.optimizer, *rates))
    network, held_out = trainer.network, read_feeds(schedule.evals)
    for note in trainer.notes + unused_notes(network, held_out):
        terminal.note(note)
    test = trainer.held_out(held_out) if schedule.evals else None
    for data in filter(None, (trainer.data, test)):
        trainer.validate(data)
    save_parameters = _saver(terminal, trainer, sizing, feed, save)
    progress = _resumed(terminal, trainer, schedule, save)
    losses, epochs = progress.losses, progress.epochs

    try:
        remaining = range(len(epochs) + 1, schedule.epochs + 1)
        with terminal.progress("training", len(remaining) * trainer.steps_per_epoch) as advance:
            for number in remaining:
                for loss in trainer.epoch(number):
                    losses.append(loss)
                    advance(f"epoch {number}, loss {loss:.4f}")
                mean = statistics.fmean(losses[-trainer.steps_per_epoch :])
                epochs.append(Epoch(number, mean, asdict(trainer.evaluate(test)) if test else None))
                if schedule.checkpoint:
                    checkpoint.save(schedule.checkpoint, progress, trainer.state)
        if save:
            save_parameters(save)
    except KeyboardInterrupt:
        if save and trainer.steps:
            save_parameters(_unfinished_path(save, [feed.get(k) for k in trainer.parameters()]))
        raise

    report = {"network": network.source, "device": str(settings.device), "seed": settings.seed}
    report |= {"batch": trainer.batch, "steps": len(losses)}
    report |= {"loss": epochs[-1].loss, "eval": epochs[-1].eval}
    if terminal.wants_json:
        terminal.json(report | {"epochs": msgspec.to_builtins(epochs)})
    else:
        show_training(terminal, network.source, losses, epochs)


def _saver(
    terminal: Terminal, trainer: Trainer, sizing: Sizing, feed: Mapping[str, Fed], save: Path | None
) -> Callable[[Path], None]:
    """Whatever could refuse the file does so now."""
    write: Callable[[Path, Mapping[str, Array]], None] = save_tensors
    fed: dict[str, Array] = {}
    if save and sizing.model and save.suffix.lower() == ".onnx":
        write = sizing.model.writer().save
        fed = {name: each.array for name, each in feed.items()}  # a constant too may be replaced
    elif save:
        require_storable(save, names := list(trainer.parameters()))
        for note in suffix_notes(save, names):
            terminal.note(note)

    def save_parameters(path: Path) -> None:
        write(path, fed | trainer.parameters())
        terminal.note(f"saved the parameters after {trainer.steps} steps in {path}")

    return save_parameters


def _resumed(
    terminal: Terminal, trainer: Trainer, schedule: Schedule, save: Path | None
) -> Progress:
    if (path := schedule.checkpoint) is None:
        return Progress({})
    require(
        not save or save.resolve() != path.resolve(), f"{path}: is --save and --checkpoint at once"
    )
    checkpoint.require_fit(path, trainer.state)
    if not path.exists():
        return Progress(trainer.recipe)
    progress, state = checkpoint.load(path, trainer.recipe, trainer.state)
    done = len(progress.epochs)
    require(
        done <= schedule.epochs,
        f"{path}: is {done} epochs in, which is past --epochs {schedule.epochs}",
    )
    trainer.restore(state, len(progress.losses))
    terminal.note(f"resuming from {path} after epoch {done}")
    return progress


def _unfinished_path(save: Path, starts: Sequence[Fed | None]) -> Path:
    """A file may hold better weights than an unfinished run's, unless the run began from them."""
    if not save.is_file():
        return save
    if all(fed and Path(fed.source).resolve() == save.resolve() for fed in starts):
        return save
    others = (save.with_stem(f"{save.stem}.interrupted-{n}") for n in itertools.count(1))
    return next(path for path in others if not path.exists())
