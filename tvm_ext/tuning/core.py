"""Measures the table of costs on a device, so that every model gets right defaults there."""

import dataclasses
import logging
import statistics
from collections.abc import Callable, Iterator

import numpy as np
from tvm import relax, tirx

from tvm_ext.compiler.driver import Job
from tvm_ext.errors import Error
from tvm_ext.hardware import costs, targets
from tvm_ext.hardware.machine import Machine
from tvm_ext.problems import Contraction, Convolution, TensorSpec
from tvm_ext.rpc.executor import RemoteExecutor
from tvm_ext.rpc.remote import RemoteDevice, connection_of
from tvm_ext.schedules.cpu import probes
from tvm_ext.strategies import table
from tvm_ext.tuning.layers import Candidate, Layer
from tvm_ext.tuning.trial import Request, Rig

_log = logging.getLogger(__name__)

_SECONDS = 0.04
_READ_BYTES = 32 << 20  # in each call of a probe, which hides the call's own time
_FAR_BYTES = [2 << 20, 4 << 20, 8 << 20, 16 << 20, 32 << 20, 96 << 20]


def measured(remote: RemoteDevice) -> dict[str, int]:
    """What `costs.measured` takes, from probes on one core."""
    machine, connection = targets.machine(remote.target), connection_of(remote)
    if machine.is_gpu:
        raise Error("only a CPU has a table of costs to measure: name a model to tune")
    executor = RemoteExecutor(remote.device, lambda: connection)

    def timer(func: tirx.PrimFunc) -> Callable[[int], float]:
        """The probe's seconds, for an array of so many bytes."""
        data = relax.Var("x", relax.TensorType([tirx.Var("n", "int64")], "float32"))
        bb = relax.BlockBuilder()
        name = bb.add_func(func.without_attr("global_symbol"), "probe")
        with bb.function("main", [data]):
            with bb.dataflow():
                sums = relax.TensorType([probes.PARTS], "float32")
                result = bb.emit_output(relax.call_tir(name, [data], sums))
            bb.emit_func_output(result)
        job = Job(bb.get(), remote.target, linker=remote.device.cross_compiler)
        program = job.build(job.signature)

        def seconds(size: int) -> float:
            inputs = program.with_settings([np.zeros(size // 4, np.float32)], 1 << 40, 0)
            return min(executor.time(program, inputs, 1, _SECONDS) for _ in range(3)) / 1e3

        return seconds

    try:
        _log.info("timing the core's arithmetic and its caches")
        func, count = probes.clock()
        cycle, width = timer(func)(4096) / count, machine.lanes("float32")
        each = [
            timer(func)(4096) / cycle / (count / 2 / width)
            for func, count in (
                probes.multiply_add(machine, "float32", n) for n in (1, machine.registers - 4)
            )
        ]
        read = timer(probes.read(machine, _READ_BYTES))
        sizes = [machine.core.l1_bytes // 2, machine.l2_bytes // 2, *_FAR_BYTES]
        l1, l2, *far = (read(n) / cycle / (n * max(1, _READ_BYTES // n)) for n in sizes)
    finally:
        executor.release()
    beyond = [(n, x) for n, x in zip(_FAR_BYTES, far) if n > machine.l2_bytes] or [
        (_FAR_BYTES[-1], far[-1])
    ]
    nearest = beyond[0][1]
    found = {
        "latency": each[0],
        "multiply_adds": 1 / each[1],
        "loads": 1 / (l1 * machine.vector_bytes),
        "vector_from_l2": l2 / l1,
        "byte_from_l3": nearest,
        "byte_from_memory": far[-1],
        "l3_megabytes": max(n for n, x in beyond if 2 * x <= nearest + max(nearest, far[-1]))
        / 2**20,
    }
    return {name: max(1, round(costs.MEASURED_UNIT * value)) for name, value in found.items()}


def _samples() -> Iterator[Convolution | Contraction]:
    """Layers of the kinds that models spend their time in."""
    for transposed, channels, size, kernel, last in (
        (False, 64, (56, 56), (3, 3), False),
        (False, 128, (2048,), (7,), True),
        (False, 192, (28, 28), (1, 1), True),
        (True, 128, (16, 16), (4, 4), False),
        (True, 32, (4096,), (4,), False),
    ):
        ones, scale = (1,) * len(size), 1 + transposed
        geometry = kernel, (scale,) * len(size), ones, tuple((n - 1) // 2 for n in kernel)
        sizes = size, tuple(n * scale for n in size)
        yield Convolution(
            transposed, 1, channels, channels, 1, *sizes, *geometry, "float32", channels_last=last
        )
    for rows, depth, columns in ((96, 384, 1536), (512, 512, 512), (16, 768, 768)):
        specs = TensorSpec((rows, depth), "float32"), TensorSpec((depth, columns), "float32")
        yield Contraction(("mk", "kn"), "mn", specs, (False, True), "float32")


def ratio(remote: RemoteDevice, found: dict[str, int], threads: int | None) -> float:
    """The time of sample layers with the measured table's defaults, over that with the usual."""
    usual = targets.machine(remote.target)
    own = dataclasses.replace(usual, core=costs.measured(usual.core, found))

    def default(problem: Convolution | Contraction, machine: Machine) -> Candidate:
        entry = table.select(problem, machine).implementation
        return Candidate(entry.name, entry.choices(problem, machine)[0], 0, 0)

    layers = [Layer(x, {}, table.table(x.operator, usual), ["sample"]) for x in _samples()]
    rig, ratios = Rig(layers, remote.device, connection_of(remote), threads), list[float]()
    try:
        for n, problem in enumerate(_samples()):
            _log.info("comparing the defaults on sample layer %d of %d", n + 1, len(layers))
            ours, theirs = default(problem, own), default(problem, usual)
            result = None if ours == theirs else rig.run(Request(n, ours, theirs, 1), lambda: None)
            ratios.append(
                result.ms / result.baseline_ms if result and result.ms and result.baseline_ms else 1
            )
    finally:
        rig.close()
    return statistics.geometric_mean(ratios)
