"""The passes in the order in which they run."""

from collections.abc import Mapping

import tvm
import tvm_ffi
from tvm.target import Target

from tvm_ext.errors import Error, NeedsStaticSizes
from tvm_ext.hardware import targets
from tvm_ext.options import Options
from tvm_ext.options.records import Sources
from tvm_ext.passes.arrange.arranging import arranged
from tvm_ext.passes.fuse.choosing import Chooser
from tvm_ext.passes.graph import canonical, remembering, without_unused
from tvm_ext.passes.lower import maps
from tvm_ext.passes.lower.defaults import schedule_rest
from tvm_ext.passes.lower.kernels import lower
from tvm_ext.passes.lower.steps import Expecting
from tvm_ext.passes.normalise import indices
from tvm_ext.passes.normalise.decompose import decompose
from tvm_ext.passes.normalise.masked_losses import fuse_masked_losses
from tvm_ext.passes.normalise.normal_form import to_normal_form
from tvm_ext.passes.normalise.to_primitives import to_primitives
from tvm_ext.problems import Map, Problem
from tvm_ext.schedules.dsl import parts
from tvm_ext.support import progress

# TVM would hand an unknown exception back from a pass as a RuntimeError.
for _kind in (Error, NeedsStaticSizes):
    tvm_ffi.register_error(f"tvm_ext.{_kind.__name__}", _kind)


def pipeline(
    target: targets.TargetLike = "cpu",
    *,
    force: Mapping[str, str] | None = None,
    records: Sources | None = None,
    winograd: bool = True,
    precision: str = "split",
) -> tvm.transform.Pass:
    """A pass after which every operator is a scheduled kernel, ready for `tvm.compile`.

    Args:
        target: A name or a TVM target. Build with the same one: see `tvm_ext.target`.
        force, records, winograd, precision: As for `compile`.
    """
    resolved, options = targets.target(target), Options(force, records, winograd, precision)

    def transform(mod: tvm.IRModule, context: tvm.transform.PassContext) -> tvm.IRModule:
        return parts.included(scheduled(mod, resolved, options))

    return tvm.transform.module_pass(transform, opt_level=0, name="tvm_ext.pipeline")


def prepared(mod: tvm.IRModule, target: Target, chooser: Chooser) -> tvm.IRModule:
    """The module as kernels are matched in it."""
    is_gpu, used = chooser.machine.is_gpu, without_unused(canonical(mod))
    mod = indices.make_safe(fuse_masked_losses(to_normal_form(used, is_gpu)), is_gpu)
    with target:
        mod = decompose(to_primitives(mod, is_gpu))
        chooser.meet(mod)
        return arranged(mod, chooser)


@remembering()
def scheduled(
    mod: tvm.IRModule, target: Target, options: Options, expect: Expecting | None = None
) -> tvm.IRModule:
    """Our own driver gives `expect`, to hear of kernels early.

    It also packs a CPU's weights on loading, and gives a GPU's kernels a record for their faults.
    """
    chooser = Chooser(target, options, reports_later=expect is not None)
    progress.reached("simplifying")
    mod = prepared(mod, target, chooser)
    progress.reached("scheduling")
    with target:
        machine, described = chooser.machine, dict[str, Problem | Map]()
        mod = maps.lower(lower(mod, chooser, described, expect), machine, described, expect)
        return schedule_rest(mod, machine, expect, described)
