"""Convolutions and transposed convolutions on a CPU."""
