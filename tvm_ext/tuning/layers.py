"""The distinct kernels of a model, each with all that may be tried for it."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import tvm
import tvm_ffi
from tvm import relax, tirx

from tvm_ext.compiler.driver import Job
from tvm_ext.compiler.faults import owning_faults
from tvm_ext.errors import Error, NeedsStaticSizes
from tvm_ext.ir.signature import Shapes
from tvm_ext.ir.tensors import Dim, as_expr, dims_of
from tvm_ext.options import records
from tvm_ext.passes import pipeline
from tvm_ext.passes.fuse import chains
from tvm_ext.passes.fuse.choosing import Chooser
from tvm_ext.passes.graph import Graph, Rewriter, rewrite
from tvm_ext.passes.lower.kernels import require_known
from tvm_ext.problems import Primitive, Problem, TensorSpec
from tvm_ext.strategies import table


@dataclass(frozen=True)
class Candidate:
    """`rank` is the place of its tiles in the implementation's own order. It sets `knobs` knobs."""

    implementation: str
    choice: Mapping[str, int]
    rank: int
    knobs: int

    @property
    def key(self) -> tuple[str, str]:
        return self.implementation, records.canonical(self.choice)


@dataclass
class Layer:
    """Identical layers are one. `sizes` has the value at which each symbolic size is timed."""

    problem: Problem
    sizes: dict[str, int]
    implementations: list[table.Implementation]  # the default first
    nodes: list[str] = field(default_factory=list)

    def shape(self, spec: TensorSpec) -> list[int]:
        return [size if isinstance(size, int) else self.sizes[size] for size in spec.shape]


def of(job: Job, shapes: Shapes, pin: bool) -> list[Layer]:
    """The layers as `compile` will meet them: with symbolic sizes, unless they are pinned."""
    pinned = job.signature.pin(shapes)
    if not pin:
        try:
            return _collect(job, job.imported(job.signature), shapes)
        except NeedsStaticSizes:
            if job.signature.is_static:
                raise
    return _collect(job, job.imported(pinned), shapes)


def _collect(job: Job, mod: tvm.IRModule, shapes: Shapes) -> list[Layer]:
    values = {
        dim: as_expr(size)
        for param, port in zip(mod["main"].params, job.signature.inputs)
        for dim, size in zip(dims_of(param), shapes[port.name])
        if not isinstance(dim, int)
    }
    found: dict[str, Layer] = {}

    def value(dim: Dim) -> int | None:
        known = tvm_ffi.structural_map(dim, (tirx.Var, lambda var: values.get(var, var)))
        known = tvm.sym.Analyzer().simplify(known)
        return int(known) if isinstance(known, tirx.IntImm) else None

    def start(graph: Graph, bb: relax.BlockBuilder) -> Rewriter:
        for group in chains.joined(graph, chooser).values():
            nodes.extend([group.node, *group.joined])
            sizes = {name: value(dim) for name, dim in group.match.names.items()}
            if any(size is not None and size < 1 for size in sizes.values()):
                raise Error(f"node {group.node!r} would be empty at these sizes: give larger ones")
            known = {name: size for name, size in sizes.items() if size is not None}
            for (problem, _), usual in zip(group.match.stages, group.selections):
                # A size may depend on the data, and a constant is computed when compiling.
                is_folded = all(getattr(problem, "constant", [False]))
                if len(known) < len(sizes) or is_folded or 0 in problem.work:
                    continue
                if isinstance(problem, Primitive):
                    continue  # trials have no reference for one
                default = usual.implementation
                others = (x for x in chooser.allowed(group.node, problem) if x.priority > 0)
                layer = Layer(problem, known, list(dict.fromkeys([default, *others])))
                found.setdefault(records.problem_key(problem), layer).nodes.append(group.node)
        return lambda var: None

    with owning_faults():
        chooser = Chooser(job.target, job.options)
        mod, nodes = pipeline.prepared(mod, job.target, chooser), list[str]()
        with job.target:
            rewrite(mod, start)
    require_known(chooser, nodes)
    return list(found.values())
