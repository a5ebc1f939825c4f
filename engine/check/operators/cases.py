"""A registered operator on one set of inputs and attributes: a sample, or one made from it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from ....kernels.declaration import Composite, Operator
from ....kernels.errors import InputError, located
from ....kernels.spec import Shape
from ....kernels.variable import Variable
from ...graph.network import Network
from ...graph.op import Op
from ...runtime.executor import Program
from ...runtime.feed import settle_inputs
from ..findings import Check
from .network import check_whole
from .operator import Plan, check_op
from .pairs import NetPair
from .samples import SlotVariables, one_op_network, sample_variables, samples_of


@dataclass(frozen=True)
class Case:
    declared: Operator | Composite
    name: str
    slots: SlotVariables
    attrs: Mapping[str, Any]

    @property
    def variables(self) -> list[Variable]:
        return [variable for entries in self.slots.values() for variable in entries]

    @property
    def shapes(self) -> list[Shape]:
        return [tuple(size or 0 for size in variable.shape or ()) for variable in self.variables]

    def with_variables(self, variables: list[Variable]) -> "Case":
        pending = iter(variables)
        slots = {slot: [next(pending) for _ in entries] for slot, entries in self.slots.items()}
        return replace(self, slots=slots)

    def network(self) -> Network:
        network = one_op_network(self.declared, self.slots, self.attrs)
        return replace(network, source=str(self))

    def __str__(self) -> str:
        return f"{self.declared.type}, {self.name}"


def sample_cases(declared: Operator | Composite) -> list[Case]:
    if isinstance(declared, Operator) and declared.forward:
        raise InputError(f"{declared.type} is a backward; check {declared.forward.type!r} instead")
    return [
        Case(declared, f"sample {number}", sample_variables(declared, sample), sample.attrs)
        for number, sample in enumerate(samples_of(declared), 1)
    ]


def check_case(case: Case, plan: Plan) -> list[Check]:
    """One check, and with `plan.variants` one more for each other fast kernel."""
    context = plan.settings.context()
    with located(case):
        network = case.network()
        inputs = settle_inputs(network, {}, plan.dtype)
        # It never runs, but it refuses what would not fit in memory, and ids out of range.
        program = Program(network.net.leaves(), inputs.specs, None, context)
        program.feed(inputs.values(plan.settings.seed))
        values = {name: program.scope[name] for name in inputs.specs}
        op = network.net.ops[0]
        if isinstance(op, Op):
            floats = [name for name, spec in inputs.specs.items() if spec.is_float]
            checks = check_op(op, program.specs, values, floats, plan)
        else:
            check = check_whole(NetPair(network, inputs.specs, context, values), plan, joint=False)
            checks = [replace(check, type=op.type, attrs=case.attrs)]
    return [replace(check, name=case.name, place="") for check in checks]
