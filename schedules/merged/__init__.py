"""Kernels that evaluate several of a GPU's small steps in one launch."""
