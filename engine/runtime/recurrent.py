"""The `recurrent` operator, which holds a step net and runs it along the first axis."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ...kernels import (
    Array,
    ArrayModule,
    Sample,
    Sequences,
    Slot,
    Spec,
    operator,
    require,
    sequences,
)
from ...kernels.concurrency import cached_property
from ...kernels.declaration import GRAD
from ...kernels.errors import InputError, located, unknown
from ...kernels.ops.indexing import per_row
from ...kernels.registry import standard_name
from ...kernels.spec import shared_offsets
from ..graph.assignment import single_assignment
from ..graph.backward import backward_among
from ..graph.descriptions import create_net
from ..graph.infer import infer
from ..graph.names import Names
from ..graph.net import NetOp
from ..graph.op import Op
from ..graph.subnets import Subnet
from .call import Context
from .executor import Program

Wanted = tuple[list[bool], list[bool], list[bool]]


class StepNet(Subnet):
    """One step, in a namespace of its own."""

    inputs: list[str]
    """What the step calls its slice of each X."""
    outputs: list[str]
    """The variables that are stacked into each Out."""
    memories: list[tuple[str, str]] = []  # noqa: RUF012  (msgspec copies it)
    """For each InitialMemory: the name of its previous value, and of its next."""
    parameters: list[str] = []  # noqa: RUF012
    """What the step calls each Parameter."""

    @property
    def previous(self) -> list[str]:
        return [name for name, _ in self.memories]

    @property
    def arguments(self) -> list[str]:
        return [*self.inputs, *self.previous, *self.parameters]

    @cached_property
    def stacked(self) -> list[str]:
        return self._fresh("OUT", len(self.outputs))

    @cached_property
    def updated(self) -> list[str]:
        return self._fresh("NEXT", len(self.memories))

    def _fresh(self, purpose: str, count: int) -> list[str]:
        names = Names([*self.arguments, *self.body.inputs, *self.body.outputs])
        return [names.fresh(f"@{purpose}@{index}@") for index in range(count)]

    @cached_property
    def net(self) -> NetOp:
        """The ops, then a copy of each result.

        A result may be read within the step, or be both an output and a memory. As a copy that
        nothing reads, it is somewhere that backward can start from.
        """
        require(len(set(self.arguments)) == len(self.arguments), "two arguments have the same name")
        body = self.body
        results, known = [*self.outputs, *(new for _, new in self.memories)], self.arguments
        defined = dict.fromkeys([*known, *body.outputs])
        for name in results:
            if name not in defined:
                raise InputError(unknown("variable", name, defined))
        ends, copy = zip(results, self.stacked + self.updated), standard_name("scale")
        copies = create_net([{"type": copy, "inputs": [v], "outputs": [end]} for v, end in ends])
        return single_assignment(NetOp([body, copies]).seal(), known)

    def specs(self, xs: Sequence[Any], others: Sequence[Any]) -> dict[str, Spec]:
        """Of the step's arguments, given the operator's as arrays or specs."""
        sliced = [Spec(x.shape[1:], x.dtype) for x in xs]
        return dict(zip(self.arguments, sliced + [Spec(v.shape, v.dtype) for v in others]))


class _Loop:
    """One call of the operator."""

    def __init__(
        self,
        step: StepNet,
        xs: list[Array],
        initial: list[Array],
        parameters: list[Array],
        seed: int,
        context: Context,
        lengths: Array | None = None,
    ) -> None:
        self.step, self.xs, self.initial, self.parameters = step, xs, initial, parameters
        self.specs = step.specs(xs, initial + parameters)
        self.seed, self.context, self.lengths = seed, context, lengths

    def forward(self, times: range, outs: list[Array]) -> list[list[Array]]:
        """Fill `outs`, and give the memories that each step began with."""
        step = self.step
        program = self._program(None, lambda: (step.net, self.specs, step.stacked + step.updated))
        memories, history = self.initial, []
        for time in times:
            history.append(memories)
            results = self._run(program, time, memories, {})
            for out, name in zip(outs, step.stacked):
                out[time] = results[name]
            memories = [
                self._moved(time, old, results[v]) for old, v in zip(memories, step.updated)
            ]
        return history

    def _moved(self, time: int, old: Array, new: Array) -> Array:
        """A sequence that has ended keeps its memory, which might otherwise grow without bound."""
        if self.lengths is None:
            return new.copy()
        return self.context.device.xp.where(per_row(time + 1 < self.lengths, new), new, old)

    def backward(self, times: range, douts: list[Array], wanted: Wanted) -> tuple[list[Array], ...]:
        """Each step runs again, followed by its generated backward, from the last to the first."""
        step, xp = self.step, self.context.device.xp
        asked = [*wanted[0], *[True] * len(step.memories), *wanted[2]]
        frozen = frozenset(name for name, is_asked in zip(step.arguments, asked) if not is_asked)
        program = self._program(frozen, lambda: self._with_backward(frozen))
        dxs, dmemories, dparameters = (
            [xp.zeros_like(v) for v in group] for group in (self.xs, self.initial, self.parameters)
        )
        for time, memories in reversed(list(zip(times, self.forward(times, [])))):
            seeds = zip(step.stacked + step.updated, [dout[time] for dout in douts] + dmemories)
            results = self._run(program, time, memories, {v + GRAD: seed for v, seed in seeds})
            dmemories = [xp.zeros_like(memory) for memory in self.initial]
            totals = [*(dx[time, ...] for dx in dxs), *dmemories, *dparameters]
            for name, total in zip(step.arguments, totals):
                if name + GRAD in results:
                    total += results[name + GRAD]
        return dxs, dmemories, dparameters

    def _with_backward(self, frozen: frozenset[str]) -> tuple[NetOp, dict[str, Spec], list[str]]:
        step, net = self.step, self.step.net
        ends = step.stacked + step.updated
        unread = set(net.outputs).difference(net.temporaries, ends)
        reverse = NetOp([backward_among(net, step.arguments, frozen | unread, None)]).seal()
        whole, written = NetOp([net, reverse]).seal(), set(reverse.outputs)
        specs = infer(net.leaves(), self.specs)
        gradients = [name + GRAD for name in step.arguments if name + GRAD in written]
        return whole, self.specs | {end + GRAD: specs[end] for end in ends}, gradients

    def _program(
        self, purpose: object, parts: Callable[[], tuple[Op | NetOp, dict[str, Spec], list[str]]]
    ) -> Program:
        programs = self.context.programs
        if purpose not in programs:
            net, specs, keep = parts()
            programs[purpose] = Program(net.leaves(), specs, keep, self.context)
        program: Program = programs[purpose]
        return program

    def _run(
        self, program: Program, time: int, memories: list[Array], seeds: Mapping[str, Array]
    ) -> dict[str, Array]:
        values = [*(x[time, ...] for x in self.xs), *memories, *self.parameters]
        self.context.seed, self.context.step = self.seed, time
        program.feed({**dict(zip(self.step.arguments, values)), **seeds})
        return program.run()


class _Padding:
    """Sequences side by side, as [time, sequence]. One that has ended repeats its last row."""

    def __init__(self, sequences: Sequences, reverse: bool, xp: ArrayModule) -> None:
        self.lengths, owner = sequences.lengths, sequences.owner
        starts, lasts = sequences.offsets[:-1], sequences.offsets[1:] - 1
        times = xp.minimum(xp.arange(sequences.longest)[:, None], self.lengths - 1)
        self.rows = xp.clip(lasts - times if reverse else starts + times, 0, max(len(owner) - 1, 0))
        every = xp.arange(len(owner))
        self.places = lasts[owner] - every if reverse else every - starts[owner], owner
        self.xp = xp

    def blank(self, like: Array) -> Array:
        return self.xp.zeros((*self.rows.shape, *like.shape[1:]), like.dtype)

    def with_zeros(self, x: Array) -> Array:
        padded = self.blank(x)
        padded[self.places] = x
        return padded


def _is_batch(xs: Sequence[Any], initial: Sequence[Any], offsets: Any) -> bool:
    """Whether X's rows are sequences, each with a row of the memories. Else they are one."""
    if offsets is None or not initial:
        return False
    return all(memory.shape[:1] == (len(offsets) - 1,) for memory in initial)


