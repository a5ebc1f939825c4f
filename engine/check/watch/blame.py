"""When a whole model fails, which of its hand-written derivatives is at fault."""

from dataclasses import replace
from pathlib import Path

from ....kernels.errors import UserCodeError
from ..functions.check import FunctionCheck
from ..functions.function import FunctionPair
from ..functions.modes import Request
from ..functions.reverse import first_failure
from ..options import CONTRACTS
from ..pair import results_of
from ..report import MOST_ROWS, Culprit, Mode, Report, Verdict
from ..weights import random_dys
from .hooks import Unsupported, hooked
from .recorder import Recorder
from .settings import WatchSettings
from .verdicts import FunctionChecks

LAYER_PARAMETERS = 2
"""A module with more is a model. Checking its parts first costs less than failing on each input."""


class ModelCheck(FunctionCheck):
    """The verdict is always on the whole, since a part may be right only in its place."""

    def report_on(self, function: FunctionPair) -> Report:
        if not function.is_automatic or self.options.reference is not None:
            return super().report_on(function)
        parameters = sum(function.signature.leaves[k].is_member for k in function.wrt)
        is_model = parameters > LAYER_PARAMETERS or len(function.wrt) > MOST_ROWS
        culprits = self._culprits(function) if is_model else ()
        request = Request.of(function, None, self.seed, self.options)
        is_suspect = culprits and Mode.REVERSE in self.options.asked_modes
        if is_suspect and (failure := first_failure(request)) is not None:
            return replace(failure, culprits=culprits)
        report = self.answer(request)
        if not any(row.verdict == Verdict.FAIL for row in report.inputs):
            return report
        return replace(report, culprits=culprits if is_model else self._culprits(function))

    def _culprits(self, function: FunctionPair) -> tuple[Culprit, ...]:
        recorder, adapter = Recorder(), function.adapter
        waived = {*CONTRACTS} - {"gradients written"}  # the one that explains a wrong gradient
        options = replace(
            self.options, waive=[*waived, *self.options.waived], require=None, sweep=None
        )
        dys = random_dys(results_of(function.forward, function.inputs, "forward"), self.seed)
        try:
            with hooked(recorder, adapter.package):
                results_of(function.backward, [*function.inputs, *dys], "backward")
        except (UserCodeError, Unsupported):  # the verdict needs neither the hooks nor this call
            return ()
        checks = FunctionChecks(recorder, WatchSettings(seed=self.seed), Path.cwd(), None, options)
        return tuple(
            Culprit(found.check.culprit, found.check.report)
            for found in checks.findings()
            if found.check.failed
        )
