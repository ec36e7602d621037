"""The rules that `relax.transform.Gradient` follows for convolutions, einsums and the loss.

Each takes the result, its call, its gradient and a builder, and gives the arguments' gradients.
"""

from collections.abc import Callable, Sequence

from tvm import relax
from tvm.relax import op

from tvm_ext.errors import Error
from tvm_ext.ir import equation, gradients
from tvm_ext.ir.padding import uncropped_size
from tvm_ext.ir.tensors import Expr, SizeNames, constant, dims_of, dtype_of, is_static, reshape

Rule = Callable[[Expr, Expr, Expr, relax.BlockBuilder], list[Expr]]


def _convolution(result: Expr, call: Expr, gradient: Expr, bb: relax.BlockBuilder) -> list[Expr]:
    """The data's gradient is the other of the two convolutions."""
    attrs, is_transposed, rank = call.attrs, call.op.name.endswith("transpose"), result.ty.ndim - 2
    axes = "DHW"[-rank:]
    usual = f"NC{axes}", f"{'IO' if is_transposed else 'OI'}{axes}", f"NC{axes}"
    given = attrs.data_layout, attrs.kernel_layout, attrs.out_layout
    data, weights, gradient = (
        _turned(bb, op.astype(x, dtype_of(call.args[0])), *layouts)
        for x, *layouts in zip((*call.args, gradient), given, usual)
    )
    strides, dilations, pads = (
        [*map(int, x)] for x in (attrs.strides, attrs.dilation, attrs.padding)
    )
    sizes, kernel, groups = dims_of(data)[2:], dims_of(weights)[2:], int(attrs.groups)
    if not is_static(*kernel):
        raise Error(f"the gradient of {call.op.name} needs weights of a static shape")
    options = {"strides": strides, "padding": pads, "dilation": dilations, "groups": groups}
    if not is_transposed:
        reached = map(uncropped_size, dims_of(gradient)[2:], kernel, strides, dilations)
        missed = [n + a + b - m for n, a, b, m in zip(sizes, pads, pads[rank:], reached)]
        options["output_padding"] = [n if is_static(n) else x - 1 for n, x in zip(missed, strides)]
    other = getattr(op.nn, f"conv{rank}d{'' if is_transposed else '_transpose'}")
    of_data = bb.emit(other(gradient, weights, **options))
    of_data = op.strided_slice(
        of_data, [*range(2, rank + 2)], [0] * rank, sizes, assume_inbound=True
    )
    sides = (data, gradient) if is_transposed else (gradient, data)
    of_weights = gradients.of_filters(
        bb, *sides, gradients.Geometry(kernel, strides, dilations, pads[:rank], groups)
    )
    return [_turned(bb, *x) for x in zip((of_data, of_weights), usual, given)]


def _turned(bb: relax.BlockBuilder, tensor: Expr, old: str, new: str) -> Expr:
    if sorted(old) != sorted(new):
        raise Error(f"a convolution's gradient cannot turn the layout {old} into {new}")
    return bb.emit(tensor if old == new else op.permute_dims(tensor, [*map(str(old).index, new)]))


def _einsum(result: Expr, call: Expr, gradient: Expr, bb: relax.BlockBuilder) -> list[Expr]:
    given = (
        call.args[0] if isinstance(call.args[0], relax.Tuple) else bb.lookup_binding(call.args[0])
    )
    operands: Sequence[Expr] = list(given.fields)
    names = SizeNames()
    parsed = equation.parse(call.attrs.subscripts, [names.shape(dims_of(x)) for x in operands])

    def of(number: int, x: Expr) -> Expr:
        written, labels = gradients.of_operand(parsed.terms, parsed.result, number)
        found = op.einsum([gradient, *operands[:number], *operands[number + 1 :]], written)
        term, dims = parsed.terms[number], dims_of(x)
        firsts = [term.index(label) for label in term]
        shape = [size if firsts[n] == n and term[n] in labels else 1 for n, size in enumerate(dims)]
        found = op.broadcast_to(reshape(bb.emit(found), shape), dims)
        for n, first in enumerate(firsts):
            if first != n:
                found = op.where(
                    op.equal(_places(dims, n), _places(dims, first)),
                    found,
                    constant(0, dtype_of(x)),
                )
        return bb.emit(found)

    return [relax.Tuple([of(*pair) for pair in enumerate(operands)])]


def _places(dims: Sequence[Expr], axis: int) -> Expr:
    return op.reshape(
        op.arange(0, dims[axis], 1, "int64"), [dims[axis], *[1] * (len(dims) - 1 - axis)]
    )


def _loss(result: Expr, call: Expr, gradient: Expr, bb: relax.BlockBuilder) -> list[Expr]:
    """TVM's own rule counts the targets that a negative `ignore_index` should leave out."""
    scores, targets, *weights = call.args
    dims, dtype, axis = dims_of(scores), dtype_of(scores), min(1, scores.ty.ndim - 1)
    labels, zero = op.astype(targets, "int64"), constant(0, dtype)
    counts = bb.emit(op.not_equal(labels, constant(int(call.attrs.ignore_index), "int64")))
    own = (
        op.take(weights[0], op.where(counts, labels, constant(0, "int64")))
        if weights
        else constant(1, dtype)
    )
    own = bb.emit(op.where(counts, own, zero))
    if call.attrs.reduction == "mean":
        gradient = op.divide(gradient, op.sum(own))
    each = op.expand_dims(op.where(counts, op.negative(op.multiply(gradient, own)), zero), axis)
    is_label = op.equal(_places(dims, axis), op.expand_dims(labels, axis))
    return [op.where(is_label, each, zero), *map(op.grad.no_grad, (targets, *weights))]


# By the names that `passes.autoload` registers.
RULES: dict[str, Rule] = {"einsum": _einsum, "nn.nll_loss": _loss}
RULES |= {f"nn.conv{n}d{suffix}": _convolution for n in (1, 2, 3) for suffix in ("", "_transpose")}
