"""Whether two runs compute the same step, once replays in float64 have set rounding aside."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from statistics import median_low

import torch

from .....kernels.errors import printable
from ...frameworks.plain import Tensor
from ...reductions import ratio
from ...replay.base import Unreplayable
from ...replay.tape import Given, Tap
from ...report import InputReport, Report, Resolution, Verdict
from ..ledger import NAMED, Blame, Judgement, listed
from .collectives import joined
from .comparison import FLOOR, length
from .graph import Graph
from .matching import Whole, matched, start_alike, wholes_of
from .record import ModuleActivation, Parameter, Step
from .replay import Interpretation, Keeps, StepReplay
from .verdict import MINOR, SWAMPED, compilers_fault, percent, place_of, undecided

MARGIN = 2
"""Two runs may differ by this many times what rounding was seen to do to them."""


class ComparedRun:
    def __init__(self, steps: Sequence[Step]) -> None:
        self.step = joined(steps)
        self.graph = Graph(self.step)
        self.step.parameters[:] = [x for x in self.step.parameters if x.values is not None]
        self.wholes = wholes_of(self.step.parameters)
        self.shifts: dict[Tap, Tensor] = {}

    @cached_property
    def own(self) -> StepReplay:
        """At its own weights."""
        return self._replayed({}, nudges=False)

    @cached_property
    def exact(self) -> StepReplay:
        """At the weights that both runs are compared at."""
        return self._replayed(self.shifts, nudges=False) if self.shifts else self.own

    @cached_property
    def nudged(self) -> StepReplay:
        return self._replayed(self.shifts, nudges=True)

    def take_weights(self, own: Whole, other: Whole) -> bool:
        """Whether it now has the other's."""
        if torch.equal(own.values.double(), other.values.double()):
            return True
        if own.axis is not None or any(len(x.origins) != 1 for x in own.replicas):
            return False
        self.shifts |= {x.origins[0]: other.values.double() - x.values for x in own.replicas}
        return True

    def gradients(self, replay: StepReplay | None) -> dict[Parameter, Tensor]:
        """As the optimizer gets them. Without a replay, as they were shipped."""
        found, parameters = {}, self.step.parameters
        for x in parameters:
            if x.edited is not None:
                found[x] = x.edited.double()
            elif x.gradient is None or x.shipped is None:
                found[x] = torch.zeros(x.shape, dtype=torch.float64)
            else:
                values = replay.values_at[x.gradient] if replay else x.shipped.double()
                found[x] = values if x.factor == 1 else x.factor * values
        for whole in self.wholes:
            if all(x.is_partial for x in whole.replicas):
                found |= dict.fromkeys(whole.replicas, sum(found[x] for x in whole.replicas))
        return found

    @property
    def is_scaled_roughly(self) -> bool:
        """As by a clip, whose factor was measured from rounded gradients."""
        powers = (math.log2(x.factor) for x in self.step.parameters if x.factor > 0)
        return any(abs(power - round(power)) > FLOOR for power in powers)

    def rounding_before_edit(self, whole: Whole) -> float:
        """An edited gradient is compared as it was shipped, so that much of it is rounding."""
        return sum(
            2 * x.factor * float(torch.dist(self.own.values_at[x.gradient], x.shipped.double()))
            for x in whole.parts
            if x.edited is not None and x.gradient and x.shipped is not None
        )

    @cached_property
    def constants(self) -> set[bytes] | None:
        """A digest of each narrow one. None if some values come from code that is not replayed."""
        entries = self.graph.sliced(self._taps)
        if any(isinstance(x, Given) and x.foreign for x in entries):
            return None
        buffers = {view.buffer for entry in entries for view in entry.reads} - self.graph.sources
        narrow = (
            x.initial
            for x in buffers
            if x.initial is not None and x.dtype.is_floating_point and x.dtype.itemsize < 4
        )
        return {hashlib.sha1(x.double().unique().numpy()).digest() for x in narrow}

    def outputs(self, is_input: bool = False) -> dict[str, list[ModuleActivation]]:
        """By module, in the order in which they first ended."""
        found: dict[str, list[ModuleActivation]] = defaultdict(list)
        for activation in self.step.activations:
            if activation.is_input == is_input:
                found[activation.module].append(activation)
        return found

    def last_use(self, whole: Whole) -> int:
        graph = self.graph
        readers = (x for tap in whole.parts[0].origins for x in graph.readers[tap.view.buffer])
        return max(
            (graph.positions[x] for x in readers if not graph.scopes[x].is_backward), default=0
        )

    @cached_property
    def _taps(self) -> list[Tap]:
        taps = [x.gradient for x in self.step.parameters if x.gradient]
        return [
            *taps,
            *(x.tap for x in self.step.activations),
            *(x.formula for x in self.graph.twins),
        ]

    def _replayed(self, shifts: Mapping[Tap, Tensor], nudges: bool) -> StepReplay:
        def replay(keeps: Keeps) -> StepReplay:
            reading = Interpretation(frozenset(), keeps=keeps, nudges=nudges)
            return StepReplay(self.graph, reading, self._taps, shifts=shifts)

        for keeps in Keeps.NOTHING, Keeps.INDICES:
            with suppress(Unreplayable):
                return replay(keeps)
        return replay(Keeps.ALL)


