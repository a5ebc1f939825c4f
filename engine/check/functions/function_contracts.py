"""The contracts that only a function can break, and which of the common ones apply to it."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial

from ....kernels.arrays import Array, module_of
from ....kernels.errors import UserCodeError, user_code
from ..closeness import Results, are_identical, first_change, index_of_largest
from ..contracts import (
    Contracts,
    Mild,
    Terms,
    ViewFunction,
    breach_of,
    only,
    overwritten,
    proper_subsets,
)
from ..frameworks.layout import Strides, dense_strides, with_strides
from ..frameworks.plain import Tensor
from ..options import Options
from ..pair import copies, results_of
from ..precision import is_float, is_ordinary
from ..reductions import count
from ..report import Contract
from ..usage import StrideOrder, strides_in
from .function import FunctionPair, memory_errors_as_such
from .modes import foreign_code_in

_UNWANTED = "backward raises once an input is frozen, unless it gives None for that one"
_WARNINGS = "finite gradient", "inputs unchanged", "input layout", "partial dy"


class FunctionContracts(Contracts[FunctionPair]):
    def __init__(
        self,
        function: FunctionPair,
        seed: int,
        options: Options,
        zeros: Collection[int] | None = None,
    ) -> None:
        """`zeros` are the inputs whose gradient is only rounding, if a replay has shown them."""
        super().__init__(function, function.inputs, seed)
        self.zeros = zeros
        declared = options.overwrites_dy
        self.may_overwrite_dy = not function.is_automatic if declared is None else declared
        self.eps, self.usage = function.eps, options.usage
        self.output_names = [function.output_names[k] for k in function.kept]

    def terms(self) -> Terms:
        function = self.pair
        yield "gradients written", self.gradients_written
        yield "repeated backward", self.repeated_backward
        if function.adapter.passes_views or not function.is_automatic:
            if not self.may_overwrite_dy:
                yield "dy unchanged", self.dy_unchanged
            yield "dy layout", self.dy_layout
        if function.is_automatic and len(function.wrt) > 1 and not function.all_or_none:
            yield "wanted subsets", self.wanted_subsets
        if function.is_automatic and not function.adapter.always_records:
            yield "same forward", self.same_forward
        yield "finite gradient", self.finite_gradient
        if function.adapter.overwrites:
            yield "inputs unchanged", self.inputs_unchanged
        if function.adapter.has_strides:
            yield "input layout", self.input_layout
        if function.is_automatic:
            yield "partial dy", self.partial_dy

    def only_warns(self, name: str) -> bool:
        if not (usage := self.usage):
            return name in _WARNINGS
        is_met = {
            "repeated backward": usage.repeats,
            "dy unchanged": usage.shares_dy,
            "wanted subsets": False,  # each that a script does want is a call with its own check
            "input layout": False,  # likewise
            "inputs unchanged": False,  # whether the script reads them again cannot be seen
        }
        return not is_met.get(name, True)

    def causes(self, options: Options) -> list[Contract]:
        """The broken ones that can explain a gradient which did not pass."""
        tried = self.tried(options, [("gradients written", self.gradients_written)])
        return [contract for contract in tried if contract.problem]

    def gradients_written(self) -> str:
        """Fresh memory is often zeros, which is right until the allocator reuses it."""
        function = self.pair
        # Forward too: it may allocate for backward, and a compiled one must share its settings.
        with function.adapter.poisoning(self.inputs):
            gradients = results_of(function.backward, self.arguments, "backward")
        gradients = only(gradients, function.wrt)
        for name, given, usual in zip(self.gradient_names, gradients, self.gradients):
            if given is None or usual is None or given.shape != usual.shape:
                continue
            unwritten = (given != given) & (usual == usual)
            if count(unwritten):
                share = f"{count(unwritten):,} of {given.size:,} elements"
                at = list(index_of_largest(unwritten))
                return f"{name} is uninitialised memory in {share}, first at {at}"
        return ""

    def repeated_backward(self) -> str:
        """For a framework, on the graph that the first one retained."""
        function = self.pair
        if not function.is_automatic:
            return super().repeated_backward()
        with user_code("forward"), function.recorded(copies(self.inputs), again=True) as (_, pull):

            def backward(*dys: Array) -> Results:
                with memory_errors_as_such(function.adapter):
                    return pull(function.dys(dys))

            # What `torch.compile` has made may reuse its saved tensors, and says so.
            with suppress(UserCodeError):
                results_of(backward, self.dys, "backward with the graph retained")
                return self.change_on_repeating(backward, self.dys)
        return super().repeated_backward()

    def dy_unchanged(self) -> str:
        problem = self._overwritten_dys()
        advice = "" if self.usage else "; if that is meant, declare it with overwrites_dy=True"
        return problem and problem + advice

    def dy_layout(self, layouts: Mapping[str, ViewFunction] | None = None) -> str:
        if not self.usage:
            return super().dy_layout()
        for layout in sorted(self.usage.dy_layouts):
            if found := super().dy_layout({_described(layout): partial(_laid_out, layout)}):
                return found
        return Mild(breach_of(super().dy_layout))

    def wanted_subsets(self) -> str:
        try:
            return super().wanted_subsets()
        except UserCodeError as error:
            adapter = self.pair.adapter
            is_refusal = isinstance(error.__cause__, ValueError)
            if adapter.refuses_unwanted and is_refusal and not foreign_code_in(error, adapter):
                return Mild(_UNWANTED)  # which is loud, and no wrong result
            raise

    def same_forward(self) -> str:
        """A `custom_vjp` has two forwards, and training runs the one that is not probed."""
        function = self.pair
        with user_code("forward"), function.recorded(copies(self.inputs)) as (outputs, _):
            given = list(map(function.adapter.array, outputs))
        found = first_change(given, self.outputs, self.output_names, eps=self.eps)
        return found and f"differentiating it changes {found}"

    def finite_gradient(self) -> str:
        """At a kink any number will do, but a NaN spreads through all earlier layers."""
        xp = module_of(self.outputs[0])
        if any(count(~xp.isfinite(y)) for y in self.outputs if is_float(y)):
            return ""
        for name, x, gradient in zip(self.gradient_names, self.inputs, self.gradients):
            if gradient is not None and count(odd := is_ordinary(x) & ~xp.isfinite(gradient)):
                at = index_of_largest(odd)
                return (
                    f"{name} at {list(at)} is {float(gradient[at])}, where the function is finite"
                )
        return ""

    def inputs_unchanged(self) -> str:
        """A module's own buffers are its to change."""
        function, changed = self.pair, list[str]()

        def call(tensors: Sequence[Tensor]) -> list[Tensor]:
            outputs = function.call(tensors)
            for leaf, tensor, x in zip(function.signature.leaves, tensors, self.inputs):
                after = function.adapter.array(tensor)
                if leaf.paths and not (after.shape == x.shape and are_identical(after, x)):
                    changed.append(leaf.name)
            return outputs

        with user_code("forward"), function.tensors(copies(self.inputs)) as tensors:
            function.evaluate(call, tensors)
        names = ", ".join(changed)
        return names and f"forward overwrites {names}, which others may still read"

    def input_layout(self) -> str:
        function = self.pair
        for k, layout, strides in self._layouts():
            twin, what = function.with_strides(k, strides), f"a {layout} {function.names[k]}"
            try:
                outputs = results_of(twin.forward, self.inputs, "forward")
            except UserCodeError:  # a refusal is no wrong result
                continue
            gradients = results_of(twin.backward, self.arguments, f"backward with {what}")
            found = first_change(outputs, self.outputs, self.output_names, eps=self.eps)
            if found := found or self.change(gradients, self.gradients):
                # Random numbers are dealt out in the order of memory.
                return "" if self._is_random() else f"{what} changes {found}"
        return ""

    def partial_dy(self) -> str:
        """An output that no loss uses gets None for its dy, and not zeros."""
        subsets = [*proper_subsets(range(len(self.dys))), ()]
        if not self.usage:
            return self._change_with_only(subsets)
        kept, given = self.pair.kept, self.usage.dy_subsets
        met = [s for s in subsets if tuple(kept[j] for j in s) in given]
        return self._change_with_only(met) or Mild(
            breach_of(partial(self._change_with_only, subsets))
        )

    def _change_with_only(self, subsets: Sequence[Sequence[int]]) -> str:
        function, xp = self.pair, module_of(self.outputs[0])
        for subset in subsets:
            names = ", ".join(self.output_names[j] for j in subset)
            what = f"a dy for {names} alone" if subset else "a dy of None"
            others = [xp.zeros_like(dy) if j in subset else dy for j, dy in enumerate(self.dys)]
            rest = results_of(function.backward, [*self.inputs, *others], "backward")
            cut = function.derived(partial(self._cut, subset))
            given = results_of(cut.backward, self.arguments, f"backward with {what}")
            # The parts add up to the whole, except at an infinite slope, which None avoids.
            expected = [
                None if whole is None else xp.where(xp.isfinite(whole - b), whole - b, a)
                for whole, a, b in zip(self.gradients, given, rest)
            ]
            if found := self.change(given, expected):
                return f"{what} changes {found}"
        return ""

    def change(self, given: Results, expected: Results) -> str:
        if self.zeros is None:
            return super().change(given, expected)
        expected = only(expected, [k for k in self.pair.wrt if k not in self.zeros])
        names, like = self.gradient_names, self.gradients
        return first_change(given, expected, names, like, self.eps, may_be_zero=False)

    def handed(self, view: Array) -> Array:
        # A broadcast dy has no room for a result, and NumPy makes even a dense one read-only.
        is_dense = view.flags.c_contiguous
        return view.copy() if is_dense or (0 in view.strides and self._overwritten_dys()) else view

    def _cut(self, kept: Sequence[int], tensors: Sequence[Tensor]) -> list[Tensor]:
        outputs = enumerate(self.pair.call(tensors))
        return [y if j in kept else self.pair.adapter.cut(y) for j, y in outputs]

    def _layouts(self) -> Iterator[tuple[int, str, Strides | None]]:
        """For each tensor that is passed, the layouts that it does not have."""
        function = self.pair
        for k, leaf in enumerate(function.signature.leaves):
            shape = tuple(leaf.tensor.shape)
            if leaf.is_member or not any(length > 1 for length in shape):
                continue
            if function.adapter.strides(leaf.tensor):
                yield k, "dense", None
            yield k, "strided", tuple(2 * stride for stride in dense_strides(shape))
            if sum(length > 1 for length in shape) > 1:
                yield k, "transposed", dense_strides(shape[::-1])[::-1]

    def _is_random(self) -> bool:
        """Whether a second call differs, when the generators are not put back."""
        function, adapter = self.pair, self.pair.adapter
        with suppress(UserCodeError), user_code("forward"):
            with function.tensors(copies(self.inputs)) as tensors:
                function.evaluate(function.call, tensors)
                again = list(map(adapter.array, function.evaluate(function.call, tensors)))
            return bool(first_change(again, self.outputs, self.output_names, eps=self.eps))
        return False

    def _overwritten_dys(self) -> str:
        function = self.pair

        def backward(*dys: Array) -> None:
            with function.recorded(copies(self.inputs)) as (_, pull):
                tensors = function.dys(dys)
                pull(tensors)
                # The two need not share their memory.
                for dy, tensor, kind in zip(dys, tensors, function.output_kinds):
                    dy[...] = function.adapter.cotangent(function.adapter.array(tensor), kind)

        names = [f"the dy of {name}" for name in self.output_names]
        return overwritten(backward, self.dys, names, "backward")


def _laid_out(layout: StrideOrder, dy: Array) -> Array:
    return with_strides(dy, strides_in(layout, dy.shape)) if len(layout) == dy.ndim else dy


def _described(layout: StrideOrder) -> str:
    spacings = {spacing for _, spacing in layout}
    kind = "broadcast" if 0 in spacings else "strided" if 2 in spacings else "transposed"
    return f"a {kind} dy such as the script gives"
