"""Puts a kernel's tensors in image memory, where they stay between layers that both take images."""

from collections.abc import Callable

import tvm
from tvm import relax, tirx
from tvm.target import Target

from tvm_ext.hardware.machine import Machine
from tvm_ext.ir.tensors import OPAQUE, Expr, dims_of, dtype_of, value_of
from tvm_ext.passes import notes
from tvm_ext.passes.graph import Graph, Rewriter, Var, rewrite
from tvm_ext.problems import TensorSpec
from tvm_ext.schedules.texture import images

# In the order of the virtual machine's devices, which all stand for the one GPU.
SCOPES = ("global", images.ACTIVATIONS, images.WEIGHTS)


class Textures:
    def __init__(self, target: Target, machine: Machine) -> None:
        self._machine = machine
        self._devices = {scope: relax.VDevice(target, 0, scope) for scope in SCOPES}
        self._images: dict[Var, Expr] = {}

    def call(
        self,
        bb: relax.BlockBuilder,
        kernel: Callable[[list[Expr], relax.TensorType], Expr],
        args: list[Expr],
        result: Var,
        node: str,
    ) -> Expr:
        """The value of `result`, from a kernel whose data, weights and output are images."""
        data, weights, *rest = args
        if data not in self._images:
            self._images[data] = bb.emit(self._convert(bb, data, data, node))
        weights = bb.emit(relax.op.to_vdevice(weights, self._devices[images.WEIGHTS]))
        image = bb.emit(kernel([self._images[data], weights, *rest], self._image_type(result)))
        self._images[result] = image
        # Dropped as unused if only other such kernels read the result.
        return self._convert(bb, image, result, node)

    def declare(self, mod: tvm.IRModule) -> tvm.IRModule:
        if self._images:
            mod.update_global_info("vdevice", list(self._devices.values()))
        return mod

    def _image_type(self, tensor: Expr) -> relax.TensorType:
        spec = images.blocked(_spec(tensor))
        return relax.TensorType(list(spec.shape), spec.dtype, self._devices[images.ACTIVATIONS])

    def _convert(self, bb: relax.BlockBuilder, source: Expr, buffer: Expr, node: str) -> Expr:
        inwards = source is buffer
        name, func = (
            "to_image" if inwards else "from_image",
            images.converter(_spec(buffer), self._machine, inwards),
        )
        note = notes.Note([node], "other", name, "the layer works on images")
        callee = bb.add_func(notes.attach(func.with_attr("op_pattern", OPAQUE), note), name)
        return relax.call_tir(callee, [source], self._image_type(buffer) if inwards else buffer.ty)


def _spec(tensor: Expr) -> TensorSpec:
    return TensorSpec(tuple(dims_of(tensor)), dtype_of(tensor))


def place_constants(mod: tvm.IRModule) -> tvm.IRModule:
    """Constant weights move to image memory once, when the model is loaded."""

    def start(graph: Graph, bb: relax.BlockBuilder) -> Rewriter:
        def rewriter(var: Var) -> Expr | None:
            if graph.op(var) != "to_vdevice" or value_of(graph.value(var).args[0]) is None:
                return None
            return tvm.ir.GenericConst(graph.value(var).args[0].value, var.ty)

        return rewriter

    return rewrite(mod, start)


def scopes(func: tirx.PrimFunc) -> list[str]:
    """The memory scope of each tensor that a kernel takes, its output last."""
    return [str(param.scope()) for param in func.params if tirx.is_buffer_var(param)]
