"""Rewrites the forms that hand-written Relax and other frontends give our operators into ours."""

from collections.abc import Callable

import tvm
from tvm import relax

from tvm_ext.errors import Error
from tvm_ext.ir.tensors import Expr, dims_of, dtype_of, emit_named, has_shape, is_static, reshape
from tvm_ext.passes.graph import CONVOLUTIONS, Graph, Rewriter, Var, inputs_of, rewrite_plainly
from tvm_ext.passes.normalise import (
    attention_factors,
    broadcasts,
    flat_products,
    layouts,
    rotations,
    slices,
    softmaxes,
    stock_einsum,
    transposes,
    turned_products,
)

_MOST_JOINED = 32


def to_normal_form(mod: tvm.IRModule, is_gpu: bool = False) -> tvm.IRModule:
    recovering, hoisting = stock_einsum.recover(mod), slices.hoist(mod)
    for start in (
        recovering,
        softmaxes.recognise,
        _operators,
        hoisting,
        *[attention_factors.simplify, rotations.recognise] * (not is_gpu),
        transposes.cancel,
        transposes.expose,
        flat_products.unflatten,
        lambda graph, bb: turned_products.absorb(graph, bb, only_attention=not is_gpu),
    ):
        mod = rewrite_plainly(mod, start)
    return mod


def _operators(graph: Graph, bb: relax.BlockBuilder) -> Rewriter:
    def rewriter(var: Var) -> Expr | None:
        rule = _RULES.get(graph.op(var))
        if rule is None:
            return broadcasts.postponed(graph, bb, var)
        if not all(map(has_shape, [var, *inputs_of(graph.value(var))])):
            return None
        try:
            return rule(graph, bb, var)
        except Error as error:
            raise type(error)(f"node {graph.names[var]!r}: {error}") from None

    return rewriter


def _in_type_of(bb: relax.BlockBuilder, tensor: Expr, result: Var) -> Expr:
    """A float `out_dtype` is also the type that TVM multiplies in."""
    dtype = dtype_of(result)
    is_kept = dtype_of(tensor) == dtype or "float" not in dtype
    return tensor if is_kept else bb.emit(relax.op.astype(tensor, dtype))


def _convolution(graph: Graph, bb: relax.BlockBuilder, var: Var) -> Expr | None:
    call, name = graph.value(var), graph.op(var).removeprefix("nn.")
    attrs, transposed = call.attrs, name.endswith("transpose")
    rank = len(attrs.strides)
    *given, outgoing = layouts.of_convolution(
        rank, transposed, attrs.data_layout, attrs.kernel_layout, attrs.out_layout
    )
    pads = list(map(int, attrs.padding))
    for axis, extra in enumerate(attrs.output_padding if transposed else ()):
        pads[rank + axis] -= int(extra)
    data, weights = (_in_type_of(bb, x.read(bb, arg), var) for x, arg in zip(given, call.args))
    if not transposed and (border := _zero_border(graph, data, weights)):
        data, pads = graph.value(data).args[0], [a + b for a, b in zip(pads, border)]
    is_kept = data.same_as(call.args[0]) and weights.same_as(call.args[1])
    if is_kept and attrs.out_layout == attrs.data_layout and pads == list(map(int, attrs.padding)):
        return None
    plain = getattr(relax.op.nn, name)(
        data,
        weights,
        strides=attrs.strides,
        padding=pads,
        dilation=attrs.dilation,
        groups=attrs.groups,
        out_dtype=dtype_of(var),
    )
    return outgoing.write(bb, emit_named(bb, plain, graph.names[var]))


def _zero_border(graph: Graph, data: Expr, weights: Expr) -> list[int]:
    """The leading and then the trailing pads, if `data` is padded as a convolution would do it."""
    if graph.op(data) != "nn.pad" or not graph.has_one_user(data):
        return []
    attrs, taps = graph.value(data).attrs, dims_of(weights)[2:]
    widths = list(map(int, attrs.pad_width))
    if (
        attrs.pad_mode != "constant"
        or attrs.pad_value != 0
        or any(widths[:4])
        or not is_static(*taps)
    ):
        return []
    border = widths[4::2] + widths[5::2]
    return border if all(0 <= pad < size for pad, size in zip(border, taps * 2)) else []


def _matmul(graph: Graph, bb: relax.BlockBuilder, var: Var) -> Expr | None:
    call = graph.value(var)
    return tvm.ir.Call(call.op, [_in_type_of(bb, arg, var) for arg in call.args], call.attrs)


def _concat(graph: Graph, bb: relax.BlockBuilder, var: Var) -> Expr | None:
    """A kernel's time in TVM and in LLVM grows faster than the number of its parameters."""
    call = graph.value(var)
    parts = inputs_of(call)
    if len(parts) <= _MOST_JOINED or not isinstance(call.args[0], relax.Tuple):
        return None
    while len(parts) > _MOST_JOINED:
        runs = (parts[n : n + _MOST_JOINED] for n in range(0, len(parts), _MOST_JOINED))
        parts = [
            emit_named(bb, relax.op.concat(x, call.attrs.axis), graph.names[var]) for x in runs
        ]
    return relax.op.concat(parts, call.attrs.axis)


def _loss(graph: Graph, bb: relax.BlockBuilder, var: Var) -> Expr | None:
    """One sample's scores become a batch of one."""
    call = graph.value(var)
    scores, target, *weights = call.args
    if scores.ty.ndim != 1:
        return None
    row = [1, *dims_of(scores)]
    if graph.op(scores) == "nn.log_softmax" and graph.has_one_user(scores):
        logits = reshape(graph.value(scores).args[0], row)
        batch = emit_named(bb, relax.op.nn.log_softmax(logits, 1), graph.names[scores])
    else:
        batch = reshape(scores, row)
    loss = tvm.ir.Call(call.op, [batch, reshape(target, [1]), *weights], call.attrs)
    return reshape(emit_named(bb, loss, graph.names[var]), [])


_RULES: dict[str, Callable[[Graph, relax.BlockBuilder, Var], Expr | None]] = {
    **dict.fromkeys(CONVOLUTIONS, _convolution),
    "concat": _concat,
    "matmul": _matmul,
    "nn.nll_loss": _loss,
}
