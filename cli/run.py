"""paddle-run"""

import statistics
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import click

from ..engine.feedfile import read_feeds
from ..engine.files import save_tensors
from ..engine.runner import Run, Settings, load_for
from ..engine.summary import summarize
from . import options
from .entry import Command, execute
from .run_view import show_run
from .terminal import Terminal

_EXAMPLES = """\b
Examples:
  paddle-run lenet --backward
  paddle-run net.json --feed batch.npz --fetch 'h*' --save out.npz
  paddle-run lenet --backward --profile --repeat 20
"""


@click.command("paddle-run", cls=Command, epilog=_EXAMPLES)
@options.net_argument()
@click.option("--backward", is_flag=True, help="Run the generated backward too.")
@options.feeding
@click.option("--fetch", multiple=True, metavar="GLOB", help="Report these variables. Repeatable.")
@options.output_option("--save", metavar="OUT.npz", help="Save what is reported.")
@click.option("--profile", is_flag=True, help="Time each op.")
@click.option("--repeat", type=click.IntRange(1), metavar="N", help="Time N whole steps.")
@click.option(
    "--no-optimize",
    "optimize",
    flag_value=False,
    default=True,
    help="Run the graph as written, each tensor in memory of its own.",
)
@options.computing
@options.common
def command(
    terminal: Terminal,
    net: str,
    backward: bool,
    feeds: Sequence[str],
    fetch: Sequence[str],
    save: Path | None,
    profile: bool,
    repeat: int | None,
    settings: Settings,
) -> None:
    """Run NET: a network file, an ONNX model or the name of a bundled network.

    Inputs that are not fed are drawn from the seed. By default, the final outputs and the
    gradients of declared variables are reported.
    """
    feed = read_feeds(feeds)
    network = load_for(net, feed, settings)
    if repeat and settings.kernels == "auto":
        settings = replace(settings, kernels="fast")  # many steps repay loading them
    with terminal.progress("running", (repeat or 0) + 1) as advance:
        run = Run(network.with_backward() if backward else network, feed, settings, fetch)
        results = run.step()
        advance()
        seconds = run.time_steps(repeat, advance) if repeat else []
    for note in run.notes:
        terminal.note(note)
    if save:
        save_tensors(save, results | run.offsets())

    calls = run.program.calls
    report: dict[str, Any] = {
        "network": net,
        "device": str(settings.device),
        "seed": settings.seed,
        "op_count": len(calls),
        "fast_kernels": sorted({call.op.type for call in calls if call.kernel.device}),
        "outputs": {name: asdict(summarize(tensor)) for name, tensor in results.items()},
    }
    if network.loss in results:
        report["loss"] = float(results[network.loss].sum())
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
                "kernel": "fast" if call.kernel.device else "plain",
                "median_s": statistics.median(times),
            }
            for call, times in run.time_calls(repeat or 1).items()
        ]
    if terminal.wants_json:
        terminal.json(report)
    else:
        show_run(terminal, report)
    if save:
        terminal.note(f"saved {len(results)} tensors in {save}")


def main(argv: Sequence[str] | None = None) -> int:
    return execute(command, argv)
