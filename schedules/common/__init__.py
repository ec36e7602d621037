"""Parts of kernels that CPUs and GPUs share."""
