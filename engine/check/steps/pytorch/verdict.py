"""A step's comparison in words: a row for each parameter, and one verdict."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import torch

from .....kernels.errors import printable
from ...definitions import Definition
from ...reductions import ratio
from ...replay.base import place
from ...report import InputReport, Report, Resolution, Verdict
from ..ledger import NAMED, Blame, Judgement, listed
from .collectives import Message
from .comparison import FLOOR, NOTHING, Comparison, Discrepancy, length
from .record import NOWHERE, Parameter, Step, Twin
from .replay import Keeps, StepReplay

MOST_ROUNDING = 0.1
"""Beyond this, a right formula is of little use."""
SWAMPED = 0.5
"""One parameter's gradient may round this much, with a warning, while the whole rounds less."""
MINOR = 1e-2
"""A gradient this far below the largest is mostly what has cancelled, and rounds accordingly."""
COMPILER = 8
"""Compiled code may round this many times as much as its uncompiled self."""
KINKS = 1e-2
"""And by this much more where a kink may fall on the other side."""
SAME_FACTOR = 1e-2
"""bfloat16 rounds a clipped gradient by less."""


@dataclass
class Explanation:
    """What the readings of a step have shown."""

    blame: Blame | None = None
    is_confirmed: bool = False
    is_implicit: bool = False
    hiding: str = ""
    """A function that could not be differentiated, and reads more than its inputs."""
    surrogates: set[Definition] = field(default_factory=set)
    carriers: set[Definition] = field(default_factory=set)
    rounding: dict[Parameter, float] = field(default_factory=dict)
    """With every decision kept as it fell."""
    left_out: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def undecided(step: Step, reason: str) -> Judgement:
    report = Report(Verdict.INCONCLUSIVE, (), printable(reason))
    return Judgement(step.number, report, place_of(step), notes=tuple(step.notes))


def judgement_of(comparison: Comparison, findings: Explanation) -> Judgement:
    graph, step = comparison.graph, comparison.graph.step
    rounding = {x: min(y, findings.rounding.get(x, y)) for x, y in comparison.rounding.items()}
    whole = ratio(
        math.hypot(*rounding.values()), math.hypot(*(x.size for x in comparison.gaps.values()))
    )
    rows = {x: _row(comparison, x, rounding[x], whole) for x in step.parameters}
    notes, blame = [*step.notes, *findings.notes, *comparison.assumptions], None
    if findings.left_out:
        notes.append(
            f"not checked, as what is trusted has a hand in them: {listed(findings.left_out)}"
        )
    idle = [x for x in step.parameters if x.is_held and not x.gradient and all(x.shape)]
    if names := listed(x.name for x in idle if rows[x].verdict == Verdict.PASS):
        notes.append(f"no gradient reaches {names}, and the replay finds none due")
    if comparison.factor != 1:
        notes.append(
            f"the gradient is {comparison.factor:.4g} times that of the sum of the ranks' losses"
        )
    failed = [x for x in rows if rows[x].verdict == Verdict.FAIL]
    doubts = [row for row in rows.values() if row.verdict == Verdict.INCONCLUSIVE]
    compiled = next(
        filter(
            None,
            (compilers_fault(comparison.replay, twin, comparison.accept) for twin in graph.twins),
        ),
        None,
    )
    if doubt := _doubt(comparison, findings):
        verdict, reason = Verdict.INCONCLUSIVE, doubt
        rows = {x: replace(row, verdict=verdict) if x in failed else row for x, row in rows.items()}
    elif not comparison.agrees or failed or compiled:
        verdict, blame = Verdict.FAIL, findings.blame or compiled
        if compiled and comparison.agrees:
            rows |= _as_miscompiled(comparison, rows)
            failed = [x for x in rows if rows[x].verdict == Verdict.FAIL]
        reason = _cause(blame, [rows[x] for x in failed], len(rows))
        notes += _suspects(comparison) if not blame and comparison.wrong else ()
    elif doubts or not rows:
        verdict = Verdict.INCONCLUSIVE
        reason = (
            f"{doubts[0].name}: {doubts[0].reason}" if doubts else "no parameter could be checked"
        )
    else:
        verdict, reason = Verdict.PASS, ""
    calls = [x for x in graph.nodes if x.definition and graph.with_backward(x)]
    words = comparison.reading.words
    trusted = {
        x.definition for x in calls if x.definition and (x.opaque or words.intersection(x.lineage))
    }
    trusted -= {x.definition for x in calls if x.recomputes and not words.intersection(x.lineage)}
    return Judgement(
        step.number,
        Report(verdict, tuple(rows.values()), printable(reason)),
        place_of(step),
        blame,
        tuple(map(printable, notes)),
        () if failed else tuple(map(printable, _warnings(comparison, rows))),
        frozenset(
            () if step.is_in_part else {x.definition for x in calls if x.definition} - trusted
        ),
        frozenset(findings.surrogates),
        frozenset(trusted - findings.surrogates),
        frozenset(findings.carriers),
    )


