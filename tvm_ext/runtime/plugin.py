"""Builds and loads the C++ in `native/`: an OpenCL runtime, which TVM's wheel lacks."""

import functools
import hashlib
import importlib.metadata
import logging
import os
import shutil
import subprocess
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tvm_ffi

from tvm_ext.errors import Error, cause
from tvm_ext.hardware import host
from tvm_ext.runtime import library
from tvm_ext.support import files

_log = logging.getLogger(__name__)

_SOURCES = Path(__file__).with_name("native")
# Where TVM looks for an OpenCL runtime first.
_HOOKS = (
    "device_api.opencl",
    "DeviceAllocator.opencl",
    "ffi.Module.create.opencl",
    "ffi.Module.load_from_bytes.opencl",
)
_LOCK = threading.RLock()
_STAND_INS: list[Callable[..., Any]] = []


def cache_folder() -> Path:
    base = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("TVM_EXT_CACHE") or base / "tvm-ext")


def _compiler() -> str | None:
    names = [os.environ.get("CXX") or "g++", "clang++", "c++"]
    return next(filter(None, map(shutil.which, names)), None)


@functools.cache
def library_path() -> Path:
    versions = [importlib.metadata.version(name) for name in ("apache-tvm", "apache-tvm-ffi")]
    digest = hashlib.sha256(" ".join([*versions, host.architecture()]).encode())
    for source in sorted(_SOURCES.iterdir()):
        digest.update(source.read_bytes())
    return cache_folder() / f"plugin-{digest.hexdigest()[:16]}.so"


def _build(path: Path) -> None:
    compiler = _compiler()
    if compiler is None:
        raise Error("GPU support is built on first use and needs a C++ compiler: install g++")
    _log.info("building GPU support, once")
    folders = [library.package_folder(), Path(tvm_ffi.__file__).parent]
    flags = ["-std=c++17", "-O1", "-shared", "-fPIC", "-fvisibility=hidden"]
    flags += [
        f"-{flag}{x / part}" for x in folders for flag, part in (("I", "include"), ("L", "lib"))
    ]
    with files.writing(path.parent):
        path.parent.mkdir(parents=True, exist_ok=True)
    with files.atomic(path) as partial:
        command = [compiler, *flags, str(_SOURCES / "plugin.cc"), "-o", str(partial)]
        done = subprocess.run([*command, "-ltvm_runtime", "-ltvm_ffi", "-ldl"], capture_output=True)
        if done.returncode:
            reason = cause(Exception(done.stderr.decode(errors="replace")))
            raise Error(f"{compiler} cannot build GPU support: {reason}")


@functools.cache
def _loaded() -> tvm_ffi.Module:
    library.load()
    if not library_path().exists():
        _build(library_path())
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
            native().install(str(cache_folder() / "opencl"))
            _STAND_INS.clear()


def offer() -> None:
    """TVM calls this when it is imported. Nothing is built until it asks for OpenCL."""

    def stand_in(name: str, *arguments: Any) -> Any:
        install()
        return tvm_ffi.get_global_func(name)(*arguments)

    if not _STAND_INS and _is_needed() and (_compiler() or library_path().exists()):
        for name in _HOOKS:
            # The reference keeps a stand-in alive while it replaces itself.
            function = tvm_ffi.convert(functools.partial(stand_in, name))
            _STAND_INS.append(function)
            tvm_ffi.register_global_func(name, function)
