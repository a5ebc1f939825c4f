"""Judging the JAX steps that were kept, once the script has ended."""

from collections.abc import Iterator
from contextlib import contextmanager

import jax
import numpy as np
from jax._src.mesh import empty_concrete_mesh

from ..definitions import Definition
from ..patching import warnings_ignored
from ..replay.base import Unreplayable
from ..replay.jax_wide import Compiler
from ..report import Report, Verdict
from .jax_differences import length
from .jax_judge import Judge
from .jax_programs import Programs, unreplayable
from .jax_step import Axis, LossFunction, Step
from .ledger import CHEAP, Judgement, Ledger


class Checks:
    def __init__(self, ledger: Ledger) -> None:
        self.steps: list[Step] = []
        self.solvers: set[Definition] = set()
        self._ledger, self._executables = ledger, dict[bytes, object]()
        self._programs: dict[tuple[LossFunction, tuple[Axis, ...]], Programs] = {}
        self._largest: dict[tuple[str, ...], list[float]] = {}

    def run(self) -> None:
        while self.steps:
            step = self.steps.pop(0)
            self._ledger.on_progress(f"checking step {step.number}")
            try:
                with _settings():
                    judgement = self._judgement(step)
            except Exception as error:
                why = error if isinstance(error, Unreplayable) else unreplayable("it", error)
                judgement = unsettled(step.number, step.function.place, str(why))
            self._ledger.add(judgement)
        self._programs.clear()
        self._executables.clear()

    def _judgement(self, step: Step) -> Judgement:
        function, ledger = step.function, self._ledger
        if (key := (function, step.axes)) not in self._programs:
            is_small = function.tape.elements < CHEAP
            compiler = Compiler(function.tracing, ledger.memory, is_small, self._executables)
            forward, count = function.jaxpr(step.axes), len(function.parameters)
            self._programs[key] = Programs(forward, count, compiler, ledger.declarations)
        self.solvers |= {x.definition for x in self._programs[key].sites.all if x.is_solver}
        same = function.place, *function.names
        largest = self._largest.setdefault(same, [0.0] * len(function.names))
        judge = Judge(step, self._programs[key], ledger.accept, largest)
        if (judgement := judge.judgement()).report:
            largest[:] = map(max, largest, map(length, judge.shipped))
        return judgement


def unsettled(number: int, place: str, why: str) -> Judgement:
    return Judgement(
        number, Report(Verdict.INCONCLUSIVE, (), f"the step was not checked: {why}"), place
    )


@contextmanager
def _settings() -> Iterator[None]:
    """Without those that the script may have left behind."""
    with (
        jax.set_mesh(empty_concrete_mesh),
        jax.debug_nans(False),
        jax.debug_infs(False),
        jax.disable_jit(False),
        jax.transfer_guard("allow"),
        np.errstate(all="ignore"),
        warnings_ignored(),
    ):
        yield
