"""What the values in a net do to its check: NaNs, and rows that are all masked."""

import contextlib
from collections.abc import Iterable, Mapping
from dataclasses import replace

from ....kernels.arrays import Array, is_finite, module_of
from ....kernels.declaration import GRAD
from ....kernels.errors import InputError, UserCodeError
from ....kernels.registry import standard_name
from ...graph.descriptions import create_op
from ...graph.names import Names
from ...graph.net import NetOp
from ...graph.network import Network
from ...graph.op import Op
from ...runtime.executor import Program
from ...runtime.non_finite import NonFinite, Origin
from ..findings import Check
from ..report import Report, Verdict

_MASKED = -1e30
_SOFTENED = -1e3
"""A score this far down still gets no weight, but is not lost in the sum."""
SOFT_MASKS = (
    "a row of a softmax is all masked, which rounds its scores away; masks were held at -1000"
)


class Nans:
    """No check passes where a NaN that an op made appears. One that is fed may mean "missing"."""

    def __init__(self, network: Network, forward: Program) -> None:
        """`forward` has been fed. What raises here is left to the op's own check."""
        self._forward: NonFinite | None = None
        self.in_backward: Origin | None = None
        with contextlib.suppress(InputError, UserCodeError):
            self._forward = NonFinite(_beside(forward, network, network.results().values()))
            if not self._forward.nans:
                self.in_backward = _in_gradients(network.with_backward(), forward)
        self.in_forward = self.behind(network.net.outputs)

    def behind(self, names: Iterable[str]) -> Origin | None:
        if (found := self._forward) is None:
            return None
        origins = (found.behind([name]) for name in names if name in found.nans)
        return next((origin for origin in origins if origin and not origin.is_fed), None)

    def judged(self, op: Op, check: Check) -> Check:
        """`check`, which is on `op` alone, in the light of what the op does in its net."""
        if origin := self.behind(op.writes):
            return blamed(check, origin, Verdict.INCONCLUSIVE)
        origin = self.in_backward
        return blamed(check, origin, Verdict.FAIL) if origin and _began(op, origin) else check


def blamed(check: Check, origin: Origin, verdict: Verdict) -> Check:
    report = (
        check.report if check.failed else replace(check.report, verdict=verdict, reason=str(origin))
    )
    return replace(check, report=report, nan=origin)


def unchecked(kind: str, name: str, place: str, origin: Origin) -> Check:
    return Check(kind, name, Report(Verdict.INCONCLUSIVE, (), str(origin)), place=place, nan=origin)


def _beside(forward: Program, network: Network, keep: Iterable[str]) -> Program:
    """On copies of the inputs, which a faulty kernel may overwrite."""
    program = Program(network.net.leaves(), forward.inputs, list(keep), forward.context)
    program.feed({name: forward.scope[name].copy() for name in forward.inputs})
    return program


def _in_gradients(whole: Network, forward: Program) -> Origin | None:
    gradients = [name for name in whole.results().values() if name.endswith(GRAD)]
    if is_finite(*_beside(forward, whole, gradients).run().values()):
        return None
    found = NonFinite(_beside(forward, whole, gradients))
    return found.behind(name for name in gradients if name in found.nans)


def _began(op: Op, origin: Origin) -> bool:
    """Whether its backward made the NaN or, as is usual, the infinite slope that led to it."""
    makers = (each.op for each in (origin.cause, origin) if each and not each.is_fed)
    grad = next((maker for maker in makers if maker and maker.is_grad), None)
    return bool(grad and any(name + GRAD in grad.reads for name in op.writes))


def with_soft_masks(network: Network, values: Mapping[str, Array]) -> Network | None:
    """The net with its additive masks held at -1000, if a softmax has a row that is all masked.

    The lowest float swallows a score, so such a row does not move, though its gradient is right.
    """

    def is_mask(x: Array) -> bool:
        return x.dtype.kind == "f" and bool(((x <= _MASKED) & module_of(x).isfinite(x)).any())

    rows = (values[op.reads[0]] for op in network.net.leaves() if op.type.endswith("softmax"))
    if not any(x.size and is_mask(x.max(-1)) for x in rows):
        return None
    names = Names([*network.variables, *network.net.outputs])

    def softened(op: Op) -> Op | NetOp:
        masks = [
            name for name in op.reads if op.type == "elementwise_add" and is_mask(values[name])
        ]
        soft = {name: names.fresh(f"{name}@SOFT") for name in masks}
        clips = (
            create_op(
                {
                    "type": standard_name("clip"),
                    "inputs": [k],
                    "outputs": [v],
                    "attrs": {"min": _SOFTENED},
                }
            )
            for k, v in soft.items()
        )
        return NetOp([*clips, op.renamed(lambda name: soft.get(name, name), str)]).seal()

    return replace(network, net=network.net.map(softened))
