"""Checking anyone's function: on NumPy or CuPy arrays, or on PyTorch, JAX or Paddle tensors."""

from .check import OPTIONS, assert_gradients, gradcheck
from .report import FunctionReport

__all__ = ["OPTIONS", "FunctionReport", "assert_gradients", "gradcheck"]