def _doubt(comparison: Comparison, findings: Explanation) -> str:
    """Why neither agreement nor a mismatch would settle the step."""
    step = comparison.graph.step
    if foreign := comparison.replay.foreign:
        lost = [x.name for x in step.parameters if x.is_held and not x.gradient]
        named = f"; no gradient reaches {listed(lost)}" * bool(lost)
        return f"the loss depends on {foreign[0].foreign}, outside any autograd function{named}"
    if findings.hiding and not findings.blame:
        return f"{findings.hiding} reads a tensor that needs a gradient, beside its inputs"
    if comparison.agrees:
        return ""
    worst = max(comparison.wrong, key=lambda x: comparison.gaps[x].error, default=None)
    is_slight = worst and comparison.gaps[worst].error < comparison.rounding[worst]
    if not findings.is_confirmed or (comparison.reading.keeps == Keeps.ALL and is_slight):
        return "its gradient disagrees with a replay, and that could not be confirmed"
    if step.is_transformed and not (findings.blame and findings.blame.is_hand_written):
        return "its gradient disagrees with a replay, which cannot see all that torch.func does"
    if step.ranks > 1 and not comparison.wrong:
        return (
            "a function that is taken at its word sits where the ranks' shares cannot be told apart"
        )
    return ""


def _row(
    comparison: Comparison, parameter: Parameter, rounding: float, whole: float
) -> InputReport:
    gap, ranks = comparison.gaps[parameter], comparison.graph.step.ranks
    dtype = parameter.shipped.dtype if parameter.shipped is not None else torch.float32
    name = parameter.name + f" on rank {parameter.rank}" * (ranks > 1)
    row = InputReport(name, parameter.shape, str(dtype).removeprefix("torch."), Verdict.PASS)
    if mistake := _mistake(comparison, parameter, gap, rounding):
        error = float((gap.formula - gap.true).abs().max()) if gap.true.numel() else 0.0
        return replace(
            row,
            verdict=Verdict.FAIL,
            reason=mistake,
            max_abs_error=error,
            max_rel_error=gap.disagreement,
        )
    if escape := comparison.graph.escaped.get(parameter):
        reason = f"it gets no gradient, and may reach the loss as a number from {place(*escape[0])}"
        return replace(row, verdict=Verdict.INCONCLUSIVE, reason=reason)
    if gap.typical <= 100 * NOTHING * comparison.largest or not gap.size:
        return replace(row, notes=("the gradient is zero, and so is the true one",))
    formula, share = (gap.allowed + gap.error) / gap.size, rounding / gap.size
    seen = formula + share
    row = replace(
        row, max_rel_error=share, rounding=share, resolution=Resolution(seen, seen, seen, formula)
    )
    is_minor = gap.typical < MINOR * comparison.largest and comparison.graph.eps > 1e-6
    is_minor |= gap.typical < MINOR**2 * comparison.largest
    limit = MOST_ROUNDING if whole > MOST_ROUNDING else SWAMPED
    if not share <= limit and not is_minor:
        reason = f"the formula is right, but rounding puts the gradient {share:.0%} from it"
        return replace(row, verdict=Verdict.INCONCLUSIVE, reason=reason)
    return row


def _mistake(
    comparison: Comparison, parameter: Parameter, gap: Discrepancy, rounding: float
) -> str:
    line, is_used = comparison.graph.escaped.get(parameter, (NOWHERE, False))
    if is_used:
        return f"gets no gradient, as the loss takes it by way of a Python number at {place(*line)}"
    if math.isnan(parameter.factor):
        return "has a gradient that is not finite by the optimizer's step"
    if parameter.is_stale:
        return "still holds the gradient that the optimizer's last step used"
    if not (math.isfinite(gap.error) and math.isfinite(rounding)):
        return "gets a gradient that is not finite"
    if gap.is_wrong:
        if not gap.formula.any():
            return "gets no gradient, though the loss depends on it"
        if not gap.size:
            return "gets a gradient, though its derivative is zero"
        group = next(x for x in comparison.replicas.groups if parameter in x)
        others = (comparison.gaps[x] for x in group)
        if any(
            x.true is not gap.true
            and x.size == gap.size
            and torch.dist(x.formula, gap.formula) > gap.allowed
            for x in others
        ):
            error = percent(gap.disagreement)
            return f"differs between the ranks that hold it alike, and is off by {error}"
        if (factor := gap.factor) is not None:
            due = "the others' factor" if comparison.graph.step.ranks > 1 else "the derivative"
            return f"is {factor:.6g} times {due}"
        return f"is off by {percent(gap.disagreement)}"
    usual = comparison.usual_factor
    if usual is None or not (parameter.is_held and gap.size) or parameter.is_edited:
        return ""
    if not usual:
        return "loses its gradient before the optimizer's step"
    if comparison.graph.step.ranks > 1 and parameter.factor and _is_unusual(comparison, parameter):
        return f"is scaled by {parameter.factor:.4g} after the backward, and others by {usual:.4g}"
    return ""


