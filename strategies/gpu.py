"""Implementations for CUDA and OpenCL, which share their kernels."""

import dataclasses
from collections.abc import Callable

from tvm_ext.hardware.machine import Machine
from tvm_ext.problems import Contraction, Convolution
from tvm_ext.schedules.common.einsum_nest import Nest
from tvm_ext.schedules.dsl.kernel import Kernel
from tvm_ext.schedules.gpu import (
    conv_direct,
    conv_tiled,
    einsum_stream,
    einsum_tiled,
    loss,
    softmax,
)
from tvm_ext.schedules.texture import conv_transpose
from tvm_ext.strategies.einsum import not_a_product
from tvm_ext.strategies.table import Implementation, ranked

# The smallest tile is 16 by 64. With fewer rows or columns than this, most of it would be empty.
_FEW = 8


def _few_channels(problem: Convolution, machine: Machine) -> str | None:
    return f"at most {_FEW} output channels to a group" if problem.group_outputs <= _FEW else None


def _little_reuse(problem: Contraction, machine: Machine) -> str | None:
    nest = Nest(problem)
    sizes = [nest.nominal("".join(loops)) for loops in einsum_tiled.Roles(nest).sides]
    is_thin = min(sizes) < _FEW or nest.nominal(nest.summed) < 4
    return "too few rows, columns or terms for a tile" if is_thin else None


def _not_for_tensor_cores(problem: Convolution | Contraction, machine: Machine) -> str | None:
    if machine.threads != 256 or any(spec.dtype != "float16" for spec in problem.inputs):
        return "tensor cores take float16, in blocks of 256 threads"
    return not_a_product(problem, machine) if isinstance(problem, Contraction) else None


def _on_tensor_cores(operator: str, build: Callable[..., Kernel]) -> Implementation:
    tile = {"rows": 4, "columns": 4, "tensor_cores": 1}
    return Implementation(
        operator,
        "tensor_cores",
        build,
        target_kind="cuda",
        priority=40,
        condition=_not_for_tensor_cores,
        avoid=lambda problem, machine: "it has not run on a real GPU yet, so it must be forced",
        choices=lambda problem, machine: [
            tile | {"slice": size, "splits": splits} for splits in (1, 4) for size in (32, 16)
        ],
        fuses=True,
    )


_IMPLEMENTATIONS = [
    _on_tensor_cores("conv", conv_tiled.build),
    _on_tensor_cores("conv_transpose", conv_tiled.build),
    _on_tensor_cores("einsum", einsum_tiled.build),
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
