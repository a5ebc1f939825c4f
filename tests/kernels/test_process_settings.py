"""Fast kernels under settings that other software makes for the whole process."""

import os
import subprocess
import sys

import pytest

SIGMOID = """
import numpy as np
from paddle_netop.engine import create_op, run

scope = {"x": np.linspace(-9, 9, 90_000, dtype="f4")}
run(create_op({"type": "sigmoid", "inputs": ["x"], "outputs": ["y"]}), scope)
np.testing.assert_allclose(scope["y"], 1 / (1 + np.exp(-scope["x"])), 1e-5)
"""


def test_numbas_switch_for_debugging():
    environment = os.environ | {"NUMBA_DISABLE_JIT": "1"}
    subprocess.run([sys.executable, "-c", SIGMOID], env=environment, check=True)


@pytest.mark.frameworks
def test_subnormal_numbers_that_are_flushed_to_zero(tmp_path):
    flushing = "import torch; torch.set_flush_denormal(True)"
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", flushing + SIGMOID], env=environment, check=True)
