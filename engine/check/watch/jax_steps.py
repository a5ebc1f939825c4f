"""Hooks that keep a sample of JAX's steps: a function that is linearized, and then pulled back."""

import math
import threading
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import jax
import numpy as np
from jax._src import core
from jax._src.interpreters import ad

from ....kernels.arrays import Array
from ..definitions import Definition, callers
from ..frameworks.plain import Tensor
from ..replay.base import place
from ..replay.jax_interpreter import equations, is_inexact
from ..replay.jax_tape import JaxTape, around
from ..steps.jax_checks import Checks, unsettled
from ..steps.jax_step import Axis, LossFunction, Step, host_copy
from ..steps.ledger import Ledger, is_due, listed
from .gaps import Gap
from .jax_taps import send_whole
from .recorder import Recorder

MOST_KINDS = 8
"""Beside the steps that are due, the first of each kind is kept, up to this many."""
FIRST_RUNS = 8
"""A program shows its custom functions' calls this many times, and then only on due steps."""


@dataclass
class _Taken:
    """A forward that waits for its backward."""

    function: LossFunction
    parameters: list[Tensor] = field(default_factory=list)
    varying: list[Tensor] = field(default_factory=list)
    outputs: list[Tensor] = field(default_factory=list)
    gap: str = ""


@dataclass
class _ProgramCounts:
    runs: int = 0
    steps: int = 0
    """In its last run that was watched."""
    elements: int = 0


