"""Recognises a negative log-likelihood that an exporter spelt out with masks, gathers and sums.

Exporters differ in the details, so no one pattern is matched. Each tensor with an element for each
target is evaluated twice, symbolically: where the target is the ignored value and where it is not.
"""

import dataclasses
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import tvm
from tvm import relax, tirx

from tvm_ext.ir import losses
from tvm_ext.ir.compute import compute
from tvm_ext.ir.tensors import (
    Dim,
    Expr,
    as_expr,
    constant,
    dims_of,
    dtype_of,
    emit_named,
    has_shape,
    reshape,
    same_dim,
    same_size,
    value_of,
)
from tvm_ext.passes.graph import RESHAPES, Graph, Rewriter, Var, inputs_of, rewrite

_TARGET = "target"
_NO_CLASS = -(2**30)


@dataclass(frozen=True)
class _Term:
    """`number` times each factor: the target itself, or what a numbered table holds at it."""

    number: float
    factors: tuple[int | str, ...] = ()

    def __mul__(self, other: "_Term") -> "_Term":
        factors = sorted([*self.factors, *other.factors], key=str)
        return _Term(self.number * other.number, tuple(factors))


_ZERO, _ONE = _Term(0), _Term(1)
# An element's value where its target is ignored, and where it is kept. None is unknown.
_Cases = tuple[_Term | None, _Term | None]


def fuse_masked_losses(mod: tvm.IRModule) -> tvm.IRModule:
    return rewrite(mod, _start)


def _start(graph: Graph, bb: relax.BlockBuilder) -> Rewriter:
    if not any(graph.op(b.var) in ("nn.nll_loss", "gather_elements") for b in graph.bindings):
        return lambda var: None
    masks: dict[tuple[Var, float], _Evaluation] = {}
    for var in (b.var for b in graph.bindings if graph.op(b.var) in ("equal", "not_equal")):
        for tensor, other in (graph.value(var).args, graph.value(var).args[::-1]):
            key = (graph.origin(tensor), _uniform(graph, other))
            is_targets = has_shape(tensor) and dtype_of(key[0]) in ("int32", "int64")
            if is_targets and key[1] is not None and key not in masks:
                masks[key[0], key[1]] = _Evaluation(graph, key[0], int(key[1]))

    def rewriter(var: Var) -> Expr | None:
        found = (evaluation.loss(bb, var) for evaluation in masks.values())
        return next((loss for loss in found if loss is not None), None)

    return rewriter


def _from_front(
    bb: relax.BlockBuilder, targets: Expr, classes: Dim, ignored: int
) -> tuple[Expr, int]:
    """A gather counts negative targets from the end, and a loss does not. Gives the ignored one."""
    mark = ignored if ignored < 0 else _NO_CLASS

    def element(index: Sequence[Expr], given: Expr, count: list[Expr]) -> Expr:
        value = given[index].astype("int64")
        wrapped = tirx.Select(tirx.all(value < 0, value >= -count[0]), value + count[0], value)
        return tirx.Select(tirx.EQ(value, as_expr(ignored)), as_expr(mark), wrapped)

    return compute(bb, "targets", dims_of(targets), element, targets, [classes]), mark


def _uniform(graph: Graph, expr: Expr) -> float | None:
    """The number that fills `expr`, if one does."""
    op = graph.op(expr)
    if (array := value_of(expr)) is not None:
        return array.flat[0].item() if array.size and (array == array.flat[0]).all() else None
    if op in (*RESHAPES, "broadcast_to", "full", "full_like"):
        return _uniform(graph, graph.value(expr).args[op.startswith("full")])
    return {"zeros": 0, "ones": 1}.get(op.removesuffix("_like"))


def _times(a: _Term | None, b: _Term | None) -> _Term | None:
    """A mask of zero hides whatever it multiplies."""
    return _ZERO if _ZERO in (a, b) else a * b if a and b else None


