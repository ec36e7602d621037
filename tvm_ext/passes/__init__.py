"""The Relax passes that turn a frontend's module into scheduled kernels."""
