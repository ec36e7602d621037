"""Shows each layer's tensors, from a second build of the model that keeps them all."""

import json
from collections.abc import Callable, Mapping

import numpy as np
import onnx

from tvm_ext.compiler.entry import compile as compile_model
from tvm_ext.compiler.protos import source_of
from tvm_ext.errors import Error
from tvm_ext.frontend.mxnet.convert import MONITORED
from tvm_ext.runtime.model import Model, target_of


class Monitor:
    def __init__(
        self, model: Model, callback: Callable[[str, np.ndarray], object], inputs_too: bool
    ) -> None:
        proto = source_of(model)
        if proto is None:
            raise Error("the model was saved without its source, which a monitor needs")
        graph, self._callback = proto.graph, callback
        self._shown = [
            (name, x) for name, x, is_output in _listed(proto) if is_output or inputs_too
        ]
        wanted = dict.fromkeys(tensor for _, tensor in self._shown)
        self._weights = {
            x.name: onnx.numpy_helper.to_array(x) for x in graph.initializer if x.name in wanted
        }
        computed = {name for node in graph.node for name in node.output}
        del graph.output[:]
        graph.output.extend(
            onnx.helper.make_empty_tensor_value_info(name) for name in wanted if name in computed
        )
        self._model = compile_model(proto, target_of(model), threads=model.threads)

    def report(self, inputs: Mapping[str, np.ndarray]) -> None:
        values = {
            **self._weights,
            **inputs,
            **dict(zip(self._model.outputs, self._model.run(inputs))),
        }
        for name, tensor in self._shown:
            # One that is read only for its shape is not in the model.
            if tensor in values:
                # A copy, so that a callback which writes to it changes nothing else.
                self._callback(name, values[tensor].copy())


def _listed(model: onnx.ModelProto) -> list[tuple[str, str, bool]]:
    """A model that did not come from MXNet has its nodes for layers."""
    for entry in model.metadata_props:
        if entry.key == MONITORED:
            return json.loads(entry.value)
    return [
        (name, name, is_output)
        for node in model.graph.node
        for names, is_output in ((node.input, False), (node.output[:1], True))
        for name in filter(None, names)
    ]
