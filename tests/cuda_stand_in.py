"""Puts `cuda/stand_in/` in the place of CUDA's driver and runtime, on a machine without them."""

import ctypes
import functools
import os
import subprocess
import tempfile
from pathlib import Path

import pytest

from tvm_ext.runtime import building
from tvm_ext.support import files

SOURCES = Path(__file__).with_name("cuda") / "stand_in"
_DRIVER = "libcuda.so.1"
_OPTIONS = [
    "-std=c++17",
    "-shared",
    "-fPIC",
    "-fvisibility=hidden",
    "-O2",
    "-frounding-math",
    f"-Wl,-soname,{_DRIVER}",
]


@functools.cache
def install():
    """The library, or None where there is a real driver or no compiler.

    It comes before any real runtime library in the search for symbols, so call this early.
    """
    try:
        ctypes.CDLL(_DRIVER)
        return None
    except OSError:
        if not building.compiler():
            return None
    name = building.library_name("cuda-stand-in", SOURCES.iterdir())
    path = Path(tempfile.gettempdir(), f"tvm-ext-tests-{os.getuid()}", name)
    if not path.exists():
        path.parent.mkdir(0o700, exist_ok=True)
        with files.atomic(path) as partial:
            subprocess.run(
                [building.compiler(), *_OPTIONS, SOURCES / "api.cc", "-o", partial], check=True
            )
    # It reads the PTX in what nvcc writes.
    flags = os.environ.get("NVCC_APPEND_FLAGS", "")
    os.environ["NVCC_APPEND_FLAGS"] = f"{flags} --compress-mode=none".strip()
    library = ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)
    library.stand_in_count.restype = ctypes.c_long
    return library


def for_children(monkeypatch):
    """Programs that the test starts get it too."""
    if library := install():
        monkeypatch.setenv("LD_PRELOAD", library._name)


def count(name):
    if not (library := install()):
        pytest.skip("a real driver does not count its calls")
    return library.stand_in_count(name.encode())
