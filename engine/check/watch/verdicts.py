"""Checking the kept calls, and one verdict on each function."""

import random
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ....kernels.errors import InputError, UserCodeError, printable, user_code
from ..findings import Check
from ..functions import trees
from ..functions.check import FunctionCheck
from ..functions.function import Function, NoFloatOutput
from ..functions.signature import Signature, name_of
from ..options import Options, listed
from ..report import Mode, Report, Verdict
from .calls import Snapshot
from .definitions import Definition
from .recorder import Record, Recorder

_SKIPPED = Report(Verdict.SKIPPED, (), "no output is differentiable")
_WORST_FIRST = Verdict.FAIL, Verdict.INCONCLUSIVE, Verdict.PASS, Verdict.SKIPPED


@dataclass(frozen=True)
class Finding:
    """The check of one function, on the call that did worst."""

    check: Check
    snapshot: Snapshot | None = None
    uses: frozenset[Definition] = frozenset()
    """The others that it differentiates inside."""
    modes: Sequence[str] = ()


@dataclass(frozen=True)
class Examiner:
    """It needs the hooks in place, to see which functions use others."""

    recorder: Recorder
    seed: int
    options: Options
    folder: Path
    """Places are relative to it."""
    until_failure: bool = False
    """Whether one failure is enough of a function."""
    as_used: bool = False
    """Whether the modes are those that the watched code took, in place of the options'."""

    def findings(self, advance: Callable[[str], object] = str) -> list[Finding]:
        """Failures first. `advance` gets the name of each function that is done."""
        self.recorder.is_recording, found = False, {}
        for definition, record in self.recorder.records.items():
            found[definition] = self._finding(definition, record)
            advance(definition.name)
        return sorted((_unless_inherited(key, found) for key in found), key=_rank)

    def _finding(self, definition: Definition, record: Record) -> Finding:
        base = Check(definition.name, "", _undecided(record.unseen), calls=record.calls)
        base = replace(base, place=printable(definition.place(self.folder)))
        each = [Finding(base)] if record.unseen else []
        for sample in record.samples.values():
            each.append(self._on(sample.snapshot, record, base))
            if self.until_failure and each[-1].check.failed:
                break
        worst = min(each, key=_rank)
        notes = *worst.check.notes, *_coverage(record, [found.check for found in each])
        return replace(worst, check=replace(worst.check, notes=notes))

    def _on(self, snapshot: Snapshot, record: Record, base: Check) -> Finding:
        definition, options = snapshot.callee.definition, self.options
        if self.as_used and record.modes:
            options = replace(options, modes=[mode for mode in Mode if mode in record.modes])
        self.recorder.differentiated.clear()
        report, notes = self._report(snapshot, options), list[str]()
        if report.verdict == Verdict.FAIL and record.weighted:
            report, notes = self._on_weighted_outputs(snapshot, options, record.weighted, report)
        names = {f"input {k}": name for k, name in enumerate(definition.parameters)}
        notes += _blind_spots(snapshot, report, names) if report else ()
        check = replace(base, name=snapshot.caller, report=report, variables=names, notes=(*notes,))
        uses = frozenset(self.recorder.differentiated - {definition})
        return Finding(check, snapshot, uses, listed(options.modes))

    def _on_weighted_outputs(
        self, snapshot: Snapshot, options: Options, weighted: Collection[int], whole: Report
    ) -> tuple[Report, list[str]]:
        """Fused ops return statistics for their own backward, which ignores a dy for them."""
        callee, unused = snapshot.callee, set[int]()

        def function(*args: Any, **kwargs: Any) -> list[Any]:
            results = (y for _, y in trees.leaves(callee.function(*args, **kwargs)))
            outputs = list(enumerate(filter(callee.adapter.is_tensor, results)))
            unused.update(
                k for k, y in outputs if k not in weighted and callee.adapter.is_marked(y)
            )
            if not unused:
                raise NoFloatOutput("it would be the same check again")
            return [y for k, y in outputs if k in weighted]

        report = self._report(replace(snapshot, callee=replace(callee, function=function)), options)
        if not report:
            return whole, []
        which = ", ".join(f"output {k}" for k in sorted(unused))
        return report, [f"the script gives {which} no dy; with one, the gradient is wrong"]

    def _report(self, snapshot: Snapshot, options: Options) -> Report:
        try:
            return self._checked(snapshot, options)
        except NoFloatOutput:
            return _SKIPPED
        except (InputError, UserCodeError, MemoryError) as error:
            why = str(error).strip().partition("\n")[0] or "out of memory"
            return _undecided(f"it cannot be checked: {printable(why)}")

    def _checked(self, snapshot: Snapshot, options: Options) -> Report:
        function, adapter = snapshot.callee.function, snapshot.callee.adapter
        with snapshot.restored() as (args, kwargs), adapter.gradients_kept():
            values = dict(trees.leaves((args, kwargs)))
            marked = {id(values[path]) for path in snapshot.marked}
            leaves = Signature.of(function, args, kwargs, merge=True).leaves
            wrt = [leaf.name for leaf in leaves if id(leaf.tensor) in marked]
            wrt += (name_of(path) for path in snapshot.marked if path not in snapshot.tensors)
            reset = partial(_put_back, random.getstate(), np.random.get_state(), options.reset)
            options = replace(options, kwargs=kwargs, wrt=wrt, reset=reset)
            check = _CallCheck(function, None, self.seed, options)
            with user_code("the check"):  # one odd function must not cost the others' verdicts
                return check.run(args)


