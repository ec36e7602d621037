"""Implementations for CUDA and OpenCL, which share their kernels."""

import dataclasses
import functools
from types import ModuleType
from typing import Any

from tvm_ext.hardware.machine import Machine
from tvm_ext.problems import Contraction, Convolution
from tvm_ext.schedules.common.einsum_nest import Nest
from tvm_ext.schedules.cpu.einsum.transpose import read_loop
from tvm_ext.schedules.gpu import (
    attention,
    attention_cores,
    conv_direct,
    conv_patch,
    conv_tiled,
    einsum_stream,
    einsum_tiled,
    linear_loss,
    loss,
    normalisation,
    online,
    softmax,
    transpose,
)
from tvm_ext.schedules.gpu.conv_plan import Plan
from tvm_ext.schedules.gpu.cores import cost, formats
from tvm_ext.schedules.texture import conv_transpose
from tvm_ext.strategies.einsum import not_a_product, not_a_transpose
from tvm_ext.strategies.table import Implementation, Objection, ranked

# The smallest tile is 16 by 64. With fewer rows or columns than this, most of it would be empty.
_FEW = 8
_REMEMBERED = 16  # rankings of tiles, each of which takes tens of milliseconds


def _few_channels(problem: Convolution, machine: Machine) -> str | None:
    return f"at most {_FEW} output channels to a group" if problem.group_outputs <= _FEW else None


def _too_many_taps(problem: Convolution, machine: Machine) -> str | None:
    fits = conv_patch.estimates(problem, machine)
    return None if fits else "the kernel or the strides are too large to write out"


def _little_reuse(problem: Contraction, machine: Machine) -> str | None:
    nest = Nest(problem)
    sizes = [nest.nominal("".join(loops)) for loops in einsum_tiled.Roles(nest).sides]
    is_thin = min(sizes) < _FEW or nest.nominal(nest.summed) < 4
    return "too few rows, columns or terms for a tile" if is_thin else None


def _format(problem: Convolution | Contraction, machine: Machine) -> int | None:
    """A quantised layer's sums must be exact."""
    dtypes = {spec.dtype for spec in problem.inputs}
    is_allowed = len(dtypes) == 1 and not getattr(problem, "exact", False)
    return formats.chosen(dtypes.pop(), machine) if is_allowed else None


def _not_for_tensor_cores(problem: Convolution | Contraction, machine: Machine) -> str | None:
    if machine.threads < cost.MOST_THREADS:
        return f"it needs blocks of {cost.MOST_THREADS} threads"
    if not _format(problem, machine):
        return f"this GPU's tensor cores do not suit this type with precision {machine.precision!r}"
    return not_a_product(problem, machine) if isinstance(problem, Contraction) else None


def _shallow(problem: Convolution, machine: Machine) -> str | None:
    if problem.group_inputs < _FEW:
        return f"under {_FEW} input channels to a group"
    rows = max(plan.rows for plan in Plan.every(problem))
    return f"under {_FEW} output channels and phases to a group" if rows < _FEW else None


def _on_tensor_cores(operator: str, schedule: ModuleType, avoid: Objection) -> Implementation:
    @functools.lru_cache(_REMEMBERED)
    def estimates(problem: Convolution | Contraction, machine: Machine) -> list[Any]:
        held_as = _format(problem, machine)
        assert held_as
        return cost.estimates(machine, schedule.works(problem, held_as), held_as)

    return Implementation(
        operator,
        "tensor_cores",
        schedule.build,
        target_kind="cuda",
        priority=40,
        condition=_not_for_tensor_cores,
        avoid=avoid,
        choices=ranked(estimates),
        fuses=True,
    )


def _in_private_tiles(operator: str, schedule: ModuleType, avoid: Objection) -> Implementation:
    def condition(problem: Convolution | Contraction, machine: Machine) -> str | None:
        if "float" not in problem.dtype:
            return "it takes floating-point types"
        return not_a_product(problem, machine) if isinstance(problem, Contraction) else None

    return Implementation(
        operator,
        "private_tiles",
        schedule.build,
        target_kind="opencl",
        priority=35,
        condition=condition,
        avoid=lambda x, machine: avoid(x, machine) if machine.is_on_cpu else "the device is no CPU",
        choices=ranked(schedule.private_estimates),
        fuses=True,
    )


