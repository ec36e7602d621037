"""Named targets, for tests of a choice: those must not depend on the CPU that runs them."""

_X86 = {"kind": "llvm", "mtriple": "x86_64-linux-gnu", "num-cores": 2}
AVX2 = _X86 | {"mcpu": "x86-64-v3"}
AVX512 = _X86 | {"mcpu": "x86-64-v4"}
