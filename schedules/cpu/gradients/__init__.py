"""The kernels of a backward pass that no forward kernel can stand in for."""
