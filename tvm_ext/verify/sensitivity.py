"""Asks whether the small errors found at the cuts account for a mismatch of the whole model.

Sections that agree do not clear a model: a fault may need a fusion across a cut, or lie only in
the compiled model that was handed in. So the reference runs whole, with errors of the size that we
make added at the cuts. Our outputs may be only about as far from it as it then is from itself.
"""

import logging
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper

from tvm_ext.verify import parts
from tvm_ext.verify.reference import Inputs
from tvm_ext.verify.reference.compare import is_float, typical_magnitude

_log = logging.getLogger(__name__)

# Multiples of our errors: first each element's own, and then the largest for every element, which
# in one of its two directions takes a value over any step that ours crossed.
_PUSHES = [(push, is_even) for is_even in (False, True) for push in (1, -1, 2, -2)]
_SLACK = 4  # between two draws from the same chaos
_LOUDNESS_SLACK = 0.1
_RESIZED_SLACK = 0.25  # in size and in loudness, where rounding has changed a computed size
_BEFORE, _OFFSET = ":before", ":offset"


def accounts_for(
    model: onnx.ModelProto,
    feeds: Inputs,
    actual: Inputs,
    cuts: Inputs,
    errors: Inputs,
    reference: parts.Reference,
    rtol: float,
) -> bool:
    """`actual` holds the outputs that differ. `cuts` and `errors` are by the name of the cut."""
    errors = {name: np.nan_to_num(x, posinf=0, neginf=0) for name, x in errors.items()}
    moved = {name: cuts[name] for name, error in errors.items() if error.any()}
    if not moved:
        return False
    expected = reference(parts.part(model, model.graph.node, list(actual)))(feeds)
    run = reference(_shaken(model, moved, list(actual)))
    trials: list[list[np.ndarray | None]] = [[] for _ in actual]
    for push, is_even in _PUSHES:
        _log.info("running the reference with %d times our errors", push)
        offsets = {
            name + _OFFSET: _offset(value, errors[name], push, is_even, rtol)
            for name, value in moved.items()
        }
        results: Sequence[np.ndarray | None]
        try:
            results = run({**feeds, **offsets})
        except Exception:
            # A size has changed, and the noise or the offsets no longer fit.
            results = [None] * len(actual)
        for seen, result in zip(trials, results):
            seen.append(result)
        if all(_is_like(*row, rtol) for row in zip(actual.values(), expected, trials)):
            return True
    return False


def _offset(
    value: np.ndarray, error: np.ndarray, push: int, is_even: bool, rtol: float
) -> np.ndarray:
    """Integers move only where ours did. An even offset stays within the tolerance."""
    if not is_float(value.dtype):
        return error.astype(np.float32)
    if not is_even:
        return np.asarray(push * error, _sum_dtype(value))
    size = min(abs(push) * np.abs(error).max(), rtol * typical_magnitude(value))
    return np.full([1] * value.ndim, np.copysign(size, push), _sum_dtype(value))


def _sum_dtype(value: np.ndarray) -> np.dtype:
    return np.dtype(np.float64 if value.dtype == np.float64 else np.float32)


def _shaken(model: onnx.ModelProto, moved: Inputs, outputs: Sequence[str]) -> onnx.ModelProto:
    """With an input to add to each of the `moved` tensors."""
    nodes = []
    for node in model.graph.node:
        nodes.append(parts.renamed_output(node, moved, _BEFORE))
        for name in filter(moved.__contains__, node.output):
            nodes.extend(_addition(name, moved[name]))
    shaken = parts.part(model, nodes, outputs)
    for name, value in moved.items():
        code = helper.np_dtype_to_tensor_dtype(_sum_dtype(value))
        shaken.graph.input.append(helper.make_tensor_value_info(name + _OFFSET, code, None))
    return shaken


def _addition(name: str, value: np.ndarray) -> Iterator[onnx.NodeProto]:
    wide = helper.np_dtype_to_tensor_dtype(_sum_dtype(value))

    def step(op_type: str, inputs: Sequence[str], result: str, **attributes: Any) -> onnx.NodeProto:
        return helper.make_node(op_type, [name + x for x in inputs], [name + result], **attributes)

    yield step("Cast", [_BEFORE], ":wide", to=wide)
    if is_float(value.dtype):
        # An exact zero, as from a mask or a Relu, has no rounding error.
        yield step("Cast", [":wide"], ":nonzero", to=TensorProto.BOOL)
        yield step("Cast", [":nonzero"], ":moves", to=wide)
        yield step("Mul", [":moves", _OFFSET], ":error")
    yield step("Add", [":wide", ":error" if is_float(value.dtype) else _OFFSET], ":sum")
    yield step("Cast", [":sum"], "", to=helper.np_dtype_to_tensor_dtype(value.dtype))


def _is_like(
    actual: np.ndarray, expected: np.ndarray, trials: Sequence[np.ndarray | None], rtol: float
) -> bool:
    """Whether `actual` could be one more of the trials."""
    if (actual.dtype, actual.ndim) != (expected.dtype, expected.ndim):
        return False
    if _strays(actual) > _strays(expected):
        return False
    finished = [x for x in trials if x is not None]
    typical = typical_magnitude(expected)
    drift = max((abs(typical_magnitude(x) - typical) for x in finished), default=0)
    is_resized = actual.shape != expected.shape
    slack = _RESIZED_SLACK if is_resized else _LOUDNESS_SLACK
    if abs(typical_magnitude(actual) - typical) > _SLACK * drift + slack * typical:
        return False
    if is_resized:
        growth = _SLACK * max((abs(x.size - expected.size) for x in finished), default=0)
        if len(finished) < len(trials):
            growth = max(growth, math.ceil(_RESIZED_SLACK * expected.size))
        return 0 < abs(actual.size - expected.size) <= growth
    alike = [_distances(x, expected) for x in finished if x.shape == expected.shape]
    if not alike:
        return len(trials) == len(_PUSHES)  # even the least error changes the size
    allowed = _SLACK * np.max(alike, axis=0)
    allowed[0] += rtol * typical  # the median is that of ordinary rounding if few elements jump
    return bool((_distances(actual, expected) <= allowed).all())


def _strays(array: np.ndarray) -> int:
    return int(np.count_nonzero(~np.isfinite(array.astype(np.float64))))


def _distances(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The median difference and the largest."""
    with np.errstate(all="ignore"):
        gaps = np.nan_to_num(np.abs(a.astype(np.float64) - b.astype(np.float64)))
    return np.array([np.median(gaps), gaps.max()])
