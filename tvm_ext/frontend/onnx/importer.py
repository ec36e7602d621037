"""From an ONNX model to a Relax module with one `main`."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import onnx
import tvm
from tvm import relax, tirx

from tvm_ext.errors import Error, NeedsStaticSizes
from tvm_ext.frontend.graphs import cutting, walking
from tvm_ext.frontend.onnx import caches, onnx_file, support
from tvm_ext.frontend.onnx.functions import building
from tvm_ext.frontend.onnx.node import Incomplete
from tvm_ext.frontend.onnx.refusals import Refusals
from tvm_ext.frontend.onnx.scope import Conversion, Scope
from tvm_ext.frontend.onnx.sizes import Sizes
from tvm_ext.ir.signature import SEED, Signature
from tvm_ext.ir.tensors import Expr


def convert(
    model: onnx.ModelProto,
    signature: Signature,
    memory_limit: float,
    narrow_products: bool = True,
) -> tvm.IRModule:
    """`main` takes the inputs in order and then, if the model draws random numbers, a seed.

    Without `narrow_products`, half-precision products take and give float32 as other nodes do.
    """
    builder, refusals = relax.BlockBuilder(), Refusals(model)
    used = walking.used_names(model.graph)
    has_graphs = any(x.HasField("g") for node in model.graph.node for x in node.attribute)
    inputs, seed = _inputs(signature, refusals), None
    conversion = Conversion(
        model.graph,
        builder,
        memory_limit,
        used,
        refusals,
        has_graphs,
        narrow_products,
        signature.reversed,
        {x.output: (inputs[x.input], x.axis) for x in signature.kept},
    )
    params = list(inputs.values())
    if onnx_file.may_draw(model.graph):
        params.append(seed := relax.Var(SEED, relax.TensorType([1], "int64")))
    with contextlib.suppress(Incomplete), building(builder, params) as finish:
        for x in signature.kept:
            inputs[x.input] = caches.held(
                builder, inputs[x.input], inputs[signature.token_of(x)], x.axis
            )
        values = Scope(conversion, model.graph, inputs, seed, onnx_file.opset(model)).convert()
        outputs = [_tensor(builder, *pair) for pair in zip(signature.outputs, values)]
        main = finish(outputs[0] if len(outputs) == 1 else relax.Tuple(outputs))
    try:
        refusals.raise_if_any()
    except Error as error:
        if conversion.has_guessed_sizes and not support.obstacles(model):
            raise NeedsStaticSizes(f"a tensor's rank depends on the sizes: {error}") from None
        raise
    if seed is not None and not any(map(seed.same_as, relax.analysis.free_vars(main.body))):
        params.pop()
        main = relax.Function(params, main.body, main.ret_ty)
    builder.add_func(main.with_attrs({"global_symbol": "main", "num_input": len(params)}), "main")
    # Converting a loop or a branch leaves behind the functions of its first attempts.
    return relax.transform.DeadCodeElimination()(builder.get()) if has_graphs else builder.get()


def survey(
    model: onnx.ModelProto,
    node: onnx.NodeProto,
    inputs: dict[str, Any],
    initializers: Sequence[onnx.TensorProto],
    outputs: Sequence[str],
) -> list[Any]:
    """What one node of a model gives, or nothing if it is refused. It tells sizes, and never runs.

    So formulas are also followed through floats, which a run would round.
    """
    alone = cutting.part(model, [node], outputs, [], initializers)
    builder, refusals = relax.BlockBuilder(), Refusals(alone)
    conversion = Conversion(
        alone.graph, builder, math.inf, {*outputs}, refusals, False, False, (), {}, is_exact=True
    )
    with contextlib.suppress(Incomplete, Error), building(builder, []):
        results = Scope(conversion, alone.graph, inputs, None, onnx_file.opset(model)).convert()
        refusals.raise_if_any()
        return [] if conversion.guessed else results
    return []


def _inputs(signature: Signature, refusals: Refusals) -> dict[str, Expr]:
    symbols: dict[str, tirx.Var] = {}
    inputs = {}
    for port in signature.inputs:
        if port.shape is None:
            refusals.raise_if_any()
            raise NeedsStaticSizes(f"input {port.name!r} has no shape: pin it")
        dims = [
            size if isinstance(size, int) else symbols.setdefault(size, tirx.Var(size, "int64"))
            for size in port.shape
        ]
        inputs[port.name] = relax.Var(port.name, relax.TensorType(dims, port.dtype))
    return inputs


def _tensor(builder: relax.BlockBuilder, name: str, value: Any) -> Expr:
    if isinstance(value, Sizes):
        return value.tensor(builder)
    if not hasattr(value, "ty"):
        raise Error(f"the output {name!r} is not a tensor: only tvm_ext.backend takes such models")
    return value
