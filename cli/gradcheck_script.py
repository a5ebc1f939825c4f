"""paddle-gradcheck script"""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import click

from ..engine.check.definitions import Definition
from ..engine.check.options import Options
from ..engine.check.report import Mode
from ..engine.check.usage import Usage
from ..engine.check.watch.recorder import MEMORY, Record, Recorder
from ..engine.check.watch.replay import SavedCall, save_call
from ..engine.check.watch.sampling import Sample, Selection
from ..engine.check.watch.verdicts import Examiner, Finding
from ..engine.check.watch.watching import NOTHING, recording
from ..engine.io.files import require_writable_folder
from . import options
from .entry import Command
from .gradcheck_options import function_options
from .gradcheck_output import PROGRAM, Output, as_argument, reporting
from .script import Script, printing_to
from .signals import pythons_signals
from .streams import pythons_streams
from .terminal import Terminal, command_text

_EXAMPLES = """\b
Examples:
  paddle-gradcheck script train.py -- --batch-size 8
  paddle-gradcheck script --steps 2 --only 'Fused*' -m project.train
"""


@click.command(
    "script",
    cls=Command,
    epilog=_EXAMPLES,
    short_help="Check the derivatives in a training script.",
)
@click.argument("words", nargs=-1, type=click.Path(readable=False), metavar="FILE.py [-- ARGS]")
@click.option("-m", "module", metavar="MODULE", help="Run a module, in place of a file.")
@click.option("--only", multiple=True, metavar="GLOB", help="Functions to check. Repeatable.")
@click.option("--steps", type=click.IntRange(1), metavar="N", help="Stop after N backward passes.")
@click.option(
    "--memory",
    type=click.FloatRange(0),
    default=MEMORY,
    metavar="GB",
    help=f"The budget for copies of calls, beyond each function's first; by default, {MEMORY:g}.",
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
@function_options
@reporting
@options.common
def script_command(
    terminal: Terminal,
    words: Sequence[str],
    module: str | None,
    only: Sequence[str],
    steps: int | None,
    memory: float,
    repro: Path | None,
    replay: Path | None,
    seed: int,
    modes: Sequence[str],
    strict: bool,
    resolution: float | None,
    accept: float | None,
    waive: Sequence[str],
    output: Output,
) -> int:
    """Run a script, and check each hand-written derivative that it calls, on its real tensors.

    That covers torch.autograd.Function, torch.library.custom_op, Paddle's PyLayer, and JAX's
    custom_vjp and custom_jvp. Ctrl-C ends the script early, and checks what it has called.
    """
    if not (words or module):
        raise click.UsageError("give a script, or -m MODULE")
    script = Script(module, True, words) if module else Script(words[0], False, words[1:])
    as_used, modes = not modes, modes or [Mode.REVERSE]
    wanted = Options(require=resolution, accept=accept, modes=modes, strict=strict, waive=waive)
    saved = SavedCall.read(replay) if replay else None
    recorder = Recorder(only, steps, memory, saved.fits if saved else None)
    examiner = Examiner(recorder, seed, wanted, Path.cwd(), as_used=as_used)

    with script.surroundings():
        problem = _run(terminal, script, recorder)
        if saved:
            recorder.records = dict(_replayed(recorder, saved))
        kept = sum(len(record.selection.samples) for record in recorder.records.values())
        with (
            printing_to(sys.stderr, terminal.out.file),
            terminal.progress("checking", kept) as advance,
        ):
            findings = examiner.findings(lambda name: advance(f"checked {name}"))
    if not findings:
        terminal.note(_why_nothing(recorder, saved))
    replays = dict(_saved(findings, repro, script, examiner)) if repro else {}
    checks = [finding.check for finding in findings]
    return replace(output, layout="script").conclude(checks, replays, problem)


def _run(terminal: Terminal, script: Script, recorder: Recorder) -> str:
    results = terminal.out.file
    stream = sys.stderr if terminal.wants_json else results
    try:
        with (
            printing_to(stream, results),
            pythons_streams(),
            pythons_signals(),
            recording(recorder),
        ):
            return script.run()
    except KeyboardInterrupt:
        terminal.note("interrupted; checking the calls so far")
    return ""


def _replayed(recorder: Recorder, saved: SavedCall) -> Iterator[tuple[Definition, Record]]:
    for definition, record in recorder.records.items():
        for trait, sample in record.selection.holders.items():
            if saved.fits(sample.snapshot):
                selection = Selection({trait: Sample(saved.placed_in(sample.snapshot))})
                yield definition, Record(1, selection, saved.usage or Usage(is_known=False))


def _why_nothing(recorder: Recorder, saved: SavedCall | None) -> str:
    if saved:
        return f"the script made no such call of {saved.function}, so nothing was checked"
    if names := ", ".join(sorted({each.name for each in recorder.differentiated})):
        return f"--only matches none of {names}, so nothing was checked"
    return NOTHING


def _saved(
    findings: Sequence[Finding], folder: Path, script: Script, examiner: Examiner
) -> Iterator[tuple[int, str]]:
    """The command that replays each failure, by its position."""
    wanted = examiner.options
    pairs: list[tuple[str, object]] = [("--seed", examiner.seed), ("--accept", wanted.accept)]
    pairs += (("--waive", name) for name in wanted.waived)
    flags = [word for pair in pairs if pair[1] for word in pair] + ["--strict"] * wanted.strict
    arguments = ["--", *script.arguments] if script.arguments else []
    for position, finding in enumerate(findings):
        if finding.check.failed and finding.snapshot:
            usage = examiner.recorder.records[finding.snapshot.callee.definition].usage
            label = f"{position + 1} {finding.check.type}"
            file = save_call(finding.snapshot, usage, as_argument(folder), label)
            modes = [] if finding.modes == [Mode.REVERSE] else finding.modes
            words = ["script", *script.words, "--replay", file, *flags]
            words += [*(word for mode in modes for word in ("--mode", mode)), *arguments]
            yield position, command_text([PROGRAM, *words])
