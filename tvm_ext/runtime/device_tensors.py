"""Takes other libraries' tensors on a CUDA device, and gives them ours, by DLPack's rules."""

import ctypes
import sys
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import tvm_ffi

from tvm_ext.errors import Error, cause
from tvm_ext.runtime import library, transfers
from tvm_ext.runtime.gpu_queue import DEFAULT_STREAM, UNKNOWN_STREAM, Queue, normal

_CUDA = 2  # DLPack's code
_LEGACY_STREAM = 1  # DLPack has no stream 0
_DEVICE_OFFSET = ctypes.sizeof(ctypes.c_void_p)  # in a DLTensor, after `data`
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class DeviceTensor:
    """An output on a CUDA device, which its run may still be writing. Read it through DLPack."""

    def __init__(self, tensor: tvm_ffi.Tensor, queue: Queue) -> None:
        self._tensor, self._queue, self._readers = tensor, queue, set[int]()

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._tensor.shape)

    @property
    def dtype(self) -> str:
        return self._tensor.dtype

    @property
    def device(self) -> tvm_ffi.Device:
        return self._queue.device

    def __repr__(self) -> str:
        return f"<tvm_ext tensor {self.dtype}{list(self.shape)} on GPU {self._queue.gpu}>"

    def __dlpack_device__(self) -> tuple[int, int]:
        return _CUDA, self._queue.gpu

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """`stream` is made to wait for the run. None is the default stream, and -1 is none."""
        if copy or (dl_device is not None and tuple(dl_device) != self.__dlpack_device__()):
            raise BufferError("an output is shared where it is, and not copied")
        if stream is not None and not (isinstance(stream, int) and stream >= UNKNOWN_STREAM):
            raise ValueError(f"stream must be a CUDA stream's handle, or -1, not {stream!r}")
        reader = DEFAULT_STREAM if stream is None else normal(stream)
        if reader != UNKNOWN_STREAM:
            self._queue.precede(reader)
        self._readers.add(reader)
        is_versioned = max_version is not None and max_version[0] >= 1
        view = _view_keeping(self._tensor, self)
        return view.__dlpack__(max_version=max_version if is_versioned else None)

    def __del__(self) -> None:
        # A reader may drop its tensor as soon as its own kernels are queued.
        if self._readers:
            self._queue.take_back(self._tensor, self._readers)


def _view_keeping(tensor: tvm_ffi.Tensor, owner: object) -> tvm_ffi.Tensor:
    """Only NumPy's capsules can keep any Python object alive. It never reads the memory."""
    if not (size := transfers.size_of(tensor)):
        return tensor
    interface = {"data": (tensor.data_ptr(), False), "shape": (size,), "typestr": "|u1"}
    capsule = np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner)).__dlpack__()
    address = _capsule_pointer(capsule, b"dltensor") + _DEVICE_OFFSET
    (ctypes.c_int32 * 2).from_address(address)[:] = tensor.__dlpack_device__()
    view = library.function("runtime.TVMTensorCreateView")
    return view(tvm_ffi.from_dlpack(capsule), tvm_ffi.Shape(tensor.shape), tensor.dtype, 0)


def is_on_gpu(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return False
    if _is_torchs(value):
        return bool(value.is_cuda)
    return hasattr(value, "__dlpack_device__") and value.__dlpack_device__()[0] == _CUDA


def _is_torchs(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


class Borrowed(NamedTuple):
    """A run on `stream` must come `after` those streams, and keep `held` until it has ended."""

    tensors: dict[str, tvm_ffi.Tensor]
    stream: int
    after: set[int]
    held: list[tvm_ffi.Tensor]


def borrow(values: dict[str, Any], queue: Queue, stream: int | None) -> Borrowed:
    """The same memory. The stream is by default PyTorch's current one, if it has a tensor here."""
    torchs = DEFAULT_STREAM
    if any(map(_is_torchs, values.values())):
        torchs = sys.modules["torch"].cuda.current_stream(queue.gpu).cuda_stream
    found = Borrowed({}, normal(torchs if stream is None else stream), set(), [])
    for name, value in values.items():
        try:
            tensor, writer = _shared(value, queue, found.stream, torchs)
        except (BufferError, RuntimeError, TypeError, ValueError) as error:
            raise Error(f"input {name!r} cannot be shared: {cause(error)}") from None
        if (gpu := tensor.__dlpack_device__()[1]) != queue.gpu:
            raise Error(f"input {name!r} is on GPU {gpu}, and the model on GPU {queue.gpu}")
        if not tensor.is_contiguous():
            raise Error(f"input {name!r} is not contiguous")
        found.tensors[name] = tensor
        if writer != found.stream:
            # Its allocator takes it for free once it is dropped, knowing of no other stream.
            found.held.append(tensor)
            if writer != UNKNOWN_STREAM:
                found.after.add(writer)
    return found


def _shared(value: Any, queue: Queue, stream: int, torchs: int) -> tuple[tvm_ffi.Tensor, int]:
    """With the stream that wrote it, which is unknown if its library has made `stream` wait."""
    if isinstance(value, DeviceTensor):
        return value._tensor, stream  # runs follow each other
    if isinstance(value, tvm_ffi.Tensor):  # its `__dlpack__` ignores the stream
        return value, normal(tvm_ffi.get_raw_stream(queue.device))
    if _is_torchs(value) and not value.requires_grad:  # its `__dlpack__` costs several launches
        return tvm_ffi.from_dlpack(value), torchs
    return tvm_ffi.from_dlpack(value.__dlpack__(stream=stream or _LEGACY_STREAM)), UNKNOWN_STREAM
