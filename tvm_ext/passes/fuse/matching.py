"""Describes Relax operators as problems."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from tvm import relax

from tvm_ext.errors import Error
from tvm_ext.ir import channels_last, primitives
from tvm_ext.ir.equation import Equation, parse, spare_labels
from tvm_ext.ir.losses import NO_IGNORE_INDEX
from tvm_ext.ir.tensors import Expr, SizeNames, dims_of, dtype_of, has_shape, same_dim, value_of
from tvm_ext.passes.fuse import normalisations
from tvm_ext.passes.graph import CONVOLUTIONS, Graph, Var, inputs_of
from tvm_ext.passes.normalise.einsum_plan import plan
from tvm_ext.passes.patterns import op
from tvm_ext.problems import (
    Contraction,
    Convolution,
    Loss,
    Primitive,
    Problem,
    Softmax,
    TensorSpec,
    accumulator_dtype,
)


@dataclass
class Match:
    """The kernels that compute one variable.

    Each stage lists its inputs by number: first `inputs`, then the result of each earlier stage.
    """

    names: SizeNames
    inputs: list[Expr]
    stages: list[tuple[Problem, Sequence[int]]]
    absorbed: list[Var] = field(default_factory=list)


def results_of(var: Var) -> list[Var]:
    """The variable, or a stand-in for each of its tensors if it is a tuple."""
    is_tuple = isinstance(var.ty, relax.TupleType)
    return [relax.Var(var.name, ty) for ty in var.ty.fields] if is_tuple else [var]


def match(graph: Graph, var: Var) -> Match | None:
    matcher = _MATCHERS.get(graph.op(var))
    if matcher is None or not all(map(has_shape, [*results_of(var), *inputs_of(graph.value(var))])):
        return None
    try:
        return matcher(graph, var, graph.value(var))
    except Error as error:
        raise Error(f"node {graph.names[var]!r}: {error}") from None


def _convolution(graph: Graph, var: Var, call: Expr) -> Match | None:
    attrs, (data, weights), names = call.attrs, call.args, SizeNames()
    transposed, rank = graph.op(var).endswith("transpose"), data.ty.ndim - 2
    axes = "DHW"[-rank:]
    layouts = [attrs.data_layout, attrs.out_layout, attrs.kernel_layout]
    if layouts != ["NC" + axes, "NC" + axes, ("IO" if transposed else "OI") + axes]:
        return None
    pads = list(map(int, attrs.padding))
    if not transposed and not pads[-1] and (padded := _zeros_before(graph, data)):
        data, pads[rank - 1] = padded[0], pads[rank - 1] + padded[1]
    batch, in_channels, *in_size = names.shape(dims_of(data))
    _, out_channels, *out_size = names.shape(dims_of(var))
    static = [in_channels, out_channels, *dims_of(weights)[:2]]
    kernel = names.shape(dims_of(weights)[2:])
    if not all(isinstance(size, int) and size > 0 for size in static) or 0 in kernel:
        return None
    if len({dtype_of(tensor) for tensor in (data, weights, var)}) > 1:
        return None
    problem = Convolution(
        transposed=transposed,
        batch=batch,
        in_channels=int(in_channels),
        out_channels=int(out_channels),
        groups=int(attrs.groups),
        in_size=tuple(in_size),
        out_size=tuple(out_size),
        kernel=kernel,
        strides=tuple(map(int, attrs.strides)),
        dilations=tuple(map(int, attrs.dilation)),
        pads=tuple(pads[:rank]),
        dtype=dtype_of(var),
        constant_weights=graph.is_constant(weights),
        exact=any(graph.op(x) == "astype" and "int" in dtype_of(x) for x in graph.users[var]),
    )
    return Match(names, [data, weights], [(problem, [0, 1])])


def _zeros_before(graph: Graph, data: Expr) -> tuple[Expr, int] | None:
    """What `data` is made of and how many zeros lead it, if a computed number follow it."""
    operator, given = primitives.parse(graph.value(data)) or ("", ())
    if operator != "pad" or dict(given)["mode"] != "constant" or not graph.has_one_user(data):
        return None
    _, source, fill = graph.value(data).args
    is_zero = (value := value_of(fill)) is not None and not any(value.tobytes())
    return (source, dict(given)["before"]) if is_zero and dict(given)["before"] >= 0 else None


_LOG_SOFTMAX = op("nn.log_softmax").where(lambda g, x: g.value(x).attrs.axis % x.ty.ndim == 1)


def _loss(graph: Graph, var: Var, call: Expr) -> Match | None:
    scores, targets, *weights = call.args
    if scores.ty.ndim < 2:
        return None
    names, absorbed = SizeNames(), []
    found = _LOG_SOFTMAX.match(graph, scores)
    if found and all(map(graph.has_one_user, found.members)):
        scores, absorbed = graph.value(found.members[-1]).args[0], [found.members[-1]]
    ignore_index = int(call.attrs.ignore_index)
    problem = Loss(
        scores=names.spec(scores),
        target_dtype=dtype_of(targets),
        weighted=bool(weights),
        from_logits=bool(absorbed),
        reduction=str(call.attrs.reduction),
        ignore_index=None if ignore_index == NO_IGNORE_INDEX else ignore_index,
        node=f"node {graph.names[var]!r}",
    )
    return Match(names, [scores, targets, *weights], [(problem, range(len(call.args)))], absorbed)


def _softmax(graph: Graph, var: Var, call: Expr) -> Match | None:
    names, rank = SizeNames(), var.ty.ndim
    spec = names.spec(var)
    if rank == 0 or 0 in spec.shape:
        return None
    problem = Softmax(spec, call.attrs.axis % rank, graph.op(var) == "nn.log_softmax")
    return Match(names, [call.args[0]], [(problem, [0])])


def _normalisation(graph: Graph, var: Var, call: Expr) -> Match | None:
    names = SizeNames()
    found = normalisations.recognise(graph, var, names)
    return found and Match(names, [found.data], [(found.problem, [0])], found.parts)


def _primitive(graph: Graph, var: Var, call: Expr) -> Match | None:
    if (parsed := primitives.parse(call)) is None:
        return None
    names, tensors = SizeNames(), list(call.args[1:])
    if channels_last.is_layer(call):
        return Match(names, tensors, [(channels_last.problem_of(call, names), range(len(tensors)))])
    specs, constant = tuple(map(names.spec, tensors)), tuple(map(graph.is_constant, tensors))
    first, *further = map(names.spec, results_of(var))
    problem = Primitive(*parsed, specs, constant, first, tuple(further))
    return Match(names, tensors, [(problem, range(len(tensors)))])


def _concat(graph: Graph, var: Var, call: Expr) -> Match | None:
    """TVM's own tests every input for every element."""
    if not isinstance(call.args[0], relax.Tuple) or call.attrs.axis is None:
        return None
    names, tensors = SizeNames(), inputs_of(call)
    specs, constant = tuple(map(names.spec, tensors)), tuple(map(graph.is_constant, tensors))
    axis = (("axis", int(call.attrs.axis) % var.ty.ndim),)
    problem = Primitive("concat", axis, specs, constant, names.spec(var))
    return Match(names, tensors, [(problem, range(len(tensors)))])


