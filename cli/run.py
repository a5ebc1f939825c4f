"""paddle-run"""

import statistics
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from ..engine.io.feedfile import read_feeds
from ..engine.io.files import require_apart, require_storable, save_tensors, suffix_notes
from ..engine.io.netfile import bundled_networks, load_for
from ..engine.io.outputs import require_feeds_kept
from ..engine.io.schema import network_schema
from ..engine.runtime.runner import Run, Settings
from ..engine.runtime.summary import summarize
from ..engine.training.loop import Schedule
from ..engine.training.optimizers import LEARNING_RATES
from ..kernels.arrays import is_finite
from . import options
from .describe import describe
from .devices import list_devices_option
from .entry import Command, execute
from .run_view import show_run
from .terminal import Terminal
from .train import run_evaluation, run_training, training_options

_NOT_FOR_TRAINING = ("fetch", "profile", "repeat")
_FOR_EVALUATION = ("evals", "loss", "head")
_EXAMPLES = """\b
Examples:
  paddle-run lenet --backward
  paddle-run net.json --feed batch.npz --fetch 'h*' --save out.npz
  paddle-run lenet --backward --profile --repeat 20
  paddle-run lenet --train --feed train.npz --eval test.npz --save w.npz
  paddle-run lenet --feed w.npz --eval test.npz
  paddle-run model.onnx --train --head cross-entropy --feed train.npz --save tuned.onnx
  paddle-run --describe conv2d
"""


@click.command("paddle-run", cls=Command, epilog=_EXAMPLES)
@options.net_argument(required=False)
@click.option("--backward", is_flag=True, help="Run the generated backward too.")
@options.feeding
@click.option("--fetch", multiple=True, metavar="GLOB", help="Report these variables. Repeatable.")
@options.output_option(
    "--save",
    help="Save what is reported, or what is trained: .npz, .safetensors, .npy or .onnx.",
    may_replace=["net", "feeds", "checkpoint"],
)
@click.option("--profile", is_flag=True, help="Time each op, and each type of op.")
@click.option("--repeat", type=click.IntRange(1), metavar="N", help="Time N whole steps.")
@options.optimizing
@training_options
@click.option(
    "--describe",
    "operator",
    is_flag=False,
    flag_value="",
    metavar="[OP]",
    help="Show an operator's slots, attributes and formula, or list them all.",
)
@click.option("--schema", is_flag=True, help="Print the JSON Schema of network files.")
@list_devices_option
@options.computing
@options.common
def command(
    terminal: Terminal,
    net: str | None,
    backward: bool,
    feeds: Sequence[str],
    fetch: Sequence[str],
    save: Path | None,
    profile: bool,
    repeat: int | None,
    settings: Settings,
    train: bool,
    operator: str | None,
    schema: bool,
    **schedule: Any,
) -> None:
    """Run NET: a network file, an ONNX or Paddle model, or the name of a bundled network.

    If no input is fed, all are drawn from the seed. By default, the final outputs and the
    gradients of declared variables are reported.
    """
    if operator is not None:
        return describe(terminal, operator)
    if schema:
        return terminal.json(network_schema())
    if net is None:
        raise click.UsageError(
            f"Missing NET. Give a file, or one of: {', '.join(bundled_networks())}."
        )
    if train:
        _refuse_flags(_NOT_FOR_TRAINING, "with --train")
    else:
        _refuse_flags(schedule.keys() - _FOR_EVALUATION, "without --train")
        if schedule["evals"]:
            _refuse_flags([*_NOT_FOR_TRAINING, "backward", "save"], "with --eval alone")
        else:
            _refuse_flags(_FOR_EVALUATION, "without --train or --eval")
    if schedule["optimizer"] != "sgd":
        _refuse_flags(["momentum"], f"with --optimizer {schedule['optimizer']}")
    if not _is_given("learning_rate"):
        schedule["learning_rate"] = LEARNING_RATES[schedule["optimizer"]]

    if (repeat or train) and settings.kernels == "auto":
        settings = replace(settings, kernels="fast")  # many steps repay loading them
    if train:
        return run_training(terminal, net, feeds, settings, Schedule(**schedule), save)
    if schedule["evals"]:
        return run_evaluation(terminal, net, feeds, settings, Schedule(**schedule))
    feed = read_feeds(feeds)
    network = load_for(net, feed, settings)
    run = Run(network.with_backward() if backward else network, feed, settings, fetch)
    if save:
        require_apart(save, "--save", network.files, f"what {net} is read from")
        require_feeds_kept(save, feeds, network, [*run.fetched, *run.offsets()])
    return _run_once(terminal, run, network.loss, repeat, profile, save)


def _run_once(
    terminal: Terminal,
    run: Run,
    loss: str | None,
    repeat: int | None,
    profile: bool,
    save: Path | None,
) -> None:
    if save:
        require_storable(save, names := [*run.fetched, *run.offsets()])
        for note in suffix_notes(save, names):
            terminal.note(note)
    with terminal.progress("running", (repeat or 0) + 1) as advance:
        results = run.step()
        advance()
        seconds = run.time_steps(repeat, advance) if repeat else []
    for note in run.notes:
        terminal.note(note)
    if save:
        save_tensors(save, results | run.offsets())

    calls = run.program.calls
    report: dict[str, Any] = {
        "network": run.network.source,
        "device": str(run.program.context.device),
        "seed": run.program.context.seed,
        "op_count": len(calls),
        "fast_kernels": sorted({call.op.type for call in calls if call.kernel.device}),
        "outputs": {name: asdict(summarize(tensor)) for name, tensor in results.items()},
    }
    if loss in results:
        report["loss"] = float(results[loss].sum())
    if repeat:
        report["timing"] = {
            "steps": repeat,
            "median_s": statistics.median(seconds),
            "min_s": min(seconds),
        }
    if profile:
        report["profile"] = [
            {
                "type": call.op.type,
                "name": call.op.name,
                "outputs": call.op.writes,
                "backward": call.op.is_grad or call.op.generated is not None,
                "kernel": "fast" if call.kernel.device else "plain",
                "median_s": statistics.median(times),
            }
            for call, times in run.time_calls(repeat or 1).items()
        ]
        report["profile_by_type"] = _totals_by_type(report["profile"])
    if not is_finite(*results.values()) and (origin := run.non_finite()):
        terminal.note(f"{run.network.source}: {origin}")
        report["non_finite"] = origin.document()
    if terminal.wants_json:
        terminal.json(report)
    else:
        show_run(terminal, report)
    if save:
        terminal.note(f"saved {len(results)} tensors in {save}")


def _totals_by_type(calls: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Dearest first. An op that backward generates, such as a sum, counts as backward."""
    totals: dict[str, dict[str, Any]] = {}
    for call in calls:
        kind = call["type"].removesuffix("_grad")
        total = totals.setdefault(kind, {"type": kind, "calls": 0, "forward_s": 0, "backward_s": 0})
        total["calls"] += 1
        total["backward_s" if call["backward"] else "forward_s"] += call["median_s"]
    return sorted(totals.values(), key=lambda total: -total["forward_s"] - total["backward_s"])


def _is_given(name: str) -> bool:
    return click.get_current_context().get_parameter_source(name) is ParameterSource.COMMANDLINE


def _refuse_flags(names: Collection[str], relation: str) -> None:
    for parameter in command.params:
        if parameter.name in names and _is_given(parameter.name or ""):
            raise click.UsageError(f"{parameter.opts[0]} does nothing {relation}.")


def main(argv: Sequence[str] | None = None) -> int:
    return execute(command, argv)