def _times(xs: list[Array], reverse: bool) -> range:
    return range(len(xs[0]))[:: -1 if reverse else 1]


_RNN = {
    "inputs": ["x"],
    "memories": [["before", "h"]],
    "parameters": ["w", "u"],
    "outputs": ["h"],
    "ops": [
        {
            "type": "fc",
            "inputs": {"X": ["x", "before"], "W": ["w", "u"]},
            "outputs": ["h"],
            "attrs": {"activation": "tanh"},
        }
    ],
}
_LSTM = {
    "inputs": ["x"],
    "memories": [["c0", "c"], ["h0", "h"]],
    "parameters": ["u"],
    "outputs": ["h", "c"],
    "ops": [
        {"type": "mul", "inputs": ["h0", "u"], "outputs": ["gates"]},
        {"type": "add_two", "inputs": ["gates", "x"], "outputs": ["gates"]},
        {"type": "lstm_unit", "inputs": ["gates", "c0"], "outputs": ["c", "h"]},
    ],
}


@operator(
    [
        Slot("X", variadic=True),
        Slot("InitialMemory", variadic=True, optional=True),
        Slot("Parameter", variadic=True, optional=True),
    ],
    [Slot("Out", variadic=True)],
    samples=[
        Sample([(4, 2, 5)], [(2, 3)], [(5, 3), (3, 3)], step_net=_RNN),
        Sample([(3, 1, 8)], [(1, 2), (1, 2)], [(2, 8)], step_net=_LSTM, reverse=True),
        Sample(
            [sequences([4, 0, 1, 3], 5)], [(4, 3)], [(5, 3), (3, 3)], step_net=_RNN, reverse=True
        ),
    ],
)
def recurrent(
    xs: list[Array],
    initial: list[Array],
    parameters: list[Array],
    *,
    step_net: StepNet,
    reverse: bool = False,
    seed: int,
    subnet_context: Context,
    sequences: Sequences | None = None,
    out: list[Array],
) -> None:
    """Out[t] = the outputs of `step_net` on X[t], the memories of the step before, and Parameter.

    The first axis of each X and Out is time. With `reverse`, the steps run from last to first.
    If X has offsets, and each InitialMemory a row for each sequence, a step takes one row of each
    sequence, and Out has X's offsets.
    """
    if not (sequences and _is_batch(xs, initial, sequences.offsets)):
        loop = _Loop(step_net, xs, initial, parameters, seed, subnet_context)
        loop.forward(_times(xs, reverse), out)
        return
    padding = _Padding(sequences, reverse, subnet_context.device.xp)
    xs, padded = [x[padding.rows] for x in xs], list(map(padding.blank, out))
    loop = _Loop(step_net, xs, initial, parameters, seed, subnet_context, padding.lengths)
    loop.forward(_times(xs, False), padded)
    for target, steps in zip(out, padded):
        target[...] = steps[padding.places]


