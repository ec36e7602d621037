"""Builds the C++ in `native/` on first use, against the installed TVM, and keeps the result."""

import hashlib
import importlib.metadata
import os
import shutil
import subprocess
from collections.abc import Iterable, Sequence
from pathlib import Path

from tvm_ext.errors import Error, cause
from tvm_ext.hardware import host
from tvm_ext.runtime import library
from tvm_ext.support import files

SOURCES = Path(__file__).with_name("native")
FORWARDING = SOURCES / "forwarding.cc"
_DIGEST_BYTES = 32


def cache_folder() -> Path:
    base = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    return Path(os.environ.get("TVM_EXT_CACHE") or base / "tvm-ext")


def compiler() -> str | None:
    names = [os.environ.get("CXX") or "g++", "clang++", "c++"]
    return next(filter(None, map(shutil.which, names)), None)


def cross_compiler(architecture: str) -> tuple[str, ...]:
    """Debian's name for it, or nothing for this machine's own architecture."""
    return () if architecture == host.architecture() else (f"{architecture}-linux-gnu-g++",)


def library_name(stem: str, sources: Iterable[Path]) -> str:
    """It changes with the sources, with TVM and with the architecture."""
    versions = [importlib.metadata.version(name) for name in ("apache-tvm", "apache-tvm-ffi")]
    digest = hashlib.sha256(" ".join([*versions, host.architecture()]).encode())
    for source in sorted(sources):
        digest.update(source.read_bytes())
    return f"{stem}-{digest.hexdigest()[:16]}.so"


def build(
    source: Path, path: Path, purpose: str, options: Sequence[str], chosen: Sequence[str] = ()
) -> None:
    """Writes a shared library. `purpose` names it in errors, and `chosen` is another compiler."""
    program = shutil.which(chosen[0]) if chosen else compiler()
    if chosen and program is None:
        raise Error(f"the compiler {chosen[0]!r} was not found: install it, or set its path")
    if program is None:
        raise Error(f"{purpose} is built on first use and needs a C++ compiler: install g++")
    folders = library.package_folders()
    flags = ["-std=c++17", "-shared", "-fPIC", "-fvisibility=hidden", *options]
    flags += [
        f"-{flag}{x / part}" for x in folders for flag, part in (("I", "include"), ("L", "lib"))
    ]
    with files.writing(path.parent):
        path.parent.mkdir(parents=True, exist_ok=True)
    with files.atomic(path) as partial:
        command = [program, *chosen[1:], *flags, str(source), "-o", str(partial)]
        done = subprocess.run([*command, "-ltvm_runtime", "-ltvm_ffi", "-ldl"], capture_output=True)
        if done.returncode:
            output = Exception(done.stderr.decode(errors="replace"))
            reason = files.lack_of_space(output) or cause(output)
            raise Error(f"{program} cannot build {purpose}: {reason}")
        seal(Path(partial))


def seal(path: Path) -> None:
    """Adds a library's digest to its end, where the system's loader does not look."""
    digest = hashlib.sha256(path.read_bytes()).digest()
    with path.open("ab") as file:
        file.write(digest)


def is_whole(path: Path) -> bool:
    """Whether a sealed library is there, undamaged. Loading a truncated one kills the process."""
    try:
        stored = path.read_bytes()
    except OSError:
        return False
    return hashlib.sha256(stored[:-_DIGEST_BYTES]).digest() == stored[-_DIGEST_BYTES:]
