"""The normal form of the losses in Relax, which frontends write and the passes read."""

from tvm import relax

from tvm_ext.ir.tensors import Expr, constant, dtype_of

# `nn.nll_loss` always has an ignore_index, of 32 bits. This one stands for none.
NO_IGNORE_INDEX = -(2**31)


def nll_loss(
    log_probabilities: Expr,
    targets: Expr,
    weights: Expr | None,
    reduction: str,
    ignore_index: int | None,
) -> Expr:
    """`targets` must be normalised."""
    if ignore_index is None or (
        dtype_of(targets) == "int32" and not -(2**31) <= ignore_index < 2**31
    ):
        ignore_index = NO_IGNORE_INDEX
    elif not NO_IGNORE_INDEX < ignore_index < 2**31:
        # The attribute cannot hold it, so it swaps places with a value that is no class either.
        wide, ignore_index = constant(ignore_index, "int64"), NO_IGNORE_INDEX + 1
        narrow, targets = constant(ignore_index, "int64"), relax.op.astype(targets, "int64")
        swapped = relax.op.where(relax.op.equal(targets, narrow), wide, targets)
        targets = relax.op.where(relax.op.equal(targets, wide), narrow, swapped)
    return relax.op.nn.nll_loss(log_probabilities, targets, weights, reduction, ignore_index)
