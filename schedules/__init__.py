"""The TIR of each implementation. A schedule knows TVM and a problem description, nothing else."""
