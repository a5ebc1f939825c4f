"""Judging records after their runs: several machines' together, or two runs' side by side."""

from collections.abc import Callable, Sequence
from pathlib import Path

from ....kernels.errors import require
from ..report import Report, Verdict
from ..steps.ledger import Judgement, Ledger
from . import children, jobs
from .conclusion import WatchResults, concluded, required
from .settings import WatchSettings


def results_of_records(
    folder: Path, settings: WatchSettings, on_progress: Callable[[str], object]
) -> WatchResults:
    require(folder.is_dir(), f"{folder}: no such folder")
    folders = sorted({file.parent for file in folder.glob("**/step-*-rank-*")})
    require(folders, f"{folder}: it holds no records from `script --records`")
    ledger = Ledger(settings.declarations, settings.step_bytes, settings.accept or 0.0, on_progress)
    each = [results for job in folders for results in children.results_in(job)]
    results = concluded(each, list(jobs.judged(folders, ledger)), settings.strict)
    return required(results, settings.require)


def results_of_runs(
    first: Sequence[Path], second: Sequence[Path], on_progress: Callable[[str], object]
) -> WatchResults:
    """Each is the folders of a run's jobs, of which the first that took a step counts."""
    runs = [
        next(filter(None, (dict(jobs.steps_in(x)) for x in run)), {}) for run in (first, second)
    ]
    results = WatchResults(steps=max([1, *runs[0], *runs[1]]))
    for number in range(1, results.steps + 1):
        found = [run.get(number, "it took no such step in PyTorch") for run in runs]
        a, b = found
        if isinstance(a, str) or isinstance(b, str):
            reason = f"in the first run, {a}" if isinstance(a, str) else f"in the second run, {b}"
            results.judgements.append(Judgement(number, Report(Verdict.INCONCLUSIVE, (), reason)))
            break
        from ..steps.pytorch.diff import compared
        from ..steps.pytorch.files import read_step

        on_progress(f"comparing step {number}")
        results.judgements.append(compared(list(map(read_step, a)), list(map(read_step, b))))
        if not results.judgements[-1].report:
            break
    return results
