"""Kernels that only multiply-add, or only read: they measure the limits of a machine."""

import functools
import operator

from tvm import tirx

from tvm_ext.hardware.machine import Machine
from tvm_ext.problems import TensorSpec
from tvm_ext.schedules.cpu.micro.registers import across_lanes
from tvm_ext.schedules.dsl.builder import Builder, Lanes, Memory, constant
from tvm_ext.schedules.dsl.index import maximum

PARTS = 240  # work items: divisible by most thread counts
_CHAINS = 12  # covers the latency of two multiply-add units, and fits 16 registers
_STEPS = 1 << 14
_STREAMS = 4


def _parameters(k: Builder, dtype: str) -> tuple[Memory, Memory]:
    """Every probe takes an array of at least `PARTS` elements, and gives `PARTS`."""
    return k.parameter("data", TensorSpec(("n",), dtype)), k.parameter(
        "sums", TensorSpec((PARTS,), dtype)
    )


def _finished(k: Builder) -> tirx.PrimFunc:
    return k.finish().with_attr("global_symbol", "main")


def clock() -> tuple[tirx.PrimFunc, int]:
    """Integer steps that each wait one cycle for the last, and how many they are."""
    k = Builder()
    data, sums = _parameters(k, "float32")
    a, b = (k.let(tirx.reinterpret("int32", data[n])) for n in range(2))
    value = k.variable(a)
    for _ in k.loop(PARTS * _STEPS // 8):
        for _ in range(8):
            value.set(k.let((value.value ^ a) + b))
    sums[0] = tirx.reinterpret("float32", value.value)
    return _finished(k), 2 * PARTS * _STEPS


def multiply_add(machine: Machine, dtype: str, count: int = _CHAINS) -> tuple[tirx.PrimFunc, int]:
    """With `count` sums side by side, and its floating-point operations."""
    k, width = Builder(), machine.lanes(dtype)
    data, sums = _parameters(k, dtype)
    for (part,) in k.parallel([PARTS], threaded=True):
        factor = k.let(data.load(part, Lanes(width), stride=0))
        chains = [k.variable(constant(n, dtype, width)) for n in range(count)]
        for _ in k.loop(_STEPS * _CHAINS // count):
            for chain in chains:
                chain.set(chain.value * factor + factor)
        total = functools.reduce(operator.add, (chain.value for chain in chains))
        sums[part] = across_lanes(k, total, operator.add)
    return _finished(k), 2 * PARTS * (_STEPS * _CHAINS // count) * count * width


def read(machine: Machine, least_bytes: int = 0) -> tirx.PrimFunc:
    """Sums an array, rounded down to whole steps, as often as that fits into `least_bytes`."""
    k, width = Builder(), machine.lanes("float32")
    data, sums = _parameters(k, "float32")
    for worker in k.workers(threaded=True):
        steps = k.let(k.size("n") // (worker.total * _STREAMS * 2 * width))
        chains = [k.variable(constant(0, "float32", width)) for _ in range(2 * _STREAMS)]
        for _, step in k.grid([maximum(least_bytes // 4 // k.size("n"), 1), steps]):
            for n, chain in enumerate(chains):
                vector = 2 * ((worker.number * _STREAMS + n // 2) * steps + step) + n % 2
                chain.add(data.load(vector * width, Lanes(width)))
        total = functools.reduce(operator.add, (chain.value for chain in chains))
        sums[worker.number % PARTS] = across_lanes(k, total, operator.add)
    return _finished(k)