def _not_a_float_transpose(problem: Contraction, machine: Machine) -> str | None:
    is_float = "float" in problem.dtype
    return not_a_transpose(problem, machine) if is_float else "it takes floating-point types"


def _too_narrow(problem: Contraction, machine: Machine) -> str | None:
    nest = Nest(problem)
    sides = (nest.nominal(loop) for loop in (read_loop(nest) or "", nest.loops(nest.result)[-1]))
    return "most of a square would be empty" if min(sides) < _FEW else None


_IMPLEMENTATIONS = [
    _on_tensor_cores("conv", conv_tiled, _shallow),
    _on_tensor_cores("conv_transpose", conv_tiled, _shallow),
    _on_tensor_cores("einsum", einsum_tiled, _little_reuse),
    _in_private_tiles("conv", conv_tiled, _shallow),
    _in_private_tiles("conv_transpose", conv_tiled, _shallow),
    _in_private_tiles("einsum", einsum_tiled, _little_reuse),
    Implementation(
        "einsum",
        "transpose",
        transpose.build,
        target_kind="gpu",
        priority=45,
        condition=_not_a_float_transpose,
        avoid=_too_narrow,
        fuses=True,
    ),
    Implementation(
        "normalisation",
        "rows",
        normalisation.build,
        target_kind="gpu",
        priority=20,
        choices=normalisation.choices,
        fuses=True,
    ),
    Implementation(
        "attention",
        "tensor_cores",
        attention_cores.build,
        target_kind="cuda",
        priority=40,
        condition=attention_cores.objection,
        choices=attention_cores.choices,
        fuses=True,
    ),
    Implementation(
        "attention",
        "online",
        attention.build,
        target_kind="gpu",
        priority=20,
        condition=attention.objection,
        choices=lambda problem, machine: [online.tile(problem.output.dtype, machine, True)],
        fuses=True,
    ),
    Implementation(
        "linear_loss",
        "online",
        linear_loss.build,
        target_kind="gpu",
        priority=20,
        condition=linear_loss.objection,
        choices=linear_loss.choices,
        fuses=True,
    ),
    Implementation(
        "conv_transpose",
        "texture",
        conv_transpose.build,
        target_kind="opencl",
        priority=40,
        condition=conv_transpose.objection,
        choices=lambda problem, machine: [{"columns": n} for n in (4, 2, 1)],
        fuses=True,
    ),
    *(
        implementation
        for operator in ("conv", "conv_transpose")
        for implementation in (
            Implementation(
                operator,
                "tiled",
                conv_tiled.build,
                target_kind="gpu",
                priority=30,
                avoid=_few_channels,
                choices=ranked(conv_tiled.estimates),
                fuses=True,
            ),
            Implementation(
                operator,
                "patch",
                conv_patch.build,
                target_kind="gpu",
                priority=25,
                condition=_too_many_taps,
                choices=ranked(conv_patch.estimates),
                fuses=True,
            ),
            Implementation(
                operator,
                "direct",
                conv_direct.build,
                target_kind="gpu",
                priority=20,
                choices=conv_direct.choices,
                fuses=True,
            ),
        )
    ),
    Implementation(
        "einsum",
        "tiled",
        einsum_tiled.build,
        target_kind="gpu",
        priority=30,
        condition=not_a_product,
        avoid=_little_reuse,
        choices=ranked(einsum_tiled.estimates),
        fuses=True,
    ),
    Implementation(
        "einsum",
        "stream",
        einsum_stream.build,
        target_kind="gpu",
        priority=20,
        choices=einsum_stream.choices,
        fuses=True,
    ),
    Implementation(
        "loss", "one_pass", loss.build, target_kind="gpu", priority=20, choices=loss.choices
    ),
    Implementation(
        "softmax",
        "online",
        softmax.build,
        target_kind="gpu",
        priority=20,
        choices=lambda problem, machine: softmax.groups(problem.output, problem.axis, machine),
    ),
]
IMPLEMENTATIONS = [dataclasses.replace(x, knobs={"threads": (64,)}) for x in _IMPLEMENTATIONS]