def _is_unusual(comparison: Comparison, parameter: Parameter) -> bool:
    usual = comparison.usual_factor or 1.0
    return abs(parameter.factor - usual) > SAME_FACTOR * abs(usual)


def compilers_fault(replay: StepReplay, twin: Twin, accept: float = 0.0) -> Blame | None:
    formula = replay.values_at[twin.formula].nan_to_num(0, 0, 0)
    compiled, uncompiled = (
        x.double().nan_to_num(0, 0, 0) for x in (twin.compiled, twin.uncompiled)
    )
    error, own = (float(torch.dist(x, formula)) for x in (compiled, uncompiled))
    is_new_nan = bool((twin.compiled.isnan() & ~twin.uncompiled.isnan()).any())
    eps = torch.finfo(twin.compiled.dtype).eps
    share = 10 * FLOOR + COMPILER * eps + KINKS * twin.has_kinks + accept
    if error <= COMPILER * own + share * length(formula) + twin.slack and not is_new_nan:
        return None
    what, gap = (
        "gradient" if twin.backward else "output",
        percent(ratio(error, length(formula) or error)),
    )
    why = f"the compiled {what} is {gap} from its uncompiled self's"
    return Blame(twin.node.name, place(*twin.node.line), twin.node.module, why)


def _as_miscompiled(
    comparison: Comparison, rows: dict[Parameter, InputReport]
) -> dict[Parameter, InputReport]:
    """Its replay is of the uncompiled self, so the fault shows in no formula."""
    found = {}
    for parameter, row in rows.items():
        if row.rounding and row.rounding > COMPILER * comparison.graph.eps + 10 * FLOOR:
            reason = f"is off by {percent(row.rounding)}"
            found[parameter] = replace(
                row, verdict=Verdict.FAIL, reason=reason, resolution=None, rounding=None
            )
    return found


def _suspects(comparison: Comparison) -> list[str]:
    graph = comparison.graph
    talkers = (
        scope.node
        for entry, scope in graph.scopes.items()
        if any(isinstance(x.buffer, Message) for x in (*entry.reads, *entry.writes))
    )
    names = {
        f"{x.name} ({place(x.definition.file, x.definition.line)})"
        for x in talkers
        if x and x.definition
    }
    return [f"these functions communicate: {', '.join(sorted(names))}"] * bool(names)


def _warnings(comparison: Comparison, rows: dict[Parameter, InputReport]) -> Iterator[str]:
    held = [x for x in rows if x.is_held and comparison.gaps[x].size]
    if edited := [x.name for x in held if x.is_edited or _is_unusual(comparison, x)]:
        yield f"the script edits the gradient of {listed(edited)}, which is not checked"
    major = (x for x in rows if comparison.gaps[x].typical >= MINOR * comparison.largest)
    if coarse := [
        x.name
        for x in major
        if rows[x].verdict == Verdict.PASS and (rows[x].rounding or 0) > MOST_ROUNDING
    ]:
        yield f"rounding moves the gradient of {listed(coarse)} by over {MOST_ROUNDING:.0%}"


def _cause(blame: Blame | None, failed: Sequence[InputReport], count: int) -> str:
    worst = sorted(failed, key=lambda row: -row.max_rel_error)
    each = "; ".join(f"{row.name} {row.reason}" for row in worst[:NAMED])
    reach = (
        f"{len(failed)} of {count} gradients {'is' if len(failed) == 1 else 'are'} wrong: {each}"
        * bool(failed)
    )
    return (
        ". ".join(filter(None, [f"it first goes wrong at {blame}" * bool(blame), reach]))
        or "a gradient inside it is wrong"
    )


def percent(share: float) -> str:
    return f"{100 * share:.3g}%"


def place_of(step: Step) -> str:
    lines = (x.line for x in step.backwards if x.line[0])
    return next((place(*line) for line in lines), "")
