"""Implementations of the operators that converters call through `ir.primitives`."""

from tvm_ext.strategies.table import Implementation

IMPLEMENTATIONS: list[Implementation] = []
