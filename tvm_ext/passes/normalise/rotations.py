"""Makes one step of a rotary embedding, which exporters spell in seven."""

from collections.abc import Sequence

from tvm import relax, tirx

from tvm_ext.ir.compute import compute
from tvm_ext.ir.tensors import Expr, dims_of, dtype_of, has_shape, is_number, reshape, same_dim
from tvm_ext.passes.graph import Graph, Rewriter, Var, inputs_of
from tvm_ext.passes.patterns import named, op

_ROTATED = named("x") * named("cos") + op("concat").noting("turned") * named("sin")


def recognise(graph: Graph, bb: relax.BlockBuilder) -> Rewriter:
    def rewriter(var: Var) -> Expr | None:
        found = _ROTATED.match(graph, var) if graph.op(var) == "add" and has_shape(var) else None
        if not found or dtype_of(var) != "float32" or graph.is_constant(var):
            return None
        data, pair = _turned(graph, found["turned"]), [found["x"], found["cos"]]
        if data is None or not any(map(data.same_as, pair)):
            return None
        tables, dims = [pair[data.same_as(pair[0])], found["sin"]], dims_of(var)
        if not all(has_shape(x) and x.ty.ndim == len(dims) for x in (data, *tables)):
            return None
        if not all(map(same_dim, dims_of(data), dims)) or not all(
            is_number(dims_of(x)[-1], dims[-1]) for x in tables
        ):
            return None
        order = list(range(len(dims)))
        if graph.op(data) == "permute_dims" and graph.value(data).attrs.axes is not None:
            given = [int(axis) % len(dims) for axis in graph.value(data).attrs.axes]
            if given[-1] == order[-1]:
                data, order = graph.value(data).args[0], given
        half = dims[-1] // 2

        def element(index: Sequence[Expr], x: Expr, cos: Expr, sin: Expr) -> Expr:
            *outer, side, at = index
            own, other = (
                x[(*(outer[order.index(n)] for n in range(len(outer))), n * half + at)]
                for n in (side, 1 - side)
            )
            places = (
                [0 if is_number(size, 1) else n for n, size in zip(outer, dims_of(y))]
                for y in tables
            )
            c, s = (y[(*place, side * half + at)] for y, place in zip((cos, sin), places))
            return own * c + other * (2 * side - 1).astype("float32") * s

        return reshape(compute(bb, "rotate", [*dims[:-1], 2, half], element, data, *tables), dims)

    return rewriter


def _turned(graph: Graph, joined: Expr) -> Expr | None:
    """`x`, if that is concat(-x[..., half:], x[..., :half])."""
    parts, rank = inputs_of(graph.value(joined)), joined.ty.ndim
    if (
        len(parts) != 2
        or graph.op(parts[0]) != "negative"
        or graph.value(joined).attrs.axis not in (-1, rank - 1)
    ):
        return None
    halves, size = [parts[1], graph.value(parts[0]).args[0]], dims_of(joined)[-1]
    if not isinstance(size, int) or size % 2 or any(graph.op(x) != "strided_slice" for x in halves):
        return None
    data = graph.value(halves[0]).args[0]
    for n, half in enumerate(halves):
        source, *bounds = graph.value(half).args
        fields = [list(x.fields) if isinstance(x, relax.Tuple) else [] for x in bounds]
        if not source.same_as(data) or not all(
            len(x) == 1 and isinstance(x[0], tirx.IntImm) for x in fields
        ):
            return None
        if [int(x[0]) for x in fields] != [rank - 1, n * size // 2, (n + 1) * size // 2, 1]:
            return None
    return data
