"""Replaces each matched operator, with its neighbours, by a call to the chosen kernel."""

import functools
from collections.abc import Sequence

import tvm
from tvm import relax, te, tirx
from tvm.target import Target

from tvm_ext import problems
from tvm_ext.errors import Error, choices
from tvm_ext.ir import channels_last, faults, primitives
from tvm_ext.ir.computed import larger
from tvm_ext.ir.tensors import (
    OPAQUE,
    Expr,
    conformed,
    constant,
    dims_of,
    dtype_of,
    is_static,
    require,
    reshape,
)
from tvm_ext.passes import notes
from tvm_ext.passes.fuse import joining
from tvm_ext.passes.fuse.choosing import Chooser
from tvm_ext.passes.fuse.grouping import Group
from tvm_ext.passes.graph import Graph, Rewriter, Var, add_function, rewrite
from tvm_ext.passes.lower import chaining
from tvm_ext.passes.lower.steps import Described, Expecting
from tvm_ext.passes.lower.textures import Textures
from tvm_ext.problems import Problem, TensorSpec
from tvm_ext.schedules.dsl.builder import EXPLICIT
from tvm_ext.schedules.dsl.kernel import Choice, Kernel, Packing
from tvm_ext.strategies import table
from tvm_ext.support import progress

_OF_SCHEDULING = 0.5  # this pass's share of that stage
# The driver makes a parameter of it.
FAULT_RECORD = constant([0] * faults.SIZE, "int64")


def lower(
    mod: tvm.IRModule, chooser: Chooser, described: Described, expect: Expecting | None = None
) -> tvm.IRModule:
    lowering = _Lowering(chooser, described, expect)
    mod = lowering.textures.declare(rewrite(mod, lowering.start))
    require_known(chooser, lowering.nodes)
    return mod


def require_known(chooser: Chooser, nodes: Sequence[str]) -> None:
    for key in chooser.options.force:
        if key not in nodes and key not in table.operators():
            known = choices(key, [*table.operators(), *nodes])
            raise Error(
                f"cannot force {key!r}: it is no operator, nor a node with implementations: {known}"
            )


class _Lowering:
    def __init__(self, chooser: Chooser, described: Described, expect: Expecting | None) -> None:
        self._described = described
        self._chooser, self._machine, self._expect = chooser, chooser.machine, expect
        self.nodes: list[str] = []
        self.textures = Textures(Target.current(), chooser.machine)
        self._packers = _Packers()
        self._kernel = functools.cache(self._new_kernel)

    def _new_kernel(
        self, entry: table.Implementation, problem: Problem, choice: Choice | None = None
    ) -> tuple[Kernel, Choice]:
        kernel, choice = table.kernel(entry, problem, self._machine, choice)
        if self._expect and EXPLICIT in kernel.func.attrs:
            self._expect(problem.operator, _opaque(kernel.func))
        return kernel, choice

    def start(self, graph: Graph, bb: relax.BlockBuilder) -> Rewriter:
        groups = chaining.chained(graph, joining.joined(graph, self._chooser), self._chooser)
        self.nodes += [node for group in groups.values() for node in (group.node, *group.joined)]
        further: dict[Var, Expr] = {}

        def rewriter(var: Var) -> Expr | None:
            if var not in groups:
                return further.get(var)
            progress.reached(
                "scheduling", _OF_SCHEDULING * graph.position[var] / len(graph.bindings)
            )
            value = self._emit(graph, bb, groups[var], var)
            if not groups[var].further:
                return value
            whole = bb.emit(value)
            further.update(
                {x: relax.TupleGetItem(whole, n) for n, x in enumerate(groups[var].further, 1)}
            )
            return relax.TupleGetItem(whole, 0)

        return rewriter

    def _emit(self, graph: Graph, bb: relax.BlockBuilder, group: Group, var: Var) -> Expr:
        found, values = group.match, list(group.match.inputs)
        for (problem, sources), usual in zip(found.stages, group.selections):
            is_last = len(values) - len(found.inputs) == len(found.stages) - 1
            selection = self._chooser.tuned(group.node, problem, usual)
            build = self._kernel if selection.choice is None else self._new_kernel
            kernel, choice = build(selection.implementation, problem, selection.choice)
            tensors = [*(values[n] for n in sources), *(group.operands if is_last else [])]
            specs = problems.tensors(problem)
            args = [_viewed(bb, *pair, group) for pair in zip(tensors, specs)]
            members = list(dict.fromkeys([*group.members, *group.further]))
            note = notes.Note(
                nodes=list(dict.fromkeys([group.node, *(graph.names[x] for x in members)])),
                operator=problem.operator,
                implementation=selection.implementation.name,
                reason=selection.reason,
                passed_over=selection.passed_over,
                parameters=dict(choice),
                fused=[_step_name(graph, member, problem) for member in members],
                work=_work(problem),
                work_share=kernel.work_share,
                spare=[len(args) + n for n in range(len(kernel.keeps))],
                fault=kernel.fault,
            )
            ty, *further = (
                relax.TensorType(found.names.dims(x.shape), x.dtype)
                for x in problems.outputs(problem)
            )
            is_final = is_last and bool(further or ty.ndim == var.ty.ndim)
            result = var if is_final else relax.Var("stage", ty)
            if group.further:
                result = relax.Var("all", relax.TupleType([x.ty for x in (var, *group.further)]))
            sizes = found.names.dims(kernel.sizes)
            for size in sizes:  # which the guard of a run does not see
                require(bb, larger(-size, 0), group.node, "a result would have a negative size: -")
            call = call_kernel(bb, self.textures, kernel, note, args, result, self._packers, sizes)
            if self._may_be_merged(group.node, problem, selection):
                self._described[call.args[0].name_hint] = problem
            if is_final:
                return call
            values.append(bb.emit(call))
        return reshape(values[-1], dims_of(var))

    def _may_be_merged(self, node: str, problem: Problem, selection: table.Selection) -> bool:
        """Not what a user forced, tuned or registered, nor a product that repays its tiles."""
        entry = selection.implementation
        is_forced = self._chooser.options.forced(node, problem.operator)
        is_usual = (
            not is_forced and selection.choice is None and entry.priority < table.USERS_PRIORITY
        )
        is_product = isinstance(problem, problems.Contraction) and len(problem.terms) > 1
        return is_usual and (not is_product or entry.name == "stream")


