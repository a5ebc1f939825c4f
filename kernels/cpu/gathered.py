"""A matrix that is never built: its element (i, j) is `values[rows[i] + columns[j]]`.

Columns that are neighbours in memory form runs of up to a vector, and each run moves at once.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ..arrays import Array
from .vector import (
    Index,
    Lookahead,
    Mask,
    Size,
    Tensor,
    Vector,
    blocks,
    first_lanes,
    loop,
    when,
    width,
)

_ROWS = 8
"""The rows that are read to their end before the next ones, so that they are fetched ahead."""


def runs_of(lines: Array, across: int, panel: int, lanes: int) -> tuple[Array, Array]:
    """Each run's offset, panel, place in that panel and length, and each panel's first run.

    The columns are `across` neighbours from each offset in `lines`.
    """
    count, jumps = len(lines) * across, 1 + np.flatnonzero(np.diff(lines) != across)
    breaks = np.union1d(jumps * across, np.arange(0, count, panel))
    vectors = -(-np.diff(breaks, append=count) // lanes)
    since_break = np.arange(vectors.sum()) - (vectors.cumsum() - vectors).repeat(vectors)
    starts = breaks.repeat(vectors) + lanes * since_break
    offsets, (panels, places) = lines[starts // across] + starts % across, np.divmod(starts, panel)
    runs = np.stack([offsets, panels, places, np.diff(starts, append=count)], 1)
    return runs, np.searchsorted(panels, np.arange(panels[-1] + 2))


@dataclass(frozen=True)
class Gathered:
    values: Tensor
    rows: Tensor
    runs: Tensor
    first_runs: Tensor

    @property
    def panels(self) -> Size:
        return self.first_runs.shape[0] - 1

    def __getitem__(self, rows: Index | slice) -> "Gathered":
        return Gathered(self.values, self.rows[rows], self.runs, self.first_runs)

    def read(self, panels: slice, target: Tensor) -> None:
        """Into [panel, row, column]."""
        for some in blocks(self.rows.shape[0], _ROWS):
            for offset, panel, place, mask in self._runs(panels.start, panels.stop):
                for row in loop(some.start, some.stop):
                    value = self.values.load(self.rows[row] + offset, mask)
                    target[panel - panels.start, row].store(place, value, mask)

    def write(self, panel: Index, source: Tensor, bias: Tensor | None) -> None:
        """From [row, column], with a number added to each row."""
        for offset, _, place, mask in self._runs(panel, panel + 1):
            for row in loop(0, self.rows.shape[0]):
                value: Vector = source[row].load(place, mask)
                self.values.store(
                    self.rows[row] + offset, value + bias[row] if bias else value, mask
                )

    def add(self, panel: Index, source: Tensor) -> None:
        """A row at a time, as the next may overlap it, and would wait for each store."""
        for row in loop(0, self.rows.shape[0]):
            first = self.rows[row]
            for offset, _, place, mask in self._runs(panel, panel + 1):
                self.values.add(first + offset, source[row].load(place, mask), mask)

    def lookahead(self, panels: slice, turns: Size) -> Lookahead:
        runs = self.runs[self.first_runs[panels.start] : self.first_runs[panels.stop]]

        def fetch(row: Index, run: Index) -> None:
            self.values.prefetch(self.rows[row] + runs[run, 0])

        return Lookahead(self.rows.shape[0], runs.shape[0], fetch, turns)

    def prefetch(self, panel: Index) -> None:
        for run in loop(self.first_runs[panel], self.first_runs[panel + 1]):
            for row in loop(0, self.rows.shape[0]):
                self.values.prefetch(self.rows[row] + self.runs[run, 0])

    def _runs(self, start: Index, stop: Index) -> Iterator[tuple[Index, Index, Index, Mask]]:
        """Of these panels. A whole vector has code of its own, as AMD's masked stores are slow."""
        for run in loop(self.first_runs[start], self.first_runs[stop]):
            offset, panel, place, length = (self.runs[run, field] for field in range(4))
            with when(length > width() - 1):
                yield offset, panel, place, None
            with when(length < width()):
                yield offset, panel, place, first_lanes(length)
