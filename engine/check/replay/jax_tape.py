"""Recording a JAX function in the one run that the script gives it.

`make_jaxpr` would run its Python again, and without the values that it may branch on. A tape is a
trace that hands every operation on unchanged, and knows arrays by their identity.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax._src import core, source_info_util
from jax._src import linear_util as lu

from ..frameworks.plain import Tensor
from .jax_concrete import call_of
from .jax_interpreter import as_written, inner, jaxprs_among, parts


@dataclass(frozen=True, eq=False)
class TapeSlot:
    aval: Any


SlotValues = dict[TapeSlot, Tensor]


@dataclass(frozen=True)
class _Equation:
    call: Callable[[SlotValues, list[Tensor]], Sequence[Tensor]]
    operands: list[Any]
    """Slots, and numbers as they were."""
    results: list[TapeSlot]
    source: Any
    closure: Sequence[TapeSlot]


class JaxTape(core.Trace):  # type: ignore[misc]
    def __init__(self, outer: "JaxTape | None" = None) -> None:
        super().__init__()
        self.parent_trace = core.trace_ctx.trace
        self.requires_low = self.parent_trace.requires_low
        self.inputs: list[TapeSlot] = []
        self.outputs: list[Any] = []
        self.captured: SlotValues = {}
        """What it read, and neither was given nor made. An outer tape holds an inner one's."""
        self.elements = 0
        self._outer, self._entries, self._closure = outer, list[_Equation](), list[TapeSlot]()
        self._slots: dict[int, tuple[TapeSlot, Tensor]] = {}
        self._scopes = len(source_info_util.current_name_stack())

    def record(
        self, call: Callable[[], Any], inputs: Sequence[Tensor], outputs: Callable[[Any], Any]
    ) -> Any:
        self.inputs = list(map(self._new, inputs))
        try:
            with core.set_current_trace(self):
                result = call()
            self.outputs = list(map(self._known, outputs(result)))
            return result
        finally:
            self._slots.clear()

    def replay(self, closure: SlotValues, *inputs: Tensor) -> list[Tensor]:
        """Only what the outputs need. A slot with no value is a tangent that a rule was given."""
        values = closure | dict(zip(self.inputs, inputs))

        def read(x: Any) -> Tensor:
            if not isinstance(x, TapeSlot):
                return x
            return values[x] if x in values else jax.custom_derivatives.zero_from_primal(x.aval)

        for entry in self._needed():
            with as_written(entry.source):
                values |= zip(entry.results, entry.call(values, list(map(read, entry.operands))))
        return list(map(read, self.outputs))

    # What JAX calls

    def process_primitive(self, primitive: Any, operands: Any, params: Any, /) -> Any:
        results = self.parent_trace.process_primitive(primitive, operands, params)
        listed = list if primitive.multiple_results else lambda x: [x]
        self._note(lambda _, xs: listed(primitive.bind(*xs, **params)), operands, listed(results))
        self.elements += sum(map(_elements, jaxprs_among(params))) * params.get("length", 1)
        return results

    def process_custom_jvp_call(self, primitive: Any, *rest: Any, **params: Any) -> Any:
        return self._custom("process_custom_jvp_call", primitive, *rest, **params)

    def process_custom_vjp_call(self, primitive: Any, *rest: Any, **params: Any) -> Any:
        return self._custom("process_custom_vjp_call", primitive, *rest, **params)

    def process_shard_map(self, primitive: Any, body: Any, operands: Any, **params: Any) -> Any:
        return self._call("process_shard_map", primitive, body, operands, params)

    def process_call(self, primitive: Any, body: Any, operands: Any, params: Any, /) -> Any:
        runs = list[tuple[JaxTape, Any]]()
        results = self.parent_trace.process_call(
            primitive, self._taping(body, runs), operands, params
        )
        self._note(lambda values, xs: runs[0][0].replay(values, *xs), operands, results, runs[0][0])
        return results

    def process_custom_transpose(self, *args: Any, **params: Any) -> Any:
        return self.parent_trace.process_custom_transpose(*args, **params)

    def stage_value(self, value: Tensor) -> Tensor:
        staged = self.parent_trace.stage_value(value)
        self._note(lambda _, xs: [jnp.asarray(xs[0])], [value], [staged])
        return staged

    def cur_qdd(self, value: Tensor) -> Any:
        return self.parent_trace.cur_qdd(value)

    # Operations that hold Python functions

    def _call(self, method: str, primitive: Any, body: Any, operands: Any, params: Any) -> Any:
        runs = list[tuple[JaxTape, Any]]()
        process = getattr(self.parent_trace, method)
        results = process(primitive, self._taping(body, runs), operands, **params)
        tape, form = runs[0]

        def call(values: SlotValues, xs: list[Tensor]) -> list[Tensor]:
            again = _like(body, lambda *xs: _filled(form, tape.replay(values, *xs)))
            with core.take_current_trace() as trace:
                return list(getattr(trace, method)(primitive, again, xs, **params))

        self._note(call, operands, list(results), tape)
        return results

    def _custom(self, method: str, primitive: Any, *rest: Any, **params: Any) -> Any:
        """Its forward is what gave the script its results: the function, or else its rule."""
        function, rule, *backward, operands = rest
        plain, ruled = list[tuple[JaxTape, Any]](), list[tuple[JaxTape, Any]]()
        taping = self._taping(function, plain), self._taping(rule, ruled)
        results = getattr(self.parent_trace, method)(
            primitive, *taping, *backward, operands, **params
        )
        tape = (plain or ruled)[0][0]
        if not plain:  # the residuals come before the results, and the tangents after
            count = len(results)
            tape.outputs = tape.outputs[-count:] if backward else tape.outputs[:count]
        avals = list(map(core.typeof, results))
        # Behind a tracer may be a NumPy array, whose arithmetic no trace sees.
        is_whole = all(
            x.aval or not isinstance(y, core.Tracer) for x, y in zip(tape.inputs, operands)
        )

        def process(function: Any, *xs: Tensor) -> list[Tensor]:
            for store in filter(None, (*function.stores, *rule.stores)):
                store.reset()
            with core.take_current_trace() as trace:
                return list(
                    getattr(trace, method)(primitive, function, rule, *backward, xs, **params)
                )

        def call(values: SlotValues, xs: list[Tensor]) -> list[Tensor]:
            forward = _like(function, partial(tape.replay, values)) if is_whole else function
            return call_of(partial(process, forward), partial(process, function), xs, avals)

        self._note(call, operands, results, tape)
        return results

    def _taping(self, function: Any, runs: list[tuple["JaxTape", Any]]) -> Any:
        def taped(call: Callable[..., Any], /, *args: Any) -> Any:
            if runs:  # a rule that JAX has kept, for a later transformation
                return call(*args)
            tape, args = JaxTape(self), _distinct(args)
            arrays = [x for x in args if not isinstance(x, bool)]  # which say what is perturbed
            results = tape.record(lambda: call(*args), arrays, list)
            runs.append((tape, _filled(results, [None] * len(results))))
            return results

        return around(function, taped)

    def _note(self, call: Any, operands: Any, results: Any, tape: "JaxTape | None" = None) -> None:
        """A result that is known already has been passed through, and stays what it was."""
        source = source_info_util.current()
        source = source.replace(name_stack=source.name_stack[self._scopes :])
        known, closure = list(map(self._known, operands)), tape._closure if tape else ()
        made = [TapeSlot(None) if id(y) in self._slots else self._new(y) for y in results]
        self._entries.append(_Equation(call, known, made, source, closure))
        self.elements += sum(map(_size, results)) + (tape.elements if tape else 0)

    def _new(self, value: Tensor) -> TapeSlot:
        slot = TapeSlot(core.typeof(value) if _is_jax(value) else None)
        if slot.aval is not None:
            self._slots[id(value)] = slot, value
        return slot

    def _known(self, value: Tensor) -> Any:
        if id(value) in self._slots:
            return self._slots[id(value)][0]
        if not (_is_jax(value) or _is_numpy(value)):
            return value
        if self._outer:
            self._closure.append(slot := self._outer._known(value))
            return slot
        slot = TapeSlot(core.typeof(value))
        self._slots[id(value)] = slot, value
        self.captured[slot] = value if _is_jax(value) else np.array(value)
        return slot

    def _needed(self) -> list[_Equation]:
        needed, entries = {x for x in self.outputs if isinstance(x, TapeSlot)}, []
        for entry in reversed(self._entries):
            slots = [x for x in entry.operands if isinstance(x, TapeSlot)]
            may_write = any(not isinstance(x.aval, core.ShapedArray) for x in slots)
            if may_write or not needed.isdisjoint(entry.results):
                needed.update(slots, entry.closure)
                entries.append(entry)
        return entries[::-1]


