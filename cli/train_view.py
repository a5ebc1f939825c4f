"""A training run's report: the loss curve, and a row for each epoch."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..engine.training.checkpoint import Epoch
from .terminal import Terminal, table

_CURVE_WIDTH, _CURVE_HEIGHT = 64, 8
_EIGHTHS = " ▁▂▃▄▅▆▇█"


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


def show_training(
    terminal: Terminal, source: str, losses: Sequence[float], epochs: Sequence[Epoch]
) -> None:
    for line in loss_curve(losses):
        terminal.line(line)
    terminal.line("")
    rows = [_figures(epoch) for epoch in epochs]
    grid = table([], columns := max(rows, key=len))  # a resumed run may have gained an --eval
    for row in rows:
        grid.add_row(*(row.get(column, "") for column in columns))
    terminal.show(grid)
    terminal.line("")
    summary = ", ".join(f"{key} {value}" for key, value in rows[-1].items())
    terminal.line(f"{source}: {summary}", "bold")


def show_evaluation(terminal: Terminal, source: str, evaluation: Mapping[str, Any]) -> None:
    summary = ", ".join(f"{key} {value}" for key, value in _scores(evaluation).items())
    terminal.line(f"{source}: {evaluation['examples']} examples, {summary}", "bold")


def _figures(epoch: Epoch) -> dict[str, str]:
    figures = {"epoch": str(epoch.epoch), "loss": f"{epoch.loss:.4g}"}
    return figures | (_scores(epoch.eval) if epoch.eval else {})


def _scores(evaluation: Mapping[str, Any]) -> dict[str, str]:
    scores = {"eval loss": f"{evaluation['loss']:.4g}"}
    if evaluation["accuracy"] is not None:
        scores["accuracy"] = f"{evaluation['accuracy']:.1%}"
    return scores
