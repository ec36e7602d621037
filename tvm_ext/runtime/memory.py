"""Gives back the memory that TVM's pools keep for later runs, once a program is gone."""

import weakref
from types import SimpleNamespace

import numpy as np

from tvm_ext.runtime import library

# A smaller output is not worth the microseconds of `Lease.extended_by`.
_LARGE_BYTES = 1 << 20


class Lease:
    """When it is deleted, the pools free all that is not in use. Other programs allocate again."""

    def __init__(self) -> None:
        weakref.finalize(self, library.function("vm.builtin.memory_manager.clear")).atexit = False

    def extended_by(self, output: np.ndarray) -> np.ndarray:
        """The same array. If it outlives its program, its memory is freed when it is deleted."""
        if output.nbytes < _LARGE_BYTES:
            return output
        interface = output.view(np.uint8).__array_interface__
        # Attributes are dropped in order, so the memory is in its pool by the time the lease ends.
        holder = SimpleNamespace(__array_interface__=interface, output=output, lease=self)
        return np.asarray(holder).view(output.dtype)
