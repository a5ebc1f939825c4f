"""The contracts that only a function can break, and which of the common ones apply to it."""

from ....kernels.arrays import Array
from ....kernels.errors import user_code
from ..closeness import Results, first_change
from ..contracts import Contracts, Terms, overwritten
from ..pair import copies, results_of
from ..precision import SINGLE
from .function import Function


class FunctionContracts(Contracts[Function]):
    def __init__(self, function: Function, seed: int, may_overwrite_dy: bool) -> None:
        super().__init__(function, function.inputs, seed)
        self.may_overwrite_dy = may_overwrite_dy
        self.eps = max(function.precision.eps, SINGLE.eps)  # float64 is often float32 inside
        self.output_names = [function.output_names[k] for k in function.kept]

    def terms(self) -> Terms:
        function = self.pair
        yield "repeated backward", self.repeated_backward
        if function.adapter.passes_views or not function.is_automatic:
            if not self.may_overwrite_dy:
                yield "dy unchanged", self.dy_unchanged
            yield "dy layout", self.dy_layout
        if function.is_automatic and len(function.wrt) > 1 and not function.all_or_none:
            yield "wanted subsets", self.wanted_subsets
        if function.is_automatic and not function.adapter.always_records:
            yield "same forward", self.same_forward

    def repeated_backward(self) -> str:
        """For a framework, on the graph that the first one retained."""
        function = self.pair
        if not function.is_automatic:
            return super().repeated_backward()
        with user_code("forward"), function.recorded(copies(self.inputs), again=True) as (_, pull):

            def backward(*dys: Array) -> Results:
                return pull(function.dys(dys))

            results_of(backward, self.dys, "backward with the graph retained")
            return self.change_on_repeating(backward, self.dys)

    def dy_unchanged(self) -> str:
        problem = self._overwritten_dys()
        return problem and f"{problem}; if that is meant, declare it with overwrites_dy=True"

    def same_forward(self) -> str:
        """A `custom_vjp` has two forwards, and training runs the one that is not probed."""
        function = self.pair
        with user_code("forward"), function.recorded(copies(self.inputs)) as (outputs, _):
            given = list(map(function.adapter.array, outputs))
        found = first_change(given, self.outputs, self.output_names, eps=self.eps)
        return found and f"differentiating it changes {found}"

    def handed(self, view: Array) -> Array:
        # A broadcast dy has no room for a result, and NumPy makes even a dense one read-only.
        is_dense = view.flags.c_contiguous
        return view.copy() if is_dense or (0 in view.strides and self._overwritten_dys()) else view

    def _overwritten_dys(self) -> str:
        function = self.pair

        def backward(*dys: Array) -> None:
            with function.recorded(copies(self.inputs)) as (_, pull):
                tensors = function.dys(dys)
                pull(tensors)
                for dy, tensor in zip(dys, tensors):  # the two need not share their memory
                    dy[...] = function.adapter.array(tensor)

        names = [f"the dy of {name}" for name in self.output_names]
        return overwritten(backward, self.dys, names, "backward")
