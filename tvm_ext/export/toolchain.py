"""Finds TVM's runtime for an architecture, and builds `libtvmx.so` against it."""

import hashlib
import importlib.metadata
import logging
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from tvm_ext.errors import Error, cause
from tvm_ext.export import translating
from tvm_ext.hardware import host
from tvm_ext.runtime import building, library, pool
from tvm_ext.runtime_rules import inputs, limits, processors, states, streams, weights
from tvm_ext.support import files

_log = logging.getLogger(__name__)

PROJECT = Path(__file__).with_name("project")
_NATIVE = Path(__file__).with_name("native")
FORMAT_VERSION = 1
_RULES = (inputs, streams, states, weights, limits, processors)  # each after those that it uses
_PACKAGES = ("apache-tvm", "apache-tvm-ffi")
_LIBRARIES = ("libtvm_ffi.so", "libtvm_runtime.so", "libtvm_runtime_extra.so")
_OPTIONS = (
    "-O2",
    "-s",
    "-pthread",
    "-Wl,-soname,libtvmx.so",
    "-Wl,-rpath,$ORIGIN",
    "-Wl,-z,nodelete",  # the pool's threads run its code until the process ends
    "-Wl,--no-as-needed",  # kernels reach the sorting functions by name alone
    "-ltvm_runtime_extra",
)


def tvm_series() -> str:
    """Code that one version compiled runs on the runtime of any other in its series."""
    return ".".join(importlib.metadata.version("apache-tvm").split(".")[:2])


def runtime_libraries(architecture: str, folder: Path | None) -> list[Path]:
    """Those in `folder`, else the installed ones, else those of the wheels for `architecture`."""
    if folder:
        places = [folder]
    elif architecture == host.architecture():
        places = [x / "lib" for x in library.package_folders()]
    else:
        places = [_downloaded(architecture)]
    found = []
    for name in _LIBRARIES:
        path = next((path for place in places for path in sorted(place.rglob(name))), None)
        if path is None:
            raise Error(f"{places[0]}: holds no {name}, which is a part of TVM's runtime")
        found.append(path)
    return found


def licences() -> dict[str, Path]:
    """Those of TVM's runtime, which have to go wherever it goes, by a name for the copy."""
    return {
        f"{package}-{file.name}": Path(str(file.locate()))
        for package in _PACKAGES
        for file in importlib.metadata.files(package) or ()
        if file.parent.name == "licenses"
    }


def _downloaded(architecture: str) -> Path:
    pins = [f"{name}=={importlib.metadata.version(name)}" for name in _PACKAGES]
    kept = building.cache_folder() / "-".join(["runtime", architecture, *pins])
    if all(building.is_whole(kept / name) for name in _LIBRARIES):
        return kept
    _log.info("fetching TVM's runtime for %s with pip", architecture)
    platforms = [f"--platform=manylinux{tag}_{architecture}" for tag in ("_2_28", "2014")]
    with files.temporary_folder() as folder:
        install = ["install", "--quiet", "--no-deps", "--no-compile", f"--target={folder}"]
        command = [sys.executable, "-m", "pip", *install, *platforms, *pins]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            reason = cause(Exception(done.stderr.strip().rpartition("\n")[2]))
            raise Error(
                f"TVM's runtime for {architecture} cannot be fetched ({reason}): "
                "name a folder that holds it with --runtime"
            )
        with files.writing(kept):
            kept.mkdir(parents=True, exist_ok=True)
        for path in runtime_libraries(architecture, folder):
            with files.atomic(kept / path.name) as partial:
                shutil.copyfile(path, partial)
                building.seal(Path(partial))
    return kept


def built_library(architecture: str, compiler: Sequence[str], runtime: Sequence[Path]) -> Path:
    """It is the same for every model, so it is kept in the cache."""
    sources = [*_NATIVE.iterdir(), PROJECT / "tvmx.h", *pool.SOURCES]
    definitions = [f'-DTVMX_ARCHITECTURE="{architecture}"', f'-DTVMX_TVM="{tvm_series()}"']
    definitions.append(f"-DTVMX_FORMAT_VERSION={FORMAT_VERSION}")
    options = [*definitions, *(f"-L{path.parent}" for path in runtime), *_OPTIONS]
    command = shlex.join([*(compiler or [building.compiler() or ""]), *options])
    rules = translating.header(_RULES)
    stem = f"tvmx-{hashlib.sha256((command + rules).encode()).hexdigest()[:8]}"
    path = building.cache_folder() / building.library_name(stem, sources)
    if not building.is_whole(path):
        _log.info("building libtvmx.so for %s", architecture)
        with files.temporary_folder() as folder:
            (folder / "rules.h").write_text(rules)
            options.append(f"-I{folder}")
            building.build(_NATIVE / "api.cc", path, "libtvmx.so", options, compiler)
    return path
