"""The stand-in fails a kernel that a GPU could get wrong."""

import re
import signal

import cuda_stand_in
import numpy as np
import pytest
from graphs import Graph, skip_unless_usable
from processes import python

import tvm_ext
from tvm_ext.hardware import nvcc


@pytest.fixture(autouse=True)
def on_the_stand_in(monkeypatch):
    skip_unless_usable("cuda")
    cuda_stand_in.count("launches")
    monkeypatch.setattr(Graph, "target", "cuda")


def convolution():
    g = Graph()
    g.Conv(g.input(g.normal(1, 40, 7, 7)), g.normal(40, 40, 3, 3))
    return g


def exponential():
    g = Graph()
    g.Exp(g.input(g.normal(1000), ["n"]))
    return g


@pytest.mark.parametrize(
    ("make", "pattern", "replacement", "message"),
    [
        (convolution, r"__syncthreads\(\);", "", "a barrier is missing"),
        (convolution, r"cp\.async\.wait_group \d;", "", "elements differ"),
        (exponential, r"\bif \(.*\) \{", "if (true) {", "out of bounds"),
        (exponential, r"\*\(uint4\*\)\(", "*(uint4*)(1 + ", "misaligned|out of bounds"),
        (exponential, r"__launch_bounds__\(256\)", "__launch_bounds__(128)", "too many threads"),
    ],
    ids=["barrier", "wait", "bounds", "alignment", "threads"],
)
def test_a_planted_fault_is_caught(make, pattern, replacement, message, monkeypatch):
    assemble = nvcc.fatbin

    def spoilt(source, architectures):
        changed, count = re.subn(pattern, replacement, source)
        assert count
        return assemble(changed, architectures)

    monkeypatch.setattr(nvcc, "fatbin", spoilt)
    with pytest.raises((tvm_ext.Error, AssertionError), match=message):
        make().verify(cache=False)


def test_bank_conflicts_are_counted(monkeypatch):
    """A square of 32 is transposed through shared memory, whose rows are padded to 33."""
    g, assemble, counts = Graph(), nvcc.fatbin, [cuda_stand_in.count("bank conflicts")]
    g.Transpose(g.input(g.normal(31, 31)))
    for pitch in ("33", "32"):
        monkeypatch.setattr(nvcc, "fatbin", lambda x, y, n=pitch: assemble(x.replace("33", n), y))
        g.run(cache=False)
        counts.append(cuda_stand_in.count("bank conflicts"))
    assert counts[0] == counts[1] < counts[2] - 30 * 30


def test_the_host_cannot_read_device_memory(monkeypatch):
    cuda_stand_in.for_children(monkeypatch)
    code = """
        import ctypes
        address = ctypes.c_void_p()
        assert ctypes.CDLL(None).cudaMalloc(ctypes.byref(address), ctypes.c_size_t(64)) == 0
        ctypes.string_at(address, 1)
    """
    python(code, status=-signal.SIGSEGV)


def test_more_rows_than_a_grid_is_high():
    g = Graph()
    g.CumSum(g.input(np.ones((70_000, 2), np.float32), ["rows", 2]), np.int64(1))
    g.verify()
