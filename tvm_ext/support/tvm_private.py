"""Every use of a name that TVM keeps private, so that a new release of TVM breaks one file."""

import functools
from typing import Any

from tvm import relax


def begin_block(builder: relax.BlockBuilder, dataflow: bool = True) -> None:
    (builder._begin_dataflow_block if dataflow else builder._begin_binding_block)()


def end_block(builder: relax.BlockBuilder) -> Any:
    return builder._end_block()


@functools.cache
def onnx_converters() -> dict[str, Any]:
    from tvm.relax.frontend.onnx import onnx_frontend

    return dict(onnx_frontend._get_convert_map())
