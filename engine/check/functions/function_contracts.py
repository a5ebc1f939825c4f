"""The contracts, applied to a function: what its backward owes besides the right formula."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from ....kernels.arrays import Array
from ....kernels.errors import UserCodeError, user_code
from .. import contracts
from ..contracts import Contract, Results, results_of
from .function import Function, dys_for


def promises(function: Function, seed: int, may_overwrite_dy: bool) -> list[Contract]:
    trial = _Trial(function, seed)
    found = [_tried("repeated backward", trial.repeated)]
    if function.adapter.passes_views or not function.is_automatic:
        untouched = trial.dy_unchanged()
        found += [] if may_overwrite_dy else [untouched]
        found.append(_tried("dy layout", partial(trial.layouts, bool(untouched.problem))))
    if function.is_automatic and len(function.wanted) > 1:
        found.append(_tried("wanted subsets", trial.subsets))
    if function.is_automatic and not function.adapter.always_records:
        found.append(trial.recorded_forward())
    return found


class _Trial:
    def __init__(self, function: Function, seed: int) -> None:
        self.function = function
        self.names = [f"the gradient of {name}" for name in function.names]
        self.output_names = [function.output_names[k] for k in function.kept]
        # Functions in float64 are often float32 inside.
        self.eps = max(function.precision.eps, float(np.finfo(np.float32).eps))
        self.outputs = results_of(function.forward, function.inputs, "forward")
        self.dys = dys_for(self.outputs, seed)
        self.arguments = [*function.inputs, *self.dys]
        gradients = results_of(function.backward, self.arguments, "backward")
        self.expected = [g if k in function.wanted else None for k, g in enumerate(gradients)]

    def repeated(self) -> Contract:
        function = self.function
        repeatable = partial(
            contracts.repeatable, expected=self.expected, names=self.names, eps=self.eps
        )
        if not function.is_automatic:
            return repeatable(function.backward, self.arguments)
        with user_code("forward"), function.recorded(function.copies(), again=True) as (_, pull):

            def backward(*dys: Array) -> Results:
                return pull(function.dys(dys))

            results_of(backward, self.dys, "backward with the graph retained")
            return repeatable(backward, self.dys)

    def dy_unchanged(self) -> Contract:
        function = self.function

        def backward(*dys: Array) -> Results:
            with function.recorded(function.copies()) as (_, pull):
                tensors = function.dys(dys)
                gradients = pull(tensors)
                for dy, tensor in zip(dys, tensors):  # the two need not share their memory
                    dy[...] = function.adapter.array(tensor)
            return gradients

        names = [f"the dy of {name}" for name in self.output_names]
        problem = contracts.inputs_unchanged(backward, self.dys, names, "backward").problem
        advice = "; if that is meant, declare it with overwrites_dy=True"
        return Contract("dy unchanged", problem and problem + advice)

    def layouts(self, overwrites: bool) -> Contract:
        inputs = self.function.inputs

        def backward(*arrays: Array) -> Results:
            # A broadcast dy has no room for a result, and NumPy makes even a dense one read-only.
            dys = [
                dy.copy() if dy.flags.c_contiguous or (overwrites and 0 in dy.strides) else dy
                for dy in arrays[len(inputs) :]
            ]
            return self.function.backward(*arrays[: len(inputs)], *dys)

        return contracts.any_dy_layout(
            backward, inputs, self.dys, self.expected, self.names, eps=self.eps
        )

    def subsets(self) -> Contract:
        def backward_for(subset: Sequence[int]) -> contracts.Function:
            return partial(self.function.backward, wanted=subset)

        wanted = self.function.wanted
        return contracts.any_subset_wanted(
            backward_for, self.arguments, wanted, self.expected, self.names, eps=self.eps
        )

    def recorded_forward(self) -> Contract:
        """A `custom_vjp` has two forwards, and training runs the one that is not probed."""
        function = self.function
        with user_code("forward"), function.recorded(function.copies()) as (outputs, _):
            given = list(map(function.adapter.array, outputs))
        found = contracts.difference(given, self.outputs, self.output_names, eps=self.eps)
        return Contract("same forward", found and f"differentiating it changes {found}")


def _tried(name: str, contract: Callable[[], Contract]) -> Contract:
    """The ordinary call has worked, so an exception is one more way to break the contract."""
    try:
        return contract()
    except UserCodeError as error:
        return Contract(name, str(error))
