"""The `.tvmx` file: a zip archive, described in docs/artifacts.md."""

import dataclasses
import functools
import importlib.metadata
import json
import shutil
import zipfile
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
import tvm_ffi

from tvm_ext.errors import Error, cause
from tvm_ext.hardware import host
from tvm_ext.ir.signature import Port, Signature
from tvm_ext.runtime import pool, weights
from tvm_ext.runtime.program import Platform, Program
from tvm_ext.support import version as release
from tvm_ext.support.files import PathLike, atomic, existing_file, temporary_folder

FORMAT = "tvm-ext model"
VERSION = 2  # version 1 lacks "settings"
_MANIFEST, _SOURCE = "manifest.json", "source.onnx"
_MAX_MANIFEST_BYTES = 16 << 20
_DAMAGE = (
    zipfile.BadZipFile,
    zlib.error,
    EOFError,
    KeyError,
    TypeError,
    ValueError,
    OSError,
    NotImplementedError,
    RuntimeError,
    MemoryError,
)


@dataclass
class Contents:
    """`target` and `source` let a later release rebuild the programs."""

    signature: Signature
    platform: Platform
    target: str
    programs: list[Program]
    source: Callable[[], bytes] | None


def versions() -> dict[str, str]:
    tvm = {name: importlib.metadata.version(name) for name in ("apache-tvm", "apache-tvm-ffi")}
    return {"tvm-ext": release.VERSION, **tvm}


def write(contents: Contents, path: PathLike, with_source: bool) -> None:
    manifest = {
        "format": FORMAT,
        "version": VERSION,
        "built_with": versions(),
        "target": contents.target,
        "platform": dataclasses.asdict(contents.platform),
        "signature": dataclasses.asdict(contents.signature),
        "programs": [
            {
                "library": f"program-{n}.so",
                "signature": dataclasses.asdict(program.signature),
                "copied_outputs": program.copied,
                "checked_nodes": program.checked,
                "settings": program.settings,
                "weights": weights.layout_of(program.weights()),
            }
            for n, program in enumerate(contents.programs)
        ],
    }
    with atomic(path) as temporary, zipfile.ZipFile(temporary, "w") as archive:
        archive.writestr(_MANIFEST, json.dumps(manifest, indent=1))
        for n, program in enumerate(contents.programs):
            archive.writestr(f"program-{n}.so", program.binary())
            with archive.open(f"weights-{n}.bin", "w", force_zip64=True) as member:
                weights.write(program.weights(), member)
        is_for_here = contents.platform.architecture == host.architecture()
        if is_for_here and pool.install() and (threads := pool.binary()):
            archive.writestr(pool.file_name(), threads)
        if with_source and contents.source:
            archive.writestr(_SOURCE, contents.source())


def read(source: PathLike, accept: Callable[[Platform], None] | None = None) -> Contents:
    """With `accept`, which judges its platform, the code is for a device and is not loaded."""
    path = existing_file(source)
    if not zipfile.is_zipfile(path):
        hint = ": compile it first" if path.suffix == ".onnx" else ", or is cut short"
        raise Error(f"{path}: is not a compiled tvm-ext model{hint}")
    try:
        # Left open, so that saving again works even after the file is replaced.
        return _contents(zipfile.ZipFile(path), accept)
    except Error as error:
        raise Error(f"{path}: {error}") from None
    except _DAMAGE as error:
        raise Error(f"{path}: is damaged: {cause(error)}") from None


def _contents(archive: zipfile.ZipFile, accept: Callable[[Platform], None] | None) -> Contents:
    names = archive.namelist()
    if _MANIFEST not in names or archive.getinfo(_MANIFEST).file_size > _MAX_MANIFEST_BYTES:
        raise Error("is not a compiled tvm-ext model")
    manifest = json.loads(archive.read(_MANIFEST))
    if manifest["format"] != FORMAT:
        raise Error("is not a compiled tvm-ext model")
    if manifest["version"] > VERSION:
        raise Error(
            f"has format version {manifest['version']}, "
            f"and this tvm-ext reads up to {VERSION}: upgrade it"
        )
    built, installed = manifest["built_with"]["apache-tvm"], versions()["apache-tvm"]
    if built.split(".")[:2] != installed.split(".")[:2]:
        raise Error(
            f"was compiled with TVM {built}, and {installed} is installed: compile it again"
        )
    needs = manifest["platform"]
    platform = Platform(needs["architecture"], tuple(needs["features"]), needs["device"])
    (accept or Platform.check)(platform)
    if not accept and pool.file_name() in names:
        pool.install(archive.read(pool.file_name()))
    programs = [
        Program(
            _signature(entry["signature"]),
            platform.device,
            tuple(entry["copied_outputs"]),
            tuple(entry["checked_nodes"]),
            functools.partial(_load_member, archive, entry["library"]),
            functools.partial(archive.read, entry["library"]),
            functools.partial(_read_weights, archive, f"weights-{n}.bin", entry["weights"]),
            tuple(entry.get("settings", ())),
        )
        for n, entry in enumerate(manifest["programs"])
    ]
    for program in programs:
        (program.binary if accept else program.module)()
        program.weights()
    source = functools.partial(archive.read, _SOURCE) if _SOURCE in names else None
    return Contents(
        _signature(manifest["signature"]), platform, manifest["target"], programs, source
    )


def _signature(entry: dict[str, Any]) -> Signature:
    inputs = tuple(
        Port(port["name"], port["dtype"], None if port["shape"] is None else tuple(port["shape"]))
        for port in entry["inputs"]
    )
    return Signature(inputs, tuple(entry["outputs"]))


def _read_weights(archive: zipfile.ZipFile, name: str, layout: weights.Layout) -> list[np.ndarray]:
    size = weights.size_of(layout)
    if size != archive.getinfo(name).file_size:
        raise ValueError(f"{name} does not have the size that the manifest gives")
    with archive.open(name) as member:
        return weights.read(layout, member)


def _load_member(archive: zipfile.ZipFile, name: str) -> tvm_ffi.Module:
    # Reading verifies the checksum before any of the code runs.
    with archive.open(name) as member:
        return load_library(member)


def load_library(binary: IO[bytes]) -> tvm_ffi.Module:
    pool.install()
    with temporary_folder() as folder:
        path = folder / "program.so"
        with path.open("wb") as file:
            shutil.copyfileobj(binary, file)
        return tvm_ffi.load_module(path, keep_module_alive=False)
