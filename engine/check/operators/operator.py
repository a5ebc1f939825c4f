"""Checking one op at given values: its gradient, and its contracts."""

import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import numpy as np

from ....kernels import registry
from ....kernels.arrays import Array, to_host
from ....kernels.declaration import GRAD, Operator
from ....kernels.errors import UserCodeError
from ....kernels.kernel import Kernel
from ....kernels.spec import Spec
from ....kernels.variable import Variable
from ...graph.descriptions import describe
from ...graph.net import NetOp
from ...graph.network import Network
from ...graph.op import Op
from ...runtime.call import ResultError
from ...runtime.runner import Settings
from ..findings import Check, Reproducer
from ..numeric.method import check_arrays
from ..options import Options
from ..pair import results_of
from ..report import InputReport, Report, Verdict
from .kernel_contracts import OpContracts
from .pairs import NetPair, OpPair, Values


@dataclass(frozen=True)
class Plan:
    """How to check."""

    settings: Settings = field(default_factory=Settings)
    options: Options = field(default_factory=Options)
    variants: bool = False
    """Also check each fast kernel that applies, and compare it with the plain one."""

    @property
    def dtype(self) -> str:
        return self.settings.dtype or "float64"


def check_op(
    op: Op, specs: Mapping[str, Spec], values: Values, wanted: Collection[str], plan: Plan
) -> list[Check]:
    """A check with the kernels that a run would use, and then one for each other variant."""
    context, inputs = plan.settings.context(), [values[name] for name in op.reads]
    pairs = [OpPair(op, specs, context, wanted)]
    plain = None
    if plan.variants:
        plain = OpPair(op, specs, replace(context, kernels="plain"), wanted)
        fast = replace(context, kernels="fast")
        pairs += (OpPair(v, specs, fast, wanted) for v in _variants(op, context.device.kind))

    checks: list[Check] = []
    seen: set[Kernel] = set()
    for pair in pairs:
        kernels = {pair.call(inputs).kernel, pair.call(inputs, pair.wrt).kernel}
        fast_kernels = {kernel for kernel in kernels if kernel.device}
        if checks and seen >= fast_kernels:
            continue
        seen |= fast_kernels
        with blaming(op):
            report = _report(pair, plain, inputs, plan)
        check = Check(
            op.type,
            op.name or op.writes[0],
            report,
            attrs=describe(op).get("attrs", {}),
            variables=dict(zip(pair.names, op.reads)),
            place=op.place,
            fast=bool(fast_kernels),
            notes=(report.reason,) if report.verdict == Verdict.SKIPPED else (),
            evidence=_op_evidence(pair, inputs) if report.verdict == Verdict.FAIL else None,
        )
        checks.append(check)
    return checks


def gradient_report(
    pair: OpPair | NetPair, inputs: Sequence[Array], plan: Plan, *, joint: bool = False
) -> Report:
    report = check_arrays(
        pair.forward,
        inputs,
        pair.backward,
        plan.settings.seed,
        plan.options,
        names=pair.names,
        wrt=pair.wrt,
        joint=joint,
    )
    return report if plan.options.trace else report.without_logs()


def malformed_report(error: ResultError, pair: OpPair | NetPair) -> Report:
    """The failure that a missing or misshapen gradient is."""
    name = (error.name or "").removesuffix(GRAD)
    name = name if name in pair.names else pair.names[pair.wrt[0]]
    spec, reason = pair.specs[name], error.cause if isinstance(pair, OpPair) else str(error)
    return Report.of([InputReport(name, spec.shape, spec.dtype.name, Verdict.FAIL, reason)])


def evidence(network: Network, specs: Mapping[str, Spec], values: Values) -> Reproducer:
    """`network` with just the shapes declared, and a copy of the values on the host."""
    variables = {
        name: Variable(specs[name].shape, dtype=specs[name].dtype.name, offsets=specs[name].offsets)  # type: ignore[arg-type]
        for name in values
    }
    copies = {name: to_host(value).copy() for name, value in values.items()}
    return Reproducer(replace(network, variables=variables, imported=False), copies)


@contextmanager
def blaming(subject: object) -> Iterator[None]:
    """Say whose code raised. Overflow is no error: stressful values are meant to cause it."""
    try:
        with np.errstate(all="ignore"):
            yield
    except UserCodeError as error:
        raise UserCodeError(f"{subject}: {error}") from error.__cause__


def _report(pair: OpPair, plain: OpPair | None, inputs: Sequence[Array], plan: Plan) -> Report:
    results_of(pair.forward, inputs, "forward")  # a malformed output is no wrong gradient
    try:
        contracts = OpContracts(pair, inputs, plan.settings.seed, plain).tried(plan.options)
        if pair.wrt:
            return gradient_report(pair, inputs, plan).under(contracts)
    except ResultError as error:
        return malformed_report(error, pair)
    if pair.lacks_backward:
        reason = "it has no backward; declare one, or mark its inputs differentiable=False"
        return Report(Verdict.INCONCLUSIVE, (), reason).under(contracts)
    return Report(Verdict.SKIPPED, (), "no gradient").under(contracts)


def _op_evidence(pair: OpPair, inputs: Sequence[Array]) -> Reproducer:
    frozen = tuple(name for k, name in enumerate(pair.names) if k not in pair.wrt)
    network = Network(pair.op.type, {}, NetOp([pair.op]).seal(), no_grad=frozen)
    return evidence(network, pair.specs, dict(zip(pair.names, inputs)))


def _variants(op: Op, device: str) -> Iterator[Op]:
    """The op as if it had just one fast forward and one fast backward, until all have been."""
    declared = op.operator

    def restricted(operator: Operator, kernel: Kernel | None) -> Operator:
        return replace(operator, variants=[kernel] if kernel else [])

    forwards = registry.fast_kernels(declared, device)
    backwards = registry.fast_kernels(declared.grad, device) if declared.grad else []
    for forward, backward in itertools.zip_longest(forwards, backwards):
        operator = restricted(declared, forward)
        operator.grad = declared.grad and restricted(declared.grad, backward)
        yield replace(op, operator=operator)
