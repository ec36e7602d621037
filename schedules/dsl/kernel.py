"""What a schedule hands back."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from tvm import te, tirx

# Parameter name to value. Plain integers, so that a choice can be printed and stored.
Choice = Mapping[str, int]


@dataclass(frozen=True)
class Packing:
    """Rearranges one input for the kernel: just once if the input is a constant."""

    compute: Callable[..., te.Tensor]  # called with the input, then each table
    tables: tuple[np.ndarray, ...] = ()


class Rows(NamedTuple):
    """How a kernel tiles the first spatial axis, for a chain that calls it on a few rows."""

    step: int = 1  # the outputs of one tile
    run: int = 1  # a multiple of that, which wastes no registers
    halo: int = 0  # the inputs that whole tiles read, beyond their share


@dataclass(frozen=True)
class Kernel:
    """A function of the problem's inputs, the epilogue's operands, `tables` and the output.

    If `keeps` names a packed input, that input also comes as it was, just before the tables.
    """

    func: tirx.PrimFunc
    packings: Mapping[int, Packing] = field(default_factory=dict)  # by input position
    tables: tuple[np.ndarray, ...] = ()
    on_images: bool = False  # the data, the packed weights and the output are textures
    keeps: tuple[int, ...] = ()
    sizes: tuple[str, ...] = ()  # symbolic ones that no tensor has, which it takes after `tables`
    # The message of the fault that it may note in the run's record, which it takes after `tables`.
    fault: str = ""
    work_share: float = 1  # of the problem's multiplications, those that it really makes
    rows: Rows = Rows()  # noqa: RUF009  (a tuple)
