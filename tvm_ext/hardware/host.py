"""This machine's processor, found without the compiler."""

import functools
import importlib
import math
import os
import platform
import re
from pathlib import Path

from tvm_ext.errors import Error
from tvm_ext.hardware import cgroups

_AVX512 = ["f", "bw", "cd", "dq", "vl", "ifma", "vbmi", "vbmi2", "vnni", "bitalg", "vpopcntdq"]
# LLVM's name for each extension that generated code may use, and NumPy's.
FEATURES = {
    **{f"avx512{x}": f"AVX512{x.upper()}" for x in (*_AVX512, "fp16")},
    "avx": "AVX",
    "avx2": "AVX2",
    "avxvnni": "",  # which NumPy does not know
    **{x: x.upper() for x in ("bmi", "bmi2", "lzcnt", "movbe")},
    "f16c": "F16C",
    "fma": "FMA3",
    "fma4": "FMA4",
    "popcnt": "POPCNT",
    "sse4.1": "SSE41",
    "sse4.2": "SSE42",
    "ssse3": "SSSE3",
    "dotprod": "ASIMDDP",
    "fullfp16": "ASIMDHP",
    "sve": "SVE",
}
# Linux's names for those that only recent releases of NumPy know.
_FLAGS = {"bmi": "bmi1", "bmi2": "bmi2", "lzcnt": "abm", "movbe": "movbe"}

_CPU_FOLDER = Path("/sys/devices/system/cpu")


def normal_architecture(name: str) -> str:
    return {"amd64": "x86_64", "arm64": "aarch64"}.get(name.lower(), name.lower())


def architecture() -> str:
    return normal_architecture(platform.machine())


def stated_level() -> str | None:
    """TVM_EXT_CPU: the kind of CPU that the target "cpu" stands for, in place of this one."""
    return os.environ.get("TVM_EXT_CPU") or None


def cpu_name() -> str:
    named = re.search(r"^model name\s*: (.*)$", _read(Path("/proc/cpuinfo")), re.MULTILINE)
    return named[1] if named else architecture()


def features() -> set[str]:
    """The keys of `FEATURES` that the processor and the operating system both support."""
    detected = importlib.import_module("numpy._core._multiarray_umath").__cpu_features__
    found = {name for name, alias in FEATURES.items() if detected.get(alias)}
    found |= {x for x in _FLAGS if FEATURES[x] not in detected and _FLAGS[x] in _cpu_flags()}
    return found | ({"avxvnni"} if "avx2" in found and "avx_vnni" in _cpu_flags() else set())


@functools.cache
def _cpu_flags() -> list[str]:
    listed = re.search(r"^flags\s*: (.*)$", _read(Path("/proc/cpuinfo")), re.MULTILINE)
    return listed[1].split() if listed else []


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


@functools.cache
def _siblings(cpu: int) -> str:
    return _read(_CPU_FOLDER / f"cpu{cpu}/topology/thread_siblings_list") or str(cpu)


def _cores() -> list[list[int]]:
    """The logical CPUs that the calling thread may use now, grouped by physical core."""
    allowed = (
        os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    )
    cores: dict[str, list[int]] = {}
    for cpu in sorted(allowed):
        cores.setdefault(_siblings(cpu), []).append(cpu)
    return list(cores.values())


def cpus() -> list[int]:
    """Every usable logical CPU, one of each core before any of their siblings."""
    cores = _cores()
    return [core[0] for core in cores] + [cpu for core in cores for cpu in core[1:]]


def core_count() -> int:
    return len(_cores())


def default_threads() -> int:
    """TVM_NUM_THREADS if set, else one for each physical core within the container's quota."""
    setting = os.environ.get("TVM_NUM_THREADS", "")
    if setting.isdecimal() and int(setting) > 0:
        return int(setting)
    quota = cgroups.cpu_quota()
    return core_count() if quota is None else min(core_count(), math.ceil(quota))


def checked_threads(count: int | None) -> int | None:
    if count is not None and (not isinstance(count, int) or count < 1):
        raise Error(f"threads must be a positive integer, not {count!r}")
    return count


def usable_threads(count: int | None) -> int:
    """`count` or the default, but no more than the CPUs that the process may use."""
    return min(checked_threads(count) or default_threads(), len(cpus()))


def l2_bytes() -> int | None:
    size = _read(_CPU_FOLDER / f"cpu{cpus()[0]}/cache/index2/size").removesuffix("K")
    # A larger one is shared by a cluster of cores.
    return min(int(size) << 10, 2 << 20) if size.isdecimal() else None


def memory() -> int:
    """The bytes that this process may have: the machine's, or its container's."""
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min(physical, cgroups.memory_limit() or physical)


def memory_limit(given: int | None = None) -> int:
    """The chosen limit, else this process's memory."""
    return chosen_memory_limit(given) or memory()


def chosen_memory_limit(given: int | None) -> int | None:
    """`given`, else TVM_EXT_MEMORY_LIMIT; in bytes."""
    if given is None and (setting := os.environ.get("TVM_EXT_MEMORY_LIMIT")):
        if not setting.isdecimal():
            raise Error(f"TVM_EXT_MEMORY_LIMIT must be a number of bytes, not {setting!r}")
        given = int(setting)
    if given is None:
        return None
    if not isinstance(given, int | float) or not given > 0:
        raise Error(f"memory_limit must be a positive number of bytes, not {given!r}")
    return given
