"""One process's watch, from its hooks to its results."""

import atexit
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from shutil import rmtree
from tempfile import mkdtemp
from typing import Any
from weakref import WeakSet

from ..replay.kernels import kernels_on_the_cpu
from ..report import Report, Verdict
from ..steps.ledger import Judgement, Ledger
from . import children, jobs
from .conclusion import WatchResults, concluded, required
from .hooks import finish_pending_calls, hooked
from .recorder import Recorder, Stop
from .replay import SavedCall
from .settings import WatchSettings
from .verdicts import FunctionChecks

UNRECORDED = "a backward ran, but no step could be recorded from its start"
PADDLE = "in Paddle each function is checked alone, and whole steps are not"


class Watch:
    def __init__(
        self,
        settings: WatchSettings,
        on_progress: Callable[[str], object] = str,
        home: Path | None = None,
    ) -> None:
        """A child process is given the `home` of the watch that it came from."""
        self.settings, self.folder, self._is_child = settings, Path.cwd(), bool(home)
        self.home = home or Path(mkdtemp(prefix="paddle-gradcheck-"))
        self.ledger = Ledger(settings.declarations, settings.step_bytes, settings.accept or 0.0)
        self.ledger.on_progress, self.ledger.export = on_progress, self._export
        self.ledger.is_for_comparing = settings.is_for_comparing
        self.saved = SavedCall.read(Path(settings.replay)) if settings.replay else None
        is_enough, ledger = (self.saved.fits, None) if self.saved else (None, self.ledger)
        self.recorder = Recorder(
            settings.declarations, settings.steps, settings.memory, is_enough, ledger
        )
        self.recorder.on_group, self.recorder.on_backward = self._join, self._on_backward
        self._stack, self._has_begun = ExitStack(), False
        self._job: jobs.Membership | None = None

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Until the block ends, or the recorder has enough."""
        with self._stack, suppress(Stop):
            self._stack.enter_context(children.children_followed(self.home, self.settings))
            self.start()
            try:
                yield
            except BaseException as ending:
                self.recorder.is_cut_short |= not isinstance(ending, SystemExit)
                raise
            finally:
                finish_pending_calls()

    def start(self) -> None:
        self._stack.enter_context(kernels_on_the_cpu())
        self._stack.enter_context(hooked(self.recorder))
        _running.add(self)
        self._stack.callback(_running.discard, self)

    def own_results(self) -> WatchResults:
        """Once the hooks are gone. Ctrl-C ends the checks, and keeps what they have found."""
        ledger, results = self.ledger, WatchResults()
        try:
            for finish in ledger.pending:
                finish()
        except KeyboardInterrupt:
            ledger.interrupt()
        if self._job and not self._is_child:  # a child is waited for until it has left its results
            self._job.end()
        if not self.settings.is_for_comparing:
            checks = FunctionChecks(self.recorder, self.settings, self.folder, self.saved)
            results.findings = checks.findings(ledger.on_progress)
        if ledger.has_backward and not (ledger.judgements or self._job):
            ledger.add(Judgement(1, Report(Verdict.INCONCLUSIVE, (), UNRECORDED)))
        results.judgements, results.warnings = ledger.judgements, ledger.warnings
        results.notes, results.steps = [PADDLE] * self.recorder.has_paddle, ledger.steps
        return results

    def results(self, has_failed: bool = False) -> WatchResults:
        """With those of its child processes. If the script has failed, its ranks are ended."""
        with self.jobs(has_failed) as (own, folders):
            each, joint = [own, *children.results_in(self.home)], list[Judgement]()
            for folder in folders if self.settings.records else ():
                children.leave_results(folder, concluded(each, [], strict=True))
            try:
                joint.extend(jobs.judged(folders, self.ledger))
            except KeyboardInterrupt:
                joint.append(self.ledger.interrupt())
        if folders and not joint and any(x.steps for x in each):
            joint.append(Judgement(1, Report(Verdict.INCONCLUSIVE, (), UNRECORDED)))
        return required(concluded(each, joint, self.settings.strict), self.settings.require)

    @contextmanager
    def jobs(self, has_failed: bool) -> Iterator[tuple[WatchResults, Sequence[Path]]]:
        """Its own results, and the folders of the ranks' steps, which go as the block ends."""
        try:
            own = self.own_results()
            for folder in jobs.jobs_of(self.home):
                if not has_failed:
                    with suppress(KeyboardInterrupt):
                        jobs.await_ranks(folder)
                if has_failed or self.recorder.is_cut_short:
                    jobs.kill_ranks(folder, self.home)
            yield own, jobs.jobs_of(self.home)
        finally:
            for folder in jobs.jobs_of(self.home):
                jobs.release(folder, self.home, keeps=bool(self.settings.records))
            rmtree(self.home, ignore_errors=True)

    def _join(self, rank: int, ranks: int, store: Any) -> None:
        if self._job:
            self._job.end()
        with suppress(OSError, RuntimeError):  # its steps are then missed, and the script goes on
            self._job = jobs.Membership(self.home, self.settings.records, rank, ranks, store)

    def _export(self, step: Any) -> None:
        if not self._job:
            self._join(0, 1, None)
        if self._job:
            self._job.save(step)

    def _on_backward(self) -> None:
        """Exit handlers come too late to start a thread or to fork, and those of threads do not."""
        if self._is_child and not self._has_begun:
            self._has_begun = True
            children.note_backward(self.home)
            with suppress(RuntimeError):
                threading._register_atexit(self._end_as_child, os.getpid())  # type: ignore[attr-defined]

    def _end_as_child(self, process: int) -> None:
        if process == os.getpid() and self.home.exists():
            self._stack.close()
            children.leave_results(self.home, self.own_results())
            if self._job:
                self._job.end()

    def _after_fork(self) -> None:
        self._is_child, self._has_begun, self._job = True, False, None
        self.ledger.restart()
        self.recorder.restart()


def follow(home: str) -> None:
    """In a new Python that the watched code has started, for the rest of its life."""
    with suppress(OSError):  # the watch may have ended
        watch = Watch(children.settings_in(Path(home)), home=Path(home))
        atexit.register(watch._stack.close)
        watch.start()


@contextmanager
def recording(recorder: Recorder) -> Iterator[None]:
    """Of this process alone."""
    with kernels_on_the_cpu(), hooked(recorder), suppress(Stop):
        try:
            yield
        finally:
            finish_pending_calls()


def _after_fork() -> None:
    for watch in list(_running):
        watch._after_fork()


_running = WeakSet[Watch]()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
