"""The GPUs of this machine, found without the compiler."""

import functools
from typing import Any

import tvm_ffi

from tvm_ext.errors import Error
from tvm_ext.hardware.machine import ON_CPU
from tvm_ext.runtime import cuda, library, plugin
from tvm_ext.runtime_rules.limits import usable_memory

KINDS = ("opencl", "cuda")
_EXISTS, _COMPUTE_VERSION, _NAME, _MEMORY = 0, 4, 5, 14  # TVM's device attributes


def _attribute(kind: str, attribute: int, number: int = 0) -> Any:
    code = tvm_ffi.device(kind).dlpack_device_type()
    return library.function("runtime.GetDeviceAttr")(code, number, attribute)


@functools.cache
def require(kind: str, number: int = 0) -> None:
    """Loads the runtime for a kind of GPU, or raises `Error` with what to install."""
    if kind == "opencl":
        plugin.install()
        advice = (
            "the loader (ocl-icd-libopencl1) and your GPU's OpenCL driver, "
            "or pocl-opencl-icd to run on the CPU"
        )
    else:
        cuda.load()
        advice = "a GPU, or check CUDA_VISIBLE_DEVICES"
    if not _attribute(kind, _EXISTS):
        raise Error(f"no {kind} device was found: install {advice}")
    if not _attribute(kind, _EXISTS, number):
        raise Error(f"this machine has no {kind} device with the number {number}")


def memory(kind: str, number: int = 0) -> int:
    """A device's bytes."""
    require(kind, number)
    return int(_attribute(kind, _MEMORY, number) or usable_memory())


def describe(kind: str) -> dict[str, Any]:
    """The first device of a kind."""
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
        ON_CPU: device["is_cpu"] and target == "opencl",
    }
    return {name: int(value) for name, value in limits.items()}
