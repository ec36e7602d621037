"""Kernels on OpenCL images, which Adreno reads through its texture cache."""
