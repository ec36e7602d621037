"""Einsums and matrix products on a CPU."""
