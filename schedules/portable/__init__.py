"""Kernels for primitives, each written once for CPUs and GPUs."""
