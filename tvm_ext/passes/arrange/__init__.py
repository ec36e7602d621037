"""Puts the channels last where a CPU's kernels gain by that: in integer layers and in chains."""
