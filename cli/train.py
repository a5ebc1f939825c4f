"""paddle-run --train, and --eval"""

import typing
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click
import msgspec

from ..engine.runtime.runner import Settings
from ..engine.training.evaluator import Evaluator
from ..engine.training.loop import Schedule, evaluate, train
from ..engine.training.objective import Head
from ..engine.training.optimizers import LEARNING_RATES, Kind
from . import options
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


def run_evaluation(
    terminal: Terminal, net: str, feeds: Sequence[str], settings: Settings, schedule: Schedule
) -> None:
    evaluator, evaluation = evaluate(net, feeds, settings, schedule, terminal)
    figures = asdict(evaluation)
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
    trainer, progress = train(net, feeds, settings, schedule, save, terminal)
    losses, epochs = progress.losses, progress.epochs
    report = _report(trainer) | {"steps": len(losses)}
    report |= {"loss": epochs[-1].loss, "eval": epochs[-1].eval}
    if terminal.wants_json:
        terminal.json(report | {"epochs": msgspec.to_builtins(epochs)})
    else:
        show_training(terminal, trainer.network.source, losses, epochs)


def _report(evaluator: Evaluator) -> dict[str, Any]:
    settings = evaluator.settings
    report = {"network": evaluator.network.source, "device": str(settings.device)}
    return report | {"seed": settings.seed, "batch": evaluator.batch}
