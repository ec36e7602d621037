"""Reads the files that `mxnet.nd.save` writes. Nothing here needs TVM or ONNX."""

import math
import struct

import numpy as np

from tvm_ext.errors import Error

Bytes = bytes | bytearray | memoryview

# By MXNet's type code.
DTYPES = ("float32", "float64", "float16", "uint8", "int32", "int8", "int64", "bool")
MAX_RANK = 32

_MAX_ARRAYS = 100_000
_FILE_MARK = 0x112
_V1, _V2, _V3 = 0xF993FAC8, 0xF993FAC9, 0xF993FACA
_DENSE = 0


def load_ndarray_file(nd_bytes: Bytes) -> list[np.ndarray] | dict[str, np.ndarray]:
    """The arrays in the contents of a `.params` or `.nd` file: a dict if they have names."""
    if not isinstance(nd_bytes, Bytes):
        raise Error(f"expected the bytes of an NDArray file, not {type(nd_bytes).__name__}")
    reader = _Reader(bytes(nd_bytes))
    if reader.number("Q", "the header") != _FILE_MARK:
        raise Error("not an MXNet NDArray file: its first bytes are of another format")
    _, count = reader.numbers("2Q", "the header")
    if count > _MAX_ARRAYS:
        raise Error(f"the header claims {count:,} arrays, over the limit of {_MAX_ARRAYS:,}")
    arrays = [_array(reader, f"array {n + 1} of {count}") for n in range(count)]
    named = reader.number("Q", "the number of names")
    if named not in (0, count):
        raise Error(f"the file claims {named:,} names for {count} arrays")
    by_name: dict[str, np.ndarray] = {}
    for n, array in enumerate(arrays[:named]):
        name = _name(reader, f"name {n + 1} of {count}")
        if name in by_name:
            raise Error(f"two arrays are called {name!r}")
        by_name[name] = array
    if reader.left:
        raise Error(f"{reader.left:,} bytes follow the end of the arrays and their names")
    return by_name or arrays


class _Reader:
    """Checks each claimed length against what is there, before anything is allocated."""

    def __init__(self, data: bytes) -> None:
        self._rest = memoryview(data)

    @property
    def left(self) -> int:
        return len(self._rest)

    def take(self, length: int, what: str) -> memoryview:
        if length > self.left:
            raise Error(
                f"the file is cut short or damaged: {what} needs {length:,} bytes, "
                f"and {self.left:,} are left"
            )
        taken, self._rest = self._rest[:length], self._rest[length:]
        return taken

    def numbers(self, codes: str, what: str) -> tuple[int, ...]:
        return struct.unpack(f"<{codes}", self.take(struct.calcsize(f"<{codes}"), what))

    def number(self, code: str, what: str) -> int:
        return self.numbers(code, what)[0]


def _array(reader: _Reader, what: str) -> np.ndarray:
    version = reader.number("I", what)
    if version in (_V2, _V3) and reader.number("i", what) != _DENSE:
        raise Error(f"{what} is sparse: save it after `tostype('default')`")
    # The oldest files have no version: they start with the rank, and their sizes have 32 bits.
    is_oldest = version not in (_V1, _V2, _V3)
    rank = version if is_oldest else reader.number("i", what)
    # An array that was never filled. Only the third version has scalars, of rank 0.
    if rank == (-1 if version == _V3 else 0):
        return np.empty(0, np.float32)
    if not 0 <= rank <= MAX_RANK:
        raise Error(f"{what} claims {rank:,} axes, where the limit is {MAX_RANK}")
    shape = reader.numbers(f"{rank}{'I' if is_oldest else 'q'}", what)
    _device_type, _device_id, code = reader.numbers("3i", what)
    if not 0 <= code < len(DTYPES):
        raise Error(f"{what} has the type code {code}, which is none of {', '.join(DTYPES)}")
    dtype = np.dtype(DTYPES[code])
    if min(shape, default=0) < 0 or math.prod(filter(None, shape)) * dtype.itemsize >= 2**63:
        raise Error(f"{what} claims the impossible shape {list(shape)}")
    data = reader.take(math.prod(shape) * dtype.itemsize, f"{what}, {dtype}{list(shape)},")
    return np.frombuffer(data, dtype).reshape(shape).copy()


def _name(reader: _Reader, what: str) -> str:
    try:
        return str(reader.take(reader.number("Q", what), what), "utf-8")
    except UnicodeDecodeError:
        raise Error(f"{what} is not UTF-8 text") from None
