"""The GPUs of this machine, found without the compiler."""

import ctypes
import functools
from typing import Any

import tvm_ffi

from tvm_ext.errors import Error, cause
from tvm_ext.hardware import host
from tvm_ext.runtime import library, plugin

KINDS = ("opencl", "cuda")
_EXISTS, _COMPUTE_VERSION, _NAME, _MEMORY = 0, 4, 5, 14  # TVM's device attributes


def _attribute(kind: str, attribute: int) -> Any:
    code = tvm_ffi.device(kind).dlpack_device_type()
    return library.function("runtime.GetDeviceAttr")(code, 0, attribute)


@functools.cache
def require(kind: str) -> None:
    """Loads the runtime for a kind of GPU, or raises `Error` with what to install."""
    if kind == "opencl":
        plugin.install()
        advice = (
            "the loader (ocl-icd-libopencl1) and your GPU's OpenCL driver, "
            "or pocl-opencl-icd to run on the CPU"
        )
    else:
        advice = "an NVIDIA driver and the CUDA 13 runtime"
        library.load()
        try:
            if tvm_ffi.get_global_func("device_api.cuda", allow_missing=True) is None:
                ctypes.CDLL(str(library.package_folder() / "lib/libtvm_runtime_cuda.so"))
        except OSError as error:
            raise Error(f"no cuda device was found: install {advice} ({cause(error)})") from None
    if not _attribute(kind, _EXISTS):
        raise Error(f"no {kind} device was found: install {advice}")


def memory(kind: str) -> int:
    """The bytes of the first device of a kind."""
    require(kind)
    return int(_attribute(kind, _MEMORY) or host.memory())


def describe(kind: str) -> dict[str, Any]:
    """The first device of a kind, which is the one that models run on."""
    require(kind)
    if kind == "opencl":
        return dict(plugin.native().describe()[0])
    return {"name": _attribute(kind, _NAME), "version": _attribute(kind, _COMPUTE_VERSION)}


def local_limits(target: object) -> dict[str, int]:
    """Those of the OpenCL device here, if `target` is a name for it, as a target's attributes."""
    if not (isinstance(target, str) and target in ("opencl", "adreno")):
        return {}
    try:
        device = describe("opencl")
    except Error:
        return {}
    limits = {
        "max_num_threads": device["max_threads"],
        "max_threads_per_block": device["max_threads"],
        "max_shared_memory_per_block": device["shared_bytes"],
        "texture_spatial_limit": min(device["image_width"], device["image_height"]),
        "texture_depth_limit": device["image_layers"],
    }
    return {name: int(value) for name, value in limits.items()}
