"""From the checks of a function's kept calls to one verdict on it."""

import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NoReturn

from ....kernels.errors import printable
from ..definitions import Definition
from ..findings import Check
from ..functions.signature import name_of
from ..options import Options, listed
from ..patching import patched
from ..report import Mode, Report, Verdict
from . import isolation
from .call_check import CallCheck, Outcome, undecided
from .calls import Snapshot
from .conclusion import DECLARED, WORST_FIRST, Finding
from .gaps import WITHIN_STEPS, Gap
from .recorder import FunctionRecord, Recorder
from .replay import SavedCall, save_call
from .sampling import SampledCall
from .settings import WatchSettings
from .surrogates import SURROGATE, CheckOrSurrogate
from .traits import Priority

NEVER_RUN = "no gradient reaches it, so it is left out; its own would be wrong"
SOLVER = 1e-3
"""A function that iterates to a tolerance is its own derivative only to about that tolerance."""
_COLLECTIVE = re.compile("reduce|gather|scatter|all_?to|broadcast|send|recv|barrier")
CheckRunner = Callable[[CallCheck], Outcome]


@dataclass(frozen=True)
class _Found:
    """The check of one call."""

    check: Check
    sample: SampledCall | None = None
    uses: frozenset[Definition] = frozenset()
    """The other functions that it differentiates inside."""


