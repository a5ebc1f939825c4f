"""The folder in which the ranks of one job leave their steps, and how those are judged together.

The ranks agree on it through their store, which is no collective and waits for nobody.
"""

import os
import re
import signal
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from shutil import rmtree
from tempfile import gettempdir
from typing import IO, Any
from uuid import uuid4

from ..report import Report, Verdict
from ..steps.ledger import CHEAP, Judgement, Ledger
from .pickling import pickled

PATIENCE = 300.0
"""Seconds to wait for a rank that is still at work, once this process's script has ended."""
_NAME = re.compile(r"step-(\d+)-rank-(\d+)-of-(\d+)-(\d+)\.(?:pt|txt)")
_KEY = "paddle-gradcheck/job"


class Membership:
    """One rank's part in it."""

    def __init__(self, home: Path, records: str, rank: int = 0, ranks: int = 1, store: Any = None):
        """`home` is the folder of the watch that this process belongs to."""
        name = uuid4().hex
        name = store.compare_set(_KEY, "", name).decode() if store else name
        self.folder = Path(records or gettempdir(), f"paddle-gradcheck-job-{name}")
        self.folder.mkdir(0o777 if records else 0o700, parents=True, exist_ok=True)
        self.rank, self.ranks = rank, ranks
        (self.folder / f"{home.name}.reader").touch()
        (home / f"{name}.job").write_text(str(self.folder), "utf-8")
        self._lock = _locked(self.folder / f"rank-{rank}-of-{ranks}.{home.name}.{os.getpid()}.lock")

    def save(self, step: Any) -> None:
        from ..steps.pytorch.files import save_step

        stem = f"step-{step.number:06}-rank-{self.rank}-of-{self.ranks}"
        part = len(list(self.folder.glob(f"{stem}-*.pt")))
        try:
            save_step(step, self.folder / f"{stem}-{part}.pt", pickled)
        except Exception as error:  # as when the disk is full; the script must go on
            with suppress(OSError):
                (self.folder / f"{stem}-{part}.txt").write_text(str(error), "utf-8")

    def end(self) -> None:
        self._lock.close()
        Path(self._lock.name).unlink(missing_ok=True)


def jobs_of(home: Path) -> list[Path]:
    return [
        Path(file.read_text("utf-8")) for file in sorted(home.glob("*.job"), key=os.path.getmtime)
    ]


def await_ranks(folder: Path) -> None:
    end = time.monotonic() + PATIENCE
    while any(map(_is_locked, folder.glob("*.lock"))) and time.monotonic() < end:
        time.sleep(0.05)


def kill_ranks(folder: Path, home: Path) -> None:
    """Those that this watch's script started, and has left behind."""
    for file in folder.glob(f"*.{home.name}.*.lock"):
        if (process := int(file.suffixes[-2][1:])) != os.getpid() and _is_locked(file):
            with suppress(OSError):
                os.kill(process, signal.SIGKILL)


def release(folder: Path, home: Path, keeps: bool) -> None:
    """The last reader removes it."""
    (folder / f"{home.name}.reader").unlink(missing_ok=True)
    if not (keeps or any(folder.glob("*.reader"))):
        rmtree(folder, ignore_errors=True)


def steps_in(folder: Path) -> Iterator[tuple[int, list[Path] | str]]:
    """Each step's number, with a file for each rank or else what is missing."""
    found: dict[tuple[int, int, int], dict[int, Path]] = defaultdict(dict)
    for file in folder.glob("step-*"):
        if name := _NAME.fullmatch(file.name):
            number, rank, ranks, part = map(int, name.groups())
            found[number, part, ranks][rank] = file
    for (number, _, ranks), files in sorted(found.items()):
        if problems := [x for x in files.values() if x.suffix == ".txt"]:
            yield number, f"its record could not be saved: {problems[0].read_text('utf-8')}"
        elif missing := [str(rank) for rank in range(ranks) if rank not in files]:
            advice = "; on several machines, use --records and then `paddle-gradcheck judge`"
            yield number, f"rank {', '.join(missing)} left no record of it{advice}"
        else:
            yield number, [files[rank] for rank in range(ranks)]


def judged(folders: Iterable[Path], ledger: Ledger) -> Iterator[Judgement]:
    for folder in folders:
        for number, files in steps_in(folder):
            if isinstance(files, str):
                yield Judgement(number, Report(Verdict.INCONCLUSIVE, (), files))
                continue
            from ..steps.pytorch.files import read_step
            from ..steps.pytorch.judge import judge

            ledger.on_progress(f"checking step {number}")
            is_cheap = sum(file.stat().st_size for file in files) < CHEAP
            yield (judgement := judge(list(map(read_step, files)), ledger, is_cheap))
            if judgement.report.verdict == Verdict.FAIL:  # later steps start from its damage
                break


def _locked(path: Path) -> IO[bytes]:
    """Until this process ends, however it does. Its forks do not hold the lock."""
    file = path.open("wb")
    os.lockf(file.fileno(), os.F_LOCK, 0)
    return file


def _is_locked(path: Path) -> bool:
    try:
        with path.open("r+b") as file:
            os.lockf(file.fileno(), os.F_TEST, 0)
    except OSError as error:
        return not isinstance(error, FileNotFoundError)
    return False
