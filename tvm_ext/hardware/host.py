"""This machine's processor, found without the compiler."""

import functools
import importlib
import os
import platform
import re

from tvm_ext.errors import Error
from tvm_ext.runtime_rules import limits, processors
from tvm_ext.runtime_rules.basic_system import allowed_cpus, file_text

# LLVM's name for each extension that generated code may use, and NumPy's.
FEATURES = {x.name: x.in_numpy for x in processors.FEATURES}
# Linux's names for those that only recent releases of NumPy know.
_FLAGS = {"bmi": "bmi1", "bmi2": "bmi2", "lzcnt": "abm", "movbe": "movbe"}


def normal_architecture(name: str) -> str:
    return {"amd64": "x86_64", "arm64": "aarch64"}.get(name.lower(), name.lower())


def architecture() -> str:
    return normal_architecture(platform.machine())


def stated_level() -> str | None:
    """TVM_EXT_CPU: the kind of CPU that the target "cpu" stands for, in place of this one."""
    return os.environ.get("TVM_EXT_CPU") or None


def cpu_name() -> str:
    named = re.search(r"^model name\s*: (.*)$", file_text("/proc/cpuinfo"), re.MULTILINE)
    return named[1] if named else architecture()


def features() -> set[str]:
    """The keys of `FEATURES` that the processor and the operating system both support."""
    detected = importlib.import_module("numpy._core._multiarray_umath").__cpu_features__
    found = {name for name, alias in FEATURES.items() if detected.get(alias)}
    found |= {x for x in _FLAGS if FEATURES[x] not in detected and _FLAGS[x] in _cpu_flags()}
    return found | ({"avxvnni"} if "avx2" in found and "avx_vnni" in _cpu_flags() else set())


@functools.cache
def _cpu_flags() -> list[str]:
    listed = re.search(r"^flags\s*: (.*)$", file_text("/proc/cpuinfo"), re.MULTILINE)
    return listed[1].split() if listed else []


def cpus() -> list[int]:
    """Every usable logical CPU, one of each core before any of their siblings."""
    cores: dict[str, list[int]] = {}
    for cpu in allowed_cpus():
        cores.setdefault(limits.core_of(cpu), []).append(cpu)
    return [x[0] for x in cores.values()] + [cpu for x in cores.values() for cpu in x[1:]]


def checked_threads(count: int | None) -> int | None:
    if count is not None and (not isinstance(count, int) or count < 1):
        raise Error(f"threads must be a positive integer, not {count!r}")
    return count


def usable_threads(count: int | None) -> int:
    """`count` or the default, but no more than the CPUs that the process may use."""
    return min(checked_threads(count) or limits.default_threads(), len(cpus()))


def l2_bytes() -> int | None:
    size = file_text(f"{limits.CPU_FOLDER}/cpu{cpus()[0]}/cache/index2/size").removesuffix("K")
    # A larger one is shared by a cluster of cores.
    return min(int(size) << 10, 2 << 20) if size.isdecimal() else None


def memory_limit(given: int | None = None) -> int:
    """The chosen limit, else this process's memory."""
    return chosen_memory_limit(given) or limits.usable_memory()


def chosen_memory_limit(given: int | None) -> int | None:
    """`given`, else TVM_EXT_MEMORY_LIMIT; in bytes."""
    if given is None:
        return limits.stated_memory_limit() or None
    if not isinstance(given, int | float) or not given > 0:
        raise Error(f"memory_limit must be a positive number of bytes, not {given!r}")
    return given
