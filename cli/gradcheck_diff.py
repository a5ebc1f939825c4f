"""paddle-gradcheck diff"""

from contextlib import ExitStack

import click

from ..engine.check.watch.conclusion import WatchResults
from ..engine.check.watch.records import results_of_runs
from ..engine.check.watch.session import Watch
from ..engine.check.watch.settings import WatchSettings
from . import options
from .entry import Command
from .gradcheck_output import Output, reporting
from .gradcheck_script import run_watched
from .script import CommandLine
from .script_options import step_memory_option
from .script_view import conclude
from .terminal import Terminal

_EXAMPLES = """\b
Examples:
  paddle-gradcheck diff 'python train.py' 'python train.py --fused'
  paddle-gradcheck diff 'python train.py' 'torchrun --nproc-per-node 2 train.py'
"""


@click.command("diff", cls=Command, epilog=_EXAMPLES, short_help="Compare two runs' first steps.")
@click.argument("first", metavar="'COMMAND A'")
@click.argument("second", metavar="'COMMAND B'")
@click.option(
    "--steps", type=click.IntRange(1), default=1, metavar="N", help="Compare the first N steps."
)
@step_memory_option
@reporting
@options.common
def diff_command(
    terminal: Terminal,
    first: str,
    second: str,
    steps: int,
    step_memory: float | None,
    output: Output,
) -> int:
    """Run two PyTorch training commands, and say whether they compute the same step.

    Each is replayed in float64, so there is no tolerance to give.
    """
    commands = CommandLine.of(first), CommandLine.of(second)
    settings = WatchSettings(steps=steps, step_memory=step_memory, is_for_comparing=True)
    with ExitStack() as stack:
        folders = []
        for command in commands:
            terminal.status(f"running {command.line}")
            problem = run_watched(terminal, command, watch := Watch(settings))
            folders.append(stack.enter_context(watch.jobs(has_failed=bool(problem)))[1])
            if problem or watch.recorder.is_cut_short:
                return conclude(output, WatchResults(), {}, problem)
        results = results_of_runs(folders[0], folders[1], terminal.status)
    return conclude(output, results, {}, "")
