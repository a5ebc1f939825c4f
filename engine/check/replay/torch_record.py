"""Recording what PyTorch does, and noticing whatever is done behind its back."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from ..frameworks.plain import Tensor
from ..precision import BFLOAT16
from . import kernels
from .base import Opaque, Run, Trace, Unreplayable, place, users_line
from .tape import Buffer, Entry, Given, Kernel, Op, Tape, View

aten = torch.ops.aten
MOST_ELEMENTS = 2**28
"""A replay holds each in float64, and as many again for the derivative."""
_BLANKS = {
    *(aten.empty, aten.empty_like, aten.empty_strided, aten.empty_permuted),
    *(aten.new_empty, aten.new_empty_strided),
}
_STEPS = {aten.round, aten.floor, aten.ceil, aten.trunc, aten.sign, aten.sgn}
_CHOOSERS = {
    *(aten.amax, aten.amin, aten.max, aten.min, aten.maximum, aten.minimum, aten.median),
    *(aten.relu, aten.relu_, aten.clamp, aten.clamp_min, aten.clamp_max, aten.hardtanh, aten.abs),
}
"""So are those that return indices beside their values."""


def record(
    trace: Trace, tensors: list[Tensor], wrt: Sequence[int], dys: list[Tensor]
) -> tuple[Tape, Run]:
    recording, outputs = _Recording(), list[Any]()
    tape = recording.tape
    tape.inputs, tape.dys = (
        [recording.read(tensors[k]) for k in wrt],
        list(map(recording.read, dys)),
    )

    def after_forward(found: list[Tensor]) -> None:
        with _disable_current_modes():
            tape.outputs = list(map(recording.read, found))
            outputs.extend(map(_as_array, found))
        recording.entries = tape.backward

    outer, kernels.state.on_launch = kernels.state.on_launch, recording.launch
    try:
        with recording:
            gradients = trace(tensors, dys, after_forward)
    finally:
        kernels.state.on_launch = outer
    if recording.problem:
        raise recording.problem
    tape.gradients = [None if dx is None else recording.read(dx) for dx in gradients]
    recording.finish()
    return tape, Run(outputs, [None if dx is None else _as_array(dx) for dx in gradients])


class _Recording(TorchDispatchMode):  # type: ignore[misc]
    """Each storage has a copy on the host of what the record says that it holds."""

    def __init__(self) -> None:
        super().__init__()
        self.tape = Tape()
        self.entries: list[Entry] = self.tape.forward
        self.problem: Unreplayable | None = None
        """Kept for the end, since the user's code might catch it."""
        self._buffers: dict[tuple[StorageWeakRef, Any], Buffer] = {}
        self._known: dict[Buffer, Tensor] = {}
        self._bits: dict[Buffer, tuple[View, Tensor]] = {}
        """For integers that come from a float's bits: a copy of that float, and its values."""
        self._size = 0

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Nothing compiles during a record, and guarding against that imports Dynamo, slowly."""
        return False

    def __torch_dispatch__(self, op: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.problem:
            return op(*args, **kwargs)
        if op.namespace not in ("aten", "prims"):
            return self._looked_into(op, args, kwargs)
        if torch.Tag.inplace_view in op.tags:  # it only changes where a tensor looks
            return op(*args, **kwargs)
        try:
            given = tree_map_only(torch.Tensor, self.read, (args, kwargs))
        except Unreplayable as problem:
            self.problem = problem
            return op(*args, **kwargs)
        result = op(*args, **kwargs)
        try:
            self._enter(op, (args, kwargs), given, result)
        except Unreplayable as problem:
            self.problem = problem
        return result

    def launch(self, launch: Any, carry_out: Callable[[], Any]) -> Any:
        with _disable_current_modes():
            try:
                entry = launch.mapped(torch.Tensor, lambda _, tensor: self.read(tensor))
            except Unreplayable as problem:
                self.problem = self.problem or problem
            result = carry_out()
            if not self.problem:
                self.entries.append(Kernel(entry, entry.found(View)))
                for tensor in launch.found(torch.Tensor):  # it may have written anywhere
                    self._known[self._view(tensor).buffer] = _flat(tensor).to("cpu", copy=True)
        return result

    def read(self, tensor: Tensor) -> View:
        view = self._view(tensor, is_new=False)
        if not torch.equal(_bits(view.of(self._known[view.buffer])), _bits(tensor.detach().cpu())):
            raise Opaque(f"something other than PyTorch or Triton writes a tensor{self._near()}")
        return view

    def finish(self) -> None:
        for buffer in self.tape.constants:
            buffer.final = self._known[buffer]

    def _looked_into(self, op: Any, args: Any, kwargs: Any) -> Any:
        """A custom op's own ops are recorded, like any other function's."""
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        is_collective = (
            any(isinstance(x, torch.ScriptObject) for x in args) or "c10d" in op.namespace
        )
        if is_collective:
            self.problem = Opaque(f"it communicates with other processes{self._near()}")
        if is_collective or not tensors:
            return op(*args, **kwargs)
        device = next((x.device.type for x in tensors if not x.is_cpu), "cpu")
        key = torch._C._dispatch_key_parse(torch._C._dispatch_key_for_device(device))
        with self:
            return op.redispatch(torch._C.DispatchKeySet(key), *args, **kwargs)

    def _enter(self, op: Any, arguments: Any, given: Any, result: Any) -> None:
        (args, kwargs), returned = arguments, tree_leaves(result)
        named = dict(zip((x.name for x in op._schema.arguments), args)) | kwargs
        writes = [x.name for x in op._schema.arguments if x.alias_info and x.alias_info.is_write]
        mutated = [x for name in writes for x in tree_leaves(named.get(name)) if x is not None]
        if op is aten.view.dtype and result.dtype != args[0].dtype:
            self._reinterpret(args[0], given[0][0], result)
            return
        results = [self._view(y) if isinstance(y, torch.Tensor) else None for y in returned]
        read = [view for view in tree_leaves(given) if isinstance(view, View)]
        buffers = {view.buffer for view in read}
        is_view = results and all(y and y.buffer in buffers for y in results) and not mutated
        if is_view:
            return
        has_indices = any(y and not y.buffer.dtype.is_floating_point for y in results[1:])
        chosen = read if has_indices or op.overloadpacket in _CHOOSERS else []
        choices = {x: x.of(self._known[x.buffer]).clone() for x in chosen}
        # Batch norm changes its statistics without saying so.
        for tensor in tree_leaves([returned, args, kwargs]):
            if isinstance(tensor, torch.Tensor) and (
                tensor.ndim < 2 or _among(tensor, returned + mutated)
            ):
                self._wrote(tensor)
        if op.overloadpacket in _BLANKS:
            return
        if (
            torch.Tag.nondeterministic_seeded in op.tags
            and named.get("dropout_p", _dropout(op)) != 0
        ):
            self._enter_draw(op, given[0], returned, results)
            return
        if source := next((self._bits[x] for x in buffers if x in self._bits), None):
            self._bits |= {view.buffer: source for view in results if view}
        decisions = [_decision(op, y) for y in returned]
        views = list(map(self._view, mutated))
        self.entries.append(Op(op, given[0], given[1], results, views, decisions, _line(), choices))

    def _enter_draw(self, op: Any, args: Any, returned: list[Any], results: list[Any]) -> None:
        if op.overloadpacket is aten.native_dropout:
            x, share, is_training = args
            scale = 1.0 if is_training is False else 1 / (1 - share) if share < 1 else 0.0
            self.entries.append(Given(results[1], returned[1].to("cpu", copy=True)))
            masking, given = aten.native_dropout_backward.default, (x, results[1], scale)
            self.entries.append(Op(masking, given, {}, results[:1], [], [None], _line()))
            return
        name = op.overloadpacket.__name__
        is_blind = name.endswith(("_", "_like")) or not any(isinstance(x, View) for x in args)
        if len(returned) > 1 or not (
            is_blind or op.overloadpacket in (aten.bernoulli, aten.multinomial, aten.poisson)
        ):
            raise Unreplayable(f"{name} draws its random numbers inside{self._near()}")
        self.entries.append(Given(results[0], returned[0].detach().to("cpu", copy=True)))

    def _reinterpret(self, tensor: Tensor, view: View, result: Tensor) -> None:
        """Code that clears a float's last bits, as TF32 does, is rounding like any other."""
        target = self._wrote(result)
        values = result.detach().to("cpu", copy=True)
        source = self._bits.get(view.buffer)
        if tensor.is_floating_point():
            self._bits[target.buffer] = self._copy_of(tensor, view), tensor.detach().cpu().double()
        if not (result.is_floating_point() and (source or tensor.is_floating_point())):
            self._bits |= {target.buffer: source} if source else {}
            self.entries.append(Given(target, values))
        elif source and _is_rounding_of(values, source[1]):
            self.tape.has_tf32 = True
            self.entries.append(
                Op(aten.clone.default, (source[0],), {}, [target], [], [None], _line())
            )
        else:
            raise Unreplayable(f"it works on the bits of a float{self._near()}")

    def _copy_of(self, tensor: Tensor, view: View) -> View:
        copy = self._wrote(tensor.detach().clone())
        self.entries.append(Op(aten.clone.default, (view,), {}, [copy], [], [None], _line()))
        return copy

    def _wrote(self, tensor: Tensor) -> View:
        view = self._view(tensor)
        distinct = tuple(slice(None if step else 1) for step in view.strides)
        view.of(self._known[view.buffer])[distinct].copy_(tensor.detach()[distinct])
        return view

    def _view(self, tensor: Tensor, is_new: bool = True) -> View:
        is_dense = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)
        is_wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
        is_empty = tensor.is_meta or tensor._is_zerotensor()
        if is_wrapper or is_empty or tensor.is_complex() or tensor.is_neg() or not is_dense:
            raise Unreplayable(f"it uses a tensor that is not dense and real{self._near()}")
        key = StorageWeakRef(tensor.untyped_storage()), tensor.dtype
        buffer, flat = self._buffers.get(key), _flat(tensor)
        if not flat.numel() and tensor.numel():
            raise Unreplayable(f"it frees a tensor's storage{self._near()}")
        if not buffer:
            buffer = self._buffers[key] = Buffer(tensor.dtype, 0)
            buffer.initial = None if is_new else flat.to("cpu", copy=True)
            self.tape.buffers.append(buffer)
        if buffer not in self._known or flat.numel() > buffer.size:  # `out=` resizes
            self._size += flat.numel() - buffer.size
            if self._size > MOST_ELEMENTS:
                raise Opaque(f"its tensors hold more than {MOST_ELEMENTS:,} elements in all")
            buffer.size, self._known[buffer] = flat.numel(), flat.to("cpu", copy=True)
        return View(buffer, tensor.storage_offset(), tuple(tensor.shape), tensor.stride())

    def _near(self) -> str:
        file, line = _line()
        return f" near {place(file, line)}" if file else ""


