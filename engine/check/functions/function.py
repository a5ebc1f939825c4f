"""A function with any signature, seen as the checker needs it: from arrays to a list of arrays."""

import copy
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from typing import Any

import numpy as np

from ....kernels.arrays import Array, module_of
from ....kernels.devices import device_of
from ....kernels.errors import InputError, UserCodeError, require, user_code
from ..frameworks.layout import Strides, as_pairs, may_overlap
from ..frameworks.plain import Adapter, FlatFunction, Pullback, Tensor, TensorKind
from ..pair import copies, results_of
from ..precision import BFLOAT16, SINGLE, Precision
from ..reductions import count
from ..report import InputReport, Verdict
from ..weights import random_dys
from . import trees
from .placement import require_on
from .signature import CallSignature, Leaf, checked_kind

Gradients = list[Array | None]


class NoFloatOutput(InputError):
    pass


class FunctionPair:
    """Each call starts from the same state, and is free to overwrite the arrays that it gets."""

    def __init__(
        self,
        forward: Callable[..., Any],
        backward: Callable[..., Any] | None,
        signature: CallSignature,
        wrt: Sequence[int],
        restore: Callable[[], None],
        like: "FunctionPair | None" = None,
        every_output: bool = False,
    ) -> None:
        """`like` is the function that this one is a reference for.

        With `every_output`, outputs that are off the tape get a dy too.
        """
        self._forward, self._backward, self.restore = forward, backward, restore
        self.signature, self.adapter, self.wrt = signature, signature.adapter, wrt
        self.is_automatic = backward is None
        self.names = [leaf.name for leaf in signature.leaves]
        self.inputs = [self.adapter.array(leaf.tensor) for leaf in signature.leaves]
        self._device = device_of(dict(zip(self.names, self.inputs)))
        self._strides = [self._strides_of(k) for k in range(len(self.names))]
        self._calls = Counter[str]()
        """Shared with its twins."""

        self._outputs: dict[trees.KeyPath, TensorKind] = {}
        self._skeleton: Any = None
        self.all_or_none = ""
        """An op of the framework's that cannot be asked for only some of its gradients."""
        self.returns_nan = False
        marked = self._first_call("the reference" if like else "forward")
        # Noted while it holds its own values: in Paddle 3.2, others freeze a parameter.
        self._trainable = signature.chosen(None) if self.all_or_none else []
        kinds = list(self._outputs.values())
        floats = [k for k, kind in enumerate(kinds) if kind.is_float]
        if not floats:
            raise NoFloatOutput("forward returns no floating-point output")
        # With no output on the tape, the gradient is zero, and that claim gets checked.
        tracked = [k for k in floats if k in marked or every_output]  # Paddle marks even indices
        self.is_off_the_tape = self.adapter.always_records and not tracked
        own = (tracked or floats) if self.is_automatic else range(len(kinds))
        if like:
            counts = f"{len(kinds)} tensors, and forward {len(like.output_names)}"
            require(len(kinds) == len(like.output_names), f"it returns {counts}")
        self.kept: Sequence[int] = like.kept if like else own
        """The outputs that get a dy."""
        self.output_kinds = [kind for k, kind in enumerate(kinds) if k in self.kept]
        self.output_names: list[str] = [_output_name(path) for path in self._outputs]
        self.off_tape = [self.output_names[k] for k in floats if k not in self.kept]

    def derived(
        self,
        transform: FlatFunction,
        leaves: Sequence[Leaf] = (),
        wrt: Sequence[int] = (),
        like: "FunctionPair | None" = None,
        output_names: Sequence[str] = (),
    ) -> "FunctionPair":
        """A function of the same tensors or of `leaves`, that the framework differentiates."""
        signature = self.signature.flat(leaves or self.signature.leaves)
        derived = FunctionPair(
            transform, None, signature, wrt or self.wrt, self.restore, like, True
        )
        derived.output_names = list(output_names) or derived.output_names
        return derived

    def with_every_output(self) -> "FunctionPair":
        given = self._forward, self._backward, self.signature, self.wrt, self.restore
        return FunctionPair(*given, every_output=True)

    def with_strides(self, k: int, strides: Strides | None) -> "FunctionPair":
        twin = copy.copy(self)
        twin._strides = [strides if k == j else own for j, own in enumerate(self._strides)]
        return twin

    def compiled(self) -> "FunctionPair | None":
        """A twin that is compiled once, if each call of this one would compile it anew."""
        with self.tensors(copies(self.inputs)) as tensors, user_code("forward"):
            if not (call := self.is_automatic and self.adapter.compiled(self.call, tensors)):
                return None
        twin = copy.copy(self)
        vars(twin)["call"] = call
        return twin

    @property
    def calls(self) -> int:
        return self._calls.total()

    @property
    def emulated(self) -> Precision | None:
        """The type that runs, if the arrays only hold its values."""
        kinds = [*(leaf.kind for leaf in self.signature.leaves), *self.output_kinds]
        return BFLOAT16 if any(kind.dtype == "bfloat16" for kind in kinds) else None

    @property
    def precision(self) -> Precision:
        """The coarsest type among the inputs and outputs."""
        kinds = [] if self.emulated else self.output_kinds
        outputs = [np.empty(0, kind.dtype).real for kind in kinds]
        return self.emulated or Precision.coarsest([*self.inputs, *outputs])

    @property
    def eps(self) -> float:
        """How coarsely it may round. What takes float64 often computes in float32."""
        return max(self.precision.eps, SINGLE.eps)

    @cached_property
    def unreached(self) -> set[int]:
        """The inputs to check for which the framework gives None."""
        if not (self.is_automatic and self.adapter.gives_none):
            return set()
        dys = random_dys(results_of(self.forward, self.inputs, "forward"), 0)
        with user_code("backward"), self.tensors(copies(self.inputs)) as tensors:
            taped = self._taped(self.wrt)
            _, pullback = self.adapter.differentiate(self.call, tensors, taped, False)
            gradients = dict(zip(taped, pullback(self.dys(dys))))
            return {k for k in self.wrt if gradients[k] is None}

    def row(self, k: int) -> InputReport:
        """On input `k`, with nothing in its log yet."""
        shape = self.inputs[k].shape
        return InputReport(self.names[k], shape, self.precision.name, Verdict.INCONCLUSIVE)

    def forward(self, *arrays: Array) -> list[Array]:
        with self.tensors(arrays) as tensors:
            return list(map(self.adapter.array, self.evaluate(self.call, tensors)))

    def backward(self, *arrays: Array, wrt: Sequence[int] | None = None) -> Gradients:
        """The gradients, from the inputs and then the dys."""
        with self.recorded(arrays[: len(self.inputs)], wrt) as (_, pullback):
            return pullback(self.dys(arrays[len(self.inputs) :]))

    def dys(self, arrays: Sequence[Array]) -> list[Tensor]:
        cotangents = map(self.adapter.cotangent, arrays, self.output_kinds)
        return list(map(self.adapter.tensor, cotangents, self.output_kinds))

    def tangents(self, arrays: Sequence[Array], given: Mapping[int, Array]) -> list[Array]:
        """Those of the outputs, in forward mode, from those of the inputs at some positions."""
        adapter, leaves = self.adapter, self.signature.leaves
        with self.tensors(copies(arrays)) as tensors:
            tangents = {k: adapter.tensor(d.copy(), leaves[k].kind) for k, d in given.items()}
            return list(map(adapter.array, adapter.jvp(self.call, tensors, tangents)))

    def gradient(self, k: int, tensor: Tensor) -> Array:
        """For the checker. A complex gradient of a real input stays complex, and is refused."""
        kind, array = self.signature.leaves[k].kind, self.adapter.to_array(tensor)
        if not kind.is_complex:
            return array
        pairs = as_pairs(array.astype(np.result_type(array.dtype, np.complex64), copy=False))
        return self.adapter.cotangent(pairs, kind)

    @contextmanager
    def recorded(
        self, arrays: Sequence[Array], wrt: Sequence[int] | None = None, again: bool = False
    ) -> Iterator[tuple[list[Tensor], Callable[[Sequence[Tensor]], Gradients]]]:
        """The outputs that the framework recorded, if any, and the way from dys to gradients."""
        wrt = wrt or self.wrt
        with self.tensors(arrays) as tensors:
            if self._backward is None:
                taped = self._taped(wrt)
                outputs, pullback = self.adapter.differentiate(self.call, tensors, taped, again)
                yield outputs, partial(self._pulled, pullback, arrays, taped)
            else:
                yield [], partial(self._written, self._backward, tensors, wrt)

    def _strides_of(self, k: int) -> Strides | None:
        """The caller's, unless they tie together elements that must move apart."""
        tensor = self.signature.leaves[k].tensor
        strides = self.adapter.strides(tensor)
        return None if strides and k in self.wrt and may_overlap(tensor.shape, strides) else strides

    def _taped(self, wrt: Sequence[int]) -> Sequence[int]:
        """The leaves to differentiate, so as to get the gradients of `wrt`."""
        return sorted({*wrt, *self._trainable}) if self.all_or_none else wrt

    def _first_call(self, what: str) -> list[int]:
        """Learn what the outputs are. Returns those that are on the framework's tape."""

        def call(tensors: Sequence[Tensor]) -> list[Tensor]:
            result, outputs = self._results(tensors)
            self._skeleton = trees.replaced(result, dict.fromkeys(dict(trees.leaves(result))))
            for path, y in outputs.items():
                self._outputs[path] = checked_kind(self.adapter, y, _output_name(path))
            return list(outputs.values())

        with self.tensors(copies(self.inputs)) as tensors, user_code(what):
            outputs = self.evaluate(call, tensors)
            for (path, kind), y in zip(self._outputs.items(), outputs):
                if kind.is_float:
                    require_on(self._device, {_output_name(path): (array := self.adapter.array(y))})
                    self.returns_nan |= bool(count(array != array))
            marked = [k for k, y in enumerate(outputs) if self.adapter.is_marked(y)]
            self.all_or_none = self.adapter.all_or_none(outputs) if self.is_automatic else ""
            return marked

    @contextmanager
    def tensors(self, arrays: Sequence[Array]) -> Iterator[list[Tensor]]:
        self.restore()
        with memory_errors_as_such(self.adapter), ExitStack() as stack:
            stack.enter_context(self.adapter.settings(arrays))
            tensors = []
            for leaf, array, strides in zip(self.signature.leaves, arrays, self._strides):
                tensor = self.adapter.tensor(array, leaf.kind, strides)
                if leaf.is_member:
                    stack.enter_context(self.adapter.substituting(leaf.tensor, tensor))
                tensors.append(leaf.tensor if leaf.is_member else tensor)
            yield tensors

    def evaluate(self, call: Callable[..., list[Tensor]], tensors: list[Tensor]) -> list[Tensor]:
        if self.is_automatic:
            return self.adapter.evaluate(call, tensors, self.wrt)
        return call(tensors)

    def _results(self, tensors: Sequence[Tensor]) -> tuple[tuple[Any, ...], dict[Any, Tensor]]:
        args, kwargs = self.signature.arguments(tensors)
        self._calls["forward"] += 1
        result = trees.spread(self._forward(*args, **kwargs))
        return result, self._tensors_in(result)

    def _tensors_in(self, tree: Any) -> dict[trees.KeyPath, Tensor]:
        found = ((path, self.adapter.as_result(value)) for path, value in trees.leaves(tree))
        return {path: value for path, value in found if self.adapter.is_tensor(value)}

    def call(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        outputs = self._results(tensors)[1]
        require(outputs.keys() == self._outputs.keys(), "forward's outputs change between calls")
        return [outputs[path] for k, path in enumerate(self._outputs) if k in self.kept]

    def _pulled(
        self,
        pullback: Pullback,
        arrays: Sequence[Array],
        wrt: Sequence[int],
        dys: Sequence[Tensor],
    ) -> Gradients:
        gradients: Gradients = [None] * len(arrays)
        for k, gradient in zip(wrt, pullback(dys)):
            if gradient is None:  # a framework's way to say zero
                gradients[k] = module_of(arrays[k]).zeros_like(arrays[k])
            else:
                gradients[k] = self.gradient(k, gradient)
        return gradients

    def trace(
        self, tensors: list[Tensor], dys: list[Tensor], between: Callable[[list[Tensor]], object]
    ) -> list[Tensor | None]:
        """One forward and one backward, in the framework's own terms, for a record of them."""
        if self._backward is None:
            taped = self._taped(self.wrt)
            outputs, pullback = self.adapter.differentiate(self.call, tensors, taped, False)
            between(outputs)
            gradients = dict(zip(taped, pullback(dys)))
        else:
            between(self.call(list(map(self.adapter.copy, tensors))))  # which it may overwrite
            gradients = self._returned(self._backward, tensors, self.wrt, dys)
        return list(map(gradients.get, self.wrt))

    def _written(
        self,
        backward: Callable[..., Any],
        tensors: Sequence[Tensor],
        wrt: Sequence[int],
        dys: Sequence[Tensor],
    ) -> Gradients:
        gradients: Gradients = [None] * len(tensors)
        for k, tensor in self._returned(backward, tensors, wrt, dys).items():
            gradients[k] = self.gradient(k, tensor)
            require_on(self._device, {f"the gradient of {self.names[k]}": gradients[k]})
        return gradients

    def _returned(
        self,
        backward: Callable[..., Any],
        tensors: Sequence[Tensor],
        wrt: Sequence[int],
        dys: Sequence[Tensor],
    ) -> dict[int, Tensor | None]:
        args, kwargs = self.signature.arguments(tensors)
        paths = [path for k, path in enumerate(self._outputs) if k in self.kept]
        nested = trees.replaced(self._skeleton, dict(zip(paths, dys)))
        result = trees.spread(backward(*args, *nested, **kwargs))
        require(
            len(result) == len(args),
            f"backward must return one gradient per input, {len(args)} in all "
            f"(None for an integer input), but returned {len(result)}",
        )
        found = self._tensors_in([result])  # the paths are now those of the arguments
        leaves = self.signature.leaves
        # Those that are not wanted may be anything.
        each = {k: [found[path] for path in leaves[k].paths if path in found] for k in wrt}
        return {k: sum(parts[1:], parts[0]) for k, parts in each.items() if parts}


@contextmanager
def memory_errors_as_such(adapter: Adapter) -> Iterator[None]:
    """A framework's own class would read as the function's error, and so as a verdict."""
    try:
        yield
    except Exception as error:
        cause = error.__cause__ if isinstance(error, UserCodeError) else error
        if cause and adapter.is_out_of_memory(cause):
            raise MemoryError(str(cause).partition("\n")[0]) from cause
        raise


def _output_name(path: trees.KeyPath) -> str:
    return f"output {path[0]}{trees.subscripts(path[1:])}"
