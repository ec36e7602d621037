"""CPU kernels that each stand for a chain of operators."""
