"""Fused CPU kernels. `NAME.py` speeds up the operators of `ops/NAME.py`."""
