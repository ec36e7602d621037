"""What the rules ask of the system. `export/native/system.h` does the same in C++."""

import os
from pathlib import Path


def file_text(path: str) -> str:
    """Without space at its ends. It is empty if the file cannot be read."""
    try:
        return Path(path).read_text(errors="surrogateescape").strip()
    except OSError:
        return ""


def setting(name: str) -> str:
    return os.environ.get(name, "")


def allowed_cpus() -> list[int]:
    """The logical CPUs that the calling thread may use now."""
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def physical_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
