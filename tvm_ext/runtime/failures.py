"""The errors of a run, and the one place that reads the text of TVM's.

TVM raises built-in exceptions, and over RPC whichever kind the server names, so the text is all
that tells them apart. Everything else goes by the `Kind` that `read` gives.
"""

import enum
import re
from dataclasses import dataclass

from tvm_ext.errors import Error, SizeError, cause
from tvm_ext.runtime_rules.inputs import MISFIT

# What a call into TVM's runtime can raise. Its InternalError is a RuntimeError.
FROM_TVM = (ValueError, RuntimeError, TypeError, MemoryError)

SESSION_LOST = "the RPC server closed the session, or did not answer in time"


class InputsRefused(Error):
    """The model cannot run on inputs of these sizes, and no other program is left to try."""


class GroupTooLarge(Error):
    """The OpenCL device cannot run a kernel's work-groups, though it might run smaller ones."""


class Stopped(Error):
    """The caller asked for the run to end."""


class OutOfGpuMemory(Error):
    """An allocation on a CUDA device failed."""


class Kind(enum.Enum):
    KERNEL = enum.auto()  # one of our kernels refused its data
    WORK_GROUP = enum.auto()  # too large for the device
    GPU_MEMORY = enum.auto()
    NO_CODE = enum.auto()  # for this GPU
    DRIVER = enum.auto()  # OpenCL or CUDA
    MEMORY = enum.auto()
    WRONG_KEY = enum.auto()
    NOT_A_SERVER = enum.auto()
    SESSION_EXPIRED = enum.auto()
    SESSION_CLOSED = enum.auto()
    STOPPED = enum.auto()
    OTHER = enum.auto()


# The first that matches decides, and what it matches is the message. A server puts its traceback
# before the message, and a driver its build log after it.
_PATTERNS = {
    Kind.KERNEL: r"\bnode ['\"].*",
    Kind.STOPPED: r"the run was stopped",
    Kind.WORK_GROUP: r"OpenCL: .*work-groups.*|.*CL_INVALID_WORK_GROUP_SIZE.*",
    Kind.GPU_MEMORY: r"cudaErrorMemoryAllocation|CUDA_ERROR_OUT_OF_MEMORY",
    Kind.NO_CODE: r"CUDA_ERROR_NO_BINARY_FOR_GPU",
    Kind.DRIVER: r"OpenCL: (?s:.*)|.*CUDA(?s:.*)",
    Kind.MEMORY: r".*bad_alloc.*",
    Kind.WRONG_KEY: r".*server that matches key.*",
    Kind.NOT_A_SERVER: r".*is not TVM RPC server.*",
    Kind.SESSION_EXPIRED: r".*session has expired.*",
    Kind.SESSION_CLOSED: r".*kShutdown.*",
}
_ADVICE = {
    Kind.GPU_MEMORY: "the GPU's memory ran out: use smaller inputs, or end other programs",
    Kind.NO_CODE: "the model holds no code for this GPU: compile it for `cuda`, or for this `arch`",
}


@dataclass(frozen=True)
class Failure:
    kind: Kind
    message: str


def read(error: Exception, *, remote: bool) -> Failure:
    """What went wrong. The message is one line, without the traceback of a `remote` server."""
    text = str(error)
    for kind, pattern in _PATTERNS.items():
        if match := re.search(pattern, text):
            message = match[0] if kind is Kind.KERNEL else cause(Exception(match[0]))
            return Failure(kind, _ADVICE.get(kind, message))
    if isinstance(error, MemoryError):
        return Failure(Kind.MEMORY, cause(error))
    if remote and text.strip():
        last_line = text.strip().splitlines()[-1]
        return Failure(Kind.OTHER, cause(Exception(last_line)))
    return Failure(Kind.OTHER, cause(error))


def of_local_run(error: Exception) -> Error:
    """What nothing else accounts for is one of TVM's checks of a kernel's shapes."""
    failure = read(error, remote=False)
    if failure.kind is Kind.WORK_GROUP:
        return GroupTooLarge(failure.message)
    if failure.kind is Kind.STOPPED:
        return Stopped(failure.message)
    if failure.kind is Kind.GPU_MEMORY:
        return OutOfGpuMemory(failure.message)
    is_of_sizes = failure.kind is Kind.OTHER or failure.message.endswith(MISFIT)
    return (SizeError if is_of_sizes else Error)(failure.message)
