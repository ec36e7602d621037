"""The distinct kernels of a model, each with all that may be tried for it."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import tvm
import tvm_ffi
from tvm import relax, tirx

from tvm_ext.compiler.driver import Job
from tvm_ext.compiler.faults import owning_faults
from tvm_ext.errors import Error, NeedsStaticSizes
from tvm_ext.ir.signature import Shapes, Signature
from tvm_ext.ir.tensors import Dim, as_expr, dims_of
from tvm_ext.options import records
from tvm_ext.passes import pipeline
from tvm_ext.passes.fuse import joining
from tvm_ext.passes.fuse.choosing import Chooser
from tvm_ext.passes.graph import Graph, Rewriter, rewrite
from tvm_ext.passes.lower.kernels import require_known
from tvm_ext.problems import Primitive, Problem, TensorSpec
from tvm_ext.runtime import kernel_timer
from tvm_ext.strategies import table
from tvm_ext.tuning.profile import Profile

_ALWAYS_TUNED = 8
_COVERED = 0.9  # of the time of all layers
_FEWEST_TRIALS = 8  # for each layer, of which the first only times the default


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


def of(
    job: Job,
    shapes: Shapes,
    pin: bool,
    profiler: Callable[[Signature], Profile] = lambda signature: {},
) -> list[Layer]:
    """The layers as `compile` will meet them: with symbolic sizes, unless they are pinned.

    Of a large model, only those in which `profiler` finds nearly all of the time.
    """
    signature, mod = imported(job, shapes, pin)
    profile = functools.cache(lambda: profiler(signature))
    found = _collect(job, mod, shapes, profile)
    return found if len(found) <= _ALWAYS_TUNED else _costly(found, profile())


def imported(job: Job, shapes: Shapes, pin: bool) -> tuple[Signature, tvm.IRModule]:
    signature = job.signature.pin(shapes) if pin else job.signature
    try:
        return signature, job.imported(signature)
    except NeedsStaticSizes:
        if signature.is_static:
            raise
        return imported(job, shapes, True)


def affordable(layers: list[Layer], trials: int) -> list[Layer]:
    """The dearest of `of`'s layers, so few that their defaults do not use up the trials."""
    return layers[: max(_ALWAYS_TUNED, trials // _FEWEST_TRIALS)]


def _costly(layers: list[Layer], profile: Profile) -> list[Layer]:
    """The dearest first. A layer that the profile does not show is kept."""

    def seconds(layer: Layer) -> float:
        calls = [x for node in layer.nodes for x in profile.get((node, layer.problem.operator), [])]
        return sum(call.seconds for call in calls)

    ranked = sorted(layers, key=seconds, reverse=True)
    before = itertools.accumulate(map(seconds, ranked), initial=0.0)
    enough = _COVERED * sum(map(seconds, ranked))
    return [
        layer
        for n, (layer, covered) in enumerate(zip(ranked, before))
        if n < _ALWAYS_TUNED or covered < enough or not seconds(layer)
    ]


def _seen_sizes(problem: Problem, calls: Sequence[kernel_timer.Call]) -> dict[str, int]:
    """The sizes of the first input and of the output, which no kernel takes packed."""
    sizes: dict[str, int] = {}
    for spec, place in ((problem.inputs[0], 0), (problem.output, -1)) if calls else ():
        shape = calls[0].arguments[place][0]
        pairs = list(zip(spec.shape, shape))
        if len(shape) == len(spec.shape) and all(isinstance(a, str) or a == b for a, b in pairs):
            sizes |= {name: size for name, size in pairs if isinstance(name, str) and size > 0}
    return sizes


def _collect(
    job: Job, mod: tvm.IRModule, shapes: Shapes, profile: Callable[[], Profile]
) -> list[Layer]:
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
        for group in joining.joined(graph, chooser).values():
            nodes.extend([group.node, *group.joined])
            sizes = {name: value(dim) for name, dim in group.match.names.items()}
            if any(size is not None and size < 1 for size in sizes.values()):
                raise Error(f"node {group.node!r} would be empty at these sizes: give larger ones")
            known = {name: size for name, size in sizes.items() if size is not None}
            for (problem, _), usual in zip(group.match.stages, group.selections):
                # A constant is computed when compiling, and a primitive has no reference.
                is_folded = all(getattr(problem, "constant", [False]))
                if is_folded or 0 in problem.work or isinstance(problem, Primitive):
                    continue
                if len(known) < len(sizes):
                    calls = profile().get((group.node, problem.operator), [])
                    known = _seen_sizes(problem, calls) | known
                if len(known) < len(sizes):
                    continue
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