class _CallCheck(FunctionCheck):
    def report_on(self, function: Function) -> Report:
        """A script never runs the backward of a function that marks no output for one."""
        return _SKIPPED if function.is_off_the_tape else super().report_on(function)


def _blind_spots(snapshot: Snapshot, report: Report, names: Mapping[str, str]) -> Iterator[str]:
    spots = [(name_of(path), "held one value throughout") for path in snapshot.uniform]
    flat = (x for x in report.inputs if x.mode == Mode.REVERSE and not x.resolution)
    spots += ((x.name, "had no gradient to speak of") for x in flat)
    yield from (f"{names.get(name, name)} {how}, which can hide a fault" for name, how in spots)
    passed = {id(x.like) for x in snapshot.tensors.values()}
    members = filter(snapshot.callee.adapter.is_marked, snapshot.objects.members)
    if any(id(member) not in passed for member in members):
        yield "it reaches parameters through a module, and their gradients were not checked"


def _put_back(python: Any, numpy: Any, reset: Callable[[], object] | None) -> None:
    random.setstate(python)
    np.random.set_state(numpy)
    if reset:
        reset()


def _undecided(reason: str) -> Report:
    return Report(Verdict.INCONCLUSIVE, (), reason)


def _rank(finding: Finding) -> tuple[int, float]:
    """Among passes, the coarsest first."""
    check = finding.check
    norms = (row.resolution.norm for row in check.report.inputs if row.resolution)
    return _WORST_FIRST.index(check.verdict), -max(norms, default=0.0) if check.report else 0.0


def _coverage(record: Record, checks: list[Check]) -> Iterator[str]:
    failed, passed = (sum(c.verdict == v for c in checks) for v in (Verdict.FAIL, Verdict.PASS))
    if failed and passed:
        yield f"it fails on {failed} of its {len(checks)} signatures, and passes on {passed}"
    if record.beyond_cap:
        yield (
            f"{record.beyond_cap:,} calls were not checked: their signatures came after the cap, "
            f"with {len(record.samples)} kept"
        )


def _unless_inherited(definition: Definition, found: Mapping[Definition, Finding]) -> Finding:
    """A function that recomputes, as a checkpoint does, fails with whatever it runs."""
    finding = found[definition]
    failed = (key for key in found if key in finding.uses and found[key].check.failed)
    inner = [key.name for key in failed if definition not in found[key].uses]
    if not (finding.check.failed and inner):
        return finding
    report = _undecided(f"it uses the derivative of {inner[0]}, which fails")
    return replace(finding, check=replace(finding.check, report=report))
