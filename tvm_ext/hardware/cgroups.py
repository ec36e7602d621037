"""The limits that Linux's control groups, of either version, put on this process."""

import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_PROCESS = Path("/proc/self")


def cpu_quota(process: Path = _PROCESS) -> float | None:
    """In cores: the tightest of the process's group and those around it."""
    quotas = []
    for folder in _folders("cpu", process):
        words = _read(folder / "cpu.max").split()
        words = words or [_read(folder / f"cpu.cfs_{name}_us") for name in ("quota", "period")]
        # No limit is "max" in version 2, and -1 in version 1.
        if len(words) == 2 and all(word.isdecimal() and int(word) for word in words):
            quotas.append(int(words[0]) / int(words[1]))
    return min(quotas, default=None)


def memory_limit(process: Path = _PROCESS) -> int | None:
    """In bytes: the tightest of the process's group and those around it."""
    names = ("memory.max", "memory.limit_in_bytes")
    values = [_read(folder / name) for folder in _folders("memory", process) for name in names]
    return min((int(value) for value in values if value.isdecimal()), default=None)


def _folders(controller: str, process: Path) -> Iterator[Path]:
    """The process's group and each one above it, as far as they are mounted."""
    groups = {}
    for line in _read(process / "cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            groups["cgroup" if controllers else "cgroup2"] = PurePosixPath(group)
    for line in _read(process / "mountinfo").splitlines():
        mount, _, system = (part.split(" ") for part in line.partition(" - "))
        kind, options = system[0], system[-1].split(",")
        if kind not in groups or (kind == "cgroup" and controller not in options):
            continue
        root, point = (_unescaped(field) for field in mount[3:5])
        # A container may be shown only its own group, under a name that says nothing of it.
        is_below = groups[kind].is_relative_to(root) and ".." not in groups[kind].parts
        inner = groups[kind].relative_to(root) if is_below else PurePosixPath()
        yield from (Path(point, level) for level in (inner, *inner.parents))


def _unescaped(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="surrogateescape").strip()
    except OSError:
        return ""
