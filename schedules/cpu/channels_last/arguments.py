"""The parameters of a channels-last kernel, and the way from a position to its output."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from tvm_ext.hardware.machine import Machine, item_bytes
from tvm_ext.problems import Convolution, TensorSpec, nominal
from tvm_ext.schedules.common.elementwise import CHEAP, Epilogue
from tvm_ext.schedules.cpu.sinks.output import Output
from tvm_ext.schedules.dsl.builder import Builder
from tvm_ext.schedules.dsl.index import Index, row_major_strides

# Up to so many cheap steps are copied for each accumulator, which saves a trip through memory.
_SHORT_STEPS = 4
_ASSUMED_SIZE = 96


def outgrows_cache(spec: TensorSpec, machine: Machine) -> bool:
    """Whether a tensor is far enough from the cores for prefetches to pay."""
    batch, *rest = spec.shape
    elements = nominal(batch, 1) * math.prod(nominal(size, _ASSUMED_SIZE) for size in rest)
    return elements * item_bytes(spec.dtype) > machine.l2_bytes


class ByPosition(NamedTuple):
    """An output whose positions are numbered. Without `sizes`, its grid has one axis of them."""

    output: Output
    sizes: Sequence[Index]

    def at(self, k: Builder, position: Index) -> Output:
        position = k.let(position)
        return self.output.at(k, k.unravel(position, self.sizes) if self.sizes else [position])


class Arguments:
    """`packed` has the specs that replace those of the problem's inputs, by position."""

    def __init__(self, k: Builder, problem: Convolution, packed: dict[int, TensorSpec]) -> None:
        self._k, self._problem = k, problem
        inputs = [k.parameter("input", packed.get(n, x)) for n, x in enumerate(problem.inputs)]
        self.data, self.weights = inputs[:2]
        if problem.quantisation:
            self.data_zero, self.weights_zero, self.bias, self.totals = inputs[2:]
        self._epilogue, steps = Epilogue(k, problem.epilogue), problem.epilogue.steps
        self.is_short = len(steps) <= _SHORT_STEPS and all(step.op in CHEAP for step in steps)

    def output(self) -> ByPosition:
        """Declares the last parameter."""
        k, spec, epilogue = self._k, self._problem.output, self._epilogue
        whole = Output.of(
            epilogue, k.parameter("output", spec), row_major_strides(k.sizes(spec.shape))
        )
        outers = [x.shape[:-1] for x in (*epilogue.program.operands, spec)]
        if any(x != outers[-1] and set(x) != {1} for x in outers):
            return ByPosition(whole, k.sizes(outers[-1]))
        flat = [
            tensor._replace(
                strides=[x.shape[-1] * (x.shape[:-1] == outers[-1]), tensor.strides[-1]]
            )
            for tensor, x in zip(whole.tensors, (*epilogue.program.operands, spec))
        ]
        return ByPosition(whole._replace(tensors=flat), ())
