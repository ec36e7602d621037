"""Builds Relax functions, also while another is half built."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

from tvm import relax

from tvm_ext.ir.tensors import Expr
from tvm_ext.support import tvm_private


@contextlib.contextmanager
def building(
    builder: relax.BlockBuilder, params: Sequence[relax.Var], dataflow: bool = True
) -> Iterator[Callable[[Expr], relax.Function]]:
    """What is emitted within goes into a new function. Calling the value with its result ends it.

    TVM's own `function` can be left neither by an exception nor from within another.
    """
    is_open = True

    def finish(result: Expr) -> relax.Function:
        nonlocal is_open
        output = builder.emit_output(result) if dataflow else builder.emit(result)
        block, is_open = tvm_private.end_block(builder), False
        return relax.Function(params, builder.normalize(relax.SeqExpr([block], output)))

    builder.begin_scope(params)
    tvm_private.begin_block(builder, dataflow)
    try:
        yield finish
    finally:
        if is_open:
            tvm_private.end_block(builder)  # TVM prints a warning if one is left open
        builder.end_scope()
