"""ONNX Runtime's operators for weights of a few bits, with a scale for each block."""

import math
from collections.abc import Sequence

import numpy as np
from tvm import tirx
from tvm.relax import op

from tvm_ext.errors import Error
from tvm_ext.frontend.onnx import quantising
from tvm_ext.frontend.onnx.convert_as import convert_as
from tvm_ext.frontend.onnx.node import Node, common_dtype, static
from tvm_ext.frontend.onnx.registry import MICROSOFT, operator
from tvm_ext.ir import blocks
from tvm_ext.ir.signature import FLOATS
from tvm_ext.ir.tensors import Expr, constant, describe, dims_of, reshape

_BYTE_BITS = 8
_NARROW = "On a CPU the weights stay narrow in memory. The data is never quantised."
# The values of bitsandbytes' two kinds of level: FP4, and NF4.
_FP4 = [x / 12 for x in (0, 0.0625, 8, 12, 4, 6, 2, 3)]
_NF4 = [-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453]
_NF4 += [-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0]
_NF4 += [0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224]
_NF4 += [0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0]
_TABLES = {0: [*_FP4, *(-x for x in _FP4)], 1: _NF4}


def _bits(node: Node) -> int:
    if (bits := node.integer("bits", 4)) not in (2, 4, 8):
        raise Error(f"bits must be 2, 4 or 8, not {bits}")
    return int(bits)


def _matrix(node: Node) -> list[int]:
    sizes = [node.integer(name, 0) for name in ("K", "N", "block_size")]
    if min(sizes) < 1:
        raise Error("K, N and block_size must be given, and positive")
    return sizes


def _rows(node: Node, tensor: Expr, rows: int, count: int, role: str) -> Expr:
    if static([math.prod(dims_of(tensor))], f"size of the {role}") != [rows * count]:
        raise Error(
            f"the shape of the {role} is {describe(dims_of(tensor))}, not [{rows}, {count}]"
        )
    return node.emit(reshape(tensor, [rows, count]))