def around(function: Any, handler: Callable[..., Any]) -> Any:
    """`handler` takes the function and its arguments. JAX may have wrapped that function."""
    if isinstance(function, lu.WrappedFun):
        return lu.transformation2(handler)(function)
    return partial(handler, function)


def _like(function: Any, other: Callable[..., Any]) -> Any:
    if isinstance(function, lu.WrappedFun):
        return lu.wrap_init(other, debug_info=function.debug_info.with_unknown_names())
    return other


def _filled(form: Any, leaves: Sequence[Any]) -> Any:
    """From 0.9 the body of a `shard_map` returns a flat tree, with its specs attached."""
    each = iter(leaves)
    return form.map(lambda _: next(each)) if hasattr(form, "map") else list(leaves)


def _distinct(args: Sequence[Any]) -> tuple[Any, ...]:
    """One array may stand for two arguments, of which only one is differentiated."""
    first = {id(x): k for k, x in reversed(list(enumerate(args)))}
    return tuple(
        x.copy() if first[id(x)] < k and isinstance(x, jax.Array) else x for k, x in enumerate(args)
    )


def _is_jax(value: object) -> bool:
    return isinstance(value, jax.Array | core.Tracer | core.Ref)


def _is_numpy(value: Any) -> bool:
    return hasattr(value, "__array__") and bool(value.ndim) and value.dtype != jax.dtypes.float0


def _size(typed: Any) -> int:
    return math.prod(x for x in getattr(typed, "shape", ()) if isinstance(x, int))


def _elements(closed: Any) -> int:
    return sum(
        sum(_size(y.aval) for y in equation.outvars)
        + sum(map(_elements, inner(equation))) * equation.params.get("length", 1)
        for equation in parts(closed)[0].eqns
    )
