"""Decides how much error a model's outputs may have, and compares them all."""

import contextlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx

from tvm_ext.frontend.onnx import onnx_file
from tvm_ext.verify.reference import Inputs, Runner
from tvm_ext.verify.reference.compare import (
    Comparison,
    compare,
    default_rtol,
    is_float,
    typical_magnitude,
)
from tvm_ext.verify.reference.inputs import tensor_shapes

# Sums of up to this many terms fit the default tolerance. Past it, error grows with the root.
_SHORT_SUM = 16_384
_MAX_GROWTH = 30
_SUMS = ("ReduceSum", "ReduceMean", "GlobalAveragePool")
_LOSSES = ("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss")


@dataclass(frozen=True)
class Tolerance:
    """An `atol` of None follows the size of each output."""

    rtol: float
    atol: float | None

    def strictly(
        self, names: Sequence[str], actual: Sequence[np.ndarray], expected: Sequence[np.ndarray]
    ) -> tuple[Comparison, ...]:
        rows = zip(names, actual, expected, strict=True)
        return tuple(compare(*row, self.rtol, self.atol) for row in rows)

    def judge(
        self,
        names: Sequence[str],
        actual: Sequence[np.ndarray],
        expected: Sequence[np.ndarray],
        reference: Runner,
        feeds: Inputs,
    ) -> tuple[Comparison, ...]:
        """`reference` runs only to tell rounding noise from a fault."""
        outputs = self.strictly(names, actual, expected)
        if self.atol is not None or not any(output.fault for output in outputs):
            return outputs
        with contextlib.suppress(Exception):  # saved outputs may be of a model that it cannot run
            noise = _rounding_noise(reference, feeds, self.rtol / 16)
            floors = (self.rtol * typical_magnitude(x) + n for x, n in zip(expected, noise))
            rows = zip(names, actual, expected)
            return tuple(compare(*row, self.rtol, floor) for row, floor in zip(rows, floors))
        return outputs


def model_rtol(model: onnx.ModelProto, feeds: Inputs, by_dtype: Mapping[str, float]) -> float:
    """By the least precise type, or by the longest sum, which is never in less than float32."""
    dtypes = onnx_file.element_types(model)
    summed = {"float32" if "float16" in dtype else dtype for dtype in dtypes}
    shapes = tensor_shapes(model, {name: np.shape(x) for name, x in feeds.items()})
    longest = max((_terms(node, shapes) for node in model.graph.node), default=0)
    growth = min(_MAX_GROWTH, math.sqrt(longest / _SHORT_SUM))
    return max(default_rtol(dtypes, by_dtype), default_rtol(summed, by_dtype) * growth)


def _terms(node: onnx.NodeProto, shapes: Mapping[str, Sequence[int]]) -> float:
    """About how many terms each output of the node adds up; 0 if that is unknown."""
    inputs = [shapes.get(name, [0]) for name in node.input if name]
    outputs = max(1, math.prod(shapes.get(node.output[0], []))) if node.output else 1
    if node.op_type in _SUMS and inputs:
        return math.prod(inputs[0]) / outputs if node.output[0] in shapes else 0
    if len(inputs) < 2:
        return 0
    if node.op_type in ("Conv", "ConvTranspose"):
        weights = list(inputs[1])
        return math.prod(weights[:1] + weights[2:] if "Trans" in node.op_type else weights[1:])
    if node.op_type in ("MatMul", "Gemm"):
        return max(inputs[0][-1:], default=0)
    if node.op_type in _LOSSES:
        return max(math.prod(inputs[1]) / outputs, *inputs[0][1:2], 0)
    if node.op_type == "Einsum":
        equation = "".join(a.s.decode(errors="ignore") for a in node.attribute).replace(" ", "")
        left, _, kept = equation.partition("->")
        sizes = {
            label: size
            for term, shape in zip(left.split(","), inputs)
            for part, step in zip(term.split("..."), (1, -1))
            for label, size in zip(part[::step], shape[::step])
        }
        is_summed = (lambda x: x not in kept) if "->" in equation else (lambda x: left.count(x) > 1)
        return math.prod(size for label, size in sizes.items() if is_summed(label))
    return 0


def _rounding_noise(run: Runner, feeds: Inputs, step: float) -> list[float]:
    """How far each output typically moves when the inputs are off by a rounding-sized `step`.

    A long sum that cancels to almost nothing has an error that its own size does not show.
    """
    random, expected = np.random.default_rng(0), run(feeds)
    noise = [0.0] * len(expected)
    for _ in range(2):
        nudged = {
            name: np.asarray(x * random.uniform(1 - step, 1 + step, x.shape)).astype(x.dtype)
            for name, x in feeds.items()
            if is_float(x.dtype)
        }
        for n, (moved, wanted) in enumerate(zip(run({**feeds, **nudged}), expected)):
            if moved.shape == wanted.shape and moved.size:
                with np.errstate(all="ignore"):
                    change = np.abs(moved.astype(np.float64) - wanted.astype(np.float64))
                noise[n] = max(noise[n], float(np.median(np.nan_to_num(change, posinf=0))))
    return noise
