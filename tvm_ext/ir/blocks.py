"""Weights of a few bits, with a scale for each block: as a formula that a pass can recognise."""

import json
from collections.abc import Sequence
from typing import Any

import tvm
from tvm import relax, tirx

from tvm_ext.ir.compute import compute, mark_of
from tvm_ext.ir.tensors import Expr, dims_of

_MARK = "blocks:"
_BYTE_BITS = 8


def level(
    packed: Any, outer: Sequence[Expr], at: Expr, bits: int, high_first: bool = False
) -> Expr:
    """Within a formula: element `at` along the last axis, of which a byte holds several."""
    each = _BYTE_BITS // bits
    place = each - 1 - at % each if high_first else at % each
    byte = packed[(*outer, at // each)].astype("int32")
    return (byte >> (place * bits).astype("int32")) & (2**bits - 1)


def weights(
    builder: relax.BlockBuilder,
    levels: Expr,
    scales: Expr,
    zeros: Expr | None,
    depth: int,
    bits: int,
    block: int,
    table: Sequence[float] = (),
) -> Expr:
    """The matrix [depth, columns], from a row of each tensor for each of its columns.

    The zero points are floats, and by default in the middle. With a `table`, a level is an index
    into it, and the first of a byte is in the high bits.
    """

    def element(index: Sequence[Expr], packed: Expr, steps: Expr, *given: Expr) -> Expr:
        term, column = index
        number = level(packed, [column], term, bits, high_first=bool(table))
        zero = given[0][column, term // block].astype("float32") if given else 2.0 ** (bits - 1)
        value = looked_up(table, number) if table else number.astype("float32") - zero
        return (value * steps[column, term // block].astype("float32")).astype(steps.dtype)

    mark = _MARK + json.dumps({"bits": bits, "block": block, "table": table})
    tensors = [levels, scales, *[zeros] * (zeros is not None)]
    return compute(builder, "dequantise", [depth, dims_of(scales)[0]], element, *tensors, mark=mark)


def looked_up(table: Sequence[float], number: Expr) -> Expr:
    if len(table) == 1:
        return tirx.const(table[0], "float32")
    half = len(table) // 2
    return tirx.Select(
        (number & half) > 0, looked_up(table[half:], number), looked_up(table[:half], number)
    )


def parameters_of(mod: tvm.IRModule, value: Expr) -> dict[str, Any] | None:
    """If `value` is what `weights` emitted."""
    mark = mark_of(mod, value)
    return json.loads(mark.removeprefix(_MARK)) if mark.startswith(_MARK) else None
