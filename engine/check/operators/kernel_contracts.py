"""The contracts of a registered operator: the generic ones, and those of kernels' opt-ins."""

import functools
import itertools
import math
from collections.abc import Generator, Iterable, Iterator, Sequence

from ....kernels.arrays import Array
from ....kernels.declaration import GRAD
from ....kernels.errors import user_code
from ...runtime.call import Call, ResultError
from ...runtime.memory import overwritable
from .. import contracts
from ..contracts import Contract, Results, difference, random_dys, results_of
from .pairs import NetPair, OpPair, Values, run_call


def op_contracts(
    pair: OpPair, inputs: Sequence[Array], seed: int, plain: OpPair | None = None
) -> tuple[Contract, ...]:
    """With `plain`, the results must also be that pair's."""
    return _merged(_op_contracts(pair, inputs, seed, plain or pair))


def net_contracts(pair: NetPair, inputs: Sequence[Array], seed: int) -> tuple[Contract, ...]:
    dys = random_dys(results_of(pair.forward, inputs, "forward"), seed)
    names = [*pair.names, *(name + GRAD for name in pair.outputs)]
    unchanged = contracts.inputs_unchanged(pair.backward, [*inputs, *dys], names, "backward")
    expected = results_of(pair.backward, [*inputs, *dys], "backward")
    return _merged(itertools.chain([unchanged], _calling_contracts(pair, inputs, dys, expected)))


def _op_contracts(
    pair: OpPair, inputs: Sequence[Array], seed: int, plain: OpPair
) -> Iterator[Contract]:
    values = dict(zip(pair.names, inputs))
    outputs = yield from _call_contracts(pair.call(inputs), plain.call(inputs), values)
    if not pair.wrt:
        return
    dys = random_dys([outputs[name] for name in pair.outputs], seed)
    values |= outputs | {name + GRAD: dy for name, dy in zip(pair.outputs, dys)}
    call, plain_call = pair.call(inputs, pair.wrt), plain.call(inputs, pair.wrt)
    gradients = yield from _call_contracts(call, plain_call, values)

    names = [name + GRAD for name in pair.names]
    expected = [gradients.get(name) for name in names]
    yield from _calling_contracts(pair, inputs, dys, expected)
    if len(pair.wrt) > 1:
        try:
            yield contracts.any_subset_wanted(
                lambda subset: functools.partial(pair.backward, wrt=subset),
                [*inputs, *dys],
                pair.wrt,
                expected,
                names,
            )
        except ResultError as error:
            yield Contract("wanted subsets", f"when only some gradients are wanted, {cause(error)}")


def cause(error: ResultError) -> str:
    """The message, without the op that it starts with."""
    return "".join(str(error).rpartition("the kernel ")[1:])


def _calling_contracts(
    pair: OpPair | NetPair, inputs: Sequence[Array], dys: Sequence[Array], expected: Results
) -> Iterator[Contract]:
    names = [name + GRAD for name in pair.names]
    yield contracts.repeatable(pair.backward, [*inputs, *dys], expected, names)
    yield contracts.any_dy_layout(pair.backward, inputs, dys, expected, names)


def _call_contracts(
    call: Call, plain: Call, values: Values
) -> Generator[Contract, None, dict[str, Array]]:
    """What a forward and a backward kernel both owe. Returns the kernel's results."""
    what = "backward" if call.op.is_grad else "forward"
    reads, writes, xp = call.op.values_read, call.op.writes, call.context.device.xp

    def run(call: Call, buffers: Values | None = None, **shared: Array) -> list[Array]:
        copies = {name: values[name].copy() for name in reads} | shared
        with user_code(what):
            return [result.copy() for result in run_call(call, copies, buffers).values()]

    expected = run(call)
    yield contracts.inputs_unchanged(
        lambda *arrays: list(run_call(call, dict(zip(reads, arrays))).values()),
        [values[name] for name in reads],
        reads,
        what,
    )
    if call.fills_buffers:
        dirt = {
            name: xp.full_like(result, math.nan if call.specs[name].is_float else 12345)
            for name, result in zip(writes, expected)
        }
        found = difference(run(call, dirt), expected, writes)
        yield Contract("output buffers", found and f"what `out` held before changes {found}")
        if donor := overwritable(call):
            buffer = values[donor].copy()
            found = difference(run(call, {writes[0]: buffer}, **{donor: buffer}), expected, writes)
            yield Contract("overwrites", found and f"writing over {donor} changes {found}")
    if call.kernel is not plain.kernel:
        found = difference(expected, run(plain), writes)
        yield Contract("same as plain", found and f"the fast {what} kernel changes {found}")
    return dict(zip(writes, expected))


def _merged(found: Iterable[Contract]) -> tuple[Contract, ...]:
    """Each contract once, up to the first that is broken: later ones would only echo it."""
    merged: dict[str, Contract] = {}
    for contract in found:
        merged[contract.name] = contract
        if contract.problem:
            break
    return tuple(merged.values())
