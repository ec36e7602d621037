"""Tensors that are on a CUDA device already, and the order of the runs on one."""

import contextlib
import ctypes
import functools
import sys
import threading
from collections.abc import Iterator
from typing import Any

import tvm_ffi

from tvm_ext.errors import Error, cause
from tvm_ext.runtime import cuda, library

_CUDA = 2  # DLPack's code
_DEFAULT_STREAM = 1  # as DLPack numbers it
_ALIGNMENT = 16


def is_on_gpu(value: Any) -> bool:
    return hasattr(value, "__dlpack_device__") and value.__dlpack_device__()[0] == _CUDA


def stream_of(values: list[Any]) -> int:
    """PyTorch's current stream if one of them is its tensor, else the default one."""
    torch = sys.modules.get("torch")
    tensor = next((x for x in values if torch and isinstance(x, torch.Tensor)), None)
    return (
        0
        if torch is None or tensor is None
        else int(torch.cuda.current_stream(tensor.device).cuda_stream)
    )


def borrowed(name: str, value: Any, gpu: int, stream: int) -> tvm_ffi.Tensor:
    """The same memory, ready for work on `stream`."""
    try:
        is_ours = isinstance(value, tvm_ffi.Tensor)
        tensor = (
            value
            if is_ours
            else tvm_ffi.from_dlpack(value.__dlpack__(stream=stream or _DEFAULT_STREAM))
        )
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise Error(f"input {name!r} cannot be shared: {cause(error)}") from None
    if tensor.device.index != gpu:
        raise Error(f"input {name!r} is on GPU {tensor.device.index}, and the model on GPU {gpu}")
    if not tensor.is_contiguous():
        raise Error(f"input {name!r} is not contiguous")
    return tensor


def aligned(tensor: tvm_ffi.Tensor, stream: int) -> tvm_ffi.Tensor:
    """Kernels load 16 bytes at a time, which a slice of another tensor may not allow."""
    return copy(tensor, stream) if tensor.data_ptr() % _ALIGNMENT else tensor


def empty_like(tensor: Any, device: tvm_ffi.Device) -> tvm_ffi.Tensor:
    allocate = library.function("runtime.TVMTensorAllocWithScope")
    return allocate(tvm_ffi.Shape(tensor.shape), tvm_ffi.dtype(str(tensor.dtype)), device, None)


def copy(tensor: tvm_ffi.Tensor, stream: int) -> tvm_ffi.Tensor:
    result, on_device = empty_like(tensor, tensor.device), 3
    size = tensor.numel() * tensor.dtype.itemsize
    places = (ctypes.c_void_p(x.data_ptr()) for x in (result, tensor))
    cuda.call("cudaMemcpyAsync", *places, ctypes.c_size_t(size), on_device, ctypes.c_void_p(stream))
    return result


class _Queue:
    def __init__(self) -> None:
        self.lock, self.last_run = threading.RLock(), ctypes.c_void_p()


@functools.cache
def _queue(gpu: int) -> _Queue:
    return _Queue()


@contextlib.contextmanager
def turn(gpu: int, stream: int = 0) -> Iterator[None]:
    """Work in the block goes to `stream`, after every earlier run on the GPU.

    All runs share one pool, which hands a buffer on while its last kernel may still be running.
    """
    queue, handle, callers = _queue(gpu), ctypes.c_void_p(stream), ctypes.c_int()
    with queue.lock, tvm_ffi.use_raw_stream(tvm_ffi.device("cuda", gpu), stream):
        cuda.call("cudaGetDevice", ctypes.byref(callers))
        cuda.call("cudaSetDevice", gpu)
        if not queue.last_run:
            cuda.call("cudaEventCreate", ctypes.byref(queue.last_run))
        cuda.call("cudaStreamWaitEvent", handle, queue.last_run, 0)
        try:
            yield
        finally:
            cuda.call("cudaEventRecord", queue.last_run, handle)
            cuda.call("cudaSetDevice", callers)


def wait(stream: int = 0) -> None:
    cuda.call("cudaStreamSynchronize", ctypes.c_void_p(stream))
