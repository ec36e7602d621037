"""Puts the library, its header, the runtime and the model into one folder."""

import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from tvm_ext.errors import Error
from tvm_ext.export import model_folder, toolchain
from tvm_ext.runtime.model import Model, contents_of, is_built, stepping_of, streaming_of
from tvm_ext.runtime.state import Ties
from tvm_ext.support import files, system

_MODEL = "model"
# The system's loader would refuse the libraries before any of their code could say why.
_GLIBC_CHECK = """
#if defined(__GLIBC__) && __GLIBC__ == 2 && __GLIBC_MINOR__ < {0}
#error "this export needs glibc 2.{0} or newer: export the model again on a system as old as this"
#endif
"""


def check_destination(folder: Path) -> None:
    """Only an empty folder or an earlier export is written into."""
    if folder.exists() and not folder.is_dir():
        raise Error(f"{folder}: is a file, not a folder")
    if not folder.parent.is_dir():
        raise Error(f"{folder}: cannot be written: the folder {folder.parent} does not exist")
    is_export = (folder / _MODEL / model_folder.MANIFEST).exists()
    if folder.exists() and not is_export and any(folder.iterdir()):
        raise Error(f"{folder}: holds other files than an export: name a new or empty folder")


def write(
    folder: Path,
    model: Model,
    stream: bool,
    ties: Ties | None,
    compiler: Sequence[str],
    runtime: Path | None,
) -> str | None:
    """Nothing in `folder` changes until all is ready. Files that a user added there are kept.

    It gives the version of glibc that the export needs.
    """
    streaming = streaming_of(model, allows_front=True) if stream else None
    others = *(streaming or ())[:2], ties and stepping_of(model, ties)
    parts = [model, *(x for x in others if isinstance(x, Model))]
    if not all(map(is_built, parts)):
        raise Error("this model needs a compile for each input size: pin them with --shape")
    architecture = contents_of(model).platform.architecture
    libraries = toolchain.runtime_libraries(architecture, runtime)
    copies = {
        "CMakeLists.txt": toolchain.PROJECT / "CMakeLists.txt",
        "example.c": toolchain.PROJECT / "example.c",
        "include/tvmx.h": toolchain.PROJECT / "tvmx.h",
        "lib/libtvmx.so": toolchain.built_library(architecture, compiler, libraries),
        **{f"lib/{path.name}": path for path in libraries},
        **{f"licenses/{name}": path for name, path in toolchain.licences().items()},
    }
    with files.staging_folder(folder) as staged:
        for name, source in copies.items():
            (staged / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(source, staged / name)
        model_folder.write(staged / _MODEL, model, streaming, ties)
        if minor := system.glibc_needed(staged.rglob("*.so")):
            with (staged / "include/tvmx.h").open("a") as header:
                header.write(_GLIBC_CHECK.format(minor))
        _move(staged, folder)
    return f"2.{minor}" if minor else None


def _move(staged: Path, folder: Path) -> None:
    """A model's files are named by their contents, so it is whole before and after its manifest."""
    if not folder.exists():
        staged.rename(folder)
        return
    names = [path.relative_to(staged) for path in staged.rglob("*") if path.is_file()]
    for name in sorted(names, key=lambda name: name.name == model_folder.MANIFEST):
        (folder / name).parent.mkdir(exist_ok=True)
        os.replace(staged / name, folder / name)
    for pattern in ("program-*.so", "tensor-*.bin"):
        for path in (folder / _MODEL).glob(pattern):
            if path.relative_to(folder) not in names:
                path.unlink()