@dataclass(frozen=True)
class FunctionChecks:
    recorder: Recorder
    settings: WatchSettings
    folder: Path
    """Places are relative to it."""
    saved: SavedCall | None = None
    """If given, it alone is checked."""
    blame_options: Options | None = None
    """If given, one failure is enough of a function, which is being probed here already."""

    def findings(self, on_progress: Callable[[str], object] = str) -> list[Finding]:
        """Failures first. Ctrl-C leaves the functions that are not done inconclusive."""
        records = dict(self.saved.records(self.recorder) if self.saved else self.recorder.records)
        outcomes = dict[SampledCall, Outcome]()
        try:
            with _collectives_refused():
                self._check_all(records, outcomes, on_progress)
        except KeyboardInterrupt:
            for record in records.values():
                if any(sample not in outcomes for sample in record.selection.samples):
                    record.gap = record.gap or Gap.INTERRUPTED
        each = ((key, self._found(key, record, outcomes)) for key, record in records.items())
        found = {key: finding for key, finding in each if finding}
        found = {key: _unless_inherited(key, found) for key in found}
        ranked = sorted(found.items(), key=lambda item: _rank(item[1]))
        return [
            self._finding(k, key, x, records[key], outcomes) for k, (key, x) in enumerate(ranked)
        ]

    def _check_all(
        self,
        records: Mapping[Definition, FunctionRecord],
        outcomes: dict[SampledCall, Outcome],
        on_progress: Callable[[str], object],
    ) -> None:
        is_declared = self.settings.declarations.is_surrogate
        with closing(isolation.WorkerProcess()) as worker:
            # Those that can run nowhere else come last, as they may cost the rest their device.
            for elsewhere in [None] if self.blame_options else [worker, None]:
                for definition, record in records.items():
                    pending = [x for x in record.selection.samples if x not in outcomes]
                    if pending and not is_declared(definition):
                        on_progress(f"checking {definition.name}")
                        options = self._options_for(definition, record)
                        outcomes.update(self._outcomes(options, pending, elsewhere))

    def _finding(
        self,
        position: int,
        definition: Definition,
        found: _Found,
        record: FunctionRecord,
        outcomes: Mapping[SampledCall, Outcome],
    ) -> Finding:
        done = {x: outcomes[x] for x in record.selection.samples if x in outcomes}
        failing = {
            x: outcome for x, outcome in done.items() if outcome.report.verdict == Verdict.FAIL
        }
        modes = tuple(listed(self._options_for(definition, record).modes))
        is_asked_more, saved = modes != (Mode.REVERSE,) or self.settings.require, ""
        if self.settings.repro and found.check.failed and found.sample:
            label = f"{position + 1} {found.check.type}"
            saved = str(
                save_call(found.sample.snapshot, record.usage, Path(self.settings.repro), label)
            )
        return Finding(
            definition,
            found.check,
            tuple(sample.step for sample in failing),
            bool(failing) and all(SURROGATE in outcome.notes for outcome in failing.values()),
            set(record.gaps) <= set(WITHIN_STEPS) and not (is_asked_more and done),
            saved,
            modes,
        )

    def _outcomes(
        self,
        options: Options,
        samples: Sequence[SampledCall],
        worker: isolation.WorkerProcess | None,
    ) -> Iterator[tuple[SampledCall, Outcome]]:
        """With a worker, of those that can be checked in another process."""
        jobs = [CheckOrSurrogate(x.snapshot, self.settings.seed, options) for x in samples]
        places: list[CheckRunner] = [isolation.here]
        if worker and jobs:
            places = _other_processes(jobs, worker)
        for sample, job in zip(samples, jobs):
            if outcome := _outcome(job, places):
                yield sample, outcome
                if self.blame_options and outcome.report.verdict == Verdict.FAIL:
                    return

    def _options_for(self, definition: Definition, record: FunctionRecord) -> Options:
        usage, declarations = (
            record.usage if record.usage.is_known else None,
            self.settings.declarations,
        )
        if self.blame_options:
            return replace(self.blame_options, usage=usage)
        options, taken = (
            self.settings.options,
            [mode for mode in Mode if mode in record.usage.modes],
        )
        return replace(
            options,
            modes=self.settings.modes or taken or options.modes,
            accept=options.accept or (SOLVER if record.is_solver else None),
            waive=[*options.waived, *declarations.waived_for(definition)],
            reference=declarations.reference_for(definition),  # type: ignore[arg-type]
            usage=usage,
        )

    def _found(
        self,
        definition: Definition,
        record: FunctionRecord,
        outcomes: Mapping[SampledCall, Outcome],
    ) -> _Found | None:
        """None if it was traced, and never ran."""
        names = {f"input {k}": name for k, name in enumerate(definition.parameters)}
        base = Check(definition.name, "", undecided(""), calls=record.calls, variables=names)
        base = replace(base, place=printable(definition.place(self.folder)))
        if self.settings.declarations.is_surrogate(definition):
            return _Found(
                replace(base, report=Report(Verdict.SKIPPED, (), DECLARED), notes=(DECLARED,))
            )
        done = {x: outcomes[x] for x in record.selection.samples if x in outcomes}
        passed = {x: outcome.report for x, outcome in done.items() if outcome.report}
        doubts = [
            x for x, outcome in done.items() if outcome.report.verdict == Verdict.INCONCLUSIVE
        ]
        extra = [x for x in doubts if passed and _is_dispensable(x)]

        each = [_Found(replace(base, report=undecided(str(gap)))) for gap in record.gaps]
        for sample, outcome in done.items():
            if sample not in extra:
                check = replace(base, name=sample.snapshot.caller, report=outcome.report)
                check = replace(check, notes=tuple(x for x in outcome.notes if x != SURROGATE))
                each.append(_Found(check, sample, outcome.uses))
        if not each:
            return None
        worst = min(each, key=_rank)
        check = replace(worst.check, checked=len(done) - len(doubts))
        failed = sum(found.check.failed for found in each)
        notes = [*check.notes, *_coverage(record, failed, len(passed), len(extra))]
        if check.report:
            notes += _blind_spots(passed, names)
            if record.is_solver:
                notes.append(f"it iterates, so {self._options_for(definition, record).acceptance}")
            check = replace(check, report=_with_all_warnings(check.report, passed))
        elif check.failed and self._is_never_run(record):
            check = replace(check, report=Report(Verdict.SKIPPED, (), NEVER_RUN))
            notes = [f"{NEVER_RUN}: {worst.check.report.cause}"]
        return replace(worst, check=replace(check, notes=tuple(notes)))

    def _is_never_run(self, record: FunctionRecord) -> bool:
        """Code that runs no backward at all is asking about the calls that it makes."""
        is_reverse = record.usage.modes == {Mode.REVERSE}
        return (
            bool(self.recorder.passes) and is_reverse and not (record.usage.has_run or record.gaps)
        )


@contextmanager
def _collectives_refused() -> Iterator[None]:
    """The other ranks are not there to answer, so one would hang."""

    def refuse(*_: object, **__: object) -> NoReturn:
        raise RuntimeError(str(Gap.COLLECTIVE))

    distributed = sys.modules.get("torch.distributed")
    with ExitStack() as stack:
        if distributed and distributed.is_available() and distributed.is_initialized():
            group, functional = distributed.ProcessGroup, sys.modules["torch"].ops._c10d_functional
            owners = [(group, name) for name in vars(group) if _COLLECTIVE.search(name)]
            owners += ((functional, name) for name in functional if _COLLECTIVE.search(name))
            for owner, name in owners if distributed.get_world_size() > 1 else ():
                stack.enter_context(patched(owner, name, refuse))
        yield


