"""Kernels for GPUs, shared by CUDA and OpenCL."""
