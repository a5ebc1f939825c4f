"""A net's ops with who writes and reads each value, as rules replace them."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ....kernels import registry
from ....kernels.errors import InputError
from ....kernels.spec import Spec
from ....kernels.variable import Variable
from ..infer import infer, infer_op
from ..names import Names
from ..op import Op

Rule = Callable[["Flow", Op], str | None]
"""Drafts ops that give what an op gives, and returns that name. None if it does not apply."""
Place = tuple[int, ...]
"""Ops run in this order. One that replaces another extends its place, and so keeps its turn."""


class Flow:
    def __init__(
        self,
        ops: Sequence[Op],
        inputs: Mapping[str, Spec],
        constants: Mapping[str, Variable],
        pinned: set[str],
    ) -> None:
        self.specs, self.constants = infer(ops, inputs), constants
        self.pinned = pinned
        """Values that no fused op may hide: someone asks for them, or a gradient stops there."""
        self.writer: dict[str, Op] = {}
        self.readers: defaultdict[str, set[Op]] = defaultdict(set)
        self.places: dict[Op, Place] = {}
        self._kinds = registry.as_built_in()
        self._names = Names(self.specs)
        self._draft: list[Op] = []
        self._count = 0
        for position, op in enumerate(ops):
            self._enter(op, (position,))

    @property
    def ops(self) -> list[Op]:
        return sorted(self.places, key=self.places.__getitem__)

    def kind(self, op: Op) -> str:
        """Its type, or nothing if a plugin has a hand in it: a user's kernel always runs."""
        return self._kinds.get(op.operator, "")

    def source(self, name: str | None, *kinds: str, readers: int = 1) -> Op | None:
        """The op that writes `name`, if it is of such a kind and may become part of another."""
        if name not in self.writer or name in self.pinned or len(self.readers[name]) > readers:
            return None
        op = self.writer[name]
        return op if self.kind(op) in kinds and len(op.writes) == 1 else None

    def add(self, kind: str, *inputs: str | Sequence[str] | None, **attrs: Any) -> str:
        """Draft an op, from an entry for each input slot. Gives the name of its first output."""
        return self.add_many(kind, inputs, attrs, 1)[0]

    def add_many(
        self, kind: str, inputs: Sequence[Any], attrs: Mapping[str, Any], count: int
    ) -> list[str]:
        operator = registry.built_in(kind)
        entries = [(entry,) if isinstance(entry, str) else tuple(entry or ()) for entry in inputs]
        entries += [()] * (len(operator.inputs) - len(entries))
        names = [self._names.fresh(f"@{kind}") for _ in range(count)]
        written = [tuple(names)] if len(operator.outputs) == 1 else [(name,) for name in names]
        op = Op(
            operator,
            {slot.name: entry for slot, entry in zip(operator.inputs, entries)},
            {slot.name: entry for slot, entry in zip(operator.outputs, written)},
            {name: attrs.get(name, each.default) for name, each in operator.attributes.items()},
        )
        self.specs |= infer_op(op, self.specs)
        self._draft.append(op)
        return names

    def apply(self, rules: Sequence[Rule]) -> None:
        """To each op in turn, and again to what takes its place."""
        for op in self.ops:
            while op in self.places and any(self.tried(rule, op) for rule in rules):
                op = self.writer[op.writes[0]]

    def tried(self, rule: Rule, op: Op) -> bool:
        """A rule need not vet shapes: its draft counts only if the result's spec is the same."""
        try:
            result = rule(self, op) if self.kind(op) and len(op.writes) == 1 else None
        except InputError:
            result = None
        if result is None or self.specs[result] != self.specs[op.writes[0]]:
            self._draft.clear()
            return False
        self.commit([op], [result])
        return True

    def commit(self, old: Sequence[Op], results: Sequence[str]) -> None:
        """The draft takes the place of the first of `old`, and `results` their outputs' names."""
        names = dict(zip(results, (op.writes[0] for op in old)))
        place, first = self.places[old[0]], old[0]
        draft, self._draft = self._draft, []
        for op in draft:
            named = replace(op, name=first.name, place=first.place)
            self._enter(named.renamed(str, lambda name: names.get(name, name)), place)
        for op in old:
            self.remove(op)

    def redirect(self, names: Mapping[str, str]) -> None:
        """Have every op read the new name for an old one. Each is rewritten once for them all."""
        readers = {op for name in names for op in self.readers[name]}
        for op in sorted(readers, key=self.places.__getitem__):
            self._enter(op.renamed(lambda name: names.get(name, name), str), self.places[op])
            self.remove(op)

    def remove(self, op: Op) -> None:
        """And whatever only it needed."""
        pending = [op]
        while pending:
            del self.places[op := pending.pop()]
            for name in op.reads:
                self.readers[name].discard(op)
            pending += {self.writer[name] for name in op.reads if self._is_spare(name)}

    def _is_spare(self, name: str) -> bool:
        writes = self.writer[name].writes if name in self.writer else ()
        return bool(writes) and not any(v in self.pinned or self.readers[v] for v in writes)

    def _enter(self, op: Op, place: Place) -> None:
        self._count += 1
        self.places[op] = (*place, self._count)
        self.writer |= dict.fromkeys(op.writes, op)
        for name in op.reads:
            self.readers[name].add(op)


def both_ways(op: Op) -> Iterator[tuple[str, str]]:
    """The operands of a sum or a product."""
    a, b = op.reads
    yield from ((a, b), (b, a))
