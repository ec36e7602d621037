"""Reads the equation back from the loop nest that TVM's own ONNX frontend makes of an Einsum."""

import string
from collections.abc import Callable

import tvm
from tvm import relax, s_tir, tirx

from tvm_ext.ir.tensors import Expr, dims_of, dtype_of, has_shape, reshape, same_dim
from tvm_ext.passes.graph import Graph, Rewriter, Var

_BLOCK = "T_einsum"  # the name that TVM gives it


def recover(mod: tvm.IRModule) -> Callable[[Graph, relax.BlockBuilder], Rewriter]:
    def start(graph: Graph, bb: relax.BlockBuilder) -> Rewriter:
        def rewriter(var: Var) -> Expr | None:
            if graph.op(var) != "call_tir" or not has_shape(var):
                return None
            callee, arguments = graph.value(var).args[:2]
            return _as_einsum(mod[callee], [*arguments.fields, var])

        return rewriter

    return start


def _as_einsum(func: tirx.PrimFunc, tensors: list[Expr]) -> Expr | None:
    """None unless `func` is exactly a sum of products. The last tensor is its result."""
    block = _only_block(func.body)
    if block is None or len(func.params) != len(tensors) or not all(map(has_shape, tensors)):
        return None
    loads = _summand(block, func.params[-1])
    if not loads or len(block.iter_vars) > len(string.ascii_letters):
        return None
    labels = {x.var: (x.dom.extent, y) for x, y in zip(block.iter_vars, string.ascii_letters)}
    by_buffer = dict(zip(func.params, tensors))
    accesses = [*((x.source, x.indices) for x in loads), (func.params[-1], block.body.indices)]
    terms, operands = [], []
    for buffer, indices in accesses:
        tensor = by_buffer.get(buffer)
        if tensor is None or dtype_of(tensor) != dtype_of(tensors[-1]):
            return None
        term, dims = "", list[Expr]()
        for index, size, dim in zip(indices, buffer.shape, dims_of(tensor)):
            if index in labels and same_dim(labels[index][0], size):
                term, dims = term + labels[index][1], [*dims, dim]
            elif tensor is tensors[-1] or not same_dim(size, 1):
                return None
        terms.append(term)
        operands.append(reshape(tensor, dims))
    *inputs, result = terms
    if len(set("".join(inputs))) < len(labels) or len(set(result)) < len(result):
        return None
    return relax.op.einsum(operands[:-1], f"{','.join(inputs)}->{result}")


def _only_block(statement: Expr) -> Expr | None:
    while isinstance(statement, tirx.For | s_tir.SBlockRealize):
        statement = statement.body if isinstance(statement, tirx.For) else statement.block
        if isinstance(statement, s_tir.SBlock):
            if statement.name_hint == _BLOCK:
                return statement if isinstance(statement.body, tirx.BufferStore) else None
            statement = statement.body
    return None


def _summand(block: Expr, output: Expr) -> list[Expr]:
    """The loads whose product the block stores, or adds up from zero."""
    value = block.body.value
    if block.init is not None:
        is_sum = isinstance(value, tirx.Add) and _reads(value.a, output)
        if not is_sum or getattr(block.init.value, "value", None) != 0:
            return []
        value = value.b
    factors = _factors(value)
    are_inputs = all(isinstance(x, tvm.ir.TensorLoad) and not _reads(x, output) for x in factors)
    return factors if are_inputs else []


def _reads(value: Expr, buffer: Expr) -> bool:
    return isinstance(value, tvm.ir.TensorLoad) and value.source.same_as(buffer)


def _factors(value: Expr) -> list[Expr]:
    return [*_factors(value.a), *_factors(value.b)] if isinstance(value, tirx.Mul) else [value]
