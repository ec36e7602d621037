"""Finds CUDA's driver and runtime libraries, and makes the few calls that TVM does not offer."""

import ctypes
import functools
from typing import Any

import tvm_ffi

from tvm_ext.errors import Error, cause
from tvm_ext.hardware import nvcc
from tvm_ext.runtime import library

_DRIVER = "libcuda.so.1"
_LEAST_VERSION = 13000
_NOT_READY = 600

_P, _I = ctypes.c_void_p, ctypes.c_int
# With these types a handle or an address may be a plain integer.
_ARGUMENTS = {
    "cuCtxGetCurrent": (_P,),
    "cuCtxRecordEvent": (_P, _P),
    "cuDeviceGet": (_P, _I),
    "cuDevicePrimaryCtxGetState": (_I, _P, _P),
    "cuEventQuery": (_P,),
    "cudaDeviceSynchronize": (),
    "cudaEventCreate": (_P,),
    "cudaEventCreateWithFlags": (_P, _I),
    "cudaEventDestroy": (_P,),
    "cudaEventElapsedTime": (_P, _P, _P),
    "cudaEventRecord": (_P, _P),
    "cudaEventSynchronize": (_P,),
    "cudaGetDevice": (_P,),
    "cudaGraphDestroy": (_P,),
    "cudaGraphExecDestroy": (_P,),
    "cudaGraphGetNodes": (_P, _P, _P),
    "cudaGraphInstantiate": (_P, _P, ctypes.c_uint64),
    "cudaGraphLaunch": (_P, _P),
    "cudaMemcpyAsync": (_P, _P, ctypes.c_size_t, _I, _P),
    "cudaSetDevice": (_I,),
    "cudaStreamBeginCapture": (_P, _I),
    "cudaStreamCreateWithFlags": (_P, _I),
    "cudaStreamDestroy": (_P,),
    "cudaStreamEndCapture": (_P, _P),
    "cudaStreamIsCapturing": (_P, _P),
    "cudaStreamSynchronize": (_P,),
    "cudaStreamWaitEvent": (_P, _P, _I),
}


@functools.cache
def _libraries() -> ctypes.CDLL:
    """The process's symbols, which then include those of both."""
    try:
        ctypes.CDLL(_DRIVER, ctypes.RTLD_GLOBAL)
    except OSError as error:
        raise Error(
            "no cuda device was found: install an NVIDIA driver of release 580 or later "
            f"({cause(error)})"
        ) from None
    try:
        ctypes.CDLL(nvcc.RUNTIME, ctypes.RTLD_GLOBAL)
    except OSError:
        ctypes.CDLL(str(nvcc.runtime_library()), ctypes.RTLD_GLOBAL)
    return ctypes.CDLL(None)


def load() -> None:
    """Loads TVM's CUDA runtime, or raises `Error` with what to install."""
    version = ctypes.c_int()
    _libraries().cuDriverGetVersion(ctypes.byref(version))
    if version.value < _LEAST_VERSION:
        found = f"{version.value // 1000}.{version.value % 1000 // 10}"
        raise Error(
            f"the NVIDIA driver supports CUDA {found}, not 13: install release 580 or later"
        )
    library.load()
    if tvm_ffi.get_global_func("device_api.cuda", allow_missing=True) is None:
        try:
            ctypes.CDLL(str(library.package_folder() / "lib/libtvm_runtime_cuda.so"))
        except OSError as error:
            raise Error(f"TVM's CUDA runtime cannot be loaded: {cause(error)}") from None


@functools.cache
def _function(name: str) -> Any:
    return ctypes.CFUNCTYPE(_I, *_ARGUMENTS[name])((name, _libraries()))


def call(name: str, *arguments: Any) -> None:
    """A function of the driver or of the runtime library, which number their errors alike."""
    if code := _function(name)(*arguments):
        _fail(name, code)


def result(name: str, *arguments: Any, kind: Any = _P) -> int:
    """What a function writes through its first parameter: by default a handle."""
    value = kind()
    call(name, ctypes.byref(value), *arguments)
    return value.value or 0


def is_reached(event: int) -> bool:
    if (code := _function("cuEventQuery")(event)) not in (0, _NOT_READY):
        _fail("cuEventQuery", code)
    return not code


def _fail(name: str, code: int) -> None:
    libraries = _libraries()
    libraries.cudaGetErrorString.restype = ctypes.c_char_p
    reason = libraries.cudaGetErrorString(code).decode()
    libraries.cudaGetLastError()
    raise RuntimeError(f"CUDA: {name}: {reason}")
