"""The Relax passes that turn a frontend's module into scheduled kernels."""

from collections.abc import Mapping

import tvm
import tvm_ffi

from tvm_ext import targets
from tvm_ext.errors import Error, NeedsStaticSizes
from tvm_ext.passes import indices
from tvm_ext.passes.decompose import decompose
from tvm_ext.passes.defaults import fuse_and_schedule_rest
from tvm_ext.passes.graph import canonical
from tvm_ext.passes.lower import lower
from tvm_ext.passes.masked_losses import fuse_masked_losses
from tvm_ext.passes.normal_form import to_normal_form

# TVM would hand an unknown exception back from a pass as a RuntimeError.
for _kind in (Error, NeedsStaticSizes):
    tvm_ffi.register_error(f"tvm_ext.{_kind.__name__}", _kind)


def pipeline(
    target: targets.TargetLike = "cpu", *, force: Mapping[str, str] | None = None
) -> tvm.transform.Pass:
    """A pass after which every operator is a scheduled kernel, ready for `tvm.compile`.

    Args:
        target: A name or a TVM target. Build with the same one: see `tvm_ext.target`.
        force: The implementation to use, by operator or by node name.
    """
    if force is not None and not isinstance(force, Mapping):
        raise Error(f"force is a dict such as {{'einsum': 'naive'}}, not {force!r}")
    resolved = targets.target(target)
    machine = targets.machine(resolved)

    def transform(mod: tvm.IRModule, context: tvm.transform.PassContext) -> tvm.IRModule:
        mod = indices.make_safe(fuse_masked_losses(to_normal_form(canonical(mod))), machine)
        with resolved:
            mod = lower(decompose(mod), machine, force or {})
            return fuse_and_schedule_rest(mod, machine)

    return tvm.transform.module_pass(transform, opt_level=0, name="tvm_ext.pipeline")
