"""A sequence of ops that acts as one."""

from collections.abc import Callable, Iterable, Iterator

from ...kernels.errors import require
from .op import Op


class NetOp:
    """Built by appending and inserting, then sealed. Nested nets share one namespace."""

    def __init__(self, ops: Iterable["Op | NetOp"] = (), *, name: str = "", type: str = "net"):
        self.name = name
        self.type = type
        """`net`, or the composite that this net stands for."""
        self.sealed = False
        self.inputs: tuple[str, ...] = ()
        """What the net reads before it writes it. Like the next two, this is set by `seal`."""
        self.outputs: tuple[str, ...] = ()
        """Everything that the net writes."""
        self.temporaries: tuple[str, ...] = ()
        """The outputs that the net itself goes on to read."""
        self._ops: list[Op | NetOp] = []
        for op in ops:
            self.append(op)

    @property
    def ops(self) -> tuple["Op | NetOp", ...]:
        return tuple(self._ops)

    def append(self, op: "Op | NetOp") -> None:
        self.insert(len(self._ops), op)

    def insert(self, position: int, op: "Op | NetOp") -> None:
        require(not self.sealed, "a sealed net cannot be changed")
        require(isinstance(op, Op) or op.sealed, "seal a net before nesting it")
        count = len(self._ops)
        require(0 <= position <= count, f"position {position} is outside a net of {count} ops")
        self._ops.insert(position, op)

    def seal(self) -> "NetOp":
        inputs: dict[str, None] = {}
        is_read: dict[str, bool] = {}
        for op in self.leaves():
            for name in op.reads:
                if name in is_read:
                    is_read[name] = True
                else:
                    inputs[name] = None
            is_read.update(dict.fromkeys(op.writes, False))
        self.inputs, self.outputs = tuple(inputs), tuple(is_read)
        self.temporaries = tuple(name for name, read in is_read.items() if read)
        self.sealed = True
        return self

    def map(self, change: Callable[[Op], "Op | NetOp"]) -> "NetOp":
        """The same nesting, with `change` applied to each plain op in the order that they run."""
        ops = [op.map(change) if isinstance(op, NetOp) else change(op) for op in self._ops]
        return NetOp(ops, name=self.name, type=self.type).seal()

    def leaves(self) -> Iterator[Op]:
        """The plain ops, in the order that they run."""
        for op in self._ops:
            yield from op.leaves()
