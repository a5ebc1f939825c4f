"""Which of a function's calls are kept to be checked.

Each trait that has been seen is held by one kept call, or is known to have been missed. A call
stays for as long as it holds a trait.
"""

import math
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field

from .calls import Snapshot
from .gaps import Gap
from .traits import Extremes, Priority, Trait, is_masked

FURTHER = 1.05
"""A call is a new extreme if it goes this much further than the one that is kept."""
SMALLER = 4.0
"""The same for a tensor's shrinking, where only an epsilon or an underflow can matter."""


@dataclass(eq=False)
class SampledCall:
    snapshot: Snapshot
    need: Priority = Priority.BRANCH
    """The most pressing, among the traits that it was kept for."""
    step: int = 0


@dataclass
class Selection:
    holders: dict[Trait, SampledCall] = field(default_factory=dict)
    missed: dict[Trait, Gap] = field(default_factory=dict)
    beyond_cap: int = 0
    """The calls that had a new form or setting, when there were too many of those."""
    _values: Counter[Hashable] = field(default_factory=Counter)
    _bounds: dict[Trait, float] = field(default_factory=dict)

    @property
    def samples(self) -> list[SampledCall]:
        return list(dict.fromkeys(self.holders.values()))

    def new_among(self, traits: Iterable[Trait]) -> list[Trait]:
        """One that did not fit is not tried again, since finding that out takes a copy."""
        unheld = (t for t in traits if t not in self.holders)
        new = [t for t in unheld if self.missed.get(t) is not Gap.OVER_BUDGET]
        wanted = [t for t in new if self._values[t.aspect] < t.most or t in self.missed]
        self.beyond_cap += not wanted and any(t.need == Priority.BRANCH for t in new)
        return wanted

    def records_broken_by(self, extremes: Extremes) -> Iterator[Trait]:
        for path, (lowest, highest) in extremes.items():
            depth = 0.0 if is_masked(lowest, highest) else -lowest
            size = max(highest, depth)
            smallness = 1 / size if size > 0 else 0.0
            sides = (
                ("high", highest, FURTHER),
                ("low", depth, FURTHER),
                ("small", smallness, SMALLER),
            )
            for side, value, margin in sides:
                trait = Trait(Priority.EXTREME, (side, path))
                if margin * self._bounds.get(trait, 0.0) < value < math.inf:
                    self._bounds[trait] = value
                    yield trait

    def keep(self, sample: SampledCall, traits: Iterable[Trait]) -> None:
        for trait in traits:
            self._count(trait)
            self.holders[trait] = sample
            self.missed.pop(trait, None)

    def miss(self, traits: Iterable[Trait], gap: Gap) -> None:
        for trait in traits:
            self._count(trait)
            self.missed[trait] = gap

    def drop(self, sample: SampledCall) -> None:
        for trait in [trait for trait, holder in self.holders.items() if holder is sample]:
            del self.holders[trait]
            self.missed[trait] = Gap.OVER_BUDGET

    def _count(self, trait: Trait) -> None:
        self._values[trait.aspect] += trait not in self.holders and trait not in self.missed


def make_room(selections: Iterable[Selection], sample: SampledCall, budget: float) -> bool:
    """Whether `sample` fits, once calls that are needed less have gone. First calls are free."""
    kept = [(selection, selection.samples) for selection in selections]
    free = {id(array) for _, samples in kept for x in samples[:1] for array in x.snapshot.arrays}
    others = [(selection, x) for selection, samples in kept for x in samples[1:]]
    others.sort(key=lambda pair: pair[1].need)

    sizes = {id(array): array.nbytes for array in sample.snapshot.arrays}
    for count in range(len(others) + 1):
        if sum(size for key, size in sizes.items() if key not in free) > budget:
            leaving = others[count - 1 :]
            if not count or leaving[0][1].need <= sample.need:
                return False
            for selection, x in leaving:
                selection.drop(x)
            break
        if count < len(others):
            sizes |= {id(array): array.nbytes for array in others[count][1].snapshot.arrays}
    return True
