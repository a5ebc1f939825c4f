"""The check of one kept call."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from ....kernels.errors import InputError, UserCodeError, printable, user_code
from ..definitions import Definition
from ..functions import trees
from ..functions.check import FunctionCheck
from ..functions.function import FunctionPair, NoFloatOutput
from ..functions.signature import CallSignature, name_of
from ..options import Options
from ..pair import results_of
from ..reductions import norm
from ..report import Report, Verdict
from ..weights import random_dys
from .calls import Snapshot
from .hooks import hooked
from .recorder import Recorder

SKIPPED = Report(Verdict.SKIPPED, (), "no output is differentiable")
_DOMAINS = (0.0, 1.0), (-1.0, 1.0), (0.0, np.inf)
"""Those that a kernel may assert, narrowest first."""


@dataclass(frozen=True)
class Outcome:
    report: Report
    notes: tuple[str, ...] = ()
    uses: frozenset[Definition] = frozenset()
    """The other functions that it differentiates inside."""


@dataclass(frozen=True, eq=False)
class CallCheck:
    """A job, which may run in another process."""

    snapshot: Snapshot
    seed: int
    options: Options
    is_gentle: bool = False
    """Whether the function gets only its own types, and values within their evident domain."""

    def rehearse(self) -> list[float]:
        with (
            self._prepared(self.snapshot.callee.function) as (check, args),
            check.prepared(args) as function,
        ):
            assert function
            outputs = results_of(function.forward, function.inputs, "forward")
            arguments = [*function.inputs, *random_dys(outputs, 0)]
            gradients = results_of(function.backward, arguments, "backward")
        arrays = (x for x in (*outputs, *gradients) if x is not None)
        return [norm(x.reshape(-1).astype(np.float64)) for x in arrays]

    def run(self) -> Outcome:
        callee, usage = self.snapshot.callee, self.options.usage
        outcome = Outcome(self._report(callee.function))
        if outcome.report.verdict != Verdict.FAIL:
            return outcome
        if usage and usage.weighted and (narrowed := self._on_weighted_outputs(usage.weighted)):
            return narrowed
        listener = Recorder.listener()
        with suppress(InputError, UserCodeError), hooked(listener, callee.adapter.package):
            self.rehearse()
        return replace(outcome, uses=frozenset(listener.differentiated - {callee.definition}))

    def _on_weighted_outputs(self, weighted: set[int]) -> Outcome | None:
        """Fused ops return statistics for their own backward, which ignores a dy for them."""
        callee, unused = self.snapshot.callee, set[int]()
        adapter = callee.adapter

        def function(*args: Any, **kwargs: Any) -> list[Any]:
            results = (y for _, y in trees.leaves(callee.function(*args, **kwargs)))
            outputs = list(enumerate(filter(adapter.is_tensor, results)))
            live = (k for k, y in outputs if adapter.may_get_a_dy(y))
            unused.update(k for k in live if k not in weighted)
            if not unused:
                raise NoFloatOutput("it would be the same check again")
            kept = [y for k, y in outputs if k in weighted]
            return adapter.dropping(kept, [y for k, y in outputs if k in unused])

        assert self.options.usage
        usage = replace(self.options.usage, dy_subsets=set())  # they name other positions
        narrowed = replace(self, options=replace(self.options, usage=usage))
        if (report := narrowed._report(function)).verdict in (Verdict.FAIL, Verdict.SKIPPED):
            return None
        which = ", ".join(f"output {k}" for k in sorted(unused))
        note = f"the script gives {which} no dy; with one, the gradient is wrong"
        return Outcome(report, (note,))

    def _report(self, function: Callable[..., Any]) -> Report:
        try:
            # One odd function must not cost the others' verdicts.
            with user_code("the check"), self._prepared(function) as (check, args):
                return check.run(args)
        except NoFloatOutput:
            return SKIPPED
        except (InputError, UserCodeError) as error:
            why = str(error).strip().partition("\n")[0]
            return undecided(f"it cannot be checked: {printable(why)}")

    @contextmanager
    def _prepared(self, function: Callable[..., Any]) -> Iterator[tuple[FunctionCheck, Any]]:
        snapshot, options = self.snapshot, self.options
        adapter = snapshot.callee.adapter
        members = [x.like for x in snapshot.tensors.values() if adapter.is_parameter(x.like)]
        with adapter.gradients_kept(members), snapshot.restored() as (args, kwargs):
            if self.is_gentle:
                function = partial(_within_domains, snapshot, function)
            values = dict(trees.leaves((args, kwargs)))
            marked = {id(values[path]) for path in snapshot.marked}
            leaves = CallSignature.of(function, args, kwargs, merge=True).leaves
            wrt = [leaf.name for leaf in leaves if id(leaf.tensor) in marked]
            wrt += (name_of(path) for path in snapshot.marked if path not in snapshot.tensors)
            reset = partial(_put_back, random.getstate(), np.random.get_state(), options.reset)
            widen = options.widen and not self.is_gentle
            options = replace(options, kwargs=kwargs, wrt=wrt, reset=reset, widen=widen)
            yield _UnlessOffTheTape(function, None, self.seed, options), args


class _UnlessOffTheTape(FunctionCheck):
    def report_on(self, function: FunctionPair) -> Report:
        """A script never runs the backward of a function that marks no output for one."""
        return SKIPPED if function.is_off_the_tape else super().report_on(function)


def undecided(reason: str) -> Report:
    return Report(Verdict.INCONCLUSIVE, (), reason)


def _within_domains(snapshot: Snapshot, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Refuse, as a CPU kernel would, what a GPU kernel may assert against."""
    values, adapter = dict(trees.leaves((args, kwargs))), snapshot.callee.adapter
    for path in snapshot.marked:
        if (own := snapshot.tensors[path].array).size:
            fitting = ((a, b) for a, b in _DOMAINS if a <= own.min() and own.max() <= b)
            start, end = next(fitting, (-np.inf, np.inf))
            lowest, highest = adapter.extremes(values[path])
            if lowest < start or highest > end:
                raise ValueError(f"{name_of(path)} is outside [{start}, {end}]")
    return function(*args, **kwargs)


def _put_back(python: Any, numpy: Any, reset: Callable[[], object] | None) -> None:
    random.setstate(python)
    np.random.set_state(numpy)
    if reset:
        reset()
