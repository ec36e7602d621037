"""Converts a checkpoint to ONNX, layer by layer."""

import json
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np
import onnx

from tvm_ext.errors import Error, choices
from tvm_ext.frontend.mxnet import (
    borders,
    checkpoint,
    elementwise,
    inputs,
    linear,
    normalising,
    resampling,
    shaping,
)
from tvm_ext.frontend.mxnet.layer import Layer
from tvm_ext.frontend.mxnet.params import DTYPES
from tvm_ext.frontend.mxnet.symbol import Edge, Node
from tvm_ext.frontend.mxnet.writer import Tensor, Writer, check_shape
from tvm_ext.ir.signature import Port
from tvm_ext.support.files import PathLike

PartialShapes = Mapping[str, Sequence[int | None]]

# The model's metadata under this key lists what a monitor sees: [name, tensor, is an output].
MONITORED = "tvm_ext.monitored"

_MAX_INPUTS = 256
_CONVERTERS = {
    op: converter
    for module in (borders, elementwise, linear, normalising, resampling, shaping)
    for op, converter in module.CONVERTERS.items()
}
# Of a layer's several nodes, such a one takes its name, so that `force` and `explain` find it.
_KERNELS = ("Conv", "ConvTranspose", "Gemm", "LogSoftmax", "MatMul", "Softmax")


def from_mxnet(
    path: PathLike,
    params: PathLike | None = None,
    *,
    shapes: PartialShapes | None = None,
    dtypes: Mapping[str, Any] | None = None,
) -> onnx.ModelProto:
    """An MXNet checkpoint as an ONNX model.

    Args:
        path: The `-symbol.json` or the `.params` file. The other is looked for beside it.
        params: The `.params` file, if `path` is a symbol file that does not lead to it.
        shapes: Input shapes by name, where None is a symbolic size.
        dtypes: Input types by name.
    """
    symbol_path, params_path = checkpoint.locate(path, params)
    loaded = checkpoint.read(symbol_path, params_path)
    try:
        return Conversion(loaded, shapes or {}, dtypes or {}).model()
    except Error as error:
        raise Error(f"{symbol_path}: {error}") from None


