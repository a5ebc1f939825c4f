"""Checking the kept calls, and one verdict on each function."""

import random
from collections.abc import Callable, Iterator, Mapping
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
from ..options import Options
from ..report import Report, Verdict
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
            each.append(self._on(sample.snapshot, base))
            if self.until_failure and each[-1].check.failed:
                break
        worst = min(each, key=_rank)
        notes = *worst.check.notes, *_coverage(record, [found.check for found in each])
        return replace(worst, check=replace(worst.check, notes=notes))

    def _on(self, snapshot: Snapshot, base: Check) -> Finding:
        definition = snapshot.callee.definition
        self.recorder.differentiated.clear()
        try:
            report = self._report(snapshot)
        except NoFloatOutput:
            report = _SKIPPED
        except (InputError, UserCodeError, MemoryError) as error:
            why = str(error).strip().partition("\n")[0] or "out of memory"
            report = _undecided(f"it cannot be checked: {printable(why)}")
        names = {f"input {k}": name for k, name in enumerate(definition.parameters)}
        blind = [(name_of(path), "held one value throughout") for path in snapshot.uniform]
        blind += (
            (x.name, "had no gradient to speak of") for x in report.inputs if not x.resolution
        )
        notes = [
            f"{names.get(name, name)} {how}, which can hide a fault"
            for name, how in (dict.fromkeys(blind) if report else ())
        ]
        check = replace(base, name=snapshot.caller, report=report, variables=names, notes=(*notes,))
        return Finding(check, snapshot, frozenset(self.recorder.differentiated - {definition}))

    def _report(self, snapshot: Snapshot) -> Report:
        function, adapter = snapshot.callee.function, snapshot.callee.adapter
        with snapshot.restored() as (args, kwargs), adapter.gradients_kept():
            values = dict(trees.leaves((args, kwargs)))
            marked = {id(values[path]) for path in snapshot.marked}
            leaves = Signature.of(function, args, kwargs, merge=True).leaves
            wrt = [leaf.name for leaf in leaves if id(leaf.tensor) in marked]
            wrt += (name_of(path) for path in snapshot.marked if path not in snapshot.tensors)
            reset = partial(_put_back, random.getstate(), np.random.get_state(), self.options.reset)
            options = replace(self.options, kwargs=kwargs, wrt=wrt, reset=reset)
            check = _CallCheck(function, None, self.seed, options)
            with user_code("the check"):  # one odd function must not cost the others' verdicts
                return check.run(args)


class _CallCheck(FunctionCheck):
    def report_on(self, function: Function) -> Report:
        """A script never runs the backward of a function that marks no output for one."""
        return _SKIPPED if function.is_off_the_tape else super().report_on(function)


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
