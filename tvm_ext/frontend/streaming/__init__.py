"""Rewrites a convolutional model as one step of a stream. Nothing here needs TVM."""
