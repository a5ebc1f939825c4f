"""Updates each parameter in place, as soon as its gradient is complete and nothing reads it.

Only finite values are ever written, and no parameter after one that went wrong. The device keeps
track of that, so a step need not wait for it.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from ...kernels import registry
from ...kernels.arrays import Array
from ...kernels.declaration import GRAD, Operator, Slot
from ...kernels.kernel import Kernel
from ...kernels.spec import Spec
from ..graph.infer import infer
from ..graph.names import Names
from ..graph.op import Op
from ..runtime.call import Call, Context
from ..runtime.executor import Program
from ..runtime.non_finite import Origin
from .optimizers import Optimizer

_BLOCK = {"cpu": 1 << 18, "gpu": 1 << 22}
"""So many elements are updated at a time, as new values wait in scratch space to be checked."""
_STEP = "step"


class Updates:
    """`slots` names what the optimizer keeps for each parameter. `results` are checked first."""

    def __init__(
        self,
        optimizer: Optimizer,
        slots: Mapping[str, Sequence[str]],
        results: Iterable[str],
        context: Context,
    ) -> None:
        self._optimizer, self._slots, self._results = optimizer, slots, list(results)
        self._context, self._xp = context, context.device.xp
        self._programs: dict[tuple[int, object], Program] = {}
        self._built_in = registry.as_built_in()
        self.begin({}, 0)

    def among(self, ops: Sequence[Op], inputs: Mapping[str, Spec]) -> tuple[list[Op], list[str]]:
        """A step's ops with the updates in their places, and the names that a program must keep."""
        specs = infer(ops, inputs)
        written = {name: index for index, op in enumerate(ops) for name in op.writes}
        last_use, names = _last_uses(ops, specs, self._context), Names(specs)
        first = max(written.get(name, 0) for name in self._results)

        after = defaultdict[int, list[Op]](list)
        for name in self._results:
            after[first].append(_visit(name, functools.partial(self._take, name), names))
        for name in self._slots:
            place = max(first, written[name + GRAD], last_use.get(name, 0))
            after[place].append(_visit(name + GRAD, functools.partial(self._update, name), names))
        merged = [each for index, op in enumerate(ops) for each in (op, *after[index])]
        return merged, [op.writes[0] for added in after.values() for op in added]

    def begin(self, state: Mapping[str, Array], step: int) -> None:
        """Before a program runs. `step` counts from 1."""
        self._state, self._step = state, self._xp.full((), step, np.int64)
        self._sound: Array = self._xp.ones((), bool)
        self._checks: list[tuple[str, Array]] = []
        self.results: dict[str, Array] = {}
        self.has_written = False

    def first_fault(self) -> str | None:
        """The result, gradient or state that got a NaN or an infinity in this step."""
        return None if self._sound else next(k for k, sound in self._checks if not sound)

    def origin(self, fault: str) -> Origin | None:
        """If the fault is an update's own."""
        for name, slots in self._slots.items():
            if fault in (name, *slots) and self._xp.isfinite(self._state[name]).all():
                return Origin(self._op([name, *slots], name + GRAD), fault)
        return None

    def _take(self, name: str, value: Array) -> None:
        self._check(name, value)
        # It may be a view of a parameter that is about to change.
        self.results[name] = value if name in self._state else value.copy()

    def _update(self, parameter: str, gradient: Array) -> None:
        names = parameter, *self._slots[parameter]
        state, gradient = [self._state[name].reshape(-1) for name in names], gradient.reshape(-1)
        (call,) = self._program(gradient[: _BLOCK[self._context.device.kind]], len(names)).calls
        is_ours = call.kernel.device == "cpu" and call.op.operator in self._built_in
        self.has_written = True
        # Both check the gradient first: to trace a fault, the step runs again on this parameter.
        if is_ours:
            self._in_one_pass(call.op, names, state, gradient)
        else:
            self._in_blocks(names, state, gradient)

    def _in_one_pass(
        self, op: Op, names: Sequence[str], state: list[Array], gradient: Array
    ) -> None:
        from ...kernels.cpu.optimizers import is_finite, update_in_place

        self._note(names[0] + GRAD, is_finite(gradient))
        if self._sound:
            sound = update_in_place(op.operator, state, gradient, self._step, op.attrs)
            for name, is_sound in zip(names, sound):
                self._note(name, is_sound)

    def _in_blocks(self, names: Sequence[str], state: list[Array], gradient: Array) -> None:
        """With any kernel, on any device."""
        self._check(names[0] + GRAD, gradient)
        size = _BLOCK[self._context.device.kind]
        for start in range(0, gradient.size, size):
            *olds, part = (x[start : start + size] for x in (*state, gradient))
            program = self._program(part, len(olds))
            program.feed(dict(zip(program.inputs, (*olds, part, self._step))))
            news = program.run().values()
            for name, new in zip(names, news):
                self._check(name, new)
            for old, new in zip(olds, news):
                self._xp.copyto(old, new, where=self._sound)

    def _check(self, name: str, value: Array) -> None:
        self._note(name, self._xp.isfinite(value).all())

    def _note(self, name: str, is_finite: Array) -> None:
        self._sound = self._sound & is_finite
        self._checks.append((name, self._sound))

    def _program(self, like: Array, count: int) -> Program:
        if (key := (like.size, like.dtype)) not in self._programs:
            op = self._op(state := [f"state{k}" for k in range(count)], "gradient")
            inputs = dict.fromkeys([*state, "gradient"], Spec(like.shape, like.dtype))
            inputs[_STEP] = Spec((), self._step.dtype)
            self._programs[key] = Program([op], inputs, op.writes, self._context)
        return self._programs[key]

    def _op(self, state: list[str], gradient: str) -> Op:
        return self._optimizer.update(state, gradient, _STEP, [f"{name}@NEXT" for name in state])


def _visit(name: str, visitor: Callable[[Array], None], names: Names) -> Op:
    """An op that hands a tensor to `visitor`. Its output is only there to be kept."""

    def kernel(x: Array, *, out: Array) -> None:
        visitor(x)

    rule = Kernel(lambda x: Spec((), x.dtype))
    slots = (Slot("X", dtype="any"),), (Slot("Out", dtype="any"),)
    operator = Operator("update", *slots, Kernel(kernel), rule=rule)
    return Op(operator, {"X": (name,)}, {"Out": (names.fresh(f"{name}@SEEN"),)}, {}, name)


def _last_uses(ops: Sequence[Op], specs: Mapping[str, Spec], context: Context) -> dict[str, int]:
    """The last op that reads each tensor or what may be a view of it, which no gradient is."""
    last: dict[str, int] = {}
    for index, op in reversed(list(enumerate(ops))):
        may_view = op.writes and not op.is_grad and not Call(op, specs, context).fills_buffers
        end = max([index, *(last.get(name, 0) for name in op.writes if may_view)])
        last |= {name: max(last.get(name, 0), end) for name in op.values_read}
    return last
