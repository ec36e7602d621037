"""Tells a refusal, an interrupt and a fault of ours apart, after any has passed through TVM."""

import contextlib
from collections.abc import Iterator

import tvm_ffi

from tvm_ext.errors import Error, InternalError, NeedsStaticSizes
from tvm_ext.support import interrupts

# TVM hands an exception of any other kind back from a pass as a RuntimeError.
tvm_ffi.register_error("KeyboardInterrupt", KeyboardInterrupt)
for _kind in (Error, InternalError, NeedsStaticSizes):
    tvm_ffi.register_error(f"tvm_ext.{_kind.__name__}", _kind)


@contextlib.contextmanager
def owning_faults() -> Iterator[None]:
    """Bad input is refused on purpose, with an `Error`. So any other exception is our fault."""
    try:
        with interrupts.honoured():
            yield
    except (Error, MemoryError, Warning):
        raise
    except Exception as error:
        raise InternalError.of(error, "compiling") from error
