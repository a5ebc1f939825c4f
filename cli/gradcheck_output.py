"""Where a check's results go: the terminal or JSON, JUnit, saved failures and the exit status."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import click

from ..engine.check.findings import Check, verdict_on
from ..engine.check.junit import save_junit
from ..engine.check.operators.operator import Plan
from ..engine.check.report import Verdict
from ..engine.check.repro import save_evidence
from . import options
from .entry import BAD_INPUT, CHECK_FAILED, INCONCLUSIVE, SUCCESS
from .gradcheck_view import ReportStyle, show_checks, show_verdict
from .terminal import Terminal, command_text

WORDS = "paddle-gradcheck.words"
"""The key in click's `meta` of the command line as it was typed."""
PROGRAM = "paddle-gradcheck"
_STATUS = {Verdict.PASS: SUCCESS, Verdict.FAIL: CHECK_FAILED, Verdict.INCONCLUSIVE: INCONCLUSIVE}


@dataclass(frozen=True)
class Output:
    terminal: Terminal
    words: Sequence[str]
    plugins: Sequence[Path]
    junit: Path | None
    verbose: bool
    layout: ReportStyle = "plain"

    def conclude(
        self,
        checks: Sequence[Check],
        replays: Mapping[int, str],
        error: str = "",
        steps: Sequence[Check] = (),
        more: Mapping[str, Any] | None = None,
    ) -> int:
        """Report, and give the exit status. `error` is what cut the checks short.

        `steps` have been shown already, and `more` is their part of the JSON.
        """
        verdict, command = verdict_on([*steps, *checks]), command_text([PROGRAM, *self.words])
        if error:
            verdict = Verdict.worst([verdict, Verdict.INCONCLUSIVE])
            self.terminal.error(error)
        if self.junit:
            save_junit(self.junit, command, [*checks, *steps], error)
        if self.terminal.wants_json:
            entries = [_entry(check, replays.get(k)) for k, check in enumerate(checks)]
            document = {"verdict": verdict, "command": command, "checks": entries, **(more or {})}
            self.terminal.json(document | ({"errors": [error]} if error else {}))
        else:
            show_checks(self.terminal, checks, replays, layout=self.layout, verbose=self.verbose)
            command = next(iter(replays.values()), command)
            show_verdict(self.terminal, verdict, [*steps, *checks], command)
        return BAD_INPUT if error else _STATUS[verdict]

    def save_failures(
        self, checks: Sequence[Check], plan: Plan, folder: Path | None
    ) -> dict[int, str]:
        """The command that replays each, by its position among the checks."""
        replays = {}
        for position, check in enumerate(checks):
            if folder and check.evidence:
                label = f"{position + 1} {check.type} {check.name}"
                network, feed = save_evidence(check.evidence, as_argument(folder), label)
                words = ["net", network, "--feed", feed, *self._flags(check, plan)]
                replays[position] = command_text([PROGRAM, *words])
        return replays

    def _flags(self, check: Check, plan: Plan) -> list[object]:
        settings = plan.settings
        chosen = {
            "--seed": settings.seed,
            "--accept": plan.options.accept,
            "--dtype": settings.dtype,
            "--device": settings.device.kind != "cpu" and settings.device,
            "--kernels": "fast" if check.fast else settings.kernels == "plain" and "plain",
        }
        pairs = [*(("--plugin", path) for path in self.plugins), *chosen.items()]
        pairs += (("--waive", name) for name in plan.options.waived)
        flags: list[object] = [word for flag, value in pairs if value for word in (flag, value)]
        return [*flags, "--variants"] if plan.variants and check.fast else flags


def as_argument(folder: Path) -> Path:
    """A path that starts with a dash would read as an option."""
    return folder.absolute() if str(folder).startswith("-") else folder


def reporting(callback: options.Callback) -> options.Callback:
    """Adds the flags that say where results go, and passes them as `output`."""

    @options.output_option("--junit", help="Write a JUnit report too.")
    @click.option("-v", "--verbose", is_flag=True, help="Show every row and every note.")
    @functools.wraps(callback)
    def with_output(*args: Any, junit: Path | None, verbose: bool, **arguments: Any) -> Any:
        context = click.get_current_context()
        output = Output(context.obj, context.meta[WORDS], context.params["plugins"], junit, verbose)
        return callback(*args, output=output, **arguments)

    return with_output


def _entry(check: Check, replay: str | None) -> dict[str, Any]:
    inputs = check.report.inputs
    return {
        "type": check.type,
        "name": check.name,
        "place": check.place,
        "verdict": check.verdict,
        "reason": check.report.reason,
        "cause": check.report.cause,
        "calls": check.calls,
        "checked": check.checked,
        "attrs": dict(check.attrs),
        "kernel": "fast" if check.fast else "plain",
        "inputs": [{**asdict(row), "variable": check.variables.get(row.name)} for row in inputs],
        "contracts": [asdict(contract) for contract in check.contracts],
        "unreplayed": check.report.unreplayed,
        "notes": check.notes,
        "nan": check.nan and check.nan.document(),
        "replay": replay,
    }
