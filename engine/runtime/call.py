"""One op, with its kernel chosen and its arguments resolved, ready to run many times."""

import functools
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from ...kernels import registry
from ...kernels.concurrency import cached_property
from ...kernels.declaration import GRAD
from ...kernels.devices import CPU, Device
from ...kernels.errors import InputError, require
from ...kernels.kernel import Kernel, keyword_parameters
from ...kernels.spec import Sequences, Spec
from ..graph.infer import per_slot
from ..graph.op import EMPTY, Op, as_declared

KernelChoice = Literal["auto", "fast", "plain"]
Scope = dict[Any, Any]
"""Tensors by name. A call also keeps its constant arguments here, under keys of its own."""

LARGE = 1 << 16
"""From this many elements up, `auto` takes a fast CPU kernel."""


class ResultError(InputError):
    """A kernel returned nothing, or the wrong shape, for the variable `name`."""

    def __init__(self, op: Op, cause: str, name: str | None = None) -> None:
        self.cause, self.name = f"the kernel {cause}", name
        super().__init__(f"{op}: {self.cause}")


@dataclass
class Context:
    """What all the calls of a run share."""

    device: Device = CPU
    kernels: KernelChoice = "auto"
    seed: int = 0
    step: int = 0
    """Random operators repeat themselves until this changes."""
    programs: dict[object, Any] = field(default_factory=dict, init=False)
    """Where an op that holds a net keeps what it has compiled in this context."""
    _sequences: dict[tuple[int, ...], Sequences] = field(default_factory=dict)

    def sequences(self, offsets: tuple[int, ...]) -> Sequences:
        if offsets not in self._sequences:
            self._sequences[offsets] = Sequences.of(offsets, self.device.xp)
        return self._sequences[offsets]


class Call:
    def __init__(self, op: Op, specs: Mapping[str, Spec], context: Context) -> None:
        self.op, self.specs, self.context = op, specs, context
        self._slots = [slot for slot in op.operator.inputs if slot.reads != "nothing"]
        self.kernel = self._choose_kernel()
        self.fills_buffers = "out" in self.kernel.keywords

    def bind(self, scope: Scope) -> Callable[[], object]:
        """A function that runs the kernel on what `scope` holds at the time.

        If the kernel fills buffers, they must be in `scope` already.
        """
        offered = self._keywords()
        if self.fills_buffers:
            offered["out"] = self._like_result(scope.get)
        kernel: Callable[..., Any] = functools.partial(
            self.kernel.function, **self.kernel.pick(offered)
        )
        if "seed" in self.kernel.keywords:
            kernel = self._reseeded(kernel)
        fetch = self._fetcher(scope)
        if self.fills_buffers:
            return lambda: kernel(*fetch(scope))
        store = self._storer(scope)
        return lambda: store(kernel(*fetch(scope)))

    def _choose_kernel(self) -> Kernel:
        declared, context = self.op.operator, self.context
        large = context.device.kind == "gpu" or self._size() >= LARGE
        if context.kernels == "fast" or (context.kernels == "auto" and large):
            names = self.op.input_slots
            specs = [as_declared(s, [self.specs[v] for v in names[s.name]]) for s in self._slots]
            for variant in registry.fast_kernels(declared, context.device.kind):
                if variant.when is None or variant.when(specs, self.op.attrs):
                    return variant
        return declared.plain

    def _size(self) -> int:
        """Of the first input or the last output, alike for an op and its grad op."""
        op = self.op
        ends = (op.inputs[0], op.reads[-1]) if op.is_grad else (op.reads[0], op.writes[-1])
        return max(self.specs[name].size for name in ends if name != EMPTY)

    def _keywords(self) -> dict[str, Any]:
        wanted = self._like_result(lambda name: name != EMPTY)
        offered = {**self.op.attrs, "xp": self.context.device.xp, "wanted": wanted}
        if "sequences" in self.kernel.keywords:
            offsets = next(filter(None, (self.specs[v].offsets for v in self.op.reads)), ())
            if offsets:
                offered["sequences"] = self.context.sequences(offsets)
            else:
                is_optional = keyword_parameters(self.kernel.function)["sequences"].default is None
                require(is_optional, f"{self.op}: needs an input with offsets")
        if "subnet_context" in self.kernel.keywords:
            offered["subnet_context"] = self._subnet_context
        return offered

    @cached_property
    def _subnet_context(self) -> Context:
        """A held net runs as the net around it does, but counts steps of its own."""
        return Context(self.context.device, self.context.kernels)

    def _like_result(self, entry_for: Callable[[str], Any]) -> Any:
        """Something for each output, arranged as the kernel would return them."""
        results = []
        for slot in self.op.operator.outputs:
            names = self.op.output_slots[slot.name]
            if not names and self.op.is_grad:
                names = (EMPTY,) * len(self.op.input_slots[slot.name.removesuffix(GRAD)])
            entries = [entry_for(name) for name in names]
            results.append(entries if slot.variadic else entries[0] if names else entry_for(EMPTY))
        return tuple(results) if len(results) > 1 else results[0]

    def _reseeded(self, kernel: Callable[..., Any]) -> Callable[..., Any]:
        context, own = self.context, self.op.attrs["seed"]
        return lambda *args: kernel(*args, seed=hash((context.seed, own, context.step)) % 2**63)

    def _fetcher(self, scope: Scope) -> Callable[[Scope], Any]:
        keys: list[Any] = []
        for slot in self._slots:
            names: list[Any] = list(self.op.input_slots[slot.name])
            if slot.reads == "shape":
                scope.update({(name, Spec): self.specs[name] for name in names})
                names = [(name, Spec) for name in names]
            keys.append(as_declared(slot, names))
        scope[None] = None
        if len(keys) > 1 and not any(slot.variadic for slot in self._slots):
            return operator.itemgetter(*keys)
        return lambda s: [[s[k] for k in key] if type(key) is list else s[key] for key in keys]

    def _storer(self, scope: Scope) -> Callable[[Any], None]:
        op, xp = self.op, self.context.device.xp
        targets = [
            (position, index, slot, name, self.specs[name])
            for position, (slot, names) in enumerate(op.output_slots.items())
            for index, name in enumerate(names)
            if name != EMPTY
        ]

        slots = op.operator.outputs
        is_flat = not any(slot.variadic for slot in slots)

        def store(result: Any) -> None:
            """The usual case, at a fraction of the cost: arrays that are just as declared."""
            values = result if type(result) is tuple else (result,)
            if is_flat and len(values) == len(slots):
                for position, _, _, name, spec in targets:
                    value = scope[name] = values[position]
                    if type(value) is not xp.ndarray or (
                        value.dtype != spec.dtype or value.shape != spec.shape
                    ):
                        break
                else:
                    return
            convert_and_store(result)

        def convert_and_store(result: Any) -> None:
            try:
                entries = per_slot(slots, result)
            except InputError as error:
                raise ResultError(op, str(error)) from None
            for position, index, slot, name, spec in targets:
                value = entries[position][index] if index < len(entries[position]) else None
                if value is None:
                    raise ResultError(op, f"returned nothing for {slot}", name)
                value = scope[name] = xp.asarray(value, spec.dtype)
                if value.shape != spec.shape:
                    shape = list(value.shape)
                    raise ResultError(op, f"returned {shape} for {slot}, not {spec}", name)

        return store
