"""Checks results against references, and finds the node that goes wrong."""