@operator("MatMulNBits", domain=MICROSOFT, ignored=["weight_prepacked"], limits=_NARROW)
def packed_matmul(node: Node) -> Expr:
    """Each column's weights come in blocks, with a scale and a zero point for each block."""
    data, scales = node.required(0, "data"), node.required(2, "scales")
    dtype = common_dtype([data, scales], FLOATS)
    bits = _bits(node)
    depth, columns, block = _matrix(node)
    if node.given(4) is not None:
        raise Error("the input g_idx is not supported")
    count, each = math.ceil(depth / block), _BYTE_BITS // bits
    if block % each:
        raise Error(f"block_size must be a multiple of {each}, not {block}")
    packed, zeros = node.required(1, "weights"), node.optional(3)
    common_dtype([packed], ("uint8",))
    if zeros is not None and common_dtype([zeros], ("uint8", dtype)) == "uint8":
        zeros = node.compute(
            [columns, count],
            lambda at, x: blocks.level(x, at[:1], at[1], bits).astype("float16"),
            _rows(node, zeros, columns, math.ceil(count / each), "zero points"),
        )
    elif zeros is not None:
        zeros = _rows(node, zeros, columns, count, "zero points")
    parts = (
        _rows(node, packed, columns, count * block // each, "weights"),
        _rows(node, scales, columns, count, "scales"),
    )
    weights = blocks.weights(node.builder, *parts, zeros, depth, bits, block)
    return quantising.with_bias(node, convert_as(node, "MatMul", [data, weights]), 5, dtype)


@operator("MatMulBnb4", domain=MICROSOFT, limits=_NARROW)
def table_matmul(node: Node) -> Expr:
    """The blocks run on from one column to the next."""
    data, packed, scales = (
        node.required(n, x) for n, x in enumerate(("data", "weights", "scales"))
    )
    common_dtype([data, scales], FLOATS)
    common_dtype([packed], ("uint8",))
    (depth, columns, block), kind = _matrix(node), node.integer("quant_type", -1)
    if kind not in _TABLES:
        raise Error(f"quant_type must be 0 or 1, not {kind}")
    packed = _rows(node, packed, 1, math.ceil(depth * columns / 2), "weights")
    scales = _rows(node, scales, 1, math.ceil(depth * columns / block), "scales")
    if depth % block == block % 2 == 0:
        parts = reshape(packed, [columns, depth // 2]), reshape(scales, [columns, depth // block])
        weights = blocks.weights(node.builder, *parts, None, depth, 4, block, _TABLES[kind])
    else:
        flat = blocks.weights(
            node.builder, packed, scales, None, depth * columns, 4, block, _TABLES[kind]
        )
        weights = op.permute_dims(reshape(flat, [columns, depth]))
    return convert_as(
        node, "MatMul", [data, weights if node.integer("transB", 1) else op.permute_dims(weights)]
    )


def dequantised_matrix(node: Node) -> Expr | None:
    """For a DequantizeLinear of constant weights in 4 bits, or in blocks along their rows."""
    levels, scales, zeros = (node.value(n) for n in range(3))
    if (
        levels is None
        or scales is None
        or levels.ndim != 2
        or levels.itemsize != 1
        or not levels.size
    ):
        return None
    (depth, columns), block, axis = levels.shape, node.integer("block_size", 0), node.axis(1, 2)
    bits, is_given = _stored_bits(node), node.given(2) is not None
    if bits == 4 and not block and (scales.size == 1 or (axis == 1 and scales.shape == (columns,))):
        block, axis, scales = depth + -depth % 8, 0, np.broadcast_to(scales, (1, columns))
        zeros = (
            zeros
            if zeros is None or zeros.size not in (1, columns)
            else np.broadcast_to(zeros.ravel(), (1, columns))
        )
    if (
        axis
        or block < 1
        or scales.shape != (math.ceil(depth / block), columns)
        or scales.dtype.name not in FLOATS
    ):
        return None
    if is_given and (zeros is None or (zeros.shape, zeros.dtype) != (scales.shape, levels.dtype)):
        return None
    shift = 2 ** (bits - 1) * (levels.dtype.kind == "i")
    points = shift + (
        np.zeros(scales.shape, np.float16) if zeros is None else zeros.astype(np.float16)
    )
    middle = None if (points == 2 ** (bits - 1)).all() else constant(points.T.copy())
    parts = constant(_packed(levels.T.astype(np.int16) + shift, bits)), constant(scales.T.copy())
    return blocks.weights(node.builder, *parts, middle, depth, bits, block)


def _stored_bits(node: Node) -> int:
    """Of the first input, which the importer widens to bytes if it has 4."""
    return (
        4 if node.graph and node.proto.input and node.graph.has_4_bits(node.proto.input[0]) else 8
    )


def _packed(levels: np.ndarray, bits: int) -> np.ndarray:
    """Along the last axis, the first in the low bits."""
    if bits == _BYTE_BITS:
        return np.ascontiguousarray(levels, np.uint8)
    even = np.pad(
        levels.astype(np.uint8), [*[(0, 0)] * (levels.ndim - 1), (0, levels.shape[-1] % 2)]
    )
    return np.ascontiguousarray(even[..., ::2] | even[..., 1::2] << 4)


@operator("GatherBlockQuantized", domain=MICROSOFT, limits="The table must hold integers.")
def gather(node: Node) -> Expr:
    """An index outside the table gives zeros, as it does under ONNX Runtime."""
    table, indices, scales = (
        node.required(n, x) for n, x in enumerate(("table", "indices", "scales"))
    )
    dtype = common_dtype([scales], FLOATS)
    dims = static(dims_of(table), "table's shape")
    zeros = node.optional(3)
    common_dtype([indices], ("int32", "int64"))
    along, blocked = (
        node.axes([node.integer(*x)], len(dims))[0]
        for x in (("gather_axis", 0), ("quantize_axis", 1))
    )
    if (block := node.integer("block_size", 128)) < 1:
        raise Error(f"block_size must be positive, not {block}")
    if _stored_bits(node) == 4:
        bits, shift = 4, 8 * (common_dtype([table, zeros], ("int8", "uint8")) == "int8")
        if zeros is not None and node.value(3) is None:
            raise Error("the zero points must be constant")
        table, zeros = (
            x if x is None else constant(_packed(np.asarray(node.value(n)) + shift, 4))
            for n, x in ((0, table), (3, zeros))
        )
        middle = shift
    else:
        common_dtype([table, zeros], ("uint8",))
        bits = _bits(node)
        dims[-1], middle = dims[-1] * (_BYTE_BITS // bits), 2 ** (bits - 1)
    counts = [math.ceil(size / block) if n == blocked else size for n, size in enumerate(dims)]
    tensors = [table, indices, node.conform(scales, counts, "scales")]
    if zeros is not None:
        tensors.append(
            node.conform(
                zeros, [*counts[:-1], math.ceil(counts[-1] * bits / _BYTE_BITS)], "zero points"
            )
        )

    def element(index: Sequence[Expr], x: Expr, picks: Expr, steps: Expr, *given: Expr) -> Expr:
        pick = picks[tuple(index[along : along + picks.ndim])].astype("int64")
        pick = tirx.Select(pick < 0, pick + dims[along], pick)
        place = [
            *index[:along],
            tirx.min(tirx.max(pick, 0), dims[along] - 1),
            *index[along + picks.ndim :],
        ]
        coarse = [at // block if n == blocked else at for n, at in enumerate(place)]
        zero = blocks.level(given[0], coarse[:-1], coarse[-1], bits) if given else middle
        value = (blocks.level(x, place[:-1], place[-1], bits) - zero).astype("float32")
        value = (value * steps[tuple(coarse)].astype("float32")).astype(dtype)
        return tirx.Select(tirx.all(pick >= 0, pick < dims[along]), value, tirx.const(0, dtype))

    if not dims[along]:
        raise Error("the table is empty")
    return node.compute([*dims[:along], *dims_of(indices), *dims[along + 1 :]], element, *tensors)
