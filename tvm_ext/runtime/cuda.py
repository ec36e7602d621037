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


def call(name: str, *arguments: Any) -> None:
    """A function of the runtime library. Pointers must be given as `ctypes` values."""
    libraries = _libraries()
    if code := getattr(libraries, name)(*arguments):
        libraries.cudaGetErrorString.restype = ctypes.c_char_p
        reason = libraries.cudaGetErrorString(code).decode()
        libraries.cudaGetLastError()
        raise RuntimeError(f"CUDA: {name}: {reason}")
