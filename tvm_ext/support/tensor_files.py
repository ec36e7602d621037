"""Reads and writes the arrays that the command line takes and gives."""

import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path

import ml_dtypes
import numpy as np

from tvm_ext.errors import Error, cause
from tvm_ext.support.files import PathLike, atomic, existing_file, writing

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


def read_any(
    source: PathLike, names: Sequence[str], role: str
) -> np.ndarray | dict[str, np.ndarray]:
    """As `read`; or, from an ONNX `test_data_set` folder, the inputs or outputs called `names`."""
    folder = Path(source)
    if not folder.is_dir():
        return read(source)
    count = len(list(folder.glob(f"{role}_*.pb")))
    if count != len(names):
        raise Error(f"{folder}: has {count} files like {role}_0.pb, for the {role}s {list(names)}")
    tensors = [_read_tensor(folder / f"{role}_{n}.pb") for n in range(count)]
    # The files go by position, unless their own names say otherwise.
    is_named = {name for name, _ in tensors} == set(names)
    return {own if is_named else name: array for name, (own, array) in zip(names, tensors)}


def _read_tensor(path: Path) -> tuple[str, np.ndarray]:
    import onnx
    from google.protobuf.message import DecodeError

    try:
        tensor = onnx.load_tensor(existing_file(path), "protobuf")
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            raise ValueError("its data is in another file")
        return tensor.name, onnx.numpy_helper.to_array(tensor)
    except (DecodeError, TypeError, KeyError, *_UNREADABLE) as error:
        raise Error(f"{path}: is not an ONNX tensor: {cause(error)}") from None


def write_data_set(
    folder: Path, inputs: Mapping[str, np.ndarray], outputs: Mapping[str, np.ndarray]
) -> None:
    from onnx import numpy_helper

    with writing(folder):
        folder.mkdir()
    for role, arrays in (("input", inputs), ("output", outputs)):
        for n, (name, array) in enumerate(arrays.items()):
            with atomic(folder / f"{role}_{n}.pb") as temporary:
                temporary.write_bytes(numpy_helper.from_array(array, name).SerializeToString())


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
