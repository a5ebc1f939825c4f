"""Functions of one number, on vectors."""

from ..ops.functions import absolute, clip, erf, exp, gelu, hardtanh, log, softplus, sqrt
from .traced import vectorise

for declared in absolute, clip, erf, exp, gelu, hardtanh, log, softplus, sqrt:
    vectorise(declared)
