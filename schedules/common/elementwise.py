"""Evaluates the element-wise steps that are fused into a kernel."""

import math
from collections.abc import Callable, Sequence

from tvm import tirx

from tvm_ext.problems import Elementwise, Step, TensorSpec, View
from tvm_ext.schedules.dsl import vector_math
from tvm_ext.schedules.dsl.builder import Builder, Lanes, like, width_of
from tvm_ext.schedules.dsl.index import Expr, Index, dot, row_major_strides


def _nan_aware(pick: Callable[[Expr, Expr], Expr]) -> Callable[[Expr, Expr], Expr]:
    return lambda a, b: tirx.Select(tirx.isnan(b), b, pick(a, b))


def _gelu(x: Expr, erf: Callable[[Expr], Expr] = vector_math.coarse_erf) -> Expr:
    return like(x, 0.5) * x * (like(x, 1) + erf(x * like(x, math.sqrt(0.5))))


def _gelu_tanh(x: Expr) -> Expr:
    inner = x * (like(x, 1) + like(x, 0.044715) * x * x)
    return x * vector_math.sigmoid(inner * like(x, 2 * math.sqrt(2 / math.pi)))


# A few instructions each, in any floating-point type.
CHEAP: dict[str, Callable[..., Expr]] = {
    "add": lambda a, b: a + b,
    "subtract": lambda a, b: a - b,
    "multiply": lambda a, b: a * b,
    "divide": lambda a, b: a / b,
    "maximum": _nan_aware(vector_math.at_least),
    "minimum": _nan_aware(vector_math.at_most),
    "negative": lambda x: x * like(x, -1),
    "abs": tirx.abs,
    "relu": lambda x: vector_math.at_least(x, like(x, 0)),
    "leakyrelu": lambda x, slope: tirx.Select(x < like(x, 0), x * slope, x),
}
# Dozens of instructions each, and only for float32.
COSTLY: dict[str, Callable[..., Expr]] = {
    "exp": vector_math.exp,
    "sigmoid": vector_math.sigmoid,
    "silu": lambda x: x * vector_math.sigmoid(x),
    "tanh": vector_math.tanh,
    "erf": vector_math.erf,
    "gelu": _gelu,
    "gelu_tanh": _gelu_tanh,
}
_CHAINS = 2  # vectors that go through costly steps side by side
# These need the builder, for a branch.
PERIODIC = ("sin", "cos")
# Only the kernels that may store bytes absorb this one.
ROUND = "round"
# A GPU's own are as good, and TVM takes minutes over a copy of ours for each sum of a tile.
_NATIVE: dict[str, Callable[..., Expr]] = {
    "tanh": tirx.tanh,
    "erf": tirx.erf,
    "gelu": lambda x: _gelu(x, tirx.erf),
}


def _periodic(k: Builder, name: str, x: Expr) -> Expr:
    """The rare vector with a huge angle goes to the C library, which reduces it exactly."""
    exact = getattr(tirx, name)
    if k.has_math_library:
        return exact(x)
    result = k.variable(k.unnested(vector_math.sine(x, quarter_turn=name == "cos")))
    is_huge = like(x, vector_math.MAX_ANGLE) < tirx.abs(x)
    if width_of(x) > 1:
        is_huge = tirx.call_llvm_pure_intrin("bool", "llvm.vector.reduce.or", is_huge)
    for _ in k.when(is_huge):
        angles, width = k.scratch(width_of(x), "float32"), width_of(x)
        angles[0] = x
        for lane in k.loop(width):
            angles[lane] = exact(angles[lane])
        result.set(angles.load(0, Lanes(width)))
    return result.value


def step_value(k: Builder, name: str, args: Sequence[Expr]) -> Expr:
    """One of the steps of `CHEAP`, `COSTLY` or `PERIODIC`, or `ROUND`."""
    if name in PERIODIC:
        return _periodic(k, name, *args)
    if name == ROUND:
        return tirx.nearbyint(*args)
    value = (CHEAP | COSTLY | (_NATIVE if k.has_math_library else {}))[name](*args)
    return k.unnested(value) if name in COSTLY else value


def _is_added_to_one(program: Elementwise, number: int) -> bool:
    """Whether nothing else is done with that value, as in a GELU that an exporter spelt out."""
    users = [step for step in program.steps if ("value", number) in step.args]
    return bool(users) and all(x.op == "add" and ("constant", 1) in x.args for x in users)


def evaluate(
    k: Builder,
    program: Elementwise,
    value: Expr,
    operands: Sequence[Expr] = (),
    typed: Callable[[Step, list[Expr]], Expr] | None = None,
) -> Expr:
    """The program's result for one scalar or vector. `typed` computes steps that have a type."""
    values = [value]
    for step in program.steps:
        values[-1] = values[-1] if typed else k.let(values[-1])
        sources = {"value": values, "operand": operands}
        args = [
            like(value, number) if kind == "constant" else sources[kind][int(number)]
            for kind, number in step.args
        ]
        if typed:
            values.append(typed(step, args))
        elif step.op == "erf" and not k.has_math_library and _is_added_to_one(program, len(values)):
            values.append(k.unnested(vector_math.coarse_erf(*args)))
        else:
            values.append(step_value(k, step.op, args))
    return values[-1]


def addressing(k: Builder, spec: TensorSpec) -> tuple[Index, list[Index]]:
    """Where an operand's first element lies, and its stride along each axis of the result."""
    strides = row_major_strides(k.sizes(spec.shape))
    firsts, steps = (
        (spec.firsts, spec.steps) if isinstance(spec, View) else ((), [1] * len(strides))
    )
    moves = [0 if size == 1 or not n else n * x for size, n, x in zip(spec.shape, steps, strides)]
    return dot(firsts, strides), moves


def loop_width(program: Elementwise, lanes: int) -> int:
    """For a loop that applies it. A long chain of steps is slow unless others run beside it."""
    is_costly = any(step.op in (*COSTLY, *PERIODIC) for step in program.steps)
    return lanes * (_CHAINS if is_costly else 1)


class Epilogue:
    """Declares the operands of a kernel's trailing steps as parameters, and applies the steps."""

    def __init__(self, k: Builder, program: Elementwise) -> None:
        self._k = k
        self.program = program
        self.operands = [k.parameter("operand", spec) for spec in program.operands]
        addressed = [addressing(k, spec) for spec in program.operands]
        self.starts, self.strides = [x for x, _ in addressed], [x for _, x in addressed]

    @property
    def is_short(self) -> bool:
        """Whether a copy for each accumulator of a register tile is affordable."""
        steps = self.program.steps
        return len(steps) <= 3 and all(step.op in CHEAP for step in steps)

    def apply(
        self, value: Expr, lanes: Lanes, offsets: Sequence[Index], strides: Sequence[Index]
    ) -> Expr:
        """`offsets` locate the first lane in each operand, and `strides` step to the next."""
        operands = [
            self._k.let(memory.load(offset + first if first else offset, lanes, stride))
            for memory, offset, first, stride in zip(self.operands, offsets, self.starts, strides)
        ]
        return evaluate(self._k, self.program, value, operands)