class Steps:
    def __init__(self, recorder: Recorder, ledger: Ledger) -> None:
        self._recorder, self._ledger, self._checks = recorder, ledger, Checks(ledger)
        self._taken = WeakKeyDictionary[Any, _Taken | None]()
        self._programs = WeakKeyDictionary[Any, _ProgramCounts]()
        self._sizes: dict[str, int] = {}
        self._kinds: set[Hashable] = set()
        self._gaps: dict[str, tuple[int, str]] = {}
        self._lock, self._local = threading.RLock(), threading.local()
        self._held: int | None = None
        self._elements = self._bytes = 0
        ledger.pending.append(self._judge)

    def linearize(
        self, original: Callable[..., Any], function: Any, /, *args: Any, **kw: Any
    ) -> Any:
        with self._recorder.nested() as is_outermost:
            if not (is_outermost and self._recorder.is_recording):
                return original(function, *args, **kw)
            where, found = _callers_line(), list[_Taken]()
            if self._may_be_kept(where):
                function = around(
                    function, partial(self._taped, where, bool(kw.get("has_aux")), found)
                )
            results = original(function, *args, **kw)
        if found:
            found[0].outputs = list(results[0])
        self._taken[results[2]] = next(iter(found), None)
        return results

    def differentiates(self, definition: Definition) -> None:
        if function := getattr(self._local, "function", None):
            function.differentiated.add(definition)

    def pull(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """The last argument of a pullback's entry is the cotangent."""
        linear = _linear_part(args)
        taken = self._taken.get(linear)
        self._local.function = taken and taken.function
        try:
            gradients = original(*args, **kwargs)
        finally:
            self._local.function = None
        try:
            if linear not in self._taken:
                self._miss(_callers_line(), "its forward was not seen")
            elif not taken:
                self._count()
            elif taken.gap:
                self._miss(taken.function.place, taken.gap)
            else:
                self._send(taken, jax.tree.leaves(args[-1]), gradients)
        except Exception as error:
            self._miss(_callers_line(), f"its values cannot be read ({type(error).__name__})")
        return gradients

    def paced(self, jaxpr: Any, twin: Callable[[], object]) -> None:
        """A twin costs as much as its program, so it runs only if a step may be due."""
        ledger, program = self._ledger, self._programs.setdefault(jaxpr, _ProgramCounts())
        program.runs += 1
        if not self._is_wanted(program):
            ledger.steps += program.steps
            return
        # Callbacks come in any order, and a step ends after all of its calls.
        before, self._held = ledger.steps, None if _loops_over_steps(jaxpr) else 0
        try:
            twin()
            jax.effects_barrier()
        except Exception as error:
            self._miss(_callers_line(), f"its program cannot report ({type(error).__name__})")
        finally:
            ledger.steps, self._held = ledger.steps + (self._held or 0), None
        program.steps, program.elements = ledger.steps - before, self._elements

    def _is_wanted(self, program: _ProgramCounts) -> bool:
        recorder, done = self._recorder, self._ledger.steps
        if not program.steps or recorder.steps or (recorder.records and program.runs <= FIRST_RUNS):
            return True
        return any(is_due(done + k + 1, program.elements) for k in range(program.steps))

    def _may_be_kept(self, where: str) -> bool:
        is_known = where in self._sizes and core.trace_state_clean()
        return not is_known or is_due(self._ledger.steps + 1, self._sizes[where])

    def _taped(
        self,
        where: str,
        has_aux: bool,
        found: list[_Taken],
        call: Callable[..., Any],
        /,
        *args: Any,
    ) -> Any:
        function = LossFunction(tape := JaxTape(), where)
        found.append(taken := _Taken(function))
        if jax.config.jax_check_tracer_leaks:
            taken.gap = "a record would be taken for a leak of tracers"
            return call(*args)

        def outputs(result: Any) -> list[Tensor]:
            is_pair = has_aux and isinstance(result, list | tuple) and len(result) == 2
            return list(jax.tree.leaves(result[0] if is_pair else result))

        self._local.function, leaves = function, jax.tree.leaves(args)
        try:
            result = tape.record(partial(call, *args), leaves, outputs)
        finally:
            self._local.function = None
        self._sizes[where] = tape.elements
        try:
            _sort_inputs(taken, leaves)
        except Exception as error:
            taken.gap = f"its values cannot be read ({type(error).__name__})"
        return result

    def _send(self, taken: _Taken, dys: list[Tensor], gradients: Any) -> None:
        function = taken.function
        named = [pair for pair in jax.tree.leaves_with_path(gradients) if is_inexact(pair[1])]
        function.names = [_name(path, len(gradients)) for path, _ in named]
        pairs = [(y, dy) for y, dy in zip(taken.outputs, dys) if is_inexact(jax.typeof(y))]
        groups = [*taken.parameters, *taken.varying], *zip(*pairs), [x for _, x in named]
        if not (named and pairs):
            return
        sent, outputs = (
            [x.aval for x in (*function.parameters, *function.varying)],
            function.output_avals,
        )
        avals = [*sent, *outputs, *outputs, *sent[: len(named)]]
        receiver = _StepReceiver(function, avals, self._count_and_choose, self._keep)
        send_whole([x for group in groups for x in group], receiver)

    def _count(self) -> int:
        with self._lock:
            if self._held is None:
                self._ledger.steps += 1
            else:
                self._held += 1
            return self._ledger.steps + (self._held or 0)

    def _count_and_choose(self, function: LossFunction) -> int | None:
        """The step's number, if it is to be kept."""
        if self._recorder.steps and self._ledger.steps >= self._recorder.steps:
            return None
        number, self._elements = self._count(), function.tape.elements
        kind = function.place, function.tape.elements
        is_new = kind not in self._kinds and len(self._kinds) < MOST_KINDS
        self._kinds.add(kind)
        return number if is_new or is_due(number, function.tape.elements) else None

    def _keep(self, step: Step) -> None:
        size = sum(x.nbytes for x in (*step.inputs, *step.gradients) if isinstance(x, np.ndarray))
        if self._bytes + size <= self._ledger.memory:
            self._bytes += size
            self._checks.steps.append(step)
        elif any(kept.function.place == step.function.place for kept in self._checks.steps):
            self._ledger.warn(
                "later steps were not checked: their copies are over the memory budget"
            )
        else:
            why = "a copy of its values is over the memory budget"
            self._gaps.setdefault(why, (step.number, step.function.place))

    def _miss(self, where: str, why: str) -> None:
        self._gaps.setdefault(why, (self._count(), where))

    def _judge(self) -> None:
        first = len(self._ledger.judgements)
        self._checks.run()
        while self._gaps:
            why, (number, where) = self._gaps.popitem()
            self._ledger.add(unsettled(number, where, why))
        if (judgements := self._ledger.judgements[first:]) and all(x.report for x in judgements):
            self._settle(first)

    def _settle(self, first: int) -> None:
        """A primitive cannot be checked alone. A solver takes minutes, on buffers and counters
        that no caller would differentiate."""
        records, judgements = self._recorder.records, self._ledger.judgements
        primitives = {x for x, record in records.items() if record.gap == Gap.PRIMITIVE}
        covered = {x for judgement in judgements[first:] for x in judgement.covered}
        trusted = {x for judgement in judgements[first:] for x in judgement.trusted}
        settled = (primitives | self._checks.solvers) & (covered - trusted)
        if names := sorted(x.name for x in settled if records.pop(x, None)):
            note = f"right in the steps, and not checked alone: {listed(names)}"
            judgements[first] = replace(judgements[first], notes=(*judgements[first].notes, note))


@dataclass(eq=False)
class _StepReceiver:
    """Under `shard_map` each device sends its own part, and may be some steps ahead of another."""

    function: LossFunction
    avals: Sequence[Any]
    choose: Callable[[LossFunction], int | None]
    keep: Callable[[Step], None]
    _sent: dict[tuple[int, ...], int] = field(default_factory=dict)
    _open: dict[int, tuple[int | None, dict[tuple[int, ...], list[Array]]]] = field(
        default_factory=dict
    )
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def __call__(self, device: tuple[int, ...], axes: tuple[Axis, ...], *arrays: Tensor) -> None:
        mesh = self.function.mesh
        shape = [mesh.shape[axis] for axis in mesh.manual_axes]
        with self._lock:
            turn = self._sent[device] = self._sent.get(device, 0) + 1
            if turn not in self._open:
                self._open[turn] = self.choose(self.function), {}
            number, found = self._open[turn]
            found[device] = list(map(host_copy, arrays)) if number else []
            if len(found) < math.prod(shape):
                return
            del self._open[turn]
        if number:
            each = zip(self.avals, *(found[device] for device in np.ndindex(*shape)))
            self.keep(self._step(number, axes, [self._joined(shape, *parts) for parts in each]))

    def _joined(self, shape: list[int], aval: Any, *parts: Array) -> Array:
        if not shape:
            return parts[0]
        stack = np.stack if isinstance(parts[0], np.ndarray) else jax.numpy.stack
        return self.function.joined(stack(parts).reshape(*shape, *parts[0].shape), aval)

    def _step(self, number: int, axes: tuple[Axis, ...], arrays: list[Array]) -> Step:
        function = self.function
        sent, count = len(function.parameters) + len(function.varying), len(function.output_avals)
        inputs, rest = [*arrays[:sent], *function.tape.captured.values()], arrays[sent:]
        return Step(
            number, function, axes, inputs, rest[:count], rest[count : 2 * count], rest[2 * count :]
        )


def _sort_inputs(taken: _Taken, leaves: list[Tensor]) -> None:
    """Tracers are sent with each step, and arrays are copied once."""
    function, tape = taken.function, taken.function.tape
    given = dict(zip(tape.inputs, leaves))
    moving = {slot: x for slot, x in given.items() if is_inexact(slot.aval)}
    tags = {x._trace.tag for x in moving.values()}
    tracers = (x for x in tape.captured.values() if isinstance(x, ad.LinearizeTracer))
    if any(x._trace.tag in tags for x in tracers):
        taken.gap = "some of its operations could not be recorded"
    if not all(isinstance(x.aval, core.ShapedArray) for x in (*moving, *tape.captured)):
        taken.gap = "it is given a reference, whose earlier value is lost"
    if taken.gap:
        return
    others = {
        slot: x for slot, x in (given | tape.captured).items() if slot.aval and slot not in moving
    }
    varying = {slot: x for slot, x in others.items() if isinstance(x, core.Tracer)}
    tape.captured = {slot: host_copy(x) for slot, x in others.items() if slot not in varying}
    function.parameters, taken.parameters = list(moving), [x.primal for x in moving.values()]
    function.varying, taken.varying = list(varying), list(varying.values())


def _linear_part(arguments: Sequence[Any]) -> Any:
    """The jaxpr that `linearize` gave. In 0.8 a pullback is a partial application to it."""
    with suppress(AttributeError, IndexError):
        return arguments[0].jaxpr if hasattr(arguments[0], "jaxpr") else arguments[3].func.args[1]
    return _linear_part  # which is no key


def _loops_over_steps(jaxpr: Any) -> bool:
    loops = (x for x in equations(jaxpr) if x.primitive.name in ("scan", "while"))
    bodies = (x.params.get("jaxpr") or x.params["body_jaxpr"] for x in loops)
    return any(x.primitive.name == "send_whole" for body in bodies for x in equations(body))


def _name(path: Sequence[Any], arguments: int) -> str:
    name = jax.tree_util.keystr(tuple(path[1:]), simple=True, separator=".")
    if arguments == 1 and name[:1].isidentifier():
        return str(name)
    return ".".join(
        filter(None, [f"parameter {path[0].idx}" if arguments > 1 else "parameter", name])
    )


def _callers_line() -> str:
    """The innermost in the script's own files, or else in any that is not JAX's."""
    frames = [x for x in callers() if not x.f_code.co_filename.startswith(jax.__path__[0])]
    own = (x for x in frames if "site-packages" not in x.f_code.co_filename)
    frame = next(own, next(iter(frames), None))
    return place(frame.f_code.co_filename, frame.f_lineno) if frame else ""
