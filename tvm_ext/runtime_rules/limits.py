"""The threads and the memory that a process may use, within Linux's control groups."""

from functools import cache

from tvm_ext.errors import Error
from tvm_ext.runtime_rules.basic_system import allowed_cpus, file_text, physical_bytes, setting

CPU_FOLDER = "/sys/devices/system/cpu"
_PROCESS = "/proc/self"


def _positive(text: str) -> int:
    """0 for any other text. No limit is "max" in version 2, and -1 in version 1."""
    return int(text) if text.isdecimal() else 0


def _unescaped(field: str) -> str:
    spaced = field.replace("\\040", " ").replace("\\011", "\t").replace("\\012", "\n")
    return spaced.replace("\\134", "\\")


def _levels(group: str, root: str, mount_point: str) -> list[str]:
    """The folders of a group and of each one above it, where the group `root` is mounted."""
    names = [x for x in group.split("/") if x]
    outer = [x for x in root.split("/") if x]
    # A container may be shown only its own group, under a name that says nothing of it.
    if names[: len(outer)] != outer or ".." in names:
        return [mount_point]
    inner = names[len(outer) :]
    return ["/".join([mount_point] + inner[:n]) for n in range(len(inner) + 1)]


def _groups(controller: str, process: str) -> list[str]:
    """The one hierarchy of version 2 has the controller ""."""
    lines = [x.split(":") for x in file_text(process + "/cgroup").split("\n")]
    return [":".join(x[2:]) for x in lines if len(x) > 2 and controller in x[1].split(",")]


def _folders(controller: str, process: str) -> list[str]:
    found: list[str] = []
    for line in file_text(process + "/mountinfo").split("\n"):
        mount = line.split(" ")
        system = line.split(" - ")[-1].split(" ")
        is_unified = system[0] == "cgroup2"
        if is_unified or (system[0] == "cgroup" and controller in system[-1].split(",")):
            for group in _groups("" if is_unified else controller, process):
                found += _levels(group, _unescaped(mount[3]), _unescaped(mount[4]))
    return found


def cpu_quotas(process: str) -> list[int]:
    """In cores, rounded up."""
    quotas: list[int] = []
    for folder in _folders("cpu", process):
        stem = folder + "/cpu."
        old = [file_text(stem + "cfs_quota_us"), file_text(stem + "cfs_period_us")]
        for words in [file_text(stem + "max").split(" "), old]:
            if _positive(words[0]) and _positive(words[-1]):
                quotas.append(-(-int(words[0]) // int(words[-1])))
    return quotas


def memory_limits(process: str) -> list[int]:
    limits: list[int] = []
    for folder in _folders("memory", process):
        texts = [file_text(f"{folder}/memory.{x}") for x in ["max", "limit_in_bytes"]]
        limits += [int(x) for x in texts if _positive(x)]
    return limits


@cache
def core_of(cpu: int) -> str:
    """Equal for the logical CPUs of one physical core."""
    siblings = file_text(f"{CPU_FOLDER}/cpu{cpu}/topology/thread_siblings_list")
    return siblings if siblings else str(cpu)


def default_threads() -> int:
    """TVM_NUM_THREADS if set, else one for each physical core within the container's quota."""
    stated = _positive(setting("TVM_NUM_THREADS"))
    if stated:
        return stated
    cores = [core_of(cpu) for cpu in allowed_cpus()]
    return min([len(set(cores))] + cpu_quotas(_PROCESS))


def usable_memory() -> int:
    """The bytes that this process may have: the machine's, or its container's."""
    return min([physical_bytes()] + memory_limits(_PROCESS))


def stated_memory_limit() -> int:
    """TVM_EXT_MEMORY_LIMIT, or 0."""
    text = setting("TVM_EXT_MEMORY_LIMIT")
    if text and not _positive(text):
        raise Error(f"TVM_EXT_MEMORY_LIMIT must be a positive number of bytes, not {text!r}")
    return _positive(text)
