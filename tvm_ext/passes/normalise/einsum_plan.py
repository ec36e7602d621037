"""Breaks an einsum into steps of one or two operands. Planning needs only shapes."""

import math
from dataclasses import dataclass
from typing import Any

import opt_einsum
from tvm import relax

from tvm_ext.ir.equation import Equation, parse
from tvm_ext.ir.tensors import Expr, SizeNames, dims_of
from tvm_ext.problems import nominal

_ASSUMED_SIZE = 128
_MAX_SLICES = 32
# Multiply-adds that take as long as writing one element of an intermediate and reading it back.
_STORING_COST = 64
# The search that counts that cost is exponential in the number of operands.
_MAX_WEIGHED = 8
# An intermediate of this many elements is never worth slicing.
_SMALL = 1 << 16


@dataclass(frozen=True)
class PlannedStep:
    """Operands are numbered: the einsum's own, then the result of each step."""

    operands: tuple[int, ...]
    terms: tuple[str, ...]
    result: str


def _elements(equation: Equation, term: str) -> int:
    return math.prod(nominal(equation.sizes.get(label, 1), _ASSUMED_SIZE) for label in term)


def plan(equation: Equation) -> list[PlannedStep]:
    """The last step gives the result."""
    terms, steps = list(equation.terms), list[PlannedStep]()
    live = list(range(len(terms)))

    def contract(operands: list[int]) -> None:
        for operand in operands:
            live.remove(operand)
        needed = equation.result + "".join(terms[n] for n in live)
        # Shared labels lead and the larger operand's trail, so that the step is a plain GEMM.
        own = sorted((terms[n] for n in operands), key=lambda term: _elements(equation, term))
        labels = [x for x in own[0] if x in own[-1]] + list("".join(own))
        result = (
            "".join(dict.fromkeys(x for x in labels if x in needed)) if live else equation.result
        )
        steps.append(PlannedStep(tuple(operands), tuple(terms[n] for n in operands), result))
        live.append(len(terms))
        terms.append(result)

    if len(terms) == 1:
        contract([0])
        return steps
    for n, term in enumerate(equation.terms):
        elsewhere = equation.result + "".join(equation.terms[:n] + equation.terms[n + 1 :])
        if any(x not in elsewhere and equation.sizes[x] != 1 for x in term):
            contract([n])
    kept = "".join(x for x in equation.result if x in equation.sizes)
    text = f"{','.join(terms[n] for n in live)}->{kept}"
    shapes = [tuple(max(1, _elements(equation, x)) for x in terms[n]) for n in live]
    search: Any = "auto"
    if 2 < len(shapes) <= _MAX_WEIGHED:
        search = opt_einsum.DynamicProgramming(f"combo-{_STORING_COST}", search_outer=True)
    path, _ = opt_einsum.contract_path(text, *shapes, shapes=True, optimize=search)
    for positions in path:
        first, *rest = (live[position] for position in positions)
        live.append(live.pop(positions[0]))  # a step of one operand only moves it to the end
        for operand in rest:
            contract([first, operand])
            first = live[-1]
    return steps


def slice_if_oversized(bb: relax.BlockBuilder, call: Expr) -> Expr | None:
    """Computes the result in slices if an intermediate would outgrow the operands and result."""
    operands, names = list(call.args[0].fields), SizeNames()
    equation = parse(call.attrs.subscripts, [names.shape(dims_of(x)) for x in operands])
    if len(operands) < 3 or not all(isinstance(size, int) for size in equation.sizes.values()):
        return None
    budget = max(_SMALL, sum(_elements(equation, x) for x in (*equation.terms, equation.result)))
    largest = max((step.result for step in plan(equation)), key=lambda x: _elements(equation, x))
    shared = [label for label in equation.result if label in largest]
    if _elements(equation, largest) <= budget or not shared:
        return None
    # Slices of the operands are copies, so cut the label that the fewest elements carry.
    label = min(
        shared,
        key=lambda x: (
            sum(_elements(equation, t) for t in equation.terms if x in t)
            / _elements(equation, x) ** 0.5
        ),
    )
    size = _elements(equation, label)
    step = math.ceil(size / min(_MAX_SLICES, math.ceil(_elements(equation, largest) / budget)))
    pieces = []
    for begin in range(0, size, step):
        sliced = []
        for operand, term in zip(operands, equation.terms):
            axes = [axis for axis, x in enumerate(term) if x == label]
            bounds = [begin] * len(axes), [min(size, begin + step)] * len(axes)
            sliced.append(relax.op.strided_slice(operand, axes, *bounds) if axes else operand)
        pieces.append(bb.emit(relax.op.einsum(sliced, call.attrs.subscripts)))
    return relax.op.concat(pieces, equation.result.index(label))
