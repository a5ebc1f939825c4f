"""The public way in: `gradcheck`, and `assert_gradients` for tests."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ...kernels import errors
from ...kernels.arrays import module_of
from ...kernels.errors import InputError, UserCodeError, located, printable, user_code
from .contracts import Contract
from .function_report import FunctionReport
from .functions import trees
from .functions.differences import by_differences
from .functions.function import Function
from .functions.function_contracts import promises
from .functions.reference import Comparison
from .functions.signature import Choice, Signature, name_of, owner, within_reach
from .functions.sizes import Sweep, swept
from .report import InputReport, Report, Verdict

UserFunction = Callable[..., Any]
Reference = UserFunction | tuple[UserFunction, UserFunction]

NEVER_CHECKED = ("second derivatives", "forward mode")
OPTIONS = ("kwargs", "wrt", "reference", "reset", "widen", "contracts", "overwrites_dy", "sweep")
"""The keywords of `gradcheck` that a file may set by defining them."""


def gradcheck(
    forward: UserFunction,
    inputs: Any,
    backward: UserFunction | None = None,
    seed: int = 0,
    *,
    kwargs: Mapping[str, Any] | None = None,
    wrt: Choice | Sequence[Choice] | None = None,
    require: float | None = None,
    reference: Reference | None = None,
    reset: Callable[[], object] | None = None,
    widen: bool = True,
    contracts: bool = True,
    overwrites_dy: bool | None = None,
    sweep: Sweep | None = None,
) -> FunctionReport:
    """Check the gradients of `forward(*inputs, **kwargs)`. The report is true only on a pass.

    backward: `backward(*inputs, *dys, **kwargs)` returns one gradient per input, and None for an
        integer input. Without it, PyTorch, JAX or Paddle differentiates its own tensors.
    wrt: the positions or names to check. By default, the inputs that are marked for gradients, or
        all floating-point ones if none is, and a module's trainable parameters.
    require: a pass that could not have seen this relative error in the whole gradient is
        inconclusive.
    reference: a plain implementation to compare with, in place of finite differences. On plain
        arrays, its forward and backward as a pair.
    reset: puts other state back, before each call and at the end.
    widen: whether a narrower function may also be run in float64.
    contracts: whether to try other layouts of dy, subsets of the gradients and a second backward.
    overwrites_dy: whether backward may. By default an explicit one may, and a framework's not.
    sweep: how many sizes to draw, or a list of sizes. `inputs` is then a function of sizes.
    """
    errors.require(callable(forward), f"forward is {type(forward).__name__}, not a function")
    errors.require(kwargs is None or isinstance(kwargs, Mapping), "kwargs must be a dict")
    errors.require(seed >= 0, f"the seed must not be negative, but is {seed}")
    errors.require(require is None or require > 0, f"require must be above 0, but is {require}")
    may_overwrite_dy = backward is not None if overwrites_dy is None else overwrites_dy
    check = _Check(
        forward,
        backward,
        seed,
        dict(kwargs or {}),
        wrt,
        require,
        reference,
        reset,
        widen,
        contracts,
        may_overwrite_dy,
    )
    if callable(inputs):
        return swept(check.run, inputs, sweep, seed)
    errors.require(sweep is None, "a sweep needs inputs to be a function of sizes")
    return check.run(inputs)


def assert_gradients(*args: Any, **options: Any) -> FunctionReport:
    """`gradcheck`, which raises an AssertionError with the report unless that is a pass."""
    __tracebackhide__ = True  # pytest leaves this frame out
    failure: Exception
    try:
        if report := gradcheck(*args, **options):
            return report
        failure = AssertionError(str(report))
    except UserCodeError as error:
        failure = AssertionError(f"{error}\n{error.user_traceback()}")
    except InputError as error:
        failure = InputError(*error.problems)
    raise failure


@dataclass(frozen=True)
class _Check:
    forward: UserFunction
    backward: UserFunction | None
    seed: int
    kwargs: dict[str, Any]
    wrt: Choice | Sequence[Choice] | None
    require: float | None
    reference: Reference | None
    reset: Callable[[], object] | None
    widen: bool
    contracts: bool
    may_overwrite_dy: bool

    def run(self, inputs: Any) -> FunctionReport:
        automatic = self.backward is None
        args = trees.spread(inputs)
        if all(isinstance(value, float) for value in args):  # they cannot all be meant as settings
            args = tuple(map(np.asarray, args))
        signature = Signature.of(self.forward, args, self.kwargs, merge=automatic)
        errors.require(
            not automatic or signature.adapter.differentiates,
            "plain arrays need a backward: backward(*inputs, *dys)",
        )
        if not (wanted := self._wanted(signature)):
            return FunctionReport(**vars(Report.of([])), unchecked=NEVER_CHECKED)

        functions = self.forward, *trees.spread(self.reference)
        holders = (value for function in functions for value in within_reach(function).values())
        tensors = (leaf.tensor for leaf in signature.leaves)
        steps = signature.adapter.saved_state([*holders, *signature.values, *tensors])

        def restore() -> None:
            for step in steps:
                step()
            if self.reset:
                with user_code("reset"):
                    self.reset()

        try:
            # Probes leave domains and overflow by design.
            with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
                function = Function(self.forward, self.backward, signature, wanted, restore)
                return self._report(function)
        finally:
            restore()

    def _wanted(self, signature: Signature) -> list[int]:
        chosen = signature.chosen(self.wrt)
        if self.backward is None:
            return chosen
        leaves = signature.leaves
        positional = [k for k in chosen if any(path[0] == 0 for path in leaves[k].paths)]
        others = ", ".join(leaves[k].name for k in chosen if k not in positional)
        errors.require(
            self.wrt is None or not others,
            f"wrt: backward returns gradients only for positional inputs, and not for {others}",
        )
        return positional

    def _report(self, function: Function) -> FunctionReport:
        reports: list[InputReport] = []
        contracts: list[Contract] = []
        unchecked = list(_left_out(function))
        comparison = self._comparison(function)
        if comparison:
            contracts.append(comparison.forward())
        if comparison and comparison.gradients:
            reports = comparison.reports(self.require)
        else:
            reports = by_differences(function, self.seed, self.require, self.widen)
            unchecked += ["gradients against the reference"] if comparison else []
        reports = [_placed(function, k, report) for k, report in zip(function.wanted, reports)]

        verdicts = {report.verdict for report in reports}
        # Where nothing passed, forward may be random, which would break every contract.
        if self.contracts and Verdict.PASS in verdicts and Verdict.FAIL not in verdicts:
            contracts += promises(function, self.seed, self.may_overwrite_dy)
        else:
            unchecked.append("contracts")
        whole = Report.of(reports, function.calls)
        broken = [contract.problem for contract in contracts if contract.problem]
        if broken and whole.verdict != Verdict.FAIL:
            whole = replace(whole, verdict=Verdict.FAIL, reason=broken[0])
        return FunctionReport(
            **vars(whole), contracts=tuple(contracts), unchecked=(*unchecked, *NEVER_CHECKED)
        )

    def _comparison(self, function: Function) -> Comparison | None:
        if self.reference is None:
            return None
        parts = trees.spread(self.reference)
        errors.require(
            len(parts) in (1, 2) and all(map(callable, parts)),
            "reference must be a function, or a pair of them: (forward, backward)",
        )
        forward, backward = parts[0], parts[1] if len(parts) == 2 else None
        signature, adapter = function.signature, function.adapter
        if theirs := adapter.members(owner(forward)):
            signature = signature.moved_to(theirs, adapter.members(owner(self.forward)))
        with located("reference"):
            reference = Function(
                forward, backward, signature, function.wanted, function.restore, like=function
            )
        return Comparison(function, reference, self.seed, bool(backward) or adapter.differentiates)


def _placed(function: Function, k: int, report: InputReport) -> InputReport:
    """The report on leaf `k`, in the caller's terms."""
    if report.witness:
        position = function.signature.leaves[report.witness.input].position
        report = replace(report, witness=replace(report.witness, input=position))
    if k in function.unreached:
        report = replace(report, notes=(*report.notes, "its gradient is None, read as zero"))
    if report.verdict == Verdict.PASS and function.unreached >= set(function.wanted):
        reason = "no output depends on any input that is checked"
        report = replace(report, verdict=Verdict.INCONCLUSIVE, reason=reason)
    return report


def _left_out(function: Function) -> Iterator[str]:
    signature = function.signature
    for k, leaf in enumerate(signature.leaves):
        is_constant = not leaf.paths and not function.adapter.is_marked(leaf.tensor)
        if leaf.kind.is_float and k not in function.wanted and not is_constant:
            yield leaf.name
    for path, value in trees.leaves((signature.args, signature.kwargs)):
        is_array = isinstance(value, module_of(value).ndarray) and value.dtype.kind == "f"
        may_have_gradient = isinstance(value, float) and not function.is_automatic and not path[0]
        if (is_array or may_have_gradient) and not function.adapter.is_tensor(value):
            yield printable(f"{name_of(path)} (a constant {type(value).__name__})")
    for k, name in enumerate(function.output_names):
        if k not in function.kept:
            yield f"{name} (not differentiable)"
