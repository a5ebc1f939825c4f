"""A confirmed mismatch, and the witness that a report gives for it."""

from dataclasses import dataclass

from ....kernels.arrays import Array, to_host
from ..reductions import thinned
from ..report import Witness
from .restriction import Restriction

LISTED = 64
"""How many elements a witness names."""


@dataclass(frozen=True)
class Fault:
    f: Restriction
    elements: Array
    analytic: float
    numeric: float
    step: float
    reason: str = "the gradient disagrees with finite differences"
    is_certain: bool = True
    """Or else a right gradient could show the same, and `reason` says how."""

    def witness(self) -> Witness:
        places = [self.f.locate(int(k)) for k in to_host(self._listed())]
        position, index = places[0]
        indices = tuple(index for owner, index in places if owner == position)
        return Witness(position, index, self.analytic, self.numeric, indices, self.elements.size)

    def _listed(self) -> Array:
        """Of a large set, some from all over, and those that hold most of a sparse gradient."""
        xp, elements = self.f.xp, self.elements
        if elements.size <= LISTED:
            return elements
        largest = elements[xp.argsort(abs(self.f.gradient[elements]))[-LISTED // 2 :]]
        return xp.unique(xp.concatenate([thinned(elements, LISTED // 2), largest]))