def permutation(call: Expr) -> list[int]:
    rank = call.args[0].ty.ndim
    axes = call.attrs.axes
    return list(reversed(range(rank))) if axes is None else [int(axis) % rank for axis in axes]


def _contraction(
    graph: Graph, var: Var, operands: Sequence[Expr], text: str, new_axes: Sequence[int] = ()
) -> Match | None:
    """`new_axes` are positions in the result that `text` leaves out, each of size 1."""
    if any(dtype_of(tensor) != dtype_of(var) for tensor in operands) or dtype_of(var) == "bool":
        return None
    found = Match(SizeNames(), list(operands), [])
    parsed = parse(text, [found.names.shape(dims_of(x)) for x in operands])
    terms, result = list(parsed.terms), list(parsed.result)
    for axis, label in zip(new_axes, spare_labels("".join(terms))):
        result.insert(axis, label)
    for n in range(len(terms)):
        # A transpose of an operand is only another order of its labels.
        while graph.op(found.inputs[n]) == "permute_dims" and graph.has_one_user(found.inputs[n]):
            call = graph.value(found.inputs[n])
            terms[n] = "".join(label for _, label in sorted(zip(permutation(call), terms[n])))
            found.absorbed.append(found.inputs[n])
            found.inputs[n] = call.args[0]
    constant = [graph.is_constant(tensor) for tensor in found.inputs]
    dtypes = [dtype_of(var)] * len(terms)
    steps = plan(Equation(tuple(terms), "".join(result), parsed.sizes))
    for step in steps:
        specs = tuple(
            TensorSpec(tuple(parsed.sizes[label] for label in term), dtypes[n])
            for n, term in zip(step.operands, step.terms)
        )
        known = tuple(constant[n] for n in step.operands)
        dtypes.append(dtype_of(var) if step is steps[-1] else accumulator_dtype(dtype_of(var)))
        constant.append(all(known))
        found.stages.append(
            (Contraction(step.terms, step.result, specs, known, dtypes[-1]), step.operands)
        )
    return found