class Conversion:
    """Making one checks the whole graph, and copies no weight. `model` then writes it out."""

    def __init__(
        self, source: checkpoint.Checkpoint, shapes: PartialShapes, dtypes: Mapping[str, Any]
    ) -> None:
        self._source, self._nodes = source, source.symbol.nodes
        self._shapes = {name: _shape(name, x) for name, x in self._by_input(shapes, "shapes")}
        self._dtypes = {name: _dtype(name, x) for name, x in self._by_input(dtypes, "types")}
        self._writer = Writer(source.symbol.variables)
        self._variables: dict[str, Tensor] = {}
        self._results: dict[int, list[Tensor]] = {}
        self._ports: list[Port] = []
        self._monitored: list[tuple[str, str, bool]] = []
        self._outputs: list[Tensor] = []
        layers = {n: node for n, node in self._nodes.items() if not node.is_variable}
        _refuse_unknown(list(layers.values()))
        for position, node in layers.items():
            try:
                self._results[position] = self._convert(node)
            except Error as error:
                raise type(error)(f"node {node.name!r} ({node.op}): {error}") from None
        for head in source.symbol.heads:
            tensor = self._fetch(head, False)
            if tensor in self._outputs or self._nodes[head[0]].is_variable:
                self._writer.scope = tensor.name
                tensor = self._writer.node("Identity", tensor)
            self._outputs.append(tensor)

    def model(self) -> onnx.ModelProto:
        notes = {MONITORED: json.dumps(self._monitored)}
        return self._writer.finished(self._ports, self._outputs, notes)

    def _by_input(self, given: Mapping[str, Any], what: str) -> list[tuple[str, Any]]:
        if not isinstance(given, Mapping):
            raise Error(f"{what} go in a dict by input name, not in a {type(given).__name__}")
        for name in given:
            if name not in self._source.symbol.variables:
                known = sorted(self._source.symbol.variables - self._source.arrays.keys())
                raise Error(f"the model has no input called {name!r}: {choices(str(name), known)}")
        return list(given.items())

    def _convert(self, node: Node) -> list[Tensor]:
        writer = self._writer
        writer.scope, start = node.name, len(writer.nodes)
        layer = Layer(node, writer, self._fetch)
        made = _CONVERTERS[node.op](layer)
        layer.refuse_unread()
        given = {tensor for _, _, tensor in layer.taken}
        results = [
            writer.node("Identity", tensor) if tensor in given else tensor
            for tensor in (made if isinstance(made, list) else [made])
        ]
        steps = writer.nodes[start:]
        main = next((step for step in steps if step.op_type in _KERNELS), steps[-1])
        main.name = writer.unique(node.name)
        for role, (source, _), tensor in layer.taken:
            own = [tensor.name] if self._nodes[source].is_variable else []
            names = dict.fromkeys([*own, f"{node.name}_{role}"])
            self._monitored += [(name, tensor.name, False) for name in names]
        suffix = "loss" if node.op == "make_loss" else "output"
        for n, tensor in enumerate(results):
            name = f"{node.name}_{suffix}{n if isinstance(made, list) else ''}"
            writer.rename(tensor.name, own_name := writer.unique(name), start)
            tensor.name = own_name
            self._monitored.append((name, tensor.name, True))
        return results

    def _fetch(self, edge: Edge, is_weight: bool) -> Tensor:
        position, output = edge
        node = self._nodes[position]
        if node.is_variable and node.name not in self._variables:
            self._variables[node.name] = self._variable(node, is_weight)
        results = [self._variables[node.name]] if node.is_variable else self._results[position]
        if output >= len(results):
            raise Error(f"output {output} of {node.name!r} is used, and it gives {len(results)}")
        return results[output]

    def _variable(self, node: Node, is_weight: bool) -> Tensor:
        """A stored array, unless it is given a shape or there is none: then an input."""
        name, arrays = node.name, self._source.arrays
        if name in arrays and name not in self._shapes:
            tensor = self._writer.constant(arrays[name], arrays[name].dtype.name, name)
        elif is_weight and name not in self._shapes:
            raise Error(f"the parameters hold no array called {name!r}: {choices(name, arrays)}")
        elif len(self._ports) == _MAX_INPUTS:
            raise Error(f"the model has more inputs than the limit of {_MAX_INPUTS}")
        else:
            port = inputs.port(self._source, node, self._shapes.get(name), self._dtypes.get(name))
            self._ports.append(port)
            shape = tuple(size if isinstance(size, int) else None for size in port.shape or ())
            tensor = Tensor(name, port.dtype, shape)
        check_shape(tensor, repr(name))
        return tensor


def _refuse_unknown(layers: Sequence[Node]) -> None:
    users = {node.op: node.name for node in reversed(layers) if node.op not in _CONVERTERS}
    if users:
        listed = [f"{op} (node {name!r})" for op, name in sorted(users.items())]
        raise Error(f"unsupported layers: {', '.join(listed[:20])}{', ...' * (len(listed) > 20)}")


def _shape(name: str, shape: Any) -> list[int | None]:
    shape = shape.tolist() if isinstance(shape, np.ndarray) else shape
    is_listed = isinstance(shape, Sequence) and len(shape) > 0
    if not is_listed or not all(
        n is None or (isinstance(n, Integral) and int(n) > 0) for n in shape
    ):
        raise Error(f"the shape of input {name!r} must list positive whole numbers, not {shape!r}")
    return [n and int(n) for n in shape]


def _dtype(name: str, dtype: Any) -> str:
    try:
        found = np.dtype(dtype).name
    except (TypeError, ValueError, SyntaxError):
        found = ""
    if found not in DTYPES:
        raise Error(f"the type of input {name!r} must be one of {', '.join(DTYPES)}, not {dtype!r}")
    return found
