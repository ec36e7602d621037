"""Kernels that are written once for CPUs and GPUs."""
