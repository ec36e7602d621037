"""From ONNX to Relax, with our operators in one normal form. A frontend knows no target."""

import tvm

from tvm_ext.frontend.onnx import importer, onnx_file
from tvm_ext.hardware import host
from tvm_ext.ir.signature import Shapes


def from_onnx(model: onnx_file.Source, *, shapes: Shapes | None = None) -> tvm.IRModule:
    """A plain Relax module whose `main` takes the model's inputs in order.

    Args:
        model: A path or an `onnx.ModelProto`.
        shapes: Pins the symbolic sizes of inputs, by name.
    """
    proto = onnx_file.read(model, shapes)
    signature = onnx_file.signature(proto).pin(shapes or {})
    return importer.convert(proto, signature, host.memory_limit())
