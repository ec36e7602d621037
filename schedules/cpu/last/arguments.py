"""The parameters of a channels-last kernel, and the way from a finished sum to the output."""

import math
from collections.abc import Sequence

import numpy as np

from tvm_ext.hardware.machine import Machine, item_bytes
from tvm_ext.problems import ChannelsLast, TensorSpec, nominal
from tvm_ext.schedules.common.elementwise import CHEAP, Epilogue
from tvm_ext.schedules.dsl.builder import Builder, Lanes, cast, like
from tvm_ext.schedules.dsl.index import Expr, Index, dot

# Up to so many cheap steps are copied for each accumulator, which saves a trip through memory.
_SHORT_STEPS = 4
_ASSUMED_SIZE = 96


def shift(dtype: str, wanted: str) -> int:
    """What is added to bytes of one type, and to their zero point, to make them fit the other."""
    return {("uint8", "int8"): -128, ("int8", "uint8"): 128}.get((dtype, wanted), 0)


def converted(value: Expr, dtype: str, wanted: str) -> Expr:
    """Shifting by 128 in a byte flips its top bit."""
    value = cast(value, wanted)
    return value ^ like(value, shift(dtype, wanted)) if shift(dtype, wanted) else value


def outgrows_cache(spec: TensorSpec, machine: Machine) -> bool:
    """Whether a tensor is far enough from the cores for prefetches to pay."""
    batch, *rest = spec.shape
    elements = nominal(batch, 1) * math.prod(nominal(size, _ASSUMED_SIZE) for size in rest)
    return elements * item_bytes(spec.dtype) > machine.l2_bytes


class Arguments:
    """`packed` has the specs that replace those of the problem's inputs, by position."""

    def __init__(
        self,
        k: Builder,
        problem: ChannelsLast,
        packed: dict[int, TensorSpec],
        tables: Sequence[np.ndarray] = (),
    ) -> None:
        self._k, self._problem = k, problem
        inputs = [k.parameter("input", packed.get(n, x)) for n, x in enumerate(problem.inputs)]
        self.data, self.weights = inputs[:2]
        if problem.levels:
            self.data_zero, self.weights_zero, self.bias, self.totals = inputs[2:]
        self._epilogue = Epilogue(k, problem.epilogue)
        self.tables = [k.parameter("table", TensorSpec(x.shape, x.dtype.name)) for x in tables]
        self.output = k.parameter("output", problem.output)
        steps = problem.epilogue.steps
        self.is_short = len(steps) <= _SHORT_STEPS and all(step.op in CHEAP for step in steps)

    def locate(self, position: Index) -> list[Index]:
        """Where a position's channels start in the output, and then in each operand."""
        k, (*outer, channels) = self._k, self._problem.output.shape
        offsets = [position * channels]
        for spec, strides in zip(self._problem.epilogue.operands, self._epilogue.strides):
            if list(spec.shape[:-1]) == outer:
                offsets.append(position * spec.shape[-1])
            else:
                is_shared = all(size == 1 for size in spec.shape[:-1])
                offsets.append(
                    0 if is_shared else dot(k.unravel(position, k.sizes(outer)), strides)
                )
        return [k.let(offset) for offset in offsets]

    def write(self, place: Sequence[Index], channel: Index, sums: Expr, lanes: Lanes) -> None:
        """`place` is from `locate`."""
        steps = [strides[-1] for strides in self._epilogue.strides]
        offsets = [offset + channel * step for offset, step in zip(place[1:], steps)]
        if self._problem.dtype != "int32":
            sums = self._epilogue.apply(cast(sums, "float32"), lanes, offsets, steps)
        if self._problem.dtype != "float32":
            sums = cast(sums, "int32")  # on the way to bytes, since only this has an instruction
        self.output.store(place[0] + channel, sums, lanes)
