"""What is kept of a step: a tape, the nodes of its backward, its losses and its parameters."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from ...definitions import Definition
from ...frameworks.plain import Tensor
from ...replay.tape import Line, StopGradient, Tap, TapeEntry, View

NOWHERE: Line = "", 0
SOLVERS_QUESTIONS = 8
"""Fewer may be assertions, or a choice between kernels."""


@dataclass(frozen=True)
class NodeGradient:
    """A gradient that entered or left a node."""

    slot: int
    tap: Tap
    backward: int
    """The number of its pass."""


@dataclass(eq=False)
class Node:
    """Of the backward graph. Only calls of functions, and opaque ops, know their inputs."""

    name: str
    line: Line = NOWHERE
    module: str = ""
    definition: Definition | None = None
    """None for PyTorch's own."""
    is_call: bool = False
    is_taped: bool = True
    """False for a call that autograd passes over, as none of its inputs needs a gradient."""
    parent: "Node | None" = None
    """The call that it ran inside."""
    inputs: dict[int, Tap] = field(default_factory=dict)
    wanted: list[int] = field(default_factory=list)
    """Those whose gradients autograd asks for."""
    exits: dict[int, Tap] = field(default_factory=dict)
    """The inputs again, as the call ended."""
    outputs: dict[int, Tap] = field(default_factory=dict)
    dys: list[NodeGradient] = field(default_factory=list)
    dxs: list[NodeGradient] = field(default_factory=list)
    fingerprint: float = 0.0
    """Of its outputs, by which a checkpoint's second run of it is found."""
    hooks: list[Definition] = field(default_factory=list)
    opaque: str = ""
    """Why it cannot be differentiated, if it cannot."""
    recomputes: bool = False
    """Whether its backward runs a `backward()` of its own."""
    branches: int = 0
    """How often Python has asked about its values."""

    @property
    def is_solver(self) -> bool:
        """Whether it seems to iterate until it meets a tolerance."""
        return self.branches >= SOLVERS_QUESTIONS

    @property
    def lineage(self) -> Iterator["Node"]:
        node: Node | None = self
        while node:
            yield node
            node = node.parent


@dataclass(frozen=True)
class EntryContext:
    """Where an entry ran."""

    line: Line = NOWHERE
    module: str = ""
    node: Node | None = None
    """The innermost call whose forward was running, or else the node whose backward was."""
    is_backward: bool = False
    rank: int = 0


@dataclass(frozen=True, eq=False)
class Send:
    channel: str
    view: View


@dataclass(frozen=True, eq=False)
class Receive:
    channels: list[str]
    target: View
    reduction: str


@dataclass(frozen=True)
class Twin:
    """An output or a gradient of compiled code, beside that of its uncompiled self."""

    node: Node
    backward: int
    """The number of its pass, or 0 for an output."""
    formula: Tap
    compiled: Tensor
    uncompiled: Tensor
    has_kinks: bool
    slack: float = 0.0
    """What may be left of a gradient that cancels, given the others of its graph."""


@dataclass(frozen=True)
class Escape:
    """A number that left a tensor which needs a gradient, as by `item()`."""

    tap: Tap
    value: float


@dataclass
class StepTape:
    entries: list[TapeEntry | Send | Receive] = field(default_factory=list)
    scopes: list[EntryContext] = field(default_factory=list)
    """One for each entry."""
    nodes: list[Node] = field(default_factory=list)
    twins: list[Twin] = field(default_factory=list)
    escapes: list[Escape] = field(default_factory=list)
    recomputed_stops: list[StopGradient] = field(default_factory=list)
    """The inner ones that a backward has run again, and so made real."""
    false_stops: list[StopGradient] = field(default_factory=list)
    """What looked like `no_grad`, and was the forward of a function in C++."""


@dataclass(frozen=True, eq=False)
class BackwardPass:
    """One pass, which differentiates the sum of each output times its dy."""

    number: int
    outputs: list[Tap]
    dys: list[Tap]
    line: Line


@dataclass(eq=False)
class Parameter:
    name: str
    shape: tuple[int, ...]
    origins: list[Tap]
    """Where each value that it has had in this step entered the tape."""
    retired: list[Tap] = field(default_factory=list)
    """The same for those that an optimizer has since replaced."""
    values: Tensor | None = None
    """Kept where ranks or runs are to be compared."""
    gradient: Tap | None = None
    shipped: Tensor | None = None
    before: Tensor | None = None
    """What its gradient held as the step began, unless that was zero."""
    factor: float = 1.0
    """By which the script scaled the gradient before the optimizer got it."""
    is_edited: bool = False
    """Whether it changed the gradient in any other way."""
    edited: Tensor | None = None
    """What the optimizer then got, where runs are to be compared."""
    is_held: bool = False
    """By an optimizer."""
    is_stale: bool = False
    """Whether `before` is what the optimizer's last step used."""
    is_partial: bool = False
    """Whether the gradient is yet to be summed over its replicas, as a DTensor's may be."""
    shard_axis: int | None = None
    """Where its layout says that it is a shard."""
    is_replicated: bool = False
    """Whether it says that other ranks hold the same."""
    members: list[tuple[str, tuple[int, ...]]] = field(default_factory=list)
    """The name and shape of each parameter in it, if FSDP has made one of many."""
    rank: int = 0
    hooks: list[Definition] = field(default_factory=list)


@dataclass(frozen=True)
class ModuleActivation:
    """What a module returned or, if `is_input`, what an outermost one was given."""

    module: str
    tap: Tap
    shipped: Tensor
    is_input: bool = False


@dataclass
class Step:
    number: int
    record: StepTape
    backwards: list[BackwardPass]
    parameters: list[Parameter]
    notes: list[str] = field(default_factory=list)
    problem: str = ""
    """Why it cannot be judged, if it cannot."""
    is_transformed: bool = False
    """Whether `torch.func` took the gradient."""
    is_in_part: bool = False
    rank: int = 0
    ranks: int = 1
    activations: list[ModuleActivation] = field(default_factory=list)
    draws: list[str] = field(default_factory=list)
    """A digest of each random draw so far. These two are kept only for comparing runs."""
