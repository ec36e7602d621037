"""Cuts a problem along its rows, for a chain: the first axis that follows the images."""

import math
from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction
from typing import NamedTuple, TypeVar

from tvm_ext import problems
from tvm_ext.ir.padding import span
from tvm_ext.problems import (
    Chain,
    ColumnNormalisation,
    Contraction,
    Convolution,
    Elementwise,
    Map,
    Normalisation,
    Primitive,
    TensorSpec,
    View,
)

ROWS, ROWS_READ = "rows", "rows_read"
_KEEP_ZERO = ("abs", "leakyrelu", "negative", "relu")

Spec = TypeVar("Spec", bound=TensorSpec)


class Cut(NamedTuple):
    """`problem` computes some rows of one image.

    `up` of its rows go with `down` of its first tensor's, from `first` on and with `halo` more.
    The tensors `by_rows` are cut like it, and the others `by_image` are taken for that image.
    """

    problem: problems.Layer
    by_rows: tuple[int, ...]
    by_image: tuple[int, ...]
    up: int = 1
    down: int = 1
    first: int = 0
    halo: int = 0
    is_padded: bool = False  # it reads zeros beyond its first tensor's ends

    @property
    def specs(self) -> list[TensorSpec]:
        return [*problems.tensors(self.problem), self.problem.output]


def cut(problem: problems.Problem | Map, axis: int) -> Cut | None:
    """None unless the rows along `axis` can be computed apart."""
    shape, tensors = problem.output.shape, problems.tensors(problem)
    if (
        len(shape) < axis + 2
        or shape[axis] == 1
        or 0 in shape
        or len(problems.outputs(problem)) > 1
    ):
        return None
    # The problem's own inputs, but for the first, are weights.
    own = 0 if isinstance(problem, Map) else len(problem.inputs)
    by_image = tuple(n for n in range(len(tensors)) if n == 0 or n >= own)
    by_rows = tuple(n for n in by_image if tensors[n].shape[axis:][:1] != (1,))
    cuttable = [problem.output, *(tensors[n] for n in by_image)]
    if (
        not by_rows
        or (own and by_rows[0])
        or not all(_is_plain(x, len(shape), axis) for x in cuttable)
    ):
        return None

    def rows(spec: Spec, name: str = ROWS) -> Spec:
        kept = 1 if spec.shape[axis] == 1 and name == ROWS else name
        return replace(spec, shape=(*[1] * axis, kept, *spec.shape[axis + 1 :]))

    def program(steps: Elementwise) -> Elementwise:
        return Elementwise(steps.steps, tuple(map(rows, steps.operands)))

    if isinstance(problem, Map):
        return Cut(Map(program(problem.program), rows(problem.output)), by_rows, by_image)
    if (
        isinstance(problem, Normalisation)
        and not isinstance(problem, ColumnNormalisation)
        and problem.axis > axis
    ):
        part = replace(problem, output=rows(problem.output), epilogue=program(problem.epilogue))
        return Cut(part, by_rows, by_image)
    if isinstance(problem, Contraction) and _multiplies_rows(problem, axis):
        inputs = rows(problem.inputs[0]), problem.inputs[1]
        return Cut(
            replace(problem, inputs=inputs, epilogue=program(problem.epilogue)), by_rows, by_image
        )
    if isinstance(problem, Primitive) and problem.operator == "moments" and axis == 1:
        blocks = replace(
            problem, inputs=(rows(problem.inputs[0], ROWS_READ),), output=rows(problem.output)
        )
        return Cut(blocks, by_rows, by_image, down=problem["block"])
    if isinstance(problem, Convolution) and problem.operator == "conv_last" and axis == 1:
        return _convolution(
            Cut(replace(problem, epilogue=program(problem.epilogue)), by_rows, by_image)
        )
    return None


def _is_plain(spec: TensorSpec, rank: int, axis: int) -> bool:
    if len(spec.shape) != rank or spec.dtype != "float32":
        return False
    if not isinstance(spec, View):
        return True
    leading = list(zip(spec.shape, spec.firsts, spec.steps))[: axis + 1]
    return all(first == 0 and (step == 1 or size == 1) for size, first, step in leading)


def _multiplies_rows(problem: Contraction, axis: int) -> bool:
    if len(problem.terms) != 2 or problem.constant != (False, True):
        return False
    leading, (data, weights) = problem.result[: axis + 1], problem.terms
    return data.startswith(leading) and not any(x in weights + data[axis + 1 :] for x in leading)


def _convolution(whole: Cut) -> Cut | None:
    problem = whole.problem
    assert isinstance(problem, Convolution)
    if not problem.kernel or any(step.op not in _KEEP_ZERO for step in problem.prologue.steps):
        return None
    stride, pad = problem.strides[0], problem.pads[0]
    reach = span(problem.kernel[0], problem.dilations[0])
    is_plain = (reach, stride, pad) == (1, 1, 0) and problem.in_size[0] == problem.out_size[0]
    if problem.transposed:
        behind = (reach - 1) // stride
        halo, own = behind + bool(pad % stride), pad % stride + behind * stride
        found = whole._replace(up=stride, first=pad // stride - behind, halo=halo)
    else:
        found, own = whole._replace(down=stride, first=-pad, halo=max(reach - stride, 0)), 0
    part = replace(
        problem,
        batch=1,
        in_size=(ROWS if is_plain else ROWS_READ, *problem.in_size[1:]),
        out_size=(ROWS, *problem.out_size[1:]),
        pads=(own, *problem.pads[1:]),
    )
    return found._replace(problem=part, is_padded=not is_plain)


def rates(chain: Chain, cuts: Sequence[Cut]) -> list[int]:
    """The least whole numbers of rows of each value that go together. Empty if there are none."""
    found: dict[int, Fraction] = {}
    for n, (stage, part) in enumerate(zip(chain.stages, cuts), len(chain.inputs)):
        read = [
            (stage.sources[x], Fraction(part.down, part.up) if x == 0 else 1) for x in part.by_rows
        ]
        found[n] = next((found[x] / ratio for x, ratio in read if x in found), Fraction(1))
        if any(found.setdefault(x, found[n] * ratio) != found[n] * ratio for x, ratio in read):
            return []
    scale = math.lcm(*(x.denominator for x in found.values()))
    return [int(found.get(n, 0) * scale) for n in range(len(chain.inputs) + len(chain.stages))]