def call_kernel(
    bb: relax.BlockBuilder,
    textures: Textures,
    kernel: Kernel,
    note: notes.Note,
    tensors: Sequence[Expr],
    result: Var,
    packers: "_Packers | None" = None,
    sizes: Sequence[Expr] = (),
) -> Expr:
    """The value of `result`, from the problem's inputs and its epilogue's operands."""
    args = [*tensors, *(tensors[n] for n in kernel.keeps)]
    for n, packing in kernel.packings.items():
        args[n] = (packers or _Packers()).call(bb, packing, args[n])
    name = add_function(bb, notes.attach(_opaque(kernel.func), note), note.operator)
    if kernel.on_images:
        invoke = functools.partial(relax.call_tir, name)
        return textures.call(bb, invoke, args, result, note.nodes[0])
    return relax.call_tir(
        name,
        [*args, *map(constant, kernel.tables), *sizes, *[FAULT_RECORD] * bool(kernel.fault)],
        [*result.ty.fields] if isinstance(result.ty, relax.TupleType) else result.ty,
    )


class _Packers:
    """Layers that share a kernel share the function that packs their weights."""

    def __init__(self) -> None:
        self._calls: dict[int, tuple[Packing, Expr]] = {}

    def call(self, bb: relax.BlockBuilder, packing: Packing, tensor: Expr) -> Expr:
        tensors = [bb.normalize(tensor), *map(constant, packing.tables)]
        if not is_static(*dims_of(tensors[0])):
            return bb.emit_te(packing.compute, *tensors, primfunc_name_hint="pack")
        if id(packing) not in self._calls:
            inputs = [te.placeholder(dims_of(x), dtype_of(x)) for x in tensors]
            packed = packing.compute(*inputs)
            func = te.create_prim_func([*inputs, packed], "int64").without_attr("global_symbol")
            ty = relax.TensorType([*map(int, packed.shape)], packed.dtype)
            self._calls[id(packing)] = packing, (add_function(bb, func, "pack"), ty)
        name, ty = self._calls[id(packing)][1]
        return bb.emit(relax.call_tir(name, tensors, ty))


def _opaque(func: tirx.PrimFunc) -> tirx.PrimFunc:
    return func.without_attr("global_symbol").with_attr("op_pattern", OPAQUE)


def _step_name(graph: Graph, var: Var, problem: Problem) -> str:
    if isinstance(problem, problems.Chain) and (parsed := primitives.parse(graph.value(var))):
        return "conv_last" if channels_last.is_layer(graph.value(var)) else parsed[0]
    name = graph.op(var).removeprefix("nn.")
    return problem.operator if name == "call_pure_packed" else name


def _viewed(bb: relax.BlockBuilder, tensor: Expr, spec: TensorSpec, group: Group) -> Expr:
    """`tensor` with the rank that the kernel declares, and with its sizes checked at run time."""
    dims = group.match.names.dims(spec.shape)
    if tensor.ty.ndim != len(dims):
        return bb.normalize(reshape(tensor, dims))
    return conformed(bb, tensor, dims, group.node)


def _work(problem: Problem) -> list[int | list[int]]:
    first = -len(problems.outputs(problem))
    tensors: Sequence[tuple[int, TensorSpec]] = [
        (first, problem.output),
        *enumerate(problem.inputs),
    ]
    places = {size: [n, axis] for n, spec in tensors for axis, size in enumerate(spec.shape)}
    return [size if isinstance(size, int) else places[size] for size in problem.work]
