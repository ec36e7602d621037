"""tvm-ext as an ONNX backend: the functions of `onnx.backend.base.Backend`."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend import base

from tvm_ext.compiler import entry
from tvm_ext.errors import Error, choices
from tvm_ext.frontend.onnx import ports
from tvm_ext.frontend.onnx.onnx_file import read
from tvm_ext.runtime import gpus
from tvm_ext.runtime.model import Model

__all__ = ["is_compatible", "prepare", "run_model", "run_node", "supports_device"]

# ONNX's name for each kind of device, and its target.
_TARGETS = {"CPU": "cpu", "CUDA": "cuda", "OPENCL": "opencl"}
_OPTIONS = ("target", "shapes", "force", "threads", "memory_limit")


class Prepared(base.BackendRep):
    """A compiled model behind ONNX's interface."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self._outputs = base.namedtupledict("Outputs", model.outputs)

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Takes a dict, a list in graph order or one array. Outputs go by position or by name."""
        return self._outputs(*self.model.run(_by_name(inputs, [x.name for x in self.model.inputs])))


class _WithContainers(base.BackendRep):
    """A sequence is a list of arrays, and an absent input None. It compiles on its first run."""

    def __init__(self, model: onnx.ModelProto, options: Mapping[str, Any]) -> None:
        self._adapter = adapter = ports.Adapter(model)
        self._outputs = base.namedtupledict("Outputs", [*adapter.outputs])
        self._compiled = functools.cache(
            lambda kinds: entry.compile(adapter.model(kinds), **options)
        )

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        structure, feeds = self._adapter.packed(_by_name(inputs, [*self._adapter.inputs]))
        return self._outputs(*self._adapter.unpacked(self._compiled(structure).run(feeds)))


def _by_name(inputs: Any, names: Sequence[str]) -> Mapping[str, Any]:
    if isinstance(inputs, Mapping):
        return inputs
    arrays = inputs if isinstance(inputs, list | tuple) else [inputs]
    if len(arrays) != len(names):
        raise Error(f"{len(arrays)} inputs were given for {list(names)}")
    return dict(zip(names, arrays))


def supports_device(device: str) -> bool:
    """Whether models can run on a device such as "CPU"."""
    target = _TARGETS.get(device.removesuffix(":0"))
    try:
        return target == "cpu" or bool(target and gpus.describe(target))
    except Error:
        return False


def is_compatible(model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
    """Whether the device and every operator of the model are supported."""
    from tvm_ext.frontend.onnx.support import obstacles

    return supports_device(device) and not obstacles(read(model))


def prepare(model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> base.BackendRep:
    """Compiles a model. Keywords of `tvm_ext.compile` are passed on; ONNX's runner adds others."""
    if not supports_device(device):
        raise Error(f"the device {device!r} is not supported: {choices(device, _TARGETS)}")
    options: dict[str, Any] = {"target": _TARGETS[device.removesuffix(":0")]}
    options |= {key: kwargs[key] for key in _OPTIONS if key in kwargs}
    if ports.has_containers(model := read(model)):
        return _WithContainers(model, options)
    return Prepared(entry.compile(model, **options))


def run_model(
    model: onnx.ModelProto, inputs: Any, device: str = "CPU", **kwargs: Any
) -> tuple[Any, ...]:
    """Compiles a model and runs it once."""
    return prepare(model, device, **kwargs).run(inputs)


def run_node(
    node: onnx.NodeProto,
    inputs: Any,
    device: str = "CPU",
    outputs_info: Any = None,
    **kwargs: Any,
) -> tuple[Any, ...]:
    """Runs one node, at the newest operator set or at `opset_version`."""
    given = _by_name(inputs, [name for name in node.input if name])
    feeds = {name: np.asarray(value) for name, value in given.items()}
    infos = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in feeds.items()
    ]
    outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
    opset = helper.make_opsetid("", kwargs.get("opset_version", onnx.defs.onnx_opset_version()))
    model = helper.make_model(
        helper.make_graph([node], "node", infos, outputs), opset_imports=[opset]
    )
    return run_model(model, feeds, device, **kwargs)
