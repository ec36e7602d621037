"""What tvm-ext needs of the operating system."""

import re
import sys
from collections.abc import Iterable
from pathlib import Path

from tvm_ext.errors import Error

_NAMES = {"win32": "Windows: use it in WSL", "darwin": "macOS: use it in a container"}


def require_linux() -> None:
    if sys.platform not in ("linux", "android"):
        raise Error(f"tvm-ext needs Linux, and this is {_NAMES.get(sys.platform, sys.platform)}")


def glibc_needed(libraries: Iterable[Path]) -> int | None:
    """The minor version of the oldest glibc 2 that loads them all, if they use glibc."""
    pattern = re.compile(rb"\0GLIBC_2\.(\d+)[.\d]*(?=\0)")
    found = (int(x) for path in libraries for x in pattern.findall(path.read_bytes()))
    return max(found, default=None)


def too_old(error: Exception) -> str | None:
    """The reason, if a library failed to load because it was linked on a newer system."""
    missing = re.search(r"version `(\w+)_([\d.]+)' not found", str(error))
    return missing and (
        f"it was linked against {missing[1]} {missing[2]}, which is newer than this system's: "
        "compile it here, or on an older system"
    )
