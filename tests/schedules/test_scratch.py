"""Scratch memory, counted from the allocations in the generated code."""

import math

import pytest
import tvm_ffi
from tvm import relax, tirx

from tvm_ext.bench import workloads
from tvm_ext.compiler.driver import Job
from tvm_ext.hardware.machine import item_bytes
from tvm_ext.ir.tensors import dims_of, dtype_of, op_name

THREADS = 2
WORKLOADS = [*workloads.select("standard"), *workloads.select("varied")]


def size(tensor):
    return math.prod(dims_of(tensor)) * item_bytes(dtype_of(tensor))


def allocated(func):
    nodes = []
    tvm_ffi.structural_walk(func.body, (tirx.AllocBuffer, nodes.append))
    buffers = (node.buffer for node in nodes)
    return sum(math.prod(map(int, x.shape)) * item_bytes(str(x.dtype)) for x in buffers)


@pytest.mark.parametrize("workload", WORKLOADS, ids=lambda workload: workload.name)
def test_scratch_is_under_twice_the_operands_plus_the_result(workload):
    model = workload.model()
    job = Job(model, "cpu", None)
    mod = job.lower(job.signature)
    main = mod["main"]
    calls = [x for x in relax.analysis.get_var2val(main).values() if op_name(x) == "call_tir"]
    results = sorted(map(size, calls))
    # The slices of an oversized einsum reuse one intermediate.
    between = sum(set(results)) + results[0] * len(results) - size(main.body.body)
    scratch = THREADS * max(allocated(mod[call.args[0]]) for call in calls) + between * (
        len(calls) > 1
    )
    operands = sum(map(size, main.params)) + sum(len(x.raw_data) for x in model.graph.initializer)
    assert 0 < scratch < 2 * operands + size(main.body.body)
