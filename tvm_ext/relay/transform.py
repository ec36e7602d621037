"""`relay.transform`, and the parts of `tvm.transform` that take Relay's modules."""

import contextlib
import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import tvm
from tvm import relax

from tvm_ext.errors import Error
from tvm_ext.frontend.onnx.node import Node
from tvm_ext.ir import tensors
from tvm_ext.relay import expr, missing, nd
from tvm_ext.relay.function import Function, IRModule, main_of

__all__ = [
    "ConvertLayout",
    "DynamicToStatic",
    "FoldConstant",
    "InferType",
    "LayoutConfig",
    "PassContext",
    "Sequential",
    "SimplifyInference",
    "recast",
]
__getattr__ = missing.refusing("relay.transform", __all__)

Pass = Callable[[IRModule], IRModule]


class PassContext(tvm.transform.PassContext):
    """Leaves out the options of `config` that TVM no longer has, and would refuse."""

    def __init__(
        self,
        opt_level: int = 2,
        required_pass: Any = None,
        disabled_pass: Any = None,
        instruments: Any = None,
        config: Mapping[str, Any] | None = None,
    ) -> None:
        known = self.list_configs()
        kept = {key: value for key, value in (config or {}).items() if key in known}
        super().__init__(opt_level, required_pass, disabled_pass, instruments, kept)


def Sequential(
    passes: Sequence[Pass] | None = None,
    opt_level: int = 0,
    name: str = "sequential",
    required: Any = None,
) -> Any:
    """Of Relay's passes it takes a Relay module. Of Relax's it is TVM's own."""
    is_relax = [isinstance(step, tvm.transform.Pass) for step in passes or ()]
    if any(is_relax) and not all(is_relax):
        raise Error("a Sequential cannot mix Relay's passes with Relax's")

    def apply(mod: IRModule) -> IRModule:
        for step in passes or ():
            mod = step(mod)
        return mod

    return tvm.transform.Sequential(passes, opt_level, name, required) if any(is_relax) else apply


def InferType() -> Pass:
    """Checks the module, and gives each expression its `checked_type`."""

    def apply(mod: IRModule) -> IRModule:
        main_of(mod).to_relax()
        return mod

    return apply


def _left_to_build() -> Pass:
    """Stands for a pass that changes no result, and whose work `relay.build` always does."""
    return Sequential()


DynamicToStatic = FoldConstant = SimplifyInference = _left_to_build


def ConvertLayout(desired_layouts: Mapping[str, Sequence[str]]) -> Pass:
    """Each kernel has its own layout, and the model's inputs and outputs keep theirs."""
    return _left_to_build()


def LayoutConfig(skip_layers: Any = None) -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext()


def recast(
    expr: Any,
    dtype: str,
    out_dtype: str,
    ops: Collection[str] | None = None,
    skip_layers: Collection[int] | None = None,
) -> Any:
    """Computes the operators `ops` in `dtype`, and rounds their results through `out_dtype`."""
    function, types = main_of(expr), (nd.dtype_name(dtype), nd.dtype_name(out_dtype))
    if skip_layers or not hasattr(function, "body"):
        raise Error("recast takes a function of builder calls, and no skip_layers")
    body = _recast(function.body, ["nn.conv2d"] if ops is None else ops, *types)
    result = Function(function.params, body)
    return IRModule.from_expr(result) if isinstance(expr, IRModule) else result


def _recast(body: expr.Expr, names: Collection[str], dtype: str, out_dtype: str) -> expr.Expr:
    def in_dtype(convert: Callable[[Node], tensors.Expr]) -> Callable[[Node], tensors.Expr]:
        def apply(node: Node) -> tensors.Expr:
            def cast(tensor: tensors.Expr, wanted: str) -> tensors.Expr:
                own = tensors.dtype_of(tensor := node.builder.normalize(tensor))
                is_kept = own == wanted or "float" not in own
                return tensor if is_kept else node.builder.emit(relax.op.astype(tensor, wanted))

            result = convert(
                dataclasses.replace(node, inputs=[cast(x, dtype) for x in node.inputs])
            )
            # Fused steps keep float32 between them, so only a cast that narrows is sure to round.
            rounded = cast(cast(result, "float64" if dtype == "float64" else "float32"), out_dtype)
            return cast(rounded, tensors.dtype_of(node.inputs[0]))

        return apply

    new: dict[expr.Expr, expr.Expr] = {}
    for part in expr.in_order(body):
        args = [new[arg] for arg in part.args]
        if isinstance(part, expr.Call):
            convert = in_dtype(part.convert) if part.name in names else part.convert
            new[part] = expr.Call(part.name, args, convert, part.weight_shape)
        else:
            new[part] = expr.Tuple(args) if isinstance(part, expr.Tuple) else part
    return new[body]
