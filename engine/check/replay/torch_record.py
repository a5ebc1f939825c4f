"""Recording what PyTorch does, and noticing whatever is done behind its back."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from ..frameworks.plain import Tensor
from ..precision import BFLOAT16
from . import kernels
from .base import Opaque, ReplayResult, Trace, Unreplayable, place, users_line
from .shadows import Shadows, flat_of
from .tape import AtenOp, Buffer, Given, KernelLaunch, Line, Tape, TapeEntry, View, copying

aten = torch.ops.aten
MOST_ELEMENTS = 2**28
"""A replay holds each in float64, and as many again for the derivative."""
BLANKS = {
    *(aten.empty, aten.empty_like, aten.empty_strided, aten.empty_permuted),
    *(aten.new_empty, aten.new_empty_strided),
}
STEPS = {
    *(aten.round, aten.floor, aten.ceil, aten.trunc, aten.sign, aten.sgn),
    *(aten.round_, aten.floor_, aten.ceil_, aten.trunc_, aten.sign_, aten.sgn_),
}
CHOOSERS = {
    *(aten.amax, aten.amin, aten.max, aten.min, aten.maximum, aten.minimum, aten.median),
    *(aten.relu, aten.relu_, aten.clamp, aten.clamp_min, aten.clamp_max, aten.hardtanh, aten.abs),
}
"""So are those that return indices beside their values."""


class TapeWriter:
    """Turns ops that have run into entries."""

    def __init__(self) -> None:
        self.shadows = Shadows()
        self.entries: list[Any] = []
        self.has_tf32 = False
        self._bits: dict[Buffer, tuple[View, Tensor]] = {}
        """For integers that come from a float's bits: a copy of that float, and its values."""

    def line(self) -> Line:
        return users_line(torch.__path__[0])

    def add(self, entry: TapeEntry) -> None:
        self.entries.append(entry)

    def choices(self, read: Sequence[View]) -> dict[View, Tensor]:
        return {view: self.shadows.values(view) for view in read}

    def enter(self, op: Any, arguments: Any, given: Any, result: Any) -> None:
        """`given` is `arguments` with views for tensors, as they were before the op ran."""
        (args, kwargs), returned, shadows = arguments, tree_leaves(result), self.shadows
        mutated = mutated_by(op, args, kwargs)
        if result is None and any(x.is_out for x in op._schema.arguments):
            returned = mutated
        if op is aten.view.dtype and result.dtype != args[0].dtype:
            self._reinterpret(args[0], given[0][0], result)
            return
        read = [view for view in tree_leaves(given) if isinstance(view, View)]
        buffers = {view.buffer for view in read}
        tensors = [y for y in returned if isinstance(y, torch.Tensor)]
        is_view = tensors and all(shadows.find(y) in buffers for y in tensors) and not mutated
        if is_view:
            return
        has_indices = any(not y.is_floating_point() for y in tensors[1:])
        choices = self.choices(read if has_indices or op.overloadpacket in CHOOSERS else [])
        # Batch norm changes its statistics without saying so.
        statistics = args[3:5] if "batch_norm" in op.name() else ()
        written = (x for x in (*tensors, *mutated, *statistics) if isinstance(x, torch.Tensor))
        views = {id(x): shadows.wrote(x) for x in {id(x): x for x in written}.values()}
        results = [views.get(id(y)) for y in returned]
        if op.overloadpacket in BLANKS:
            return
        if is_random(op, args, kwargs):
            self._enter_draw(op, given[0], returned, results)
            return
        if source := next((self._bits[x] for x in buffers if x in self._bits), None):
            self._bits |= {view.buffer: source for view in results if view}
        decisions, changed = [_decision(op, y) for y in returned], [views[id(x)] for x in mutated]
        self.add(AtenOp(op, given[0], given[1], results, changed, decisions, self.line(), choices))

    def enter_launch(self, launch: Any, given: Any) -> None:
        """A store may leave a value as it was, as zeros that are added to zeros do."""
        shadows, views = self.shadows, given.found(View)
        tensors = launch.found(torch.Tensor)
        wholes = [View.whole(shadows.view(tensor).buffer) for tensor in tensors]
        changes = [x for x, tensor in zip(wholes, tensors) if not shadows.holds(tensor, x)]
        for view, tensor in zip(wholes, tensors):
            if view in changes:
                shadows.update(view, flat_of(tensor))
        given_ones = (x for x in wholes if x.buffer.initial is not None and x not in changes)
        untouched = {
            x.buffer for x in given_ones if shadows.known[x.buffer].view(torch.uint8).any()
        }
        aliases = {view.buffer for view in views} - {view.buffer for view in wholes}
        writes = [view for view in views if view.buffer not in untouched | aliases]
        self.add(KernelLaunch(given, views, writes, changes))

    def _enter_draw(self, op: Any, args: Any, returned: list[Any], results: list[Any]) -> None:
        if op.overloadpacket is aten.native_dropout:
            x, share, is_training = args
            scale = 1.0 if is_training is False else 1 / (1 - share) if share < 1 else 0.0
            self.add(Given(results[1], returned[1].to("cpu", copy=True)))
            masking, given = aten.native_dropout_backward.default, (x, results[1], scale)
            self.add(AtenOp(masking, given, {}, results[:1], [], [None], self.line()))
            return
        name = op.overloadpacket.__name__
        is_blind = name.endswith(("_", "_like")) or not any(isinstance(x, View) for x in args)
        if len(returned) > 1 or not (
            is_blind or op.overloadpacket in (aten.bernoulli, aten.multinomial, aten.poisson)
        ):
            raise Unreplayable(f"{name} draws its random numbers inside")
        self.add(Given(results[0], self.shadows.values(results[0])))

    def _reinterpret(self, tensor: Tensor, view: View, result: Tensor) -> None:
        """Code that clears a float's last bits, as TF32 does, is rounding like any other."""
        target = self.shadows.wrote(result)
        values = result.detach().to("cpu", copy=True)
        source = self._bits.get(view.buffer)
        if tensor.is_floating_point():
            self.add(
                copying(view, copy := self.shadows.wrote(tensor.detach().clone()), self.line())
            )
            self._bits[target.buffer] = copy, tensor.detach().cpu().double()
        if not (result.is_floating_point() and (source or tensor.is_floating_point())):
            self._bits |= {target.buffer: source} if source else {}
            self.add(Given(target, values))
        elif source and _is_rounding_of(values, source[1]):
            self.has_tf32 = True
            self.add(copying(source[0], target, self.line()))
        else:
            raise Unreplayable("it works on the bits of a float")


