"""Opens an ONNX model and reads its signature. Nothing here needs TVM."""

import copy
import graphlib
import heapq
import os
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

import onnx
import onnx.inliner
from google.protobuf.message import DecodeError

from tvm_ext.errors import Error, Unreadable, cause
from tvm_ext.frontend.graphs import walking
from tvm_ext.frontend.mxnet.checkpoint import is_checkpoint
from tvm_ext.frontend.mxnet.convert import from_mxnet
from tvm_ext.frontend.onnx import stored_tensors
from tvm_ext.ir.signature import DTYPES, Port, Shapes, Signature
from tvm_ext.support.files import PathLike, existing_file

Source = PathLike | onnx.ModelProto

OUTPUT = "output"  # reads a tensor that leaves its graph, or enters a nested one
CASTS = ("Cast", "CastLike")
# They only move the elements of their floats about, and ONNX Runtime runs them in float16 too.
MOVES = {"Compress", "Concat", "Expand", "Flatten", "Gather", "GatherElements", "GatherND"}
MOVES |= {"Identity", "Reshape", "Slice", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze"}


def read(source: Source, shapes: Shapes | None = None) -> onnx.ModelProto:
    """The model, with all its tensors loaded, its local functions inlined and its nodes sorted.

    An MXNet checkpoint is converted, for `shapes` if given: some graphs cannot be without them.
    """
    if isinstance(source, onnx.ModelProto):
        model, name = source, "the model"
    elif isinstance(source, str | os.PathLike):
        model = from_mxnet(source, shapes=shapes) if is_checkpoint(source) else _whole(source)
        name = str(source)
    else:
        raise Error(f"expected a path or an onnx.ModelProto, not {type(source).__name__}")
    return prepared(model, name, is_shared=model is source)


def prepared(model: onnx.ModelProto, name: str, is_shared: bool = False) -> onnx.ModelProto:
    """The rest of `read`. A model that `is_shared` with the caller is never changed."""
    if not model.graph.output:
        raise Error(f"{name}: is not an ONNX model, or is cut short: it has no graph with outputs")
    if not model.opset_import:
        raise Error(f"{name}: names no operator set, so it is cut short or is not ONNX")
    for tensor in model.graph.initializer:
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            raise Error(
                f"{name}: the data of {tensor.name!r} is in an external file: pass the model's path"
            )
    if model.functions:
        try:
            model = onnx.inliner.inline_local_functions(model, convert_version=True)
        except (RuntimeError, onnx.checker.ValidationError) as error:
            raise Error(f"{name}: its local functions cannot be inlined: {cause(error)}") from None
    if any(_order(x) or x.sparse_initializer for x in walking.all_graphs(model.graph)):
        model = copy.deepcopy(model) if is_shared else model
        for graph in reversed(walking.all_graphs(model.graph)):
            stored_tensors.densify(graph)
            if order := _order(graph):
                ordered = onnx.GraphProto(node=[graph.node[n] for n in order])
                graph.ClearField("node")
                graph.MergeFrom(ordered)
    return model


def _order(graph: onnx.GraphProto) -> list[int]:
    """The order in which the nodes can run, if it is not theirs. A cycle is left to the importer.

    ONNX Runtime's float16 converter puts the casts that it adds last.
    """
    places = {name: n for n, node in enumerate(graph.node) for name in node.output}
    needs = {
        n: {places[x] for x in walking.reads(node) if x in places}
        for n, node in enumerate(graph.node)
    }
    if all(earlier < n for n, found in needs.items() for earlier in found):
        return []
    sorter, ready, order = graphlib.TopologicalSorter(needs), list[int](), []
    try:
        sorter.prepare()
    except graphlib.CycleError:
        return []
    while sorter.is_active():
        for number in sorter.get_ready():
            heapq.heappush(ready, number)
        order.append(heapq.heappop(ready))
        sorter.done(order[-1])
    return order


def parsed(source: PathLike | bytes) -> onnx.ModelProto:
    """The model as it is written, without its external data."""
    if isinstance(source, bytes):
        try:
            return onnx.load_from_string(source)
        except DecodeError:
            raise Unreadable("the bytes are not an ONNX model, or are cut short") from None
    path = existing_file(source)
    try:
        return onnx.load(path, format="protobuf", load_external_data=False)
    except DecodeError:
        if path.suffix == ".tvmx":
            raise Error(f"{path}: looks like a compiled model: give the ONNX file") from None
        raise Unreadable(f"{path}: is not an ONNX model, or is cut short") from None


def _whole(path: PathLike) -> onnx.ModelProto:
    model = parsed(path)
    stored_tensors.load(model.graph, Path(path))
    return model


def opset(model: onnx.ModelProto) -> int:
    return next((entry.version for entry in model.opset_import if is_standard(entry.domain)), 1)


def is_standard(domain: str) -> bool:
    return domain in ("", "ai.onnx")


def readers(graph: onnx.GraphProto) -> defaultdict[str, list[str]]:
    """For each tensor, the types of the nodes that read it."""
    found = defaultdict(list)
    for node in graph.node:
        for name in set(node.input):
            found[name].append(node.op_type)
        for name in walking.captured_names(node):
            found[name].append(OUTPUT)
    for output in graph.output:
        found[output.name].append(OUTPUT)
    return found


def is_cast_kept(read_by: Iterable[str]) -> bool:
    """ONNX Runtime drops a Cast to float16 if every node after it computes in float32."""
    return any(x in MOVES or x in (*CASTS, OUTPUT) for x in read_by)


def is_random(node: onnx.NodeProto) -> bool:
    is_drawn = node.op_type.startswith("Random") or node.op_type in ("Bernoulli", "Multinomial")
    return is_drawn and is_standard(node.domain)


def may_draw(graph: onnx.GraphProto) -> bool:
    """A Dropout is random if its third input turns out to be true."""
    return any(
        is_random(x) or (x.op_type == "Dropout" and any(x.input[2:]))
        for x in walking.all_nodes(graph)
    )


def element_types(model: onnx.ModelProto) -> set[str]:
    """The types of the model's inputs, outputs, weights and casts."""
    graph = model.graph
    codes = {info.type.tensor_type.elem_type for info in (*graph.input, *graph.output)}
    codes |= {tensor.data_type for tensor in graph.initializer}
    codes |= {a.i for node in walking.all_nodes(graph) for a in node.attribute if a.name == "to"}
    known = codes & set(onnx.helper.get_all_tensor_dtypes())
    return {onnx.helper.tensor_dtype_to_np_dtype(code).name for code in known}


def node_name(node: onnx.NodeProto) -> str:
    """A node's name, or that of its first output if it has none."""
    return node.name or next(filter(None, node.output), node.op_type)


def signature(model: onnx.ModelProto) -> Signature:
    """Initializers that are listed as inputs count as constants."""
    constants = {tensor.name for tensor in model.graph.initializer}
    inputs = tuple(_port(info) for info in model.graph.input if info.name not in constants)
    return Signature(inputs, tuple(info.name for info in model.graph.output))


def _port(info: onnx.ValueInfoProto) -> Port:
    tensor = info.type.tensor_type
    if info.type.WhichOneof("value") in ("sequence_type", "optional_type"):
        raise Error(f"input {info.name!r} is not a tensor: only tvm_ext.backend takes such models")
    try:
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type).name
    except KeyError:
        raise Error(f"input {info.name!r} is not a tensor of a known type") from None
    if dtype not in DTYPES:
        kind = "strings" if dtype == "object" else dtype
        raise Error(f"input {info.name!r} holds {kind}, which is not supported")
    if not tensor.HasField("shape"):
        return Port(info.name, dtype, None)
    shape = tuple(
        dim.dim_value
        if dim.HasField("dim_value") and dim.dim_value >= 0
        else dim.dim_param.strip("?") or f"{info.name}[{axis}]"
        for axis, dim in enumerate(tensor.shape.dim)
    )
    return Port(info.name, dtype, shape)