@dataclass(frozen=True)
class _Seen:
    """One tensor of one run."""

    exact: Tensor
    rounding: float
    blur: float
    """How far the roundings that a replay keeps may have moved it."""


def compared(first: Sequence[Step], second: Sequence[Step]) -> Judgement:
    """Each is the same step on every rank of a run."""
    for name, steps in ("first", first), ("second", second):
        if problem := next((step.problem for step in steps if step.problem), ""):
            return undecided(steps[0], f"in the {name} run, {problem}")
    try:
        return _Diff(ComparedRun(first), ComparedRun(second)).judgement()
    except Unreplayable as error:
        return undecided(first[0], str(error))


class _Diff:
    def __init__(self, a: ComparedRun, b: ComparedRun) -> None:
        self.runs = a, b
        self.pairs, self.unmatched = matched(a.wholes, b.wholes)
        self.pairs.sort(key=lambda pair: -a.last_use(pair[0]))

    def judgement(self) -> Judgement:
        a, b = self.runs
        unlike = [x.name for x, y in self.pairs if not start_alike(x, y)]
        if unlike and a.step.number == 1:
            return undecided(a.step, f"the runs start from different weights, in {listed(unlike)}")
        shared = [b.take_weights(y, x) or a.take_weights(x, y) for x, y in self.pairs]
        self.has_same_weights = all(shared)
        self.has_same_constants = a.constants is not None and a.constants == b.constants
        rows, factors = self._rows()
        failed = [row for row in rows if row.verdict == Verdict.FAIL]
        doubts = [
            f"{row.name}: {row.reason}" for row in rows if row.verdict == Verdict.INCONCLUSIVE
        ]
        doubts += [f"these parameters have no match: {listed(self.unmatched)}"] * bool(
            self.unmatched
        )
        doubts += ["no parameter was found"] * (not rows)
        module = next(self._differing_outputs(), None)
        faults = (compilers_fault(x.own, twin) for x in self.runs for twin in x.graph.twins)
        blame, warnings = next(filter(None, faults), None), list[str]()
        if failed and (data := self._other_data()):
            return undecided(a.step, data)
        if failed:
            blame = module or Blame(
                failed[0].name.rpartition(".")[0] or failed[0].name,
                why="its gradient is the first to differ",
            )
        elif module:
            warnings.append(f"{module}, though the gradients do not")
        verdict = Verdict.FAIL if blame else Verdict.INCONCLUSIVE if doubts else Verdict.PASS
        reason = self._cause(blame, failed, factors, len(rows)) if blame else "; ".join(doubts[:1])
        report = Report(verdict, tuple(rows), printable(reason))
        notes = (*a.step.notes, *b.step.notes, *(doubts[-1:] if blame else ()))
        if failed and any(run.graph.twins for run in self.runs):
            notes += ("compiled code hides its modules' outputs, which may differ earlier",)
        return Judgement(a.step.number, report, place_of(a.step), blame, notes, tuple(warnings))

    def _cause(
        self,
        blame: Blame,
        failed: Sequence[InputReport],
        factors: Sequence[float | None],
        count: int,
    ) -> str:
        known = [x for x in factors if x]
        if (
            failed
            and len(known) == len(factors)
            and max(known) < 1.01 * min(known)
            and blame.why.startswith("its gradient")
        ):
            return f"every gradient of the second run is {median_low(known):.4g} times the first's"
        each = "; ".join(f"{row.name} {row.reason}" for row in failed[:NAMED])
        return f"{blame}" + f". {len(failed)} of {count} gradients differ: {each}" * bool(failed)

    def _rows(self) -> tuple[list[InputReport], list[float | None]]:
        """And the factor between each pair of gradients that are not zero, if there is one."""
        seen = [
            self._gradients(run, [pair[k] for pair in self.pairs])
            for k, run in enumerate(self.runs)
        ]
        largest = max((_typical(x.exact) for x in seen[0]), default=0.0)
        rows, factors = [], list[float | None]()
        for (whole, other), x, y in zip(self.pairs, *seen):
            row, size = (
                InputReport(
                    whole.name,
                    tuple(x.exact.shape),
                    str(other.values.dtype).removeprefix("torch."),
                    Verdict.PASS,
                ),
                length(x.exact),
            )
            floor = 1e-7 * largest * math.sqrt(x.exact.numel())
            allowed, error = self._allowed(x, y) + floor, float(torch.dist(x.exact, y.exact))
            factor = ratio(length(y.exact), size)
            is_multiple = (
                0 < factor < math.inf
                and torch.dist(factor * x.exact, y.exact) <= max(1, factor) * allowed
            )
            factors += [factor if is_multiple else None] * (size > 100 * floor)
            rounding = ratio(x.rounding + y.rounding, size)
            if not error <= allowed:
                how = (
                    f"is {factor:.4g} times as large"
                    if is_multiple
                    else f"differs by {percent(ratio(error, size or error))}"
                )
                row = InputReport(
                    row.name,
                    row.shape,
                    row.dtype,
                    Verdict.FAIL,
                    how,
                    max_rel_error=ratio(error, size or error),
                )
            elif (
                _typical(x.exact) > MINOR * largest and not max(rounding, allowed / size) <= SWAMPED
            ):
                row = InputReport(
                    row.name,
                    row.shape,
                    row.dtype,
                    Verdict.INCONCLUSIVE,
                    "rounding would hide any difference",
                )
            elif size > 100 * floor:
                share = (allowed + error) / size
                seen_in = share + rounding
                resolution = Resolution(seen_in, seen_in, seen_in, share)
                row = InputReport(
                    row.name,
                    row.shape,
                    row.dtype,
                    Verdict.PASS,
                    resolution=resolution,
                    rounding=rounding,
                )
            rows.append(row)
        return rows, factors

    def _gradients(self, run: ComparedRun, wholes: Sequence[Whole]) -> list[_Seen]:
        """Of replicas that get different gradients, the furthest from the first run's counts."""
        exact, own, shipped = run.gradients(run.exact), run.gradients(run.own), run.gradients(None)
        nudged = exact if self.has_same_constants else run.gradients(run.nudged)
        found, first = [], self.runs[0].gradients(self.runs[0].exact)
        for whole, (counterpart, _) in zip(wholes, self.pairs):
            values = whole.of(exact)
            if whole.axis is None and len(whole.replicas) > 1:
                mine = counterpart.of(first)
                values = max(
                    (exact[x] for x in whole.replicas), key=lambda x: float(torch.dist(x, mine))
                )
            rounding = float(torch.dist(whole.of(own), whole.of(shipped)))
            blur = float(torch.dist(whole.of(exact), whole.of(nudged)))
            blur += run.rounding_before_edit(whole)
            blur += rounding * (run.is_scaled_roughly or not self.has_same_weights)
            found.append(
                _Seen(
                    values, rounding, blur + run.is_scaled_roughly * run.graph.eps * length(values)
                )
            )
        return found

    def _allowed(self, x: _Seen, y: _Seen) -> float:
        return 4 * FLOOR * length(x.exact) + MARGIN * (x.blur + y.blur)

    def _differing_outputs(self) -> Iterator[Blame]:
        """Where the shapes differ, as when batches are split, the values count in any order."""
        first, second = (run.outputs() for run in self.runs)
        for module in (name for name in first if name in second):
            each = first[module], second[module]
            is_aligned = [x.tap.view.shape for x in each[0]] == [x.tap.view.shape for x in each[1]]
            x, y = (self._output(run, calls, is_aligned) for run, calls in zip(self.runs, each))
            if x.exact.shape == y.exact.shape and torch.dist(x.exact, y.exact) > self._allowed(
                x, y
            ):
                share = percent(ratio(float(torch.dist(x.exact, y.exact)), length(x.exact)))
                yield Blame(printable(module), why=f"its output is the first to differ, by {share}")

    def _output(
        self, run: ComparedRun, calls: Sequence[ModuleActivation], is_aligned: bool
    ) -> _Seen:
        def flat(replay: StepReplay | None) -> Tensor:
            parts = (replay.values_at[x.tap] if replay else x.shipped.double() for x in calls)
            return torch.cat([x.reshape(-1) for x in parts]).nan_to_num(0, 0, 0)

        exact, rounding = flat(run.exact), float(torch.dist(flat(run.own), flat(None)))
        blur = 0.0 if self.has_same_constants else float(torch.dist(exact, flat(run.nudged)))
        blur += rounding * (not self.has_same_weights)
        return _Seen(exact if is_aligned else exact.sort().values, rounding, blur)

    def _other_data(self) -> str:
        """Why the runs could differ with no fault in either."""
        first, second = (
            [x.shipped for calls in run.outputs(True).values() for x in calls] for run in self.runs
        )
        for is_float in False, True:
            a, b = (
                _histogram([x for x in each if x.is_floating_point() == is_float])
                for each in (first, second)
            )
            if a and b and not (torch.equal(a[0], b[0]) and torch.allclose(a[1], b[1])):
                return "the runs give their models different data"
        drawn, others = (set(run.step.draws) for run in self.runs)
        if drawn - others and others - drawn:
            return "the runs draw different random numbers, for their data or their dropout"
        return ""


def _histogram(tensors: Sequence[Tensor]) -> tuple[Tensor, Tensor] | None:
    """Each value and its share, which splitting, copying or rounding a batch leaves alone."""
    flat = [(x.bfloat16() if x.is_floating_point() else x).double().reshape(-1) for x in tensors]
    if not flat:
        return None
    values, counts = torch.cat(flat).nan_to_num().unique(return_counts=True)
    return values, counts / counts.sum()


def _typical(tensor: Tensor) -> float:
    return length(tensor) / math.sqrt(tensor.numel() or 1)
