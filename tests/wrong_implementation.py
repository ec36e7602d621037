"""A plugin whose transposed convolution is shifted by one element."""

import dataclasses

import tvm_ext
from tvm_ext.schedules.common import naive


def build(problem, machine, choice):
    return naive.convolution(dataclasses.replace(problem, pads=tuple(n + 1 for n in problem.pads)))


tvm_ext.register(tvm_ext.Implementation("conv_transpose", "shifted", build, target_kind="any"))
