"""Searches implementations and their parameters on a device."""
