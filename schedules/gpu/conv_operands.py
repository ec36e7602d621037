"""The parameters of a GPU convolution, with its prologue and epilogue applied."""

from collections.abc import Sequence

import numpy as np

from tvm_ext.problems import Convolution, TensorSpec
from tvm_ext.schedules.common.elementwise import Epilogue, evaluate
from tvm_ext.schedules.dsl.builder import SCALAR
from tvm_ext.schedules.dsl.index import Expr, Index, dot, row_major_strides
from tvm_ext.schedules.gpu import wide
from tvm_ext.schedules.gpu.builder import GpuBuilder, guarded


class Operands:
    def __init__(
        self, k: GpuBuilder, problem: Convolution, weights: TensorSpec, tables: Sequence[np.ndarray]
    ) -> None:
        self.k, self.problem = k, problem
        self.data, self.weights = (
            k.parameter("data", problem.inputs[0]),
            k.parameter("weights", weights),
        )
        self._epilogue = Epilogue(k, problem.epilogue)
        self.tables = [k.parameter("table", TensorSpec(x.shape, x.dtype.name)) for x in tables]
        self._output = k.parameter("output", problem.output)
        self.in_sizes, self.out_sizes = k.sizes(problem.in_size), k.sizes(problem.out_size)
        self.in_strides = row_major_strides(k.sizes(problem.inputs[0].shape))
        self.prologue = self._apply_prologue if problem.prologue.steps else None

    def _apply_prologue(self, value: Expr) -> Expr:
        return self.k.let(evaluate(self.k, self.problem.prologue, value))

    def read(self, offset: Index, exists: Expr = True) -> Expr:
        """The padding stays zero whatever the prologue."""
        value = guarded(exists, self.data[offset])
        return guarded(exists, self.prologue(value)) if self.prologue else value

    def filters(self, group: Index, first: Index) -> tuple[Index, list[Index], list[Index]]:
        """In the plain weights: where those of a group's output channel `first` start, the steps
        to the next input and output channel, and the strides of the kernel's axes.
        """
        problem = self.problem
        outer, inner, *strides = row_major_strides(problem.inputs[1].shape)
        if problem.transposed:
            return group * problem.group_inputs * outer + first * inner, [outer, inner], strides
        return (group * problem.group_outputs + first) * outer, [inner, outer], strides

    def locate(self, coordinates: Sequence[Index]) -> list[Index]:
        """An element's offsets in the epilogue's operands and in the output."""
        strides = row_major_strides(self.k.sizes(self.problem.output.shape))
        return [self.k.let(dot(coordinates, x)) for x in (*self._epilogue.strides, strides)]

    def write_run(self, places: Sequence[Sequence[Index]], values: Sequence[Expr]) -> None:
        """One element, or neighbouring ones that fill an aligned 16 bytes."""
        results = [
            self._epilogue.apply(value, SCALAR, offsets, [0] * len(offsets))
            for offsets, value in zip(places, values)
        ]
        if len(results) > 1:
            wide.store(self.k, self._output, places[0][-1], results)
        else:
            self._output[places[0][-1]] = results[0]
