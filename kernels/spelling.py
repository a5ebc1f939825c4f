"""The known name that is nearest to a misspelt one."""

import bisect
import difflib
from collections.abc import Iterable

_FULL_SEARCH = 2000
"""Comparisons that may go to searching every name, before only neighbours are searched."""
_NEIGHBOURS = 2
_MAX_LENGTH = 256  # a comparison is more than linear in the length
_MAX_CHOICES = 8


class Vocabulary:
    """Many look-ups among many names take about linear time, so share one between them."""

    def __init__(self, names: Iterable[str]) -> None:
        self._names = list(names)
        self._by_folded = {name.casefold(): name for name in self._names}
        self._forwards = sorted(self._by_folded)
        self._backwards = sorted(name[::-1] for name in self._by_folded)
        self._budget = _FULL_SEARCH

    def nearest(self, name: str, cutoff: float = 0.6) -> str | None:
        folded = name.casefold()
        if len(folded) > _MAX_LENGTH:
            return None
        self._budget -= len(self._forwards)
        candidates = self._forwards
        if self._budget < 0:  # a slip leaves the start or the end of a name as it was
            candidates = _around(folded, self._forwards)
            candidates += (other[::-1] for other in _around(folded[::-1], self._backwards))
        close = difflib.get_close_matches(folded, candidates, 1, cutoff)
        return self._by_folded[close[0]] if close else None

    def unknown(self, kind: str, name: str) -> str:
        """Say that `name` is unknown, with the nearest name or, if they are few, all of them."""
        problem = f"unknown {kind} {name!r}"
        if close := self.nearest(name):
            return f"{problem}; did you mean {close!r}?"
        if 0 < len(self._names) <= _MAX_CHOICES:
            shown = (repr(choice[:_MAX_LENGTH]) for choice in self._names)
            return f"{problem}; the choices are {', '.join(shown)}"
        return problem


def _around(name: str, ordered: list[str]) -> list[str]:
    position = bisect.bisect(ordered, name)
    return ordered[max(0, position - _NEIGHBOURS) : position + _NEIGHBOURS]
