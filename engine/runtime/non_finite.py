"""Follows a NaN or an infinity back to the op that made it.

The first one in a step is no guide: a mask's infinities are harmless, and come early.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from ...kernels.arrays import Array, module_of
from ..graph.op import Op
from .executor import Program


@dataclass(frozen=True)
class Origin:
    op: Op | None
    """The op that made it or, if it was fed, the first that read it."""
    variable: str
    is_fed: bool = False
    cause: "Origin | None" = None
    """Of the infinity that a NaN was made from."""

    def __str__(self) -> str:
        if self.is_fed:
            whose = f"{self.op}: its input" if self.op else "the input"
            return f"{whose} {self.variable!r} holds a NaN or an infinity"
        made = f"{self.op}: made the first NaN or infinity, in {self.variable!r}"
        if not self.cause:
            return made
        holder = "in the input" if self.cause.is_fed else f"that {self.cause.op} made in"
        source = f"an infinity {holder} {self.cause.variable!r}"
        return f"{self.op}: made the first NaN, in {self.variable!r}, from {source}"

    def document(self) -> dict[str, object]:
        op = None if self.is_fed else self.op
        return {
            "type": op and op.type,
            "name": op and (op.name or op.writes[0]),
            "place": op and op.place,
            "variable": self.variable,
            "infinity": self.cause and self.cause.document(),
            "message": str(self),
        }


class NonFinite:
    """Steps a program, and notes which tensors hold a NaN and which an infinity."""

    def __init__(self, program: Program) -> None:
        self.nans: set[str] = set()
        self.infinities: set[str] = set()
        self._writers: dict[str, Op] = {}
        for name in program.inputs.keys() & program.scope.keys():
            self._note(name, program.scope[name])
        for call in program.trace():
            for name in call.op.writes:
                self._writers[name] = call.op
                self._note(name, program.scope[name])

    def behind(self, names: Iterable[str]) -> Origin | None:
        """Where the first NaN among these came from, or failing that the first infinity."""
        names = list(names)
        if nan := next((name for name in names if name in self.nans), None):
            origin = self._followed(nan, self.nans)
            reads = origin.op.values_read if origin.op and not origin.is_fed else ()
            return Origin(origin.op, origin.variable, origin.is_fed, self.behind(reads))
        infinite = next((name for name in names if name in self.infinities), None)
        return self._followed(infinite, self.infinities) if infinite else None

    def _followed(self, name: str, holders: set[str]) -> Origin:
        reader = None
        while op := self._writers.get(name):
            # The last, since a grad op's last input is the gradient that it passes on.
            sources = [source for source in op.values_read if source in holders]
            if not sources:
                return Origin(op, name)
            name, reader = sources[-1], op
        return Origin(reader, name, is_fed=True)

    def _note(self, name: str, tensor: Array) -> None:
        xp = module_of(tensor)
        if tensor.dtype.kind == "f" and not xp.isfinite(tensor).all():
            self.nans.update([name] if xp.isnan(tensor).any() else [])
            self.infinities.update([name] if xp.isinf(tensor).any() else [])
