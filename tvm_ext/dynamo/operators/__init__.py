"""ATen's operators as ONNX nodes. Importing a family registers it."""

import functools
from typing import Any

from torch._decomp import core_aten_decompositions, get_decompositions

from tvm_ext.dynamo.operators import (
    composites,
    elementwise,
    gradients,
    indexing,
    layers,
    losses,
    reductions,
    shaping,
)
from tvm_ext.dynamo.operators.checks import checked
from tvm_ext.dynamo.operators.registry import CONVERTERS, REWRITES, aten

__all__ = [
    "composites",
    "decompositions",
    "elementwise",
    "gradients",
    "indexing",
    "layers",
    "losses",
    "reductions",
    "shaping",
]

# PyTorch counts these as core operators, but can also write them with simpler ones.
_ALSO_DECOMPOSED = """
    _adaptive_avg_pool2d _native_batch_norm_legit _native_batch_norm_legit_functional
    _weight_norm_interface addmv dot linalg_vector_norm mv native_dropout
    _batch_norm_with_update_functional batch_norm_backward rrelu_with_noise_backward
    col2im max_unpool2d max_unpool3d multilabel_margin_loss_forward uniform upsample_bicubic2d
    upsample_nearest1d upsample_nearest2d upsample_nearest3d
"""


@functools.cache
def decompositions() -> dict[Any, Any]:
    """PyTorch's own ways to write the operators that have no converter."""
    more = get_decompositions([getattr(aten, name) for name in _ALSO_DECOMPOSED.split()])
    table = {**core_aten_decompositions(), **more, **REWRITES}
    return {
        target: checked(target, way) for target, way in table.items() if target not in CONVERTERS
    }
