"""Explaining a fault: how much is wrong, where, and what the mistake probably was."""

import numpy as np

from .report import Diagnosis
from .witness import Fault


def diagnose(fault: Fault, rng: np.random.Generator) -> Diagnosis:
    return Diagnosis()
