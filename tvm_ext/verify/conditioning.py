"""Measures how far rounding alone moves a model's outputs, and allows ours about as far.

A trained vocoder turns a last-place change of its weights into errors far over the tolerance at a
few samples. Its inputs are integers, so nudging those cannot show it.
"""

import logging
from collections.abc import Sequence

import ml_dtypes
import numpy as np
import onnx
from onnx import numpy_helper

from tvm_ext.frontend.graphs import walking
from tvm_ext.verify import parts
from tvm_ext.verify.reference import Inputs
from tvm_ext.verify.reference.compare import Comparison, is_float, typical_magnitude
from tvm_ext.verify.reference.tolerance import Tolerance

_log = logging.getLogger(__name__)

_SUMMING = {"Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul", "GRU", "LSTM", "RNN", "Attention"}
_SUMMING |= {"FusedConv", "FusedGemm", "FusedMatMul"}
_SUMMING |= {"MatMulNBits", "MatMulBnb4", "DequantizeLinear"}  # narrow weights move by their scales
_QUANTILES = (0.5, 0.9, 0.99, 1)
_STEP_SHARE = 0.01  # of rtol: in float32 a few last places, which is what a long sum loses
_TRIALS, _SLACK = 2, 4


def excused(
    compared: Sequence[Comparison],
    actual: Sequence[np.ndarray],
    expected: Sequence[np.ndarray],
    case: tuple[onnx.ModelProto, Inputs],
    reference: parts.Reference,
    tolerance: Tolerance,
) -> tuple[Comparison, ...]:
    """`compared`, less the faults that are no larger than those of the reference itself."""
    if tolerance.atol is not None:
        return tuple(compared)
    rtol = tolerance.rtol
    # A model that moves far needs sections to show a fault.
    doubtful = [n for n, x in enumerate(compared) if x.spread and is_float(expected[n].dtype)]
    doubtful = [n for n in doubtful if not compared[n].is_far(rtol)]
    (model, feeds), results = case, list(compared)
    noise = {n: np.zeros(len(_QUANTILES)) for n in doubtful}
    for trial in range(_TRIALS):
        nudged = _nudged(model, rtol * _STEP_SHARE, trial) if doubtful else None
        if nudged is None:
            break
        _log.info("running the reference with its weights moved by a rounding error")
        try:
            moved = reference(nudged)(feeds)
        except Exception:
            # A computed size has changed, and the noise that was given no longer fits.
            continue
        for n in [n for n in doubtful if moved[n].shape == expected[n].shape]:
            noise[n] = np.maximum(noise[n], _spread(moved[n], expected[n]))
            allowed = _SLACK * noise[n] + rtol * typical_magnitude(expected[n])
            if (_spread(actual[n], expected[n]) <= allowed).all():
                old = compared[n]
                results[n] = Comparison(old.name, old.dtype, old.shape, old.max_error)
                doubtful.remove(n)
    return tuple(results)


def _spread(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        gaps = np.abs(a.astype(np.float64) - b.astype(np.float64))
    return np.quantile(np.nan_to_num(gaps, posinf=0), _QUANTILES)


def _nudged(model: onnx.ModelProto, step: float, seed: int) -> onnx.ModelProto | None:
    """None if it has no weights."""
    summed = walking.reads(*(node for node in model.graph.node if node.op_type in _SUMMING))
    copy, random, is_changed = onnx.ModelProto(), np.random.default_rng(seed), False
    copy.CopyFrom(model)
    for tensor in (x for x in copy.graph.initializer if x.name in summed):
        weights = numpy_helper.to_array(tensor)
        if is_float(weights.dtype):
            size = max(step, float(ml_dtypes.finfo(weights.dtype).eps))
            moved = np.asarray(weights * random.uniform(1 - size, 1 + size, weights.shape))
            tensor.CopyFrom(numpy_helper.from_array(moved.astype(weights.dtype), tensor.name))
            is_changed = True
    return copy if is_changed else None
