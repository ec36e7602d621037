"""From problems to scheduled kernels, and on to TVM's virtual machine."""
