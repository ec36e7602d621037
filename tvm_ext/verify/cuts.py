"""Finds the tensors at which a rounding error can turn into a large one."""

from dataclasses import dataclass, field

import numpy as np
import onnx
from onnx import TensorProto

from tvm_ext.frontend.graphs import walking
from tvm_ext.frontend.onnx import onnx_file
from tvm_ext.verify import parts
from tvm_ext.verify.reference import Inputs
from tvm_ext.verify.reference.compare import is_float, typical_magnitude

# Their result jumps at some values of an input.
_STEPS = {"Ceil", "Floor", "Round", "Sign", "Mod", "ArgMax", "ArgMin", "TopK", "Hardmax"}
_STEPS |= {"Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "NonMaxSuppression"}
_WAVES = {"Sin", "Cos", "Tan"}
_POLES = {"Div": 1, "Reciprocal": 0, "Log": 0}  # the input that must stay away from zero
_QUANTISERS = {"QuantizeLinear", "DynamicQuantizeLinear", "DynamicQuantizeMatMul"}
_QUANTISES_EACH_STEP = "DynamicQuantizeLSTM"
_FLOAT_CODES = (TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16, TensorProto.BFLOAT16)
# Beyond these a node multiplies the relative error of its input by about a hundred or more.
_LARGE_ANGLE, _NEAR_ZERO = 100.0, 1e-2


@dataclass
class Cuts:
    """The reference's `values` of the tensors between sections, in the graph's order."""

    values: dict[str, np.ndarray] = field(default_factory=dict)
    touchy: set[str] = field(default_factory=set)  # read by a node that magnifies their error
    rounded: set[str] = field(default_factory=set)  # integers, which a tie may round either way
    coarse: set[str] = field(default_factory=set)  # made by a node that rounds inside its own loop


def is_quantised(model: onnx.ModelProto) -> bool:
    return any(_rounds(node) or node.op_type == _QUANTISES_EACH_STEP for node in model.graph.node)


def find(model: onnx.ModelProto, feeds: Inputs, reference: parts.Reference) -> Cuts:
    """Each such node gets exactly the reference's input, and ends its section if it can."""
    nodes = walking.needed(model.graph.node, parts.output_names(model))
    random = {node.output[0] for node in nodes if onnx_file.is_random(node)}
    computed = parts.varying(nodes, {*feeds, *random})
    suspects = [node for node in nodes if _is_suspect(node) and computed.intersection(node.input)]
    names = [name for node in suspects for name in (*node.input, *node.output) if name in computed]
    values = parts.intermediates(model, names, feeds, reference)
    cuts, chosen = Cuts(), set()
    for node in suspects:
        if not _magnifies(node, values):
            continue
        inexact = {name for name in node.input if name in values and _is_inexact(values[name])}
        cuts.touchy |= inexact
        results = set(filter(None, node.output))
        if node.op_type == _QUANTISES_EACH_STEP:
            cuts.coarse |= results
        elif _rounds(node):
            cuts.rounded |= {name for name in node.output[:1] if values[name].dtype.kind in "iu"}
        elif inexact:
            chosen |= {name for name in results if _is_inexact(values[name])}
    chosen = (chosen | cuts.touchy | cuts.rounded | cuts.coarse) - random
    ordered = (name for node in nodes for name in node.output if name in chosen)
    cuts.values = {name: values[name] for name in ordered if values[name].size}
    return cuts


def _rounds(node: onnx.NodeProto) -> bool:
    return node.op_type in _QUANTISERS or node.op_type.startswith(("QLinear", "QGemm"))


def _is_suspect(node: onnx.NodeProto) -> bool:
    if node.op_type == "Cast":
        return any(a.name == "to" and a.i not in _FLOAT_CODES for a in node.attribute)
    return _rounds(node) or node.op_type in {*_STEPS, *_WAVES, *_POLES, _QUANTISES_EACH_STEP}


def _magnifies(node: onnx.NodeProto, values: Inputs) -> bool:
    """Waves and quotients do so only for some values."""
    if node.op_type not in {*_WAVES, *_POLES}:
        return True
    operand = values.get(node.input[_POLES.get(node.op_type, 0)])
    if operand is None or not operand.size:
        return False
    magnitudes = np.abs(operand.astype(np.float64))
    if node.op_type in _WAVES:
        return bool((magnitudes > _LARGE_ANGLE).any())
    return bool((magnitudes < _NEAR_ZERO * typical_magnitude(operand)).any())


def _is_inexact(array: np.ndarray) -> bool:
    """Whole numbers, such as masks and positions, come out the same everywhere."""
    return is_float(array.dtype) and bool((np.round(array) != array).any())
