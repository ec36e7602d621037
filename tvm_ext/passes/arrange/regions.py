"""Chooses for the whole graph which layers, and operators between them, have the channels last.

The candidates are the convolutions that have a channels-last kernel, the integer layers, and every
user of a candidate that can work in either layout. A candidate saves something, and a tensor that
is needed in both layouts costs a transpose. Both are counted in elements that are moved.
"""

import dataclasses
import math
from collections.abc import Hashable

import tvm
import tvm_ffi
from tvm import relax, tirx

from tvm_ext.ir import channels_last, primitives
from tvm_ext.ir.channels_last import to_first, to_last
from tvm_ext.ir.tensors import (
    Expr,
    SizeNames,
    as_expr,
    dims_of,
    emit_named,
    has_shape,
    is_constant,
    is_number,
    reshape,
    same_dim,
)
from tvm_ext.passes.arrange import formulas, group_norms
from tvm_ext.passes.fuse import grouping, matching, normalisations
from tvm_ext.passes.fuse.choosing import Chooser
from tvm_ext.passes.fuse.narrowing import stored_weights
from tvm_ext.passes.graph import CONVOLUTIONS, Graph, Rewriter, Var, inputs_of
from tvm_ext.passes.normalise import transposes
from tvm_ext.problems import Convolution
from tvm_ext.strategies.channels_last import saving
from tvm_ext.support.labelling import NO, YES, Labelling

_ASSUMED_SIZE = 512
_FORCED = 1 << 50


