"""A pointwise convolution as a matrix product, which needs no window and no transpose."""

from tvm_ext.hardware.machine import Machine
from tvm_ext.problems import Contraction, Convolution, nominal
from tvm_ext.schedules.cpu.einsum.gemm import build as build_product
from tvm_ext.schedules.dsl.index import product
from tvm_ext.schedules.dsl.kernel import Choice, Kernel
from tvm_ext.strategies.cpu import gemm

_FEWEST_CHANNELS, _FEWEST_VECTORS = 8, 4


def objection(problem: Convolution, machine: Machine) -> str | None:
    if not problem.is_pointwise or problem.groups > 1:
        return "it is not a pointwise layer with one group"
    if problem.prologue.steps:
        return "it has a prologue"
    return "an axis is empty" if 0 in problem.output.shape else None


def too_small(problem: Convolution, machine: Machine) -> str | None:
    least = _FEWEST_VECTORS * machine.lanes(problem.dtype)
    if product(nominal(size, least) for size in problem.out_size) < least:
        return "too few positions to fill the lanes"
    is_narrow = min(problem.in_channels, problem.out_channels) < _FEWEST_CHANNELS
    return "too few channels" if is_narrow else None


def _as_product(problem: Convolution) -> Contraction:
    positions, taps = "xyz"[: len(problem.kernel)], "uvw"[: len(problem.kernel)]
    terms = ("bi" + positions, ("io" if problem.transposed else "oi") + taps)
    rest = (problem.inputs, problem.constant, problem.dtype, problem.epilogue)
    return Contraction(terms, "bo" + positions, *rest)


def estimates(problem: Convolution, machine: Machine) -> list[tuple[float, Choice]]:
    return gemm.estimates(_as_product(problem), machine)


def build(problem: Convolution, machine: Machine, choice: Choice) -> Kernel:
    return build_product(_as_product(problem), machine, choice)
