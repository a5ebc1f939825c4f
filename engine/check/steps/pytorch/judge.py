"""From a recorded step to a judgement.

A reading of the step starts as the user wrote it. It changes only until formula and truth agree,
or a mistake is confirmed: a surrogate is recognised, a stop-gradient turns out to be made up for,
or a call turns out to have no derivative that a replay can take.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from ...replay.base import Unreplayable, place
from ...replay.tape import StopGradient
from ..ledger import Blame, Judgement, Ledger
from .blame import Accusation, Inspection
from .collectives import joined
from .comparison import Comparison, Discrepancy, length
from .differences import distance_from_whole
from .graph import Graph
from .record import Node, Parameter, Step
from .replay import Interpretation, Keeps
from .replicas import Replicas
from .verdict import MINOR, MOST_ROUNDING, Explanation, judgement_of, undecided

MOST_READINGS = 8
MOST_TRIALS = 24, 4
"""Of stop-gradients, for a step that is cheap to replay and for one that is not."""
SOLVER = 1e-2
"""A call that iterates to a tolerance may be this far from its derivative, for its own check to
judge in its own type."""


def judge(steps: Sequence[Step], ledger: Ledger, is_cheap: bool) -> Judgement:
    """The same step on each rank."""
    step = joined(steps)
    if step.problem:
        return undecided(step, step.problem)
    try:
        return _Judge(Graph(step), ledger, is_cheap).judgement()
    except Unreplayable as problem:
        return undecided(step, str(problem))
    except MemoryError:
        return undecided(step, "its replay ran out of memory")
    except Exception as error:  # one odd step must not cost the script, or the other verdicts
        return undecided(step, f"its check raised {error!r}")


class _Judge:
    def __init__(self, graph: Graph, ledger: Ledger, is_cheap: bool) -> None:
        self.graph, self.ledger, self.is_cheap = graph, ledger, is_cheap
        self.findings = Explanation()

    def judgement(self) -> Judgement:
        graph, trusts = self.graph, self.ledger.declarations.trusts
        hooked = frozenset(x for x in graph.nodes if any(map(trusts, x.hooks)) and not x.recomputes)
        trusted = [x for x in graph.nodes if x.definition and trusts(x.definition)]
        opaque = [x for x in graph.nodes if x.opaque and not x.recomputes]
        words = self._words([*trusted, *opaque, *(x for x in hooked if x.is_call)])
        self._leave_out(words)
        self.replicas = Replicas(graph)
        comparison = self._first_comparison(Interpretation(graph.stops, words, hooked))
        for _ in range(MOST_READINGS):
            if (
                comparison.agrees
                or comparison.replay.foreign
                or not (better := self._reread(comparison))
            ):
                break
            comparison = better
        if comparison.agrees and graph.step.number == 1 and not self.findings.is_implicit:
            self.findings.notes += self._sizes_of_stops(comparison)
        if comparison.agrees:
            self.findings.rounding = self._rounding_as_decided(comparison)
        return judgement_of(comparison, self.findings)

    def _words(self, nodes: Sequence[Node]) -> frozenset[Node]:
        found = map(self.graph.with_backward, nodes)
        return frozenset(node for node in found if node and node.inputs)

    def _leave_out(self, words: frozenset[Node]) -> None:
        """What a trusted hook or call has a hand in, other than as an input, cannot be judged."""
        graph, trusts, hidden = self.graph, self.ledger.declarations.trusts, set()
        parameters = graph.step.parameters
        for call in (x for x in words if x.is_call):
            hidden |= (found := graph.hidden_inputs(call))
            if found and call.definition and not trusts(call.definition):
                self.findings.hiding = call.name
        left = [x for x in parameters if any(map(trusts, x.hooks))]
        left += (
            x for x in parameters if x.gradient and any(y.view.buffer in hidden for y in x.origins)
        )
        parameters[:] = [x for x in parameters if x not in left]
        self.findings.left_out += (x.name for x in left)

    def _compared(self, reading: Interpretation) -> Comparison:
        return Comparison(self.graph, reading, self.replicas, self.ledger.accept)

    def _first_comparison(self, reading: Interpretation) -> Comparison:
        """Decisions are made anew if they can be, as forward and backward then agree on them."""
        for keeps in Keeps.NOTHING, Keeps.INDICES:
            with suppress(Unreplayable):
                return self._compared(replace(reading, keeps=keeps))
        return self._compared(replace(reading, keeps=Keeps.ALL))

    def _rounding_as_decided(self, comparison: Comparison) -> dict[Parameter, float]:
        """An index that fell otherwise in float64 is no fault of the arithmetic."""
        floor = MINOR**2 * comparison.largest
        major = {x: gap for x, gap in comparison.gaps.items() if gap.typical > floor}
        worst = max((comparison.rounding[x] / gap.size for x, gap in major.items()), default=0.0)
        if worst > (min(MOST_ROUNDING, 100 * self.graph.eps) if self.is_cheap else MOST_ROUNDING):
            with suppress(Unreplayable):
                return self._compared(replace(comparison.reading, keeps=Keeps.ALL)).rounding
        return {}

    def _reread(self, comparison: Comparison) -> Comparison | None:
        """Under a reading that explains more. None if the mismatch stands."""
        reading, findings = comparison.reading, self.findings
        comparison.allow_for(self._compared(replace(reading, nudges=True)))
        if comparison.agrees:
            return None
        inspection = Inspection(comparison)
        if found := inspection.surrogates():
            findings.surrogates.update(x.definition for x in found if x.definition)
            return self._trusting(reading, found)
        if opened := self._with_stops_opened(comparison):
            sites = ", ".join(sorted(place(*x.line) for x in reading.stops - opened.reading.stops))
            findings.notes.append(f"the gradient makes up for the stop-gradient at {sites}")
            return opened
        if self._is_implicit(comparison):
            return None
        culprit = self._stale(comparison) or inspection.culprit()
        call = culprit and culprit.call
        if call and call.definition and call.inputs:
            if inspection.is_carrier(call):
                findings.carriers.add(call.definition)
                return self._trusting(reading, {call})
            is_solver = call.is_solver and inspection.disagreement_of(call) < SOLVER
            if is_solver or not inspection.is_confirmed(call):
                return self._trusting(reading, {call})
        findings.blame, findings.is_confirmed = culprit.blame if culprit else None, True
        return None

    def _is_implicit(self, comparison: Comparison) -> bool:
        """If so, the formula becomes the truth, to within what was measured."""
        reading, step = comparison.reading, self.graph.step
        solvers = sorted(place(*stop.line) for stop in reading.stops if not stop.is_detach)
        is_lost = any(not comparison.gaps[x].formula.any() for x in comparison.wrong)
        if not solvers or reading.words or step.ranks > 1 or is_lost:
            return False
        distance = distance_from_whole(comparison)
        if not distance < min(SOLVER, comparison.distance / 10):
            return False
        for parameter, gap in comparison.gaps.items():
            comparison.gaps[parameter] = Discrepancy(
                gap.formula, gap.formula, gap.slack, gap.share + distance
            )
        self.findings.notes.append(
            f"the gradient is that of what runs under no_grad at {solvers[0]} too"
        )
        self.findings.is_implicit = True
        return True

    def _trusting(self, reading: Interpretation, calls: set[Node]) -> Comparison:
        words = self._words(self.graph.alike(calls))
        self._leave_out(words)
        self.replicas = Replicas(self.graph)
        return self._compared(replace(reading, words=reading.words | words))

    def _stale(self, comparison: Comparison) -> Accusation | None:
        for parameter in comparison.wrong:
            if comparison.adjoint_of(parameter.retired, comparison.gaps[parameter].true).any():
                old = parameter.retired[-1].view.buffer
                scope = self.graph.scopes[self.graph.readers[old][0]]
                why = "the loss comes from a copy made before the optimizer's last step"
                why += ", as autocast's cache is"
                return Accusation(Blame(parameter.name, place(*scope.line), scope.module, why))
        return None

    def _with_stops_opened(self, comparison: Comparison) -> Comparison | None:
        """A step is right too if it is the whole derivative, at some stop-gradients or at all."""
        reading, best = comparison.reading, comparison
        if not reading.stops:
            return None
        sites = sorted(reading.stops, key=lambda stop: (not stop.is_detach, stop.line))
        with suppress(Unreplayable):
            if (whole := self._compared(replace(reading, stops=frozenset()))).agrees:
                return whole
            for stop in sites[: MOST_TRIALS[not self.is_cheap]] if len(sites) > 1 else ():
                trial = self._compared(replace(reading, stops=best.reading.stops - {stop}))
                best = trial if trial.distance < 0.999 * best.distance else best
                if best.agrees:
                    return best
        return None

    def _sizes_of_stops(self, comparison: Comparison) -> Iterator[str]:
        """Not of those by which the parameters were made."""
        graph = self.graph
        making = graph.sliced(tap for x in graph.step.parameters for tap in x.origins)
        after = graph.sliced(y for y, _ in graph.losses) - making
        used = {view.stop for entry in after for view in entry.reads}
        stops = sorted((x for x in comparison.reading.stops if x in used), key=lambda x: x.line)
        by_line = {x.line: frozenset(y for y in stops if y.line == x.line) for x in stops}
        is_each = self.is_cheap and len(by_line) <= MOST_TRIALS[1]
        groups: list[frozenset[StopGradient]] = (
            [*by_line.values()] if is_each else [frozenset(stops)]
        )
        for group in filter(None, groups):
            with suppress(Unreplayable):
                opened = self._compared(
                    replace(comparison.reading, stops=comparison.reading.stops - group)
                )
                gaps = opened.gaps.values()
                error, size = (
                    sum(x**2 for x in each) ** 0.5
                    for each in (
                        [g.error for g in gaps],
                        [max(g.size, length(g.formula)) for g in gaps],
                    )
                )
                if opened.wrong and error > 1e-3 * size:
                    sites = ", ".join(sorted({place(*stop.line) for stop in group})[:4])
                    yield f"the stop-gradient at {sites} changes the gradient by {error / size:.0%}"
