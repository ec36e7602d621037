"""Kernels that only multiply-add, or only read: they measure the limits of a machine."""

import functools
import operator

from tvm import tirx

from tvm_ext.hardware.machine import Machine
from tvm_ext.problems import TensorSpec
from tvm_ext.schedules.cpu.micro.registers import across_lanes
from tvm_ext.schedules.dsl.builder import Builder, Lanes, constant

PARTS = 240  # work items: divisible by most thread counts
_CHAINS = 12  # covers the latency of two multiply-add units, and fits 16 registers
_STEPS = 1 << 14
_STREAMS = 4


def multiply_add(machine: Machine, dtype: str) -> tuple[tirx.PrimFunc, int]:
    """A function of one array of `PARTS` elements, and its floating-point operations."""
    k, width = Builder(), machine.lanes(dtype)
    data = k.parameter("data", TensorSpec((PARTS,), dtype))
    for (part,) in k.parallel([PARTS], threaded=True):
        factor = k.let(data.load(part, Lanes(width), stride=0))
        chains = [k.variable(constant(n, dtype, width)) for n in range(_CHAINS)]
        for _ in k.loop(_STEPS):
            for chain in chains:
                chain.set(chain.value * factor + factor)
        total = functools.reduce(operator.add, (chain.value for chain in chains))
        data[part] = across_lanes(k, total, operator.add)
    return k.finish().with_attr("global_symbol", "main"), 2 * PARTS * _STEPS * _CHAINS * width


def read(machine: Machine) -> tirx.PrimFunc:
    """Sums a float32 array of any length, rounded down to whole steps, into `PARTS` sums."""
    k, width = Builder(), machine.lanes("float32")
    data = k.parameter("data", TensorSpec(("n",), "float32"))
    sums = k.parameter("sums", TensorSpec((PARTS,), "float32"))
    for worker in k.workers(threaded=True):
        steps = k.let(k.size("n") // (worker.total * _STREAMS * width))
        chains = [k.variable(constant(0, "float32", width)) for _ in range(_STREAMS)]
        for step in k.loop(steps):
            for n, chain in enumerate(chains):
                vector = (worker.number * _STREAMS + n) * steps + step
                chain.add(data.load(vector * width, Lanes(width)))
        total = functools.reduce(operator.add, (chain.value for chain in chains))
        sums[worker.number % PARTS] = across_lanes(k, total, operator.add)
    return k.finish().with_attr("global_symbol", "main")
