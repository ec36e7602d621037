"""The `.tvmx` file: a zip archive, described in docs/artifacts.md."""

import collections
import dataclasses
import functools
import importlib.metadata
import json
import shutil
import zipfile
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import IO, Any, NamedTuple

import tvm_ffi

from tvm_ext.errors import Error, cause
from tvm_ext.hardware import host
from tvm_ext.ir.signature import Signature
from tvm_ext.runtime import pool
from tvm_ext.runtime.program import Part, Platform, Program
from tvm_ext.runtime.weights import Blob, Entry, Weights
from tvm_ext.runtime_rules.weights import require_order
from tvm_ext.support import system
from tvm_ext.support import version as release
from tvm_ext.support.files import PathLike, SharedFile, atomic, existing_file, temporary_folder

FORMAT = "tvm-ext model"
VERSION = 2  # version 1 lacks "settings", and has each program's weights packed, in one member
_MANIFEST, _SOURCE, _INTERFACE = "manifest.json", "source.onnx", "interface.onnx"
_OPTIONS, _NOTES = "options.json", "notes.json"
_MAX_MANIFEST_BYTES = 16 << 20
_DAMAGE = (
    zipfile.BadZipFile,
    zlib.error,
    EOFError,
    LookupError,
    AttributeError,
    TypeError,
    ValueError,
    OSError,
    NotImplementedError,
    RuntimeError,
    MemoryError,
)


Accept = Callable[[Platform], bool | None]


class Source(NamedTuple):
    """An ONNX model whose large tensors are external data, each at the `member` of its blob."""

    model: bytes
    tensors: Sequence[Blob]


def member(blob: Blob) -> str:
    return f"tensors/{blob.digest}"


@dataclass
class Contents:
    """`target`, `options` and `source` let a later release rebuild the programs.

    `interface` gives an ONNX model with the source's inputs, outputs and metadata, and no nodes.
    """

    signature: Signature
    platform: Platform
    target: str
    programs: list[Program]
    source: Callable[[], Source] | None
    interface: Callable[[], bytes] | None = None
    options: dict[str, Any] = dataclasses.field(default_factory=dict)
    notes: dict[str, Any] = dataclasses.field(default_factory=dict)  # only the cache has any


def versions() -> dict[str, str]:
    tvm = {name: importlib.metadata.version(name) for name in ("apache-tvm", "apache-tvm-ffi")}
    return {"tvm-ext": release.VERSION, **tvm}


def write(contents: Contents, path: PathLike, with_source: bool) -> None:
    try:
        _write(contents, path, with_source)
    except (zipfile.BadZipFile, EOFError) as error:
        raise Error(
            f"{path}: cannot be written: the file that the model was loaded from is damaged, "
            f"or has been overwritten: {cause(error)}"
        ) from None


def _write(contents: Contents, path: PathLike, with_source: bool) -> None:
    source = contents.source() if with_source and contents.source else None
    blobs = [x.blob for program in contents.programs for x in program.weights.entries if x.blob]
    manifest = {
        "format": FORMAT,
        "version": VERSION,
        "built_with": versions(),
        "target": contents.target,
        "platform": dataclasses.asdict(contents.platform),
        "signature": dataclasses.asdict(contents.signature),
        "programs": [
            {"library": f"program-{n}.so", **described(program)}
            for n, program in enumerate(contents.programs)
        ],
        "source_tensors": [blob.digest for blob in source.tensors] if source else [],
    }
    with atomic(path) as temporary, zipfile.ZipFile(temporary, "w") as archive:
        archive.writestr(_MANIFEST, json.dumps(manifest, indent=1))
        for n, program in enumerate(contents.programs):
            archive.writestr(f"program-{n}.so", program.binary())
        for name, blob in {
            member(x): x for x in (*blobs, *(source.tensors if source else ()))
        }.items():
            with archive.open(name, "w", force_zip64=True) as file:
                for chunk in blob.chunks():
                    file.write(chunk)
        is_for_here = contents.platform.architecture == host.architecture()
        if is_for_here and pool.install() and (threads := pool.binary()):
            archive.writestr(pool.file_name(), threads)
        if source:
            archive.writestr(_SOURCE, source.model)
            archive.writestr(_OPTIONS, json.dumps(contents.options))
        if contents.notes:
            archive.writestr(_NOTES, json.dumps(contents.notes))
        if contents.interface:
            archive.writestr(_INTERFACE, contents.interface())


def described(program: Program) -> dict[str, Any]:
    """A program's entry in a manifest, which a C export has too."""
    return {
        "signature": dataclasses.asdict(program.signature),
        "copied_outputs": program.copied,
        "checked_nodes": program.checked,
        "settings": program.settings,
        "faults": program.faults,
        "replayable": program.is_replayable,
        "parts": [
            dict(zip(("function", "takes", "gives", "replayable"), part)) for part in program.parts
        ],
        "tensors": [_tensor(entry) for entry in program.weights.entries],
        "weights": list(program.weights.arguments),
    }


