"""The public names for declaring an operator."""

from .arrays import Array, ArrayModule
from .declaration import Operator, Slot
from .errors import InputError, require
from .registry import composite, operator
from .samples import Sample, ids, sequences, tied, uniform
from .spec import Sequences, Spec
from .variable import Variable

__all__ = [
    "Array",
    "ArrayModule",
    "InputError",
    "Operator",
    "Sample",
    "Sequences",
    "Slot",
    "Spec",
    "Variable",
    "composite",
    "ids",
    "operator",
    "require",
    "sequences",
    "tied",
    "uniform",
]
