"""Keeps the channels last along a chain of convolutions and the operators between them.

A region starts at a convolution that has a channels-last kernel, or at an integer layer, and grows
through every user that can work in either layout. It is converted if its kernels save more than the
transposes at its edges cost. Both are counted in elements that are moved.
"""

import dataclasses
import math
from collections.abc import Collection

import tvm
import tvm_ffi
from tvm import relax, tirx

from tvm_ext.ir import channels_last
from tvm_ext.ir.channels_last import to_first, to_last
from tvm_ext.ir.tensors import (
    Expr,
    SizeNames,
    as_expr,
    dims_of,
    emit_named,
    has_shape,
    is_constant,
    reshape,
    same_dim,
)
from tvm_ext.passes.arrange import formulas
from tvm_ext.passes.fuse import grouping, matching, normalisations
from tvm_ext.passes.fuse.choosing import Chooser
from tvm_ext.passes.fuse.narrowing import stored_weights
from tvm_ext.passes.graph import CONVOLUTIONS, Graph, Rewriter, Var, inputs_of
from tvm_ext.passes.normalise import transposes
from tvm_ext.problems import Convolution
from tvm_ext.strategies.channels_last import not_depthwise, used_lanes

_LEAST_LANES = 0.7
_ASSUMED_SIZE = 128
# What an image's layer saves, for each element of its input and its output. Channels first, it
# copies the one and often transposes the other, and a depthwise one wastes lanes on short rows.
_SAVING, _DEPTHWISE_SAVING = 0.6, 1.5
# The kernels that a channels-last one replaces. Winograd's multiplies less.
_DIRECT = ("gemm", "channel_lanes", "spatial_lanes")


