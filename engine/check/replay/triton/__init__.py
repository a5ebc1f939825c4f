"""Triton kernels on the CPU, in their own types or in float64, by way of its interpreter."""