def _line() -> tuple[str, int]:
    return users_line(torch.__path__[0])


def _dropout(op: Any) -> float | None:
    """Attention is tagged as random, and by default is not."""
    return next((x.default_value for x in op._schema.arguments if x.name == "dropout_p"), None)


def _decision(op: Any, result: Any) -> Any:
    if not isinstance(result, torch.Tensor):
        return None if isinstance(result, float) else result
    is_discrete = not result.is_floating_point() or op.overloadpacket in _STEPS
    return result.detach().to("cpu", copy=True) if is_discrete else None


def _among(tensor: Tensor, others: Sequence[Any]) -> bool:
    return any(tensor is other for other in others)


def _is_rounding_of(values: Tensor, exact: Tensor) -> bool:
    tolerances = {"rtol": BFLOAT16.eps, "atol": BFLOAT16.tiny, "equal_nan": True}
    return bool(values.shape == exact.shape and values.double().allclose(exact, **tolerances))


def _flat(tensor: Tensor) -> Tensor:
    count = tensor.untyped_storage().nbytes() // tensor.itemsize
    return tensor.detach().as_subclass(torch.Tensor).as_strided((count,), (1,), 0)


def _bits(tensor: Tensor) -> Tensor:
    """So that a NaN equals itself."""
    return tensor.view(getattr(torch, f"int{8 * tensor.itemsize}"))


def _as_array(tensor: Tensor) -> Any:
    return tensor.detach().to("cpu", torch.float64, copy=True).numpy()