class Regions:
    def __init__(self, mod: tvm.IRModule, graph: Graph, chooser: Chooser) -> None:
        self._mod, self._graph, self._chooser = mod, graph, chooser
        self._layers: dict[Var, Convolution] = {}
        self._formulas: dict[Var, tirx.PrimFunc] = {}
        self._fused = self._normalised_parts()
        self._recorded = self._nodes_with_records()
        self.members = {var for region in self._grown() if self._pays(region) for var in region}

    def _normalised_parts(self) -> set[Var]:
        """One kernel takes all of those, but only with their axes as they are."""
        graph, parts = self._graph, set[Var]()
        for var in (x.var for x in graph.bindings if graph.op(x.var) == "divide"):
            found = normalisations.recognise(graph, var, SizeNames()) if has_shape(var) else None
            if found and self._chooser.covers(found.problem.operator):
                parts |= {var, *found.parts}
        return parts

    def _nodes_with_records(self) -> set[str]:
        """A layer that was tuned with its channels first keeps them there."""
        if not any(self._chooser.options.records):
            return set()
        groups = grouping.groups(self._graph, self._chooser).values()
        return {x.node for x in groups if self._chooser.has_record(x.node, x.match.stages[-1][0])}

    def _grown(self) -> list[set[Var]]:
        regions: dict[Var, set[Var]] = {}
        for var in (binding.var for binding in self._graph.bindings):
            if not has_shape(var) or var.ty.ndim < 3:
                continue
            sources = [regions[x] for x in self._images(var) if x in regions]
            if self._starts(var) or (sources and self._is_flexible(var)):
                region = max(sources, key=len, default=set())
                others = {var}.union(*(x for x in sources if x is not region))
                region |= others
                regions |= dict.fromkeys(others, region)
        return list({id(region): region for region in regions.values()}.values())

    def _images(self, var: Var) -> list[Expr]:
        """The inputs that would be transposed with `var`."""
        value = self._graph.value(var)
        if value is None or self._is_transpose(var, to_first(var.ty.ndim)):
            return []
        inputs = [value.args[0]] if self._graph.op(var) in CONVOLUTIONS else inputs_of(value)
        return [x for x in inputs if has_shape(x) and x.ty.ndim >= 2 and not is_constant(x)]

    def _is_transpose(self, var: Expr, order: tuple[int, ...]) -> bool:
        is_permutation = self._graph.op(var) == "permute_dims" and has_shape(var)
        return is_permutation and tuple(matching.permutation(self._graph.value(var))) == order

    def _starts(self, var: Var) -> bool:
        graph, chooser = self._graph, self._chooser
        if self._is_transpose(var, to_first(var.ty.ndim)):
            source = graph.value(var).args[0]
            while graph.op(source) in ("multiply", "astype"):
                source = graph.value(source).args[0]
            return channels_last.is_layer(graph.value(source))
        found = matching.match(graph, var) if graph.op(var) in CONVOLUTIONS else None
        plain, node = found.stages[0][0] if found else None, graph.names[var]
        if not isinstance(plain, Convolution) or plain.dtype != "float32" or node in self._recorded:
            return False
        if not plain.constant_weights or graph.is_constant(var):
            return False
        problem = dataclasses.replace(plain, exact=False, channels_last=True)
        if not self._is_forced(var):
            if plain.transposed or chooser.options.forced(node, plain.operator):
                return False
            if used_lanes(problem, chooser.machine) < _LEAST_LANES:
                return False
            if chooser.by_rule(node, plain).implementation.name not in _DIRECT:
                return False
        self._layers[var] = problem
        return True

    def _is_forced(self, var: Var) -> bool:
        forced = self._chooser.options.forced(self._graph.names[var], "conv_last")
        return forced in self._chooser.names("conv_last")

    def _is_flexible(self, var: Var) -> bool:
        graph, value = self._graph, self._graph.value(var)
        if var in self._fused:
            return False
        if graph.op(var) != "call_tir":
            return transposes.is_movable(value)
        images = (x for x in self._images(var) if x.ty.ndim == var.ty.ndim)
        if not any(same_dim(dims_of(x)[1], dims_of(var)[1]) for x in images):
            return False
        if func := formulas.with_channels_last(self._mod[value.args[0]], var.ty.ndim):
            self._formulas[var] = func
        return var in self._formulas

    def _pays(self, region: Collection[Var]) -> bool:
        graph, balance = self._graph, 0.0
        for var in region:
            if problem := self._layers.get(var):
                if self._is_forced(var):
                    return True
                rate = (
                    _SAVING if not_depthwise(problem, self._chooser.machine) else _DEPTHWISE_SAVING
                )
                is_image = len(problem.kernel) > 1
                balance += is_image * rate * sum(map(_elements, [var, graph.value(var).args[0]]))
            elif self._is_transpose(var, to_first(var.ty.ndim)):
                balance += _moved(var)
            outside = [user for user in graph.users[var] if user not in region]
            undone = [x for x in outside if self._is_transpose(x, to_last(var.ty.ndim))]
            balance += _moved(var) * (len(undone) - (graph.escapes(var) or outside != undone))
        for source in {x for var in region for x in self._images(var) if x not in region}:
            is_last = self._is_transpose(source, to_first(source.ty.ndim))
            balance += _moved(source) * (graph.has_one_user(source) if is_last else -1)
        return balance >= 0

    def rewriting(self, bb: relax.BlockBuilder) -> Rewriter:
        """Each member becomes a transpose of its twin, which is dropped if only members use it."""
        graph, twins = self._graph, dict[tuple[Expr, int], Expr]()

        def twin(tensor: Expr, back: tuple[int, ...]) -> Expr:
            rank = len(back)
            if tensor.ty.ndim and (tensor, rank) not in twins:
                if self._is_transpose(tensor, to_first(rank)):
                    return graph.value(tensor).args[0]
                dims = [1] * (rank - tensor.ty.ndim) + dims_of(tensor)
                moved = transposes.transposed(bb.normalize(reshape(tensor, dims)), back)
                twins[tensor, rank] = moved if is_constant(moved) else bb.emit(moved)
            return twins.get((tensor, rank), tensor)

        def rewriter(var: Var) -> Expr | None:
            rank = var.ty.ndim if has_shape(var) else 0
            if var not in self.members:
                is_undone = rank > 2 and self._is_transpose(var, to_last(rank))
                source = graph.value(var).args[0] if is_undone else None
                return twin(source, to_last(rank)) if source in self.members else None
            if self._is_transpose(var, to_first(rank)):
                return None
            call, back, name = graph.value(var), to_last(rank), graph.names[var]
            dims = [dims_of(var)[axis] for axis in back]
            if var in self._layers:
                tensors = [twin(call.args[0], back), stored_weights(graph, call.args[1])]
                twins[var, rank] = channels_last.emit(bb, self._layers[var], tensors, dims, name)
                return transposes.transposed(twins[var, rank], to_first(rank))
            if var in self._formulas:
                args = call.args[1].fields
                args = [twin(x, back) if has_shape(x) and x.ty.ndim == rank else x for x in args]
                func = bb.add_func(self._formulas[var], call.args[0].name_hint)
                moved = relax.call_tir(func, args, relax.TensorType(dims, var.ty.dtype))
            else:
                moved = transposes.reordered(call, to_first(rank), twin)
            twins[var, rank] = emit_named(bb, moved, name)
            return transposes.transposed(twins[var, rank], to_first(rank))

        return rewriter


def _elements(tensor: Expr) -> int:
    def assumed(dim: Expr) -> int:
        known = tvm_ffi.structural_map(dim, (tirx.Var, lambda var: as_expr(_ASSUMED_SIZE)))
        known = tvm.sym.Analyzer().simplify(known)
        return max(int(known), 1) if isinstance(known, tirx.IntImm) else _ASSUMED_SIZE

    return math.prod(dim if isinstance(dim, int) else assumed(dim) for dim in dims_of(tensor))


def _moved(tensor: Expr) -> int:
    """A vector's transpose is a reshape."""
    spatial = dims_of(tensor)[2:]
    return 0 if all(isinstance(size, int) and size == 1 for size in spatial) else _elements(tensor)