def _labels(tensor: Expr) -> str:
    return "".join(itertools.islice(spare_labels(), tensor.ty.ndim))


def _einsum(graph: Graph, var: Var, call: Expr) -> Match | None:
    return _contraction(graph, var, inputs_of(call), str(call.attrs.subscripts))


def _matmul(graph: Graph, var: Var, call: Expr) -> Match | None:
    row = "m" if call.args[0].ty.ndim > 1 else ""
    column = "n" if call.args[1].ty.ndim > 1 else ""
    return _contraction(graph, var, list(call.args), f"...{row}k,...k{column}->...{row}{column}")


def _sum(graph: Graph, var: Var, call: Expr) -> Match | None:
    data, given = call.args[0], call.attrs.axis
    labels = _labels(data)
    axes = range(len(labels)) if given is None else sorted(int(n) % len(labels) for n in given)
    operands, absorbed = [data], []
    if graph.op(data) == "multiply" and graph.has_one_user(data):
        factors = list(graph.value(data).args)
        if all(
            has_shape(x)
            and x.ty.ndim == len(labels)
            and all(map(same_dim, dims_of(x), dims_of(data)))
            for x in factors
        ):
            operands, absorbed = factors, [data]
    kept = "".join(label for axis, label in enumerate(labels) if axis not in axes)
    text = f"{','.join([labels] * len(operands))}->{kept}"
    found = _contraction(graph, var, operands, text, axes if call.attrs.keepdims else ())
    if found:
        found.absorbed += absorbed
    return found


def _permute(graph: Graph, var: Var, call: Expr) -> Match | None:
    """Only one that moves the innermost axis; the default schedule copies the others well."""
    order, labels = permutation(call), _labels(call.args[0])
    long = [axis for axis in order if not same_dim(dims_of(call.args[0])[axis], 1)]
    if not long or long[-1] == max(long) or graph.is_constant(var):
        return None
    return _contraction(
        graph, var, [call.args[0]], f"{labels}->{''.join(labels[n] for n in order)}"
    )


_MATCHERS: dict[str, Callable[[Graph, Var, Expr], Match | None]] = {
    **dict.fromkeys(CONVOLUTIONS, _convolution),
    "call_pure_packed": _primitive,
    "concat": _concat,
    "divide": _normalisation,
    "einsum": _einsum,
    "matmul": _matmul,
    "multiply": _normalisation,
    "nn.log_softmax": _softmax,
    "nn.nll_loss": _loss,
    "nn.softmax": _softmax,
    "permute_dims": _permute,
    "sum": _sum,
}