class Regions:
    def __init__(self, mod: tvm.IRModule, graph: Graph, chooser: Chooser) -> None:
        self._mod, self._graph, self._chooser = mod, graph, chooser
        self._layers: dict[Var, tuple[Convolution, Expr]] = {}  # each with its data
        self._formulas: dict[Var, tirx.PrimFunc] = {}
        self._norms: dict[Var, group_norms.GroupNorm] = {}
        self._gains: dict[Var, float] = {}  # of each candidate
        self._fused, self._recorded = self._normalised_parts(), self._nodes_with_records()
        for var in (binding.var for binding in graph.bindings):
            if has_shape(var) and var.ty.ndim > 2 and (gain := self._gain(var)) is not None:
                self._gains[var] = gain
        self.members = self._chosen() & self._gains.keys()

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
        return {x.node for x in groups if self._chooser.recorded(x.node, x.match.stages[-1][0])}

    def _images(self, var: Var) -> list[Expr]:
        """The inputs that would be transposed with `var`."""
        if var in self._layers or var in self._norms:
            return [self._layers[var][1] if var in self._layers else self._norms[var].data]
        value = self._graph.value(var)
        if value is None or self._is_transpose(var, to_first(var.ty.ndim)):
            return []
        return [
            x for x in inputs_of(value) if has_shape(x) and x.ty.ndim >= 2 and not is_constant(x)
        ]

    def _is_transpose(self, var: Expr, order: tuple[int, ...]) -> bool:
        is_permutation = self._graph.op(var) == "permute_dims" and has_shape(var)
        return is_permutation and tuple(matching.permutation(self._graph.value(var))) == order

    def _ignores_order(self, var: Var) -> bool:
        parsed = primitives.parse(self._graph.value(var))
        return parsed is not None and parsed[0] == "extremes"

    def _gain(self, var: Var) -> float | None:
        """None unless it is a candidate."""
        graph = self._graph
        if self._is_transpose(var, to_first(var.ty.ndim)):
            source = graph.value(var).args[0]
            while graph.op(source) in ("multiply", "astype"):
                source = graph.value(source).args[0]
            return 0 if channels_last.is_layer(graph.value(source)) else None
        if graph.op(var) in CONVOLUTIONS:
            return self._gain_of_layer(var)
        if var in self._fused:
            return self._gain_of_norm(var)
        if graph.op(var) == "reshape" and (gain := self._gain_of_norm(var)) is not None:
            return gain
        follows = any(x in self._gains for x in self._images(var))
        return 0 if follows and self._is_flexible(var) else None

    def _gain_of_layer(self, var: Var) -> float | None:
        graph, chooser, node = self._graph, self._chooser, self._graph.names[var]
        found = matching.match(graph, var)
        plain = found.stages[0][0] if found else None
        if not found or not isinstance(plain, Convolution) or plain.dtype != "float32":
            return None
        if not plain.constant_weights or graph.is_constant(var) or node in self._recorded:
            return None
        problem = dataclasses.replace(plain, channels_last=True)
        # A name that both layouts have stands for the layer's own, unless it is given for this.
        name, others = chooser.options.forced(node, "conv_last"), chooser.names(plain.operator)
        is_shared = name in others and node in chooser.options.force
        if name in chooser.names("conv_last") and not is_shared:
            self._layers[var] = problem, found.inputs[0]
            return _FORCED
        if chooser.options.forced(node, plain.operator):
            return None
        rate = saving(problem, chooser.by_rule(node, plain).implementation, chooser.machine)
        if rate is None:
            return None
        self._layers[var] = problem, found.inputs[0]
        return rate * (_elements(var) + _elements(found.inputs[0]))

    def _gain_of_norm(self, var: Var) -> float | None:
        graph, chooser = self._graph, self._chooser
        norm = group_norms.recognise(graph, var) if self._gains else None
        if norm is None or norm.data not in self._gains:
            return None
        if any(chooser.options.forced(graph.names[x], "normalisation") for x in (var, *norm.parts)):
            return None
        self._norms[var] = norm
        # Channels first, one row goes to one thread, and the steps after a reshape need a map.
        return _elements(var) * ((norm.groups == 1) + (graph.op(var) == "reshape"))

    def _is_flexible(self, var: Var) -> bool:
        graph, value = self._graph, self._graph.value(var)
        if (parsed := primitives.parse(value)) is not None:
            return parsed[0] == "pad"
        if graph.op(var) == "reshape":
            # The positions keep their order, however they are laid out.
            return value.args[0].ty.ndim > 2 and all(
                map(same_dim, dims_of(var)[:2], dims_of(value.args[0]))
            )
        if graph.op(var) != "call_tir":
            return transposes.is_movable(value)
        images = (x for x in self._images(var) if x.ty.ndim == var.ty.ndim)
        if not any(same_dim(dims_of(x)[1], dims_of(var)[1]) for x in images):
            return False
        if func := formulas.with_channels_last(self._mod[value.args[0]], var.ty.ndim):
            self._formulas[var] = func
        return var in self._formulas

    def _chosen(self) -> set[Hashable]:
        graph, labelling = self._graph, Labelling()
        bias = self._chooser.layout_bias
        # What only leads from a candidate's data to it is not computed if that is chosen.
        hidden = {part for norm in self._norms.values() for part in norm.parts}
        inputs = ((graph.value(x).args[0], data) for x, (_, data) in self._layers.items())
        hidden |= {padded for padded, data in inputs if not padded.same_as(data)}
        readers: dict[Expr, set[Hashable]] = {x: set() for x in self._gains if x not in hidden}
        for var in list(readers):
            gain = self._gains[var]
            labelling.prefer(var, _FORCED if gain == _FORCED else round(gain * bias) - (bias == 0))
            for image in self._images(var):
                readers.setdefault(image, set()).add(var)
        for tensor, sides in readers.items():
            rank = tensor.ty.ndim
            is_last = self._is_transpose(tensor, to_first(rank))
            sides.add(YES if is_last else tensor if tensor in self._gains else NO)
            for user in (x for x in graph.users[tensor] if x not in hidden and x not in sides):
                if not self._ignores_order(user):
                    sides.add(YES if self._is_transpose(user, to_last(rank)) else NO)
            if tensor in graph.position and graph.escapes(tensor):
                sides.add(NO)
            if is_last and tensor in self._gains:
                labelling.prefer(tensor, _FORCED)
            labelling.tie(sides, _moved(tensor))
        return labelling.solve()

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
            if self._ignores_order(var) and (data := graph.value(var).args[1]) in self.members:
                moved = [twin(data, to_last(data.ty.ndim))]
                return primitives.call(bb, "extremes", moved, dims_of(var), var.ty.dtype)
            if var not in self.members:
                is_undone = rank > 2 and self._is_transpose(var, to_last(rank))
                source = graph.value(var).args[0] if is_undone else None
                return twin(source, to_last(rank)) if source in self.members else None
            if self._is_transpose(var, to_first(rank)):
                return None
            twins[var, rank] = self._moved_last(bb, var, twin)
            return transposes.transposed(twins[var, rank], to_first(rank))

        return rewriter

    def _moved_last(self, bb: relax.BlockBuilder, var: Var, twin: transposes.Before) -> Expr:
        graph, rank = self._graph, var.ty.ndim
        call, back, name = graph.value(var), to_last(rank), graph.names[var]
        dims = [dims_of(var)[axis] for axis in back]
        if var in self._layers:
            problem, data = self._layers[var]
            tensors = [twin(data, back), stored_weights(graph, call.args[1])]
            return channels_last.emit(bb, problem, tensors, dims, name)
        if var in self._norms:
            moved = group_norms.emit(bb, self._norms[var], twin(self._norms[var].data, back), name)
        elif graph.op(var) == "reshape":
            moved = reshape(twin(call.args[0], to_last(call.args[0].ty.ndim)), dims)
        elif parsed := primitives.parse(call):
            tensors, given = [twin(call.args[1], back), call.args[2]], dict(parsed[1])
            moved = primitives.call(bb, "pad_rows", tensors, dims, var.ty.dtype, **given)
        elif var in self._formulas:
            args = call.args[1].fields
            args = [twin(x, back) if has_shape(x) and x.ty.ndim == rank else x for x in args]
            func = bb.add_func(self._formulas[var], call.args[0].name_hint)
            moved = relax.call_tir(func, args, relax.TensorType(dims, var.ty.dtype))
        else:
            moved = transposes.reordered(call, to_first(rank), twin)
        return emit_named(bb, moved, name)


def _elements(tensor: Expr) -> int:
    def assumed(dim: Expr) -> int:
        known = tvm_ffi.structural_map(dim, (tirx.Var, lambda var: as_expr(_ASSUMED_SIZE)))
        known = tvm.sym.Analyzer().simplify(known)
        return max(int(known), 1) if isinstance(known, tirx.IntImm) else _ASSUMED_SIZE

    batch, *rest = dims_of(tensor)
    sizes = (dim if isinstance(dim, int) else assumed(dim) for dim in rest)
    return math.prod(sizes, start=batch if isinstance(batch, int) else 1)


def _moved(tensor: Expr) -> int:
    """A vector's transpose is a reshape."""
    _, channels, *spatial = dims_of(tensor)
    is_vector = is_number(channels, 1) or all(is_number(size, 1) for size in spatial)
    return 0 if is_vector else _elements(tensor)
