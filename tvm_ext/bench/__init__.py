"""Times tvm-ext beside its peers. docs/benchmarks.md gives the method."""