@recurrent.shape
def recurrent_shape(
    xs: list[Spec], initial: list[Spec], parameters: list[Spec], *, step_net: StepNet
) -> list[Spec]:
    require(
        all(x.ndim and x.shape[0] == xs[0].shape[0] for x in xs),
        "every X needs the same first axis",
    )
    offsets = next(filter(None, (spec.offsets for spec in (*xs, *initial, *parameters))), None)
    rows = xs[0].shape[0]
    if is_batch := _is_batch(xs, initial, offsets):
        require(offsets == shared_offsets(*xs), "only X may have offsets")
        xs = [x.with_shape(1, initial[0].shape[0], *x.shape[1:]) for x in xs]
    sides = {"inputs": xs, "memories": initial, "parameters": parameters}
    as_one = f" (as one sequence: InitialMemory has no row for each of {len(offsets or ()) - 1})"
    with located("step_net" + as_one * bool(offsets and initial and not is_batch)):
        for key, given in sides.items():
            count = len(getattr(step_net, key))
            require(count == len(given), f"names {count} {key}, but the op has {len(given)}")
        specs = infer(step_net.net.leaves(), step_net.specs(xs, initial + parameters))
        for (old, new), end in zip(step_net.memories, step_net.updated):
            problem = f"memory {new!r} has shape {specs[end]}, but {old!r} has {specs[old]}"
            require(specs[end] == specs[old], problem)
    outs = [specs[end] for end in step_net.stacked]
    if not is_batch:
        return [y.with_shape(rows, *y.shape) for y in outs]
    require(
        all(y.shape[:1] == initial[0].shape[:1] for y in outs),
        "each output needs a row for each sequence",
    )
    return [Spec((rows, *y.shape[1:]), y.dtype, offsets) for y in outs]


@recurrent.backward
def recurrent_grad(
    xs: list[Array],
    initial: list[Array],
    parameters: list[Array],
    douts: list[Array],
    *,
    step_net: StepNet,
    reverse: bool,
    seed: int,
    subnet_context: Context,
    sequences: Sequences | None = None,
    wanted: Wanted,
) -> tuple[list[Array], ...]:
    if not (sequences and _is_batch(xs, initial, sequences.offsets)):
        loop = _Loop(step_net, xs, initial, parameters, seed, subnet_context)
        return loop.backward(_times(xs, reverse), douts, wanted)
    padding = _Padding(sequences, reverse, subnet_context.device.xp)
    xs = [x[padding.rows] for x in xs]
    loop = _Loop(step_net, xs, initial, parameters, seed, subnet_context, padding.lengths)
    dxs, *others = loop.backward(_times(xs, False), list(map(padding.with_zeros, douts)), wanted)
    return [dx[padding.places] for dx in dxs], *others
