"""Judging the records that the launchers on several machines have left in one folder."""

from collections.abc import Callable
from pathlib import Path

from ....kernels.errors import require
from ..steps.ledger import Ledger
from . import children, jobs
from .conclusion import Results, concluded, required
from .settings import Settings


def results_of_records(
    folder: Path, settings: Settings, on_progress: Callable[[str], object]
) -> Results:
    require(folder.is_dir(), f"{folder}: no such folder")
    folders = sorted({file.parent for file in folder.glob("**/step-*-rank-*")})
    require(folders, f"{folder}: it holds no records from `script --records`")
    ledger = Ledger(settings.declarations, settings.step_bytes, settings.accept or 0.0, on_progress)
    each = [results for job in folders for results in children.results_in(job)]
    results = concluded(each, list(jobs.judged(folders, ledger)), settings.strict)
    return required(results, settings.require)
