"""Builds and loads `native/plugin.cc`: an OpenCL runtime, which TVM's wheel lacks."""

import functools
import logging
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tvm_ffi

from tvm_ext.runtime import building, library

_log = logging.getLogger(__name__)

# Where TVM looks for an OpenCL runtime first.
_HOOKS = (
    "device_api.opencl",
    "DeviceAllocator.opencl",
    "ffi.Module.create.opencl",
    "ffi.Module.load_from_bytes.opencl",
)
_LOCK = threading.RLock()
_STAND_INS: list[Callable[..., Any]] = []


@functools.cache
def library_path() -> Path:
    return building.cache_folder() / building.library_name("plugin", building.SOURCES.iterdir())


@functools.cache
def _loaded() -> tvm_ffi.Module:
    library.load()
    if not building.is_whole(library_path()):
        _log.info("building GPU support, once")
        building.build(building.SOURCES / "plugin.cc", library_path(), "GPU support", ["-O1"])
    return tvm_ffi.load_module(library_path())


def native() -> tvm_ffi.Module:
    with _LOCK:
        return _loaded()


def _is_needed() -> bool:
    return bool(_STAND_INS) or tvm_ffi.get_global_func(_HOOKS[0], allow_missing=True) is None


def install() -> None:
    """Gives TVM our OpenCL runtime, unless it has one."""
    with _LOCK:
        library.load()
        if _is_needed():
            native().install(str(building.cache_folder() / "opencl"))
            _STAND_INS.clear()


def offer() -> None:
    """TVM calls this when it is imported. Nothing is built until it asks for OpenCL."""

    def stand_in(name: str, *arguments: Any) -> Any:
        install()
        return tvm_ffi.get_global_func(name)(*arguments)

    if not _STAND_INS and _is_needed() and (building.compiler() or library_path().exists()):
        for name in _HOOKS:
            # The reference keeps a stand-in alive while it replaces itself.
            function = tvm_ffi.convert(functools.partial(stand_in, name))
            _STAND_INS.append(function)
            tvm_ffi.register_global_func(name, function)
