"""paddle-run --train"""

import itertools
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import click
import numpy as np

from ..engine.graph.network import Network
from ..engine.io.feedfile import read_feeds
from ..engine.io.files import require_storable, save_tensors, suffix_notes
from ..engine.runtime.feed import Fed, unused_notes
from ..engine.runtime.runner import Settings
from ..engine.training.trainer import Trainer
from . import options
from .terminal import Terminal, table

_CURVE_WIDTH, _CURVE_HEIGHT = 64, 8
_EIGHTHS = " ▁▂▃▄▅▆▇█"

training_options = options.stacked(
    click.option("--train", is_flag=True, help="Run minibatch SGD on the examples in --feed."),
    click.option(
        "--eval",
        "evals",
        multiple=True,
        type=click.Path(readable=False),
        metavar="FILE",
        help="Examples to evaluate after each epoch.",
    ),
    click.option("--epochs", type=click.IntRange(1), default=10, show_default=True, metavar="N"),
    click.option(
        "--learning-rate", type=click.FloatRange(0), default=0.02, show_default=True, metavar="X"
    ),
    click.option(
        "--momentum", type=click.FloatRange(0, 1), default=0.9, show_default=True, metavar="X"
    ),
)


@dataclass(frozen=True)
class Schedule:
    evals: Sequence[str]
    epochs: int
    learning_rate: float
    momentum: float


def run_training(
    terminal: Terminal,
    network: Network,
    feed: Mapping[str, Fed],
    settings: Settings,
    schedule: Schedule,
    save: Path | None,
) -> None:
    trainer = Trainer(network, feed, settings, schedule.learning_rate, schedule.momentum)
    held_out = read_feeds(schedule.evals)
    for note in trainer.notes + unused_notes(network, held_out):
        terminal.note(note)
    test = trainer.held_out(held_out) if schedule.evals else None
    if save:
        require_storable(save, names := list(trainer.parameters()))
        for note in suffix_notes(save, names):
            terminal.note(note)

    def save_parameters(path: Path) -> None:
        save_tensors(path, trainer.parameters())
        terminal.note(f"saved the parameters after {trainer.steps} steps in {path}")

    losses: list[float] = []
    epochs: list[dict[str, Any]] = []
    try:
        with terminal.progress("training", schedule.epochs * trainer.steps_per_epoch) as advance:
            for number in range(1, schedule.epochs + 1):
                for loss in trainer.epoch(number):
                    losses.append(loss)
                    advance(f"epoch {number}, loss {loss:.4f}")
                mean = statistics.fmean(losses[-trainer.steps_per_epoch :])
                evaluation = asdict(trainer.evaluate(test)) if test else None
                epochs.append({"epoch": number, "loss": mean, "eval": evaluation})
        if save:
            save_parameters(save)
    except KeyboardInterrupt:
        if save and trainer.steps:
            save_parameters(_unfinished_path(save, [feed.get(k) for k in trainer.parameters()]))
        raise

    last = epochs[-1]
    report = {"network": network.source, "device": str(settings.device), "seed": settings.seed}
    report |= {
        "batch": trainer.batch,
        "steps": len(losses),
        "loss": last["loss"],
        "eval": last["eval"],
    }
    if terminal.wants_json:
        terminal.json(report | {"epochs": epochs})
        return
    for line in loss_curve(losses):
        terminal.line(line)
    terminal.line("")
    _show_epochs(terminal, network, epochs)


def _unfinished_path(save: Path, starts: Sequence[Fed | None]) -> Path:
    """A file may hold better weights than an unfinished run's, unless the run began from them."""
    if not save.is_file():
        return save
    if all(fed and Path(fed.source).resolve() == save.resolve() for fed in starts):
        return save
    others = (save.with_stem(f"{save.stem}.interrupted-{n}") for n in itertools.count(1))
    return next(path for path in others if not path.exists())


def loss_curve(losses: Sequence[float]) -> list[str]:
    """Bars of the mean loss over equal spans of steps."""
    means = np.array(
        [part.mean() for part in np.array_split(losses, min(len(losses), _CURVE_WIDTH))]
    )
    low, high = min(0, means.min()), means.max()
    eighths = np.ceil((means - low) / ((high - low) or 1) * 8 * _CURVE_HEIGHT).astype(int)
    labels = {_CURVE_HEIGHT - 1: f"{high:.3g}", 0: f"{low:.3g}"}
    rows = [
        f"{labels.get(row, ''):>9} │"
        + "".join(_EIGHTHS[n] for n in np.clip(eighths - 8 * row, 0, 8))
        for row in reversed(range(_CURVE_HEIGHT))
    ]
    return [*rows, f"{'':>9} └" + "─" * len(means), f"{'':>11}loss over {len(losses)} steps"]


def _show_epochs(terminal: Terminal, network: Network, epochs: list[dict[str, Any]]) -> None:
    rows = [_figures(epoch) for epoch in epochs]
    grid = table([], rows[0])
    for row in rows:
        grid.add_row(*row.values())
    terminal.show(grid)
    terminal.line("")
    summary = ", ".join(f"{key} {value}" for key, value in rows[-1].items())
    terminal.line(f"{network.source}: {summary}", "bold")


def _figures(epoch: dict[str, Any]) -> dict[str, str]:
    figures = {"epoch": str(epoch["epoch"]), "loss": f"{epoch['loss']:.4g}"}
    if evaluation := epoch["eval"]:
        figures["eval loss"] = f"{evaluation['loss']:.4g}"
        if evaluation["accuracy"] is not None:
            figures["accuracy"] = f"{evaluation['accuracy']:.1%}"
    return figures