def record(
    trace: Trace, tensors: list[Tensor], wrt: Sequence[int], dys: list[Tensor]
) -> tuple[Tape, ReplayResult]:
    recording, tape, outputs = _RecordingMode(), Tape(), list[Any]()
    writer = recording.writer
    writer.entries, tape.inputs = tape.forward, [recording.read(tensors[k]) for k in wrt]
    tape.dys = list(map(recording.read, dys))

    def after_forward(found: list[Tensor]) -> None:
        with _disable_current_modes():
            tape.outputs = list(map(recording.read, found))
            outputs.extend(map(_as_array, found))
        writer.entries = tape.backward

    outer, kernels.state.on_launch = kernels.state.on_launch, recording.launch
    try:
        with recording:
            gradients = trace(tensors, dys, after_forward)
    finally:
        kernels.state.on_launch = outer
    if recording.problem:
        raise recording.problem
    tape.gradients = [None if dx is None else recording.read(dx) for dx in gradients]
    tape.buffers, tape.has_tf32 = list(writer.shadows.known), writer.has_tf32
    for buffer in tape.constants:
        buffer.final = writer.shadows.known[buffer]
    return tape, ReplayResult(outputs, [None if dx is None else _as_array(dx) for dx in gradients])


class _RecordingMode(TorchDispatchMode):  # type: ignore[misc]
    """Of one function, all of which must be seen."""

    def __init__(self) -> None:
        super().__init__()
        self.writer = TapeWriter()
        self.problem: Unreplayable | None = None
        """Kept for the end, since the user's code might catch it."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Nothing compiles during a record, and guarding against that imports Dynamo, slowly."""
        return False

    def __torch_dispatch__(self, op: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if is_collective(op, args):
            self._fail(Opaque("it communicates with other processes"))
        if self.problem or torch.Tag.inplace_view in op.tags:  # that changes where a tensor looks
            return op(*args, **kwargs)
        if op.namespace not in ("aten", "prims"):
            return looked_into(self, op, args, kwargs)
        given = self._tried(tree_map_only, torch.Tensor, self.read, (args, kwargs))
        result = op(*args, **kwargs)
        self._tried(self.writer.enter, op, (args, kwargs), given, result)
        if any(isinstance(y, torch.Tensor) and y.is_complex() for y in tree_leaves(result)):
            self._fail(Unreplayable("it uses a tensor that is not dense and real"))
        return result

    def launch(self, launch: Any, carry_out: Callable[[], Any]) -> Any:
        with _disable_current_modes():
            given = self._tried(launch.mapped, torch.Tensor, lambda _, tensor: self.read(tensor))
            result = carry_out()
            self._tried(self.writer.enter_launch, launch, given)
        return result

    def read(self, tensor: Tensor) -> View:
        shadows = self.writer.shadows
        view = shadows.view(tensor, is_new=False)
        if view.is_complex:
            raise Unreplayable("it uses a tensor that is not dense and real")
        if shadows.elements > MOST_ELEMENTS:
            raise Opaque(f"its tensors hold more than {MOST_ELEMENTS:,} elements in all")
        if not shadows.holds(tensor, view):
            raise Opaque("something other than PyTorch or Triton writes a tensor")
        return view

    def _tried(self, action: Callable[..., Any], *args: Any) -> Any:
        try:
            return None if self.problem else action(*args)
        except Unreplayable as problem:
            self._fail(problem)
        return None

    def _fail(self, problem: Unreplayable) -> None:
        line = self.writer.line()
        near = f" near {place(*line)}" if line[0] else ""
        self.problem = self.problem or type(problem)(f"{problem}{near}")


def looked_into(mode: Any, op: Any, args: Any, kwargs: Any) -> Any:
    """A custom op's own ops are recorded, like any other function's."""
    if not (tensors := [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]):
        return op(*args, **kwargs)
    device = next((x.device.type for x in tensors if not x.is_cpu), "cpu")
    key = torch._C._dispatch_key_parse(torch._C._dispatch_key_for_device(device))
    torch._C._push_on_torch_dispatch_stack(mode)
    try:
        return op.redispatch(torch._C.DispatchKeySet(key), *args, **kwargs)
    finally:
        torch._C._pop_torch_dispatch_stack(None)


def is_collective(op: Any, args: Any) -> bool:
    is_custom = op.namespace not in ("aten", "prims", "profiler")
    return "c10d" in op.namespace or (
        is_custom and any(isinstance(x, torch.ScriptObject) for x in args)
    )


def named(op: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    return {**dict(zip((x.name for x in op._schema.arguments), args)), **kwargs}


def mutated_by(op: Any, args: Any, kwargs: Any) -> list[Tensor]:
    if not (names := _written_names(op)):
        return []
    given = named(op, args, kwargs)
    return [x for name in names for x in tree_leaves(given.get(name)) if x is not None]


def is_random(op: Any, args: Any, kwargs: Any) -> bool:
    """Attention is tagged as random, and by default is not."""
    if torch.Tag.nondeterministic_seeded not in op.tags:
        return False
    default = next((x.default_value for x in op._schema.arguments if x.name == "dropout_p"), None)
    return bool(named(op, args, kwargs).get("dropout_p", default) != 0)


@cache
def _written_names(op: Any) -> list[str]:
    return [x.name for x in op._schema.arguments if x.alias_info and x.alias_info.is_write]


def _decision(op: Any, result: Any) -> Any:
    if not isinstance(result, torch.Tensor):
        return None if isinstance(result, float) else result
    is_smooth = result.is_floating_point() or result.is_complex()
    return None if is_smooth and op.overloadpacket not in STEPS else result.detach().cpu().clone()


def _is_rounding_of(values: Tensor, exact: Tensor) -> bool:
    tolerances = {"rtol": BFLOAT16.eps, "atol": BFLOAT16.tiny, "equal_nan": True}
    return bool(values.shape == exact.shape and values.double().allclose(exact, **tolerances))


def _as_array(tensor: Tensor) -> Any:
    return tensor.detach().to("cpu", torch.float64, copy=True).numpy()
