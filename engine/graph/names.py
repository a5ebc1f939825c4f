"""Generated names that keep clear of a user's."""

from collections import Counter
from collections.abc import Iterable


class Names:
    def __init__(self, taken: Iterable[str]) -> None:
        self._taken = set(taken)
        self._counts: Counter[str] = Counter()

    def fresh(self, wish: str) -> str:
        """`wish` if it is free, or else the next free one of `wish@1`, `wish@2` and so on."""
        name = wish
        while name in self._taken:
            self._counts[wish] += 1
            name = f"{wish}@{self._counts[wish]}"
        self._taken.add(name)
        return name
