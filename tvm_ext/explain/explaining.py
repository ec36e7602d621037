"""What the compiler chose for each node of a model, and how close each kernel is to the limit."""

import dataclasses
import logging
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
import tvm

from tvm_ext.compiler.driver import Job
from tvm_ext.errors import Error, NeedsStaticSizes
from tvm_ext.explain import machine_code, profiling
from tvm_ext.frontend.onnx import onnx_file
from tvm_ext.hardware import host, nvcc, targets
from tvm_ext.ir.signature import Shapes
from tvm_ext.options import Options
from tvm_ext.options.records import Sources
from tvm_ext.passes import notes
from tvm_ext.runtime.executor import InProcess
from tvm_ext.verify.reference import inputs as generated

_log = logging.getLogger(__name__)

_UNSHOWN = ("work", "work_share", "spare", "fault")


def memory_scopes(
    model: onnx_file.Source,
    target: targets.TargetLike = "cpu",
    *,
    shapes: Shapes | None = None,
    force: Mapping[str, str] | None = None,
    records: Sources | None = None,
) -> dict[str, list[str]]:
    """For each node with a kernel of ours: the scopes of its inputs, then of its output."""
    job = Job(model, target, Options(force, records))
    listed = notes.listed(job.lower(job.signature.pin(shapes or {})))
    return {note.nodes[0]: note.scopes for note in listed if note.operator != "other"}


def explain(
    model: onnx.ModelProto,
    target: targets.TargetLike,
    *,
    options: Options,
    inputs: Mapping[str, np.ndarray],
    shapes: Shapes,
    seed: int,
    threads: int | None,
    profile: bool,
) -> dict[str, Any]:
    """The kernels in the order of their calls, as plain data. Sizes stay symbolic if they can."""
    job = Job(model, target, options)
    given = {**shapes, **{name: array.shape for name, array in inputs.items()}}
    signature = job.signature
    signature.bind(given)
    try:
        lowered = job.lower(signature)
    except NeedsStaticSizes:
        if signature.is_static:
            raise
        signature = signature.pin(generated.concrete_shapes(signature, given))
        _log.warning("this model is compiled for each size; showing %s", signature.describe())
        lowered = job.lower(signature)
    listed = notes.listed(lowered)
    kernels = [
        {key: value for key, value in vars(note).items() if key not in _UNSHOWN} for note in listed
    ]
    if job.platform.device == "cuda":
        _add_machine_code(kernels, lowered, job)
    data: dict[str, Any] = {"target": str(job.target), "kernels": kernels}
    if not profile:
        return data
    job.platform.check()
    feeds = generated.generate(signature, model, shapes, inputs, seed)
    arrays, program = signature.arrays(feeds), job.build(signature, lowered)
    program.admit(
        {name: array.shape for name, array in feeds.items()},
        host.memory_limit(),
        InProcess().footprint,
    )
    arrays = program.with_settings(arrays, host.memory_limit(), seed)
    threads = host.usable_threads(threads)
    _log.info("profiling")
    limits = profiling.Limits(job.target, threads) if job.platform.device == "cpu" else None
    for kernel, timing in zip(kernels, profiling.profile(program, listed, arrays, threads, limits)):
        kernel["timing"] = timing and dataclasses.asdict(timing)
    return data | {
        "shapes": {name: list(array.shape) for name, array in feeds.items()},
        "threads": threads,
        "limits": limits
        and {
            "gflops": limits.flops("float32") / 1e9,
            "memory_gbps": limits.bandwidth() / 1e9,
        },
    }


def _add_machine_code(kernels: list[dict[str, Any]], lowered: tvm.IRModule, job: Job) -> None:
    try:
        for tool in ("nvcc", "cuobjdump", "nvdisasm"):
            nvcc.find(tool)
    except Error as error:
        _log.warning("the kernels' machine code is not shown: %s", error)
        return
    found = machine_code.launches(lowered, job.target)
    for kernel in kernels:
        kernel["launches"] = [dataclasses.asdict(x) for x in found[kernel["function"]]]
