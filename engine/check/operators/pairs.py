"""An op or a net, as a forward and a backward on flat lists of arrays.

Each is compiled once for each float type that it is called with.
"""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ....kernels.arrays import Array
from ....kernels.declaration import GRAD, Slot
from ....kernels.spec import Spec
from ...graph.backward import grad_op
from ...graph.infer import infer
from ...graph.names import Names
from ...graph.network import Network
from ...graph.op import EMPTY, Arguments, Op
from ...runtime.call import Call, Context
from ...runtime.executor import Program

Values = Mapping[str, Array]
_MOST_KEPT_BYTES = 1 << 23
"""With more gradients than this, a net is compiled again rather than keep their memory."""


class OpPair:
    """The op's variables are named after their slots, so one that it reads twice is two inputs."""

    def __init__(
        self, op: Op, specs: Mapping[str, Spec], context: Context, wanted: Collection[str]
    ) -> None:
        self.op = replace(
            op,
            input_slots=_after_slots(op.operator.inputs, op.input_slots),
            output_slots=_after_slots(op.operator.outputs, op.output_slots),
        )
        self.context, self.names = context, self.op.reads
        self.specs = dict(
            zip(self.names + self.op.writes, map(specs.__getitem__, op.reads + op.writes))
        )
        self.outputs = [
            name
            for slot, name in self.op.output_entries()
            if slot.has_gradient and self.specs[name].is_float
        ]
        positions = tuple(
            position
            for position, (slot, name) in enumerate(op.input_entries())
            if self.outputs and slot.has_gradient and name in wanted
        )
        self.wrt = positions if op.operator.grad else ()
        self.lacks_backward = positions != self.wrt
        self._call = functools.cache(self._compile)

    def forward(self, *inputs: Array) -> list[Array]:
        results = run_call(self.call(inputs), dict(zip(self.names, inputs)))
        return [results[name] for name in self.outputs]

    def backward(self, *arguments: Array, wrt: Sequence[int] | None = None) -> list[Array | None]:
        call = self.call(arguments, wrt or self.wrt)
        results = run_call(call, self.grad_values(arguments))
        return [results.get(name + GRAD) for name in self.names]

    def call(self, inputs: Sequence[Array], wrt: Sequence[int] = ()) -> Call:
        """The forward's call for inputs like these or, with `wrt`, the grad op's."""
        return self._call(_types(inputs[: len(self.names)]), tuple(wrt))

    def grad_values(self, arguments: Sequence[Array]) -> dict[str, Array]:
        """All that the grad op may read, given the inputs and then the output gradients."""
        values = dict(zip([*self.names, *(name + GRAD for name in self.outputs)], arguments))
        if not values.keys() >= set(self.call(arguments, self.wrt).op.values_read):
            values |= run_call(self.call(arguments), values)
        return values

    def _compile(self, types: tuple[Any, ...], wrt: tuple[int, ...]) -> Call:
        specs = infer([self.op], _retyped(self.specs, self.names, types))
        if not wrt:
            return Call(self.op, specs, self.context)
        grad, wanted = grad_op(self.op), {self.names[position] + GRAD for position in wrt}
        outputs = {
            slot: tuple(name if name in wanted else EMPTY for name in names)
            for slot, names in grad.output_slots.items()
        }
        specs |= {name + GRAD: spec for name, spec in specs.items()}
        return Call(replace(grad, output_slots=outputs), specs, self.context)