def _other_processes(
    jobs: Sequence[CallCheck], worker: isolation.WorkerProcess
) -> list[CheckRunner]:
    adapter = jobs[0].snapshot.callee.adapter

    def in_worker(job: CallCheck) -> Outcome:
        adapter.release_memory()
        return worker.run(job, among=jobs)

    kinds = (x.kind for job in jobs for x in job.snapshot.tensors.values())
    is_forkable = adapter.survives_fork and all(map(adapter.is_on_host, kinds))
    if not is_forkable:
        return [in_worker]
    adapter.prepare_to_fork()
    return [isolation.in_a_fork, in_worker]


def _outcome(job: CallCheck, places: list[CheckRunner]) -> Outcome | None:
    """From the first place that takes the job. One that declines is not asked again."""
    while places:
        try:
            return places[0](job)
        except isolation.Declined:
            del places[0]
        except MemoryError:
            return Outcome(undecided("its check ran out of memory"))
        except isolation.Fatal as fatal:
            why = printable(f"a probe was fatal: {fatal}")
            may_retry = not job.is_gentle and places[0] is not isolation.here
            if may_retry and (gentle := _outcome(replace(job, is_gentle=True), places[:1])):
                note = f"{why}; so it got only its own types and ranges"
                return replace(gentle, notes=(*gentle.notes, note))
            return Outcome(undecided(why))
    return None


def _is_dispensable(sample: SampledCall) -> bool:
    """A saturated or blank call may settle nothing, where an ordinary one of its kind has."""
    return sample.need in (Priority.EXTREME, Priority.LATER) or bool(sample.snapshot.uniform)


def _with_all_warnings(report: Report, passed: Mapping[SampledCall, Report]) -> Report:
    contracts = {c.name: c for c in report.contracts}
    contracts |= {c.name: c for each in passed.values() for c in each.contracts if c.problem}
    return replace(report, contracts=tuple(contracts.values()))


def _blind_spots(passed: Mapping[SampledCall, Report], names: Mapping[str, str]) -> list[str]:
    """Those that every call has."""
    each = [list(_blind_spots_of(x.snapshot, report, names)) for x, report in passed.items()]
    return [spot for spot in each[0] if all(spot in spots for spots in each)]


def _blind_spots_of(snapshot: Snapshot, report: Report, names: Mapping[str, str]) -> Iterator[str]:
    spots = [(name_of(path), "held one value throughout") for path in snapshot.uniform]
    flat = (x for x in report.inputs if x.mode == Mode.REVERSE and not x.resolution)
    spots += ((x.name, "had no gradient to speak of") for x in flat)
    yield from (f"{names.get(name, name)} {how}, which can hide a fault" for name, how in spots)
    passed = {id(x.like) for x in snapshot.tensors.values()}
    members = filter(snapshot.callee.adapter.is_marked, snapshot.objects.members)
    if any(id(member) not in passed for member in members):
        yield "it reaches parameters through a module, and their gradients were not checked"


def _rank(finding: _Found) -> tuple[int, float]:
    """Among passes, the coarsest first."""
    check = finding.check
    norms = (row.resolution.norm for row in check.report.inputs if row.resolution)
    return WORST_FIRST.index(check.verdict), -max(norms, default=0.0) if check.report else 0.0


def _coverage(record: FunctionRecord, failed: int, passed: int, extra: int) -> Iterator[str]:
    selection = record.selection
    if failed and passed:
        yield f"it fails on {failed} of the calls that were checked, and passes on {passed}"
    if extra:
        yield f"{extra} more of its calls, with extreme or uniform values, settled nothing"
    if selection.beyond_cap:
        yield f"{selection.beyond_cap:,} calls were not checked: their settings never stop changing"
    left = [trait for trait, gap in selection.missed.items() if gap is Gap.OVER_BUDGET]
    if left and not record.gaps:
        places = sum(trait.need == Priority.PLACE for trait in left)
        what = f"its calls from {places} places" if places else "some further calls"
        yield f"{what} did not fit in the memory budget, which --memory raises"


def _unless_inherited(definition: Definition, found: Mapping[Definition, _Found]) -> _Found:
    """A function that recomputes, as a checkpoint does, fails with whatever it runs."""
    finding = found[definition]
    failed = (key for key in found if key in finding.uses and found[key].check.failed)
    inner = [key.name for key in failed if definition not in found[key].uses]
    if not (finding.check.failed and inner):
        return finding
    report = undecided(f"it uses the derivative of {inner[0]}, which fails")
    return replace(finding, check=replace(finding.check, report=report))
