"""Reads and writes the arrays that the command line takes and gives."""

import zipfile
import zlib
from collections.abc import Mapping

import ml_dtypes
import numpy as np

from tvm_ext.errors import Error, cause
from tvm_ext.files import PathLike, atomic, existing_file

_UNREADABLE = (ValueError, OSError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error)
_MAGIC = (b"\x93N", b"PK")


def read(source: PathLike) -> np.ndarray | dict[str, np.ndarray]:
    """The array in a `.npy` file, or the named arrays in a `.npz` file."""
    path = existing_file(source)
    try:
        with path.open("rb") as file:
            if file.read(2) not in _MAGIC:
                raise Error(f"{path}: is not a NumPy .npy or .npz file")
            file.seek(0)
            loaded = np.load(file, allow_pickle=False)
            if isinstance(loaded, np.ndarray):
                return _native(loaded)
            return {name: _native(np.asarray(loaded[name])) for name in loaded.files}
    except _UNREADABLE as error:
        raise Error(f"{path}: cannot be read: {cause(error)}") from None


def _native(array: np.ndarray) -> np.ndarray:
    # NumPy's format has no bfloat16, and stores it as two raw bytes.
    if array.dtype == np.dtype("V2"):
        return array.view(ml_dtypes.bfloat16)
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def write(path: PathLike, arrays: Mapping[str, np.ndarray]) -> None:
    """A `.npz` file. `np.savez` would take an array called "file" for its own argument."""
    with atomic(path) as temporary, zipfile.ZipFile(temporary, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)
