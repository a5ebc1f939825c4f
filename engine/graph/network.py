"""A whole network: its variables, its ops and where its backward starts."""

import fnmatch
import itertools
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from ...kernels.concurrency import cached_property
from ...kernels.declaration import GRAD, Saved
from ...kernels.errors import InputError, located, unknown
from ...kernels.spelling import Vocabulary
from ...kernels.variable import Variable
from .assignment import overwrites_by_name
from .backward import ZERO, backward_among, generated_op, starts
from .collector import collector_paused
from .limits import BACKWARD
from .names import Names
from .net import NetOp
from .op import Op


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
    overwrites: Mapping[str, str] | None = None
    """The name that each later value, such as `h@1`, overwrites. None goes by the names."""
    notes: tuple[str, ...] = ()
    """What its user should know of how it was read."""
    aliases: Mapping[str, str] = field(default_factory=dict)
    """For each other name of a tied weight, its variable."""
    files: tuple[Path, ...] = ()
    """Those that it was read from."""
    forward: "Network | None" = field(default=None, init=False, compare=False, repr=False)
    """The network that `with_backward` made this one from."""

    def validate(self) -> None:
        written = dict.fromkeys(self.net.outputs)
        known = {**self.variables, **written}
        listed = {
            "no_grad": self.no_grad,
            "overwrites": [name for pair in (self.overwrites or {}).items() for name in pair],
        }
        strays = [(key, v) for key, names in listed.items() for v in names if v not in known]
        vocabulary = Vocabulary(known if strays else ())
        problems = [f"{key}: {vocabulary.unknown('variable', name)}" for key, name in strays]
        if self.loss is not None and self._last_loss not in written:
            problems.append(f"loss: {unknown('output', self.loss, written)}")
        if problems:
            raise InputError(*problems)

    def without_gradients(self, patterns: Iterable[str]) -> "Network":
        """Each pattern is a name, or else a glob."""
        known = [*self.variables, *self.net.outputs, *self.aliases]
        matches = ([p] if p in known else fnmatch.filter(known, p) or [p] for p in patterns)
        names = (self.aliases.get(name, name) for name in itertools.chain(*matches))
        network = replace(self, no_grad=(*self.no_grad, *names))
        with located(self.source):
            network.validate()
        return network

    @cached_property
    def versions(self) -> dict[str, list[str]]:
        """For each name as the user wrote it, its values from first to last."""
        overwrites = self.overwrites
        if overwrites is None:
            overwrites = overwrites_by_name(self.net, self.variables)
        history: dict[str, list[str]] = {}
        for name in (*self.variables, *self.net.outputs):
            original = overwrites.get(name, name)
            history.setdefault(original if original in history else name, []).append(name)
        return history

    @cached_property
    def tensors(self) -> dict[str, str]:
        """Every name that a user may ask for, and the value that it means.

        An overwritten `h` is its last value, and `h@0` is its first unless that is taken.
        """
        tensors, names = {}, Names([*self.variables, *self.net.outputs])
        for name, history in self.versions.items():
            tensors[name] = history[-1]
            if len(history) > 1:
                tensors[names.fresh(f"{name}@0")] = name
                tensors |= {later: later for later in history[1:-1]}
        return tensors

    @property
    def inputs(self) -> list[str]:
        """The variables that are no parameters, and have no values of their own."""
        return [
            name
            for name, v in self.variables.items()
            if not v.parameter and v.value is None and v.fill is None
        ]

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
            net = backward_among(self.net, self.variables, self.frozen, self._last_loss)
        assert isinstance(net, NetOp)
        return net

    @collector_paused()
    def with_backward(self) -> "Network":
        """The forward, then ones for each start's gradient, then the backward."""
        gradients = NetOp(self.backward().ops, name=BACKWARD).seal()
        seeds = [generated_op("fill_ones_like", [v], v + GRAD, "seed") for v in self.starts]
        net = NetOp([*self.net.ops, *seeds, gradients]).seal()
        whole = replace(self, net=net, loss=None, no_grad=())
        vars(whole)["forward"] = self  # which `replace` leaves out, so it never outlives the net
        return whole

    @property
    def seeded(self) -> dict[str, str]:
        """The gradients that the net sets to ones, unless they are fed, and whose they are."""
        fills = (op for op in self.net.leaves() if op.type == "fill_ones_like")
        return {op.writes[0]: op.reads[0] for op in fills if op.writes[0] == op.reads[0] + GRAD}

    def results(self) -> dict[str, str]:
        """The final outputs, and the gradients of declared variables, by their users' names."""
        forward = list(self.net.leaves())
        if any(op.is_grad for op in forward):
            forward = [op for op in forward if not _is_backward(op)]
        read = {name for op in forward for name in op.reads}
        outputs = (entry for op in forward for entry in op.output_entries())
        final = {name for slot, name in outputs if not isinstance(slot, Saved)} - read
        wanted = {*final, self._last_loss, *self.seeded.values()}
        wanted |= {name + GRAD for name in self.variables}
        return {name: value for name, value in self.tensors.items() if value in wanted}


def _is_backward(op: Op) -> bool:
    """A saved network does not say which ops were generated, so their types and names must."""
    may_be = op.is_grad or op.type in ("add", "fill_ones_like", "fill_zeros_like")
    return may_be and all(re.search(f"({GRAD}|{ZERO})(@|$)", name) for name in op.writes)
