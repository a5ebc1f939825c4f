"""An operator's samples, each as a network of one op."""

from collections.abc import Mapping
from typing import Any

from ....kernels.declaration import Composite, Operator
from ....kernels.errors import located, require
from ....kernels.registry import name_of
from ....kernels.samples import Sample, as_variable
from ....kernels.variable import Variable
from ...graph.descriptions import create_op
from ...graph.infer import output_specs
from ...graph.net import NetOp
from ...graph.network import Network
from ...graph.op import Op
from ...runtime.feed import settle_inputs

SlotVariables = Mapping[str, list[Variable]]
_DEFAULT_SHAPE = (3, 4)


def samples_of(declared: Operator | Composite) -> list[Sample]:
    """Its own samples, or else a small matrix in each slot that must be filled."""
    slots = declared.inputs
    inputs = (
        None if s.optional else [_DEFAULT_SHAPE] if s.variadic else _DEFAULT_SHAPE for s in slots
    )
    return list(declared.samples) or [Sample(*inputs)]


def sample_variables(declared: Operator | Composite, sample: Sample) -> dict[str, list[Variable]]:
    """The variables in each slot that the sample fills."""
    with located(f"a sample of {declared.type}"):
        require(len(sample.inputs) <= len(declared.inputs), "has more inputs than there are slots")
        given: list[tuple[Any, Any]] = list(zip(declared.inputs, sample.inputs))
        return {
            slot.name: [as_variable(tensor) for tensor in (entry if slot.variadic else [entry])]
            for slot, entry in given
            if entry is not None
        }


def one_op_network(
    declared: Operator | Composite, inputs: SlotVariables, attrs: Mapping[str, Any]
) -> Network:
    """Variables are named after their slots: X, or X0, X1 and so on in a variadic one."""
    variadic = {slot.name for slot in declared.inputs + declared.outputs if slot.variadic}

    def names(slot: str, count: int) -> list[str]:
        return [f"{slot}{i}" for i in range(count)] if slot in variadic else [slot]

    def build(counts: Mapping[str, int]) -> Network:
        outputs = {slot: names(slot, count) for slot, count in counts.items()}
        entry = {
            "type": name_of(declared),
            "inputs": slots,
            "outputs": outputs,
            "attrs": dict(attrs),
        }
        return Network(declared.type, variables, NetOp([create_op(entry)]).seal())

    slots = {slot: names(slot, len(entries)) for slot, entries in inputs.items()}
    variables = {name: v for slot in inputs for name, v in zip(slots[slot], inputs[slot])}
    network = build({slot.name: 1 for slot in declared.outputs})
    op = network.net.ops[0]
    if isinstance(op, Op) and variadic.intersection(op.output_slots):
        results = output_specs(op, settle_inputs(network, {}).specs)  # how many there are
        return build({slot: len(entries) for slot, entries in zip(op.output_slots, results)})
    return network
