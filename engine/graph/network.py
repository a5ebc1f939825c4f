"""A whole network: its variables, its ops and where its backward starts."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from ...kernels.declaration import GRAD
from ...kernels.errors import InputError, located, unknown
from ...kernels.variable import Variable
from .assignment import versions
from .backward import ZERO, backward, generated_op, starts
from .collector import collector_paused
from .net import NetOp


@dataclass(frozen=True)
class Network:
    source: str
    """What messages call it: the file's path."""
    variables: Mapping[str, Variable]
    net: NetOp
    """In single assignment."""
    loss: str | None = None
    no_grad: tuple[str, ...] = ()
    name: str = ""
    batch: int | None = None
    """The size of a null dimension that nothing else settles."""
    imported: bool = False
    """Its parameters' values came with it, from a model or a weights file."""

    def validate(self) -> None:
        written = dict.fromkeys(self.net.outputs)
        known = {**self.variables, **written}
        problems = [
            f"no_grad: {unknown('variable', v, known)}" for v in self.no_grad if v not in known
        ]
        if self.loss is not None and self._last_loss not in written:
            problems.append(f"loss: {unknown('output', self.loss, written)}")
        if problems:
            raise InputError(*problems)

    @cached_property
    def versions(self) -> dict[str, list[str]]:
        return versions([*self.variables, *self.net.outputs])

    @cached_property
    def tensors(self) -> dict[str, str]:
        """Every name that a user may ask for, and the value that it means.

        An overwritten `h` is its last value, and `h@0` is its first.
        """
        tensors = {}
        for name, history in self.versions.items():
            tensors[name] = history[-1]
            if len(history) > 1:
                tensors |= {f"{name}@0": name} | {later: later for later in history[1:-1]}
        return tensors

    @property
    def frozen(self) -> set[str]:
        """The values that get no gradient: every version of a `no_grad` name, and integers."""
        integers = {name for name, variable in self.variables.items() if not variable.is_float}
        return integers.union(*(self.versions.get(name, [name]) for name in self.no_grad))

    @property
    def starts(self) -> list[str]:
        return starts(self.net, self.frozen, self._last_loss)

    @property
    def _last_loss(self) -> str | None:
        return self.loss and self.tensors.get(self.loss, self.loss)

    def backward(self) -> NetOp:
        with located(self.source):
            net = backward(self.net, self.frozen, self._last_loss)
            assert isinstance(net, NetOp)
            generated = {*net.outputs, *(name + GRAD for name in self.starts)}
            if clashes := generated & {*self.variables, *self.net.outputs}:
                raise InputError(f"{min(clashes)!r} is the name that backward gives to a gradient")
        return net

    @collector_paused()
    def with_backward(self) -> "Network":
        """The forward, then ones for each start's gradient, then the backward."""
        gradients = NetOp(self.backward().ops, name="backward").seal()
        seeds = [generated_op("fill_ones_like", [v], v + GRAD, "seed") for v in self.starts]
        net = NetOp([*self.net.ops, *seeds, gradients]).seal()
        return replace(self, net=net, loss=None, no_grad=())

    @property
    def seeded(self) -> dict[str, str]:
        """The gradients that the net sets to ones, unless they are fed, and whose they are."""
        fills = (op for op in self.net.leaves() if op.type == "fill_ones_like")
        return {op.writes[0]: op.reads[0] for op in fills if op.writes[0] == op.reads[0] + GRAD}

    def results(self) -> dict[str, str]:
        """The final outputs, and the gradients of declared variables, by their users' names."""
        forward = [op for op in self.net.leaves() if not all(map(_is_gradient, op.writes))]
        read = {name for op in forward for name in op.reads}
        final = {name for op in forward for name in op.writes} - read
        wanted = {*final, self._last_loss, *self.seeded.values()}
        wanted |= {name + GRAD for name in self.variables}
        return {name: value for name, value in self.tensors.items() if value in wanted}


def _is_gradient(name: str) -> bool:
    return GRAD in name or name.endswith(ZERO)
