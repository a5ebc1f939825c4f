"""Checking a net twice: each op at the values that it met, then the generated backward whole."""

import fnmatch
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from ....kernels.arrays import Array
from ....kernels.declaration import GRAD
from ....kernels.errors import located, require, unknown
from ...graph.fusion import fused
from ...graph.network import Network
from ...graph.op import Op
from ...runtime.call import ResultError
from ...runtime.executor import Program
from ...runtime.feed import Fed, by_own_names, settle_inputs, unused_notes
from ...runtime.needs import drawn_notes, unfed_and_idle
from ..findings import END_TO_END, Check
from ..pair import results_of
from ..report import Report, Verdict
from .hazards import SOFT_MASKS, Nans, blamed, unchecked, with_soft_masks
from .kernel_contracts import CompositeContracts
from .operator import Plan, blaming, check_op, evidence, gradient_report, malformed_report
from .pairs import NetPair, Values


class NetCheck:
    """`only` holds globs for the ops' types, names and outputs, and for "end-to-end"."""

    def __init__(
        self, network: Network, feed: Mapping[str, Fed], plan: Plan, only: Sequence[str] = ()
    ) -> None:
        settings, self.network, self.plan = plan.settings, network, plan
        self.notes = [*network.notes, *unused_notes(network, feed)]
        inputs = settle_inputs(network, feed, plan.dtype, settings.batch, settings.shapes)
        idle = unfed_and_idle(network, network.net.outputs, inputs.fed)
        self.notes += drawn_notes(network, inputs.fed, idle)
        gradients = network.backward()
        self._flowing = {
            name.removesuffix(GRAD)
            for name in (*gradients.inputs, *gradients.outputs)
            if name.endswith(GRAD)
        }
        with located(network.source):
            self.ops, self.end_to_end = _selected(list(network.net.leaves()), only)
            program = Program(network.net.leaves(), inputs.specs, None, settings.context())
        values = inputs.values(settings.seed)
        with located(network.source):
            program.feed(values)
        self._program, self._fed = program, set(inputs.fed)
        self._narrow = _as_read(network, feed, values) if settings.device.kind == "cpu" else {}
        self._nans = Nans(network, program)

    def __iter__(self) -> Iterator[list[Check]]:
        """The checks of each op in turn, and then that of the whole. It can be iterated once."""
        with located(self.network.source):
            failed = False
            for checks in self._each_op():
                failed |= any(check.failed for check in checks)
                yield checks
            if self.end_to_end and failed:
                yield [_skipped(self.network, "skipped: an operator fails already")]
            elif self.end_to_end:
                yield [self._whole()]

    def _whole(self) -> Check:
        """Of the net as a run has it, which is fused."""
        network, settings, specs = self.network, self.plan.settings, self._program.inputs
        if origin := self._nans.in_forward:
            return unchecked(END_TO_END, network.source, "", origin)
        values = {name: self._program.scope[name] for name in specs} | self._narrow
        softened = with_soft_masks(network, self._program.run())
        del self._program  # the ops' values are needed no more
        run = softened or network
        run = fused(run, specs, (), self._fed) if settings.optimize else run
        pair = NetPair(run, specs, settings.context(), values)
        check = check_whole(pair, self.plan, joint=True, written=network)
        if origin := self._nans.in_backward:
            return blamed(check, origin, Verdict.FAIL)
        return replace(check, notes=(SOFT_MASKS,)) if softened else check

    def __len__(self) -> int:
        return len(self.ops) + self.end_to_end

    def _each_op(self) -> Iterator[list[Check]]:
        program, pending = self._program, set(self.ops)
        steps = program.trace()
        for op in (call.op for call in program.calls):
            if not pending:
                return
            # Before it runs, in case it overwrites its inputs.
            if op in pending:
                pending.remove(op)
                wanted = () if self._flowing.isdisjoint(op.writes) else self._flowing
                if origin := self._nans.behind(op.reads):
                    yield [unchecked(op.type, op.name or op.writes[0], op.place, origin)]
                else:
                    checks = check_op(op, program.specs, program.scope, wanted, self.plan)
                    yield [self._nans.judged(op, check) for check in checks]
            next(steps)


def check_whole(pair: NetPair, plan: Plan, *, joint: bool, written: Network | None = None) -> Check:
    """Jointly for a net; input by input, and with the contracts, for a composite.

    If the pair's net is fused, a failure is saved as the one that was `written`.
    """
    inputs, seed = pair.inputs, plan.settings.seed
    if not pair.wrt:
        return _skipped(pair.network, "no variable has a gradient")
    with blaming(pair.network.source):
        if not joint:
            results_of(pair.forward, inputs, "forward")  # a malformed output is no wrong gradient
        try:
            contracts = () if joint else CompositeContracts(pair, inputs, seed).tried(plan.options)
            report = gradient_report(pair, inputs, plan, joint=joint).under(contracts)
        except ResultError as error:
            report = malformed_report(error, pair)
    check = Check(END_TO_END, pair.network.source, report, fast=pair.is_fast)
    if check.failed:
        values = dict(zip(pair.network.variables, inputs))
        return replace(check, evidence=evidence(written or pair.network, pair.specs, values))
    return check


def _as_read(network: Network, feed: Mapping[str, Fed], values: Values) -> dict[str, Array]:
    """The arrays that some of `values` were widened from, which are in memory anyway."""
    fed = by_own_names(feed, network.variables, network.aliases)
    read = {k: fed[k].array if k in fed else v.value for k, v in network.variables.items()}
    return {
        name: x
        for name, x in read.items()
        if x is not None and x.dtype == np.float32 and values[name].dtype == np.float64
        if x.shape == values[name].shape and x.flags.c_contiguous
    }


def _skipped(network: Network, reason: str) -> Check:
    return Check(END_TO_END, network.source, Report(Verdict.SKIPPED, (), reason), notes=(reason,))


def _selected(ops: list[Op], patterns: Sequence[str]) -> tuple[list[Op], bool]:
    names = {op: [op.type, op.name, *op.writes] for op in ops}
    known = dict.fromkeys([END_TO_END, *(name for each in names.values() for name in each if name)])
    matched: set[str] = set() if patterns else set(known)
    for pattern in patterns:
        found = [name for name in known if name == pattern or fnmatch.fnmatchcase(name, pattern)]
        require(found, f"--only: {unknown('op', pattern, known)}")
        matched.update(found)
    return [op for op in ops if not matched.isdisjoint(names[op])], END_TO_END in matched
