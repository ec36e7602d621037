"""Kernels for tensors whose channels are the last axis."""
