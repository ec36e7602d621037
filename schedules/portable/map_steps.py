"""Loads, computes and stores the values of a map, in any type."""

from collections.abc import Sequence

from tvm_ext.problems import Elementwise, Step, TensorSpec, accumulator_dtype
from tvm_ext.schedules.common import elementwise, scalar_steps
from tvm_ext.schedules.dsl.builder import Builder, Lanes, Memory, cast, element_type
from tvm_ext.schedules.dsl.index import Expr, Index
from tvm_ext.schedules.gpu import opencl

_NARROW_INTEGERS = ("int8", "uint8", "int16", "uint16")


class Steps:
    def __init__(self, k: Builder, kind: str) -> None:
        """`kind` is that of the target."""
        self._k = k
        # Many OpenCL devices have no float16, but all convert it to and from its bits.
        self._as_bits = {"float16": "uint16"} if kind == "opencl" else {}

    def parameter(self, spec: TensorSpec) -> Memory:
        return self._k.parameter("tensor", spec, self._as_bits.get(spec.dtype))

    def load(
        self, memory: Memory, dtype: str, offset: Index, lanes: Lanes, stride: Index = 1
    ) -> Expr:
        loaded = memory.load(offset, lanes, stride)
        return opencl.from_half(self._k, loaded) if dtype in self._as_bits else loaded

    def store(self, memory: Memory, dtype: str, offset: Index, value: Expr, lanes: Lanes) -> None:
        memory.store(
            offset, opencl.to_half(self._k, value) if dtype in self._as_bits else value, lanes
        )

    def result(self, program: Elementwise, operands: Sequence[Expr], lanes: Lanes) -> Expr:
        def typed(step: Step, args: list[Expr]) -> Expr:
            return self._k.index(self._k.let(self._step(step, args, lanes)))

        return elementwise.evaluate(self._k, program, None, operands, typed)

    def _step(self, step: Step, args: list[Expr], lanes: Lanes) -> Expr:
        k = self._k
        if len(args) == 2 and args[0].same_as(args[1]) and step.op != "multiply":
            # TVM takes x - x for 0 and x == x for true, even if x is NaN.
            args[1] = k.let(k.variable(args[1]).value)
        if lanes.width > 1 and step.op == "astype":
            is_kept = element_type(args[0]) == step.dtype
            return args[0] if is_kept else cast(cast(args[0], "int32"), step.dtype)
        if lanes.width > 1:
            return elementwise.step_value(k, step.op, args)
        if step.op != "astype":
            return scalar_steps.value(k, step.op, args)
        if step.dtype == "bool":
            return scalar_steps.is_nonzero(args[0])
        if step.dtype == "float16" and element_type(args[0]) == "float64":
            return self.rounded(args[0], step.dtype)  # once, not by way of float32
        if step.dtype in _NARROW_INTEGERS and "float" in element_type(args[0]):
            # Otherwise a value that does not fit would wrap or saturate, by its place in the loop.
            return cast(k.let(cast(args[0], "int32")), step.dtype)
        return self.rounded(cast(args[0], _held(step.dtype)), step.dtype)

    def rounded(self, value: Expr, dtype: str) -> Expr:
        """Half-precision values are held as float32, and rounded only by a cast or a store."""
        if accumulator_dtype(dtype) == dtype:
            return value
        if dtype in self._as_bits:
            return opencl.from_half(self._k, opencl.to_half(self._k, value))
        cell = self._k.scratch(1, "uint16" if dtype == "bfloat16" else dtype).holding(dtype)
        cell[0] = value
        return cell[0]


def _held(dtype: str) -> str:
    return scalar_steps.FLAG if dtype == "bool" else accumulator_dtype(dtype)
