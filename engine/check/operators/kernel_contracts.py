"""The contracts that only a registered operator's kernels can break."""

import math
from collections.abc import Sequence
from functools import cached_property, partial

from ....kernels.arrays import Array
from ....kernels.declaration import GRAD
from ....kernels.errors import user_code
from ...runtime.call import Call, ResultError
from ...runtime.memory import overwritable
from ..closeness import first_change
from ..contracts import Contracts, Terms, overwritten
from .pairs import NetPair, OpPair, Values, run_call


class CompositeContracts(Contracts[NetPair]):
    @cached_property
    def gradient_names(self) -> list[str]:
        return [name + GRAD for name in self.pair.names]

    def terms(self) -> Terms:
        pair = self.pair
        names = [*pair.names, *(name + GRAD for name in pair.outputs)]
        unchanged = partial(overwritten, pair.backward, self.arguments, names, "backward")
        yield "inputs unchanged", unchanged
        yield from super().terms()


class OpContracts(Contracts[OpPair]):
    """With `plain`, the results must also be that pair's."""

    def __init__(
        self, pair: OpPair, inputs: Sequence[Array], seed: int, plain: OpPair | None = None
    ) -> None:
        super().__init__(pair, inputs, seed)
        self.plain = plain or pair

    @cached_property
    def gradient_names(self) -> list[str]:
        return [name + GRAD for name in self.pair.names]

    def terms(self) -> Terms:
        pair, inputs = self.pair, self.inputs
        forward = _KernelContracts(pair.call(inputs), dict(zip(pair.names, inputs)))
        yield from forward.terms(self.plain.call(inputs))
        if pair.wrt:
            dys = {name + GRAD: dy for name, dy in zip(pair.outputs, self.dys)}
            values = {**forward.values, **dict(zip(pair.op.writes, forward.results)), **dys}
            backward = _KernelContracts(pair.call(inputs, pair.wrt), values)
            yield from backward.terms(self.plain.call(inputs, pair.wrt))
            yield from super().terms()

    def wanted_subsets(self) -> str:
        try:
            return super().wanted_subsets()
        except ResultError as error:
            return f"when only some gradients are wanted, {error.cause}"


class _KernelContracts:
    """What a forward and a backward kernel both owe."""

    def __init__(self, call: Call, values: Values) -> None:
        self.call, self.values, self.writes = call, values, call.op.writes
        self.what = "backward" if call.op.is_grad else "forward"
        self.results = self._run(call)

    def terms(self, plain: Call) -> Terms:
        yield "inputs unchanged", self.inputs_unchanged
        if self.call.fills_buffers:
            yield "output buffers", self.output_buffers
            if donor := overwritable(self.call):
                yield "overwrites", partial(self.overwrites, donor)
        if self.call.kernel is not plain.kernel:
            yield "same as plain", partial(self.same_as, plain)

    def inputs_unchanged(self) -> str:
        reads = self.call.op.values_read

        def kernel(*arrays: Array) -> None:
            run_call(self.call, dict(zip(reads, arrays)))

        return overwritten(kernel, [self.values[name] for name in reads], reads, self.what)

    def output_buffers(self) -> str:
        call, xp = self.call, self.call.context.device.xp
        dirt = {
            name: xp.full_like(result, math.nan if call.specs[name].is_float else 12345)
            for name, result in zip(self.writes, self.results)
        }
        found = first_change(self._run(call, dirt), self.results, self.writes)
        return found and f"what `out` held before changes {found}"

    def overwrites(self, donor: str) -> str:
        buffer = self.values[donor].copy()
        given = self._run(self.call, {self.writes[0]: buffer}, {donor: buffer})
        found = first_change(given, self.results, self.writes)
        return found and f"writing over {donor} changes {found}"

    def same_as(self, plain: Call) -> str:
        found = first_change(self.results, self._run(plain), self.writes)
        return found and f"the fast {self.what} kernel changes {found}"

    def _run(
        self, call: Call, buffers: Values | None = None, shared: Values | None = None
    ) -> list[Array]:
        values = {name: self.values[name].copy() for name in self.call.op.values_read}
        with user_code(self.what):
            results = run_call(call, {**values, **(shared or {})}, buffers)
        return [result.copy() for result in results.values()]