class NetPair:
    """A network and its generated backward, compiled as `paddle-run` would compile them.

    A value that passes no gradient on, such as a `no_grad` one, is a constant to the backward. It
    must be one to finite differences too, so its readers get it as a further input.

    `values` may be narrower than their specs say.
    """

    def __init__(
        self, network: Network, specs: Mapping[str, Spec], context: Context, values: Values
    ) -> None:
        self.network, self.context, self.outputs = network, context, network.starts
        ops, gradients = list(network.net.leaves()), network.backward()
        written = set(gradients.outputs)
        self.wrt = tuple(k for k, name in enumerate(network.variables) if name + GRAD in written)

        self.specs = infer(ops, specs)
        stopped = network.frozen.union(
            name for op in ops for slot, name in op.output_entries() if not slot.has_gradient
        )
        moving = {*network.net.outputs, *(v for v in network.variables if v + GRAD in written)}

        def is_held(slot: Slot, name: str) -> bool:
            cut = name in stopped or not slot.has_gradient
            return cut and slot.reads == "value" and name in moving and self.specs[name].is_float

        grad_ops = list(gradients.leaves())
        names = Names([*self.specs, *(v for op in grad_ops for v in op.reads + op.writes)])
        read = dict.fromkeys(v for op in ops for s, v in op.input_entries() if is_held(s, v))
        held = {name: names.fresh(f"{name}@HELD") for name in read}
        program = Program(ops, specs, held, context)
        program.feed(values)
        self.names = [*network.variables, *held.values()]
        self.specs |= {twin: self.specs[name] for name, twin in held.items()}
        arrays = [*(values[name] for name in network.variables), *program.run().values()]
        self.inputs = _Cast(arrays, [self.specs[name].dtype for name in self.names])
        self._ops = [_holding(op, is_held, held) for op in ops]
        self._grad_ops = [_holding(op, is_held, held) for op in grad_ops]
        self._program = functools.cache(self._compile)

    def forward(self, *inputs: Array) -> list[Array]:
        return list(self._run(inputs, ()).values())

    def backward(self, *arguments: Array, wrt: Sequence[int] | None = None) -> list[Array | None]:
        results = self._run(arguments, tuple(wrt or self.wrt))
        return [results.get(name + GRAD) for name in self.names]

    @property
    def is_fast(self) -> bool:
        calls = self._program(tuple(self.inputs.types), self.wrt).calls
        return any(call.kernel.device for call in calls)

    def _run(self, arguments: Sequence[Array], wrt: tuple[int, ...]) -> dict[str, Array]:
        program = self._program(_types(arguments[: len(self.names)]), wrt)
        program.feed(dict(zip(program.inputs, arguments)))
        results = program.run()
        program.scope.update(dict.fromkeys(program.inputs))  # or it would keep a model's weights
        if wrt and sum(result.nbytes for result in results.values()) > _MOST_KEPT_BYTES:
            self._program.cache_clear()
        return results

    def _compile(self, types: tuple[Any, ...], wrt: tuple[int, ...]) -> Program:
        inputs = _retyped(self.specs, self.names, types)
        if not wrt:
            return Program(self._ops, inputs, self.outputs, self.context)
        specs = infer(self._ops, inputs)
        inputs |= {name + GRAD: specs[name] for name in self.outputs}
        keep = [self.names[position] + GRAD for position in wrt]
        return Program(self._ops + self._grad_ops, inputs, keep, self.context)


class _Cast(Sequence[Array]):
    """Each array gets its type when it is asked for, so that no wider copy of them all is kept."""

    def __init__(self, arrays: Sequence[Array], types: Sequence[Any]) -> None:
        self._arrays, self.types = arrays, types

    def __len__(self) -> int:
        return len(self._arrays)

    def __getitem__(self, index: Any) -> Array:
        return self._arrays[index].astype(self.types[index], copy=False)


def run_call(call: Call, values: Values, buffers: Values | None = None) -> dict[str, Array]:
    """Output buffers hold zeros unless they are given, so that no verdict hangs on chance."""
    scope, xp = dict(values), call.context.device.xp
    if call.fills_buffers:
        specs = {name: call.specs[name] for name in call.op.writes}
        scope |= {name: xp.zeros(spec.shape, spec.dtype) for name, spec in specs.items()}
        scope |= buffers or {}
    call.bind(scope)()
    return {name: scope[name] for name in call.op.writes}


def _holding(op: Op, is_held: Callable[[Slot, str], bool], held: Mapping[str, str]) -> Op:
    """A grad op's first slots are those of the forward's inputs, and only they change."""
    slots = op.operator.inputs[: len((op.operator.forward or op.operator).inputs)]
    renamed = {
        slot.name: tuple(held[v] if is_held(slot, v) else v for v in op.input_slots[slot.name])
        for slot in slots
    }
    return replace(op, input_slots={**op.input_slots, **renamed})


def _after_slots(slots: Sequence[Slot], arguments: Arguments) -> Arguments:
    return {
        slot.name: tuple(
            name if name == EMPTY else f"{slot.name}{index}" if slot.variadic else slot.name
            for index, name in enumerate(arguments[slot.name])
        )
        for slot in slots
    }


def _types(arrays: Sequence[Array]) -> tuple[Any, ...]:
    return tuple(array.dtype for array in arrays)


def _retyped(
    specs: Mapping[str, Spec], names: Sequence[str], types: Sequence[Any]
) -> dict[str, Spec]:
    return {name: replace(specs[name], dtype=dtype) for name, dtype in zip(names, types)}
