"""paddle-gradcheck script, and judge"""

import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import click

from ..engine.check.report import Mode
from ..engine.check.watch.conclusion import WatchResults
from ..engine.check.watch.records import results_of_records
from ..engine.check.watch.session import Watch
from ..engine.check.watch.settings import MEMORY, WatchSettings
from ..engine.check.watch.watching import NOTHING
from ..engine.io.files import require_writable_folder
from ..kernels.errors import require
from . import options
from .entry import Command
from .gradcheck_options import probing_options
from .gradcheck_output import PROGRAM, Output, as_argument, reporting
from .script import CommandLine, Script, printing_to
from .script_options import script_options, step_memory_option, verdict_options
from .script_view import conclude
from .signals import pythons_signals
from .streams import pythons_streams
from .terminal import Terminal, command_text

_EXAMPLES = """\b
Examples:
  paddle-gradcheck script train.py -- --batch-size 8
  paddle-gradcheck script --steps 2 --surrogate 'Reverse*' -m project.train
  paddle-gradcheck script --command 'torchrun --nproc-per-node 2 train.py'
"""


@click.command(
    "script",
    cls=Command,
    epilog=_EXAMPLES,
    short_help="Check the gradients of a training script.",
)
@click.argument("words", nargs=-1, type=click.Path(readable=False), metavar="FILE.py [-- ARGS]")
@click.option("-m", "module", metavar="MODULE", help="Run a module, in place of a file.")
@click.option("--command", "line", metavar="'COMMAND'", help="Run a command, such as a launcher.")
@click.option("--steps", type=click.IntRange(1), metavar="N", help="Stop after N backward passes.")
@click.option(
    "--memory",
    type=click.FloatRange(0),
    default=MEMORY,
    metavar="GB",
    help=f"The budget for copies of calls, beyond each function's first; by default, {MEMORY:g}.",
)
@step_memory_option
@options.output_option(
    "--records",
    trial=require_writable_folder,
    metavar="DIR",
    help="Keep the ranks' records there, for `judge`.",
)
@options.output_option(
    "--repro",
    trial=require_writable_folder,
    metavar="DIR",
    help="Save each failing call with its tensors.",
)
@click.option(
    "--replay",
    type=click.Path(path_type=Path, readable=False),
    metavar="FILE",
    help="Check only a call that --repro saved.",
)
@script_options
@probing_options
@reporting
@options.common
def script_command(
    terminal: Terminal,
    words: Sequence[str],
    module: str | None,
    line: str | None,
    steps: int | None,
    memory: float,
    step_memory: float | None,
    records: Path | None,
    repro: Path | None,
    replay: Path | None,
    settings: WatchSettings,
    probing: Mapping[str, Any],
    output: Output,
) -> int:
    """Run a script, and check that its parameters get the derivative of its loss.

    Each hand-written derivative that it calls is also checked alone, on its real tensors. The
    Python processes that it starts are followed. Ctrl-C ends it early, with the results so far.
    """
    if bool(words or module) == bool(line):
        raise click.UsageError("give a script, -m MODULE or --command")
    script: Script | CommandLine
    if line:
        script = CommandLine.of(line)
    else:
        script = Script(module, True, words) if module else Script(words[0], False, words[1:])
    settings = replace(settings, steps=steps, memory=memory, step_memory=step_memory, **probing)
    saved, kept, given = (str(path.absolute()) if path else "" for path in (repro, records, replay))
    settings = replace(settings, repro=saved, records=kept, replay=given)

    with script.surroundings():
        for name in map(str, settings.declarations.references.values()):
            package = re.split("[.:]", name)[0]
            require(package.isidentifier() and find_spec(package), f"{name}: no such module")
        watch = Watch(settings, terminal.status)
        problem = run_watched(terminal, script, watch)
        with printing_to(sys.stderr, terminal.out.file):
            results = watch.results(has_failed=bool(problem))
    if not (results.findings or results.judgements):
        terminal.note(_why_nothing(watch))
    replays = dict(_replays(results, script, settings, repro))
    return conclude(output, results, replays, problem)


@click.command("judge", cls=Command, short_help="Judge the records that ranks left in a folder.")
@click.argument("folder", type=click.Path(path_type=Path, readable=False), metavar="DIR")
@verdict_options
@reporting
@options.common
def judge_command(terminal: Terminal, folder: Path, settings: WatchSettings, output: Output) -> int:
    """Judge a job that ran on several machines, each under `script --records DIR`.

    Records hold the code of Triton kernels, so judge only those that you trust.
    """
    return conclude(output, results_of_records(folder, settings, terminal.status), {}, "")


def run_watched(terminal: Terminal, script: Script | CommandLine, watch: Watch) -> str:
    """How it failed; empty if it did not."""
    results = terminal.out.file
    stream = sys.stderr if terminal.wants_json else results
    try:
        with printing_to(stream, results), pythons_streams(), pythons_signals(), watch.recording():
            return script.run()
    except KeyboardInterrupt:
        terminal.note("interrupted; checking the calls so far")
    return ""


def _why_nothing(watch: Watch) -> str:
    if watch.saved:
        return f"the script made no such call of {watch.saved.function}, so nothing was checked"
    if names := ", ".join(sorted({each.name for each in watch.recorder.differentiated})):
        return f"--only matches none of {names}, so nothing was checked"
    return NOTHING


def _replays(
    results: WatchResults,
    script: Script | CommandLine,
    settings: WatchSettings,
    folder: Path | None,
) -> Iterator[tuple[int, str]]:
    """The command that replays each failure, by its position."""
    pairs: list[tuple[str, object]] = [("--seed", settings.seed), ("--accept", settings.accept)]
    pairs += (("--waive", name) for name in settings.waive)
    pairs += (
        ("--reference", f"{glob}={x}") for glob, x in settings.declarations.references.items()
    )
    flags = [word for pair in pairs if pair[1] for word in pair] + ["--strict"] * settings.strict
    arguments = ["--", *script.arguments] if script.arguments else []
    for position, finding in enumerate(results.findings):
        if folder and finding.saved:
            file = as_argument(folder) / Path(finding.saved).name
            modes = [] if list(finding.modes) == [Mode.REVERSE] else finding.modes
            words = ["script", *script.words, "--replay", file, *flags]
            words += [*(word for mode in modes for word in ("--mode", mode)), *arguments]
            yield position, command_text([PROGRAM, *words])
