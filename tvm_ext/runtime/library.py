"""TVM's runtime library, loaded without the compiler that `import tvm` would bring."""

import ctypes
import functools
import importlib.util
import sys
from pathlib import Path

import tvm_ffi

from tvm_ext.errors import Error


@functools.cache
def function(name: str) -> tvm_ffi.Function:
    """A global function of the runtime."""
    load()
    return tvm_ffi.get_global_func(name)


def package_folder() -> Path:
    spec = importlib.util.find_spec("tvm")
    if not spec or not spec.origin:
        raise Error("TVM's runtime library was not found: install apache-tvm")
    return Path(spec.origin).parent


def package_folders() -> list[Path]:
    """Those of TVM and of its FFI, each with an `include` and a `lib`."""
    return [package_folder(), Path(tvm_ffi.__file__).parent]


@functools.cache
def load() -> None:
    # The second has sorting and RPC.
    for name in () if "tvm" in sys.modules else ("tvm_runtime", "tvm_runtime_extra"):
        for path in package_folder().glob(f"lib/*{name}.*"):
            ctypes.CDLL(str(path), mode=ctypes.RTLD_GLOBAL)