class _Evaluation:
    """A block's tensors as functions of one tensor of targets and its ignored value."""

    def __init__(self, graph: Graph, targets: Var, ignored: int) -> None:
        self._graph, self._targets, self._ignored = graph, targets, ignored
        self._tables: list[Expr] = []  # scores, and vectors of class weights
        self._readers: dict[int, Var] = {}
        self._hides_by_product = False
        self._cases: dict[Var, _Cases] = {targets: (_Term(ignored), _Term(1, (_TARGET,)))}
        self._sums: dict[Var, _Term] = {}
        for var in (binding.var for binding in graph.bindings):
            call = graph.value(var)
            if not graph.op(var) or not all(map(has_shape, [var, *_tensors(call)])):
                continue
            if same_size(var, targets) and (cases := self._evaluate(var, call)):
                self._cases[var] = cases
            if total := self._sum(var, call):
                self._sums[var] = total

    def loss(self, bb: relax.BlockBuilder, var: Var) -> Expr | None:
        """`var` as one `nll_loss`, if that is what it is."""
        op, divisor = self._graph.op(var), None
        ignored, term = self._cases.get(var, (None, None))
        if op == "divide":
            term, divisor = (self._sums.get(arg) for arg in self._graph.value(var).args)
            reduction = "mean"
        elif var in self._sums:
            term, reduction = self._sums[var], "sum"
        elif ignored == _ZERO and op != "nn.nll_loss":
            reduction = "none"
        else:
            return None
        if term is None or _TARGET in term.factors:
            return None
        scores, weights = (
            [int(n) for n in term.factors if (self._tables[int(n)].ty.ndim > 1) == is_scores]
            for is_scores in (True, False)
        )
        if len(scores) != 1 or len(weights) > 1:
            return None
        if reduction == "mean" and divisor != _Term(1, tuple(weights)):
            return None
        source, *vectors = (self._tables[n] for n in scores + weights)
        source = self._unviewed(source)
        batch, classes, *rest = dims_of(source)
        if not all(same_dim(dims_of(x)[0], classes) for x in vectors):
            return None
        if any(dtype_of(x) != dtype_of(var) for x in (source, *vectors)):
            return None
        is_a_class = self._ignored >= 0 and not (
            isinstance(classes, int) and self._ignored >= classes
        )
        if is_a_class and self._hides_by_product:
            return None  # the graph reads that class, and zero times an infinity is not zero
        targets, mark = bb.normalize(reshape(self._targets, [batch, *rest])), self._ignored
        reader = self._readers[scores[0]]
        if self._graph.op(reader) != "nn.nll_loss":
            targets, mark = _from_front(bb, targets, classes, mark)
        call = losses.nll_loss(source, targets, next(iter(vectors), None), reduction, mark)
        result = emit_named(bb, call, self._graph.names[reader])
        if term.number != -1:
            result = relax.op.multiply(result, constant(-term.number, dtype_of(var)))
        return reshape(result, dims_of(var)) if var.ty.ndim or reduction == "none" else result

    def _unviewed(self, scores: Expr) -> Expr:
        """PyTorch gives a sequence's scores a fourth axis, between the softmax and the loss."""
        source = self._graph.value(scores).args[0] if self._graph.op(scores) in RESHAPES else None
        if source is None or not has_shape(source) or source.ty.ndim < 2:
            return scores
        is_same = all(map(same_dim, dims_of(source)[:2], dims_of(scores)))
        return self._unviewed(source) if is_same else scores

    def _of(self, expr: Expr) -> _Cases:
        number = None if expr in self._cases else _uniform(self._graph, expr)
        return self._cases.get(expr, (None, None)) if number is None else (_Term(number),) * 2

    def _evaluate(self, var: Var, call: Expr) -> _Cases | None:
        op = self._graph.op(var)
        args = [self._of(arg) if has_shape(arg) else (None, None) for arg in call.args]
        if op in RESHAPES:
            return args[0]
        if op in ("gather_elements", "take", "nn.nll_loss"):
            return self._picked(var, call)
        if op == "astype":
            # Any type holds a mask; only a wider one holds a target.
            is_mask = all(term in (_ZERO, _ONE) for term in args[0])
            return args[0] if is_mask or self._graph.origin(var).same_as(self._targets) else None
        ignored, kept = (self._apply(op, [cases[n] for cases in args]) for n in (0, 1))
        return (ignored, kept) if ignored or kept else None

    def _apply(self, op: str, args: list[_Term | None]) -> _Term | None:
        if op == "where":
            return {_ONE: args[1], _ZERO: args[2]}.get(args[0]) if args[0] else None
        if op == "multiply":
            self._hides_by_product |= _ZERO in args and None in args
            return _times(*args)
        if op == "negative":
            return _times(args[0], _Term(-1))
        if op == "logical_not":
            return {_ONE: _ZERO, _ZERO: _ONE}.get(args[0]) if args[0] else None
        if op in ("equal", "not_equal"):
            mark, target = _Term(self._ignored), _Term(1, (_TARGET,))
            if args == [mark, mark] or Counter(args) == Counter([mark, target]):
                return _ONE if (args[0] == args[1]) == (op == "equal") else _ZERO
        return None

    def _picked(self, var: Var, call: Expr) -> _Cases | None:
        """What a gather or an unreduced loss reads at the targets."""
        op, (data, indices, *weights) = self._graph.op(var), call.args
        if self._of(self._graph.unwrapped(indices))[1] != _Term(1, (_TARGET,)):
            return None
        term = None
        if op == "take":
            term = self._table(data, var) if data.ty.ndim == 1 else None
        elif op == "nn.nll_loss":
            ignores_more = int(call.attrs.ignore_index) not in (
                losses.NO_IGNORE_INDEX,
                self._ignored,
            )
            if call.attrs.reduction == "none" and data.ty.ndim > 1 and not ignores_more:
                term = math.prod((self._table(x, var) for x in (data, *weights)), start=_Term(-1))
        elif data.ty.ndim > 1 and call.attrs.axis % data.ty.ndim == 1:
            batch, _, *rest = dims = dims_of(data)
            if all(map(same_dim, dims_of(indices), [batch, 1, *rest])):
                term = self._along_classes(data, dims, var)
        return (None, term) if term else None

    def _along_classes(self, expr: Expr, dims: list[Expr], reader: Var) -> _Term | None:
        """`expr`, which broadcasts to the scores' `dims`, as a product of scores and weights."""
        graph, own = self._graph, [1] * (len(dims) - expr.ty.ndim) + dims_of(expr)
        if graph.op(expr) == "broadcast_to":
            return self._along_classes(graph.value(expr).args[0], dims, reader)
        if (array := value_of(expr)) is not None and same_dim(own[1], dims[1]):
            rows = np.moveaxis(array.reshape(own), 1, -1).reshape(-1, own[1])
            if rows.size and (rows == rows[0]).all():
                return self._table(constant(rows[0]), reader)
        is_vector = all(map(same_dim, own, [1, dims[1], *[1] * len(dims)]))
        if is_vector and graph.origin(expr).ty.ndim == 1:
            return self._table(graph.origin(expr), reader)
        if graph.op(expr) == "multiply":
            a, b = (self._along_classes(arg, dims, reader) for arg in graph.value(expr).args)
            if a and b and len((a * b).factors) == 2 and self._is_weighted(a * b):
                return a * b
        is_whole = expr.ty.ndim == len(dims) and all(map(same_dim, own, dims))
        return self._table(expr, reader) if is_whole else None

    def _is_weighted(self, term: _Term) -> bool:
        return sum(self._tables[int(n)].ty.ndim == 1 for n in term.factors) == 1

    def _table(self, expr: Expr, reader: Var) -> _Term:
        def is_it(other: Expr) -> bool:
            a, b = value_of(expr), value_of(other)
            return other.same_as(expr) if a is None or b is None else np.array_equal(a, b)

        number = next((n for n, other in enumerate(self._tables) if is_it(other)), None)
        if number is None:
            number = len(self._tables)
            self._tables.append(expr)
            self._readers[number] = reader
        return _Term(1, (number,))

    def _sum(self, var: Var, call: Expr) -> _Term | None:
        """The term that `var` sums over the kept targets."""
        op = self._graph.op(var)
        if op == "sum" and all(same_dim(size, 1) for size in dims_of(var)):
            ignored, kept = self._cases.get(call.args[0], (None, None))
            return kept if ignored == _ZERO else None
        total = self._sums.get(call.args[0]) if call.args and has_shape(call.args[0]) else None
        if total and op == "negative":
            return dataclasses.replace(total, number=-total.number)
        is_count = total == _ONE and op == "astype" and dtype_of(var) != "bool"
        return total if op in RESHAPES or is_count else None


def _tensors(call: Expr) -> list[Expr]:
    return [leaf for leaf in inputs_of(call) if isinstance(leaf.ty, relax.TensorType)]