def _tensor(entry: Entry) -> dict[str, Any]:
    origin = {"kernel": entry.kernel, "inputs": entry.inputs}
    return {"dtype": entry.dtype, "shape": entry.shape} | (
        {"stored": entry.blob.digest} if entry.blob else origin
    )


def read(source: PathLike, accept: Accept | None = None) -> Contents:
    """With `accept`, which judges its platform, the code is loaded only if that gives True."""
    path = existing_file(source)
    if not zipfile.is_zipfile(path):
        hint = ": compile it first" if path.suffix == ".onnx" else ", or is cut short"
        raise Error(f"{path}: is not a compiled tvm-ext model{hint}")
    try:
        # Left open, so that saving again works even after the file is replaced.
        return _contents(zipfile.ZipFile(SharedFile(path)), accept)
    except Error as error:
        raise Error(f"{path}: {error}") from None
    except _DAMAGE as error:
        raise Error(f"{path}: is damaged: {cause(error)}") from None


def _contents(archive: zipfile.ZipFile, accept: Accept | None) -> Contents:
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
    is_loaded = accept(platform) if accept else True
    if not accept:
        platform.check()
    if is_loaded and pool.file_name() in names:
        pool.install(archive.read(pool.file_name()))
    programs = [
        Program(
            Signature.restored(entry["signature"]),
            platform.device,
            tuple(entry["copied_outputs"]),
            tuple(entry["checked_nodes"]),
            functools.partial(_load_member, archive, entry["library"]),
            functools.partial(archive.read, entry["library"]),
            _weights(archive, entry) if "tensors" in entry else _packed_weights(archive, n, entry),
            tuple(entry.get("settings", ())),
            tuple(entry.get("faults", ())),
            bool(entry.get("replayable")),
            tuple(map(_part, entry.get("parts", ()))),
        )
        for n, entry in enumerate(manifest["programs"])
    ]
    for program in programs:
        (Program.load if is_loaded else _verify)(program)
    tensors = [_blob(archive, digest) for digest in manifest.get("source_tensors", ())]
    used = {
        x.blob.digest for y in programs for x in y.weights.entries if x.blob and not y.weights.held
    }
    for blob in (x for x in tensors if x.digest not in used):
        _read_through(blob)
    if _SOURCE in names:
        _read_through(Blob.of_file(functools.partial(archive.open, _SOURCE), ""))
    source = (lambda: Source(archive.read(_SOURCE), tensors)) if _SOURCE in names else None
    interface = functools.partial(bytes, archive.read(_INTERFACE)) if _INTERFACE in names else None
    signature = Signature.restored(manifest["signature"])
    extras = (dict(json.loads(archive.read(x))) if x in names else {} for x in (_OPTIONS, _NOTES))
    return Contents(signature, platform, manifest["target"], programs, source, interface, *extras)


def _part(entry: dict[str, Any]) -> Part:
    takes, gives = tuple(entry["takes"]), tuple(entry["gives"])
    return Part(entry["function"], takes, gives, bool(entry["replayable"]))


def _verify(program: Program) -> None:
    program.binary()
    for blob in (entry.blob for entry in program.weights.entries if entry.blob):
        _read_through(blob)


def _read_through(blob: Blob) -> None:
    """Reading a member to its end checks its sum."""
    collections.deque(blob.chunks(), maxlen=0)


def _blob(archive: zipfile.ZipFile, digest: str) -> Blob:
    return Blob.of_file(functools.partial(archive.open, f"tensors/{digest}"), digest)


def _weights(archive: zipfile.ZipFile, program: dict[str, Any]) -> Weights:
    entries: list[Entry] = []
    for x in program["tensors"]:
        blob = _blob(archive, x["stored"]) if "stored" in x else None
        kernel, inputs = ("", ()) if blob else (x["kernel"], tuple(x["inputs"]))
        entries.append(Entry(x["dtype"], tuple(x["shape"]), blob, kernel, inputs))
    weights = Weights(entries, program["weights"])
    require_order(weights.recipes)
    return weights


def _packed_weights(archive: zipfile.ZipFile, number: int, program: dict[str, Any]) -> Weights:
    name = f"weights-{number}.bin"
    entries = [Entry(x["dtype"], tuple(x["shape"])) for x in program["weights"]]
    if sum(entry.size for entry in entries) != archive.getinfo(name).file_size:
        raise ValueError(f"{name} does not have the size that the manifest gives")
    with archive.open(name) as file:
        return Weights.from_block(entries, file)


def _load_member(archive: zipfile.ZipFile, name: str) -> tvm_ffi.Module:
    # Reading verifies the checksum before any of the code runs.
    with archive.open(name) as file:
        return load_library(file)


def load_library(binary: IO[bytes]) -> tvm_ffi.Module:
    pool.install()
    with temporary_folder() as folder:
        path = folder / "program.so"
        with path.open("wb") as file:
            shutil.copyfileobj(binary, file)
        try:
            return tvm_ffi.load_module(path, keep_module_alive=False)
        except RuntimeError as error:
            if reason := system.too_old(error):
                raise Error(reason) from None
            raise
