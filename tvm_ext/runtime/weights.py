"""A program's large constants: stored as the model had them, and packed for the kernels on loading.

Packed weights can be several times as large, and the source would need the plain ones besides.
"""

import contextlib
import contextvars
import functools
import hashlib
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import IO, Any

import numpy as np

from tvm_ext.hardware import host
from tvm_ext.ir.signature import DTYPES, dtype_called
from tvm_ext.runtime import arrays, pool
from tvm_ext.runtime_rules.weights import CACHE_LINE, Recipe, block_places, identity, made
from tvm_ext.support import parallel

LARGE_BYTES = 16 << 10  # a smaller constant stays in the library, and in the source
_CHUNK_BYTES = 1 << 20

Chunks = Callable[[], Iterable[Any]]  # of bytes, or of arrays of them


class Blob:
    """Bytes that are read when they are needed. Equal ones have one digest, and are stored once."""

    def __init__(self, chunks: Chunks, digest: str | None = None) -> None:
        self.chunks, self._digest = chunks, digest

    @classmethod
    def of_array(cls, array: Callable[[], np.ndarray]) -> "Blob":
        return cls(lambda: [array().reshape(-1).view(np.uint8)])

    @classmethod
    def of_file(cls, opened: Callable[[], IO[bytes]], digest: str) -> "Blob":
        def chunks() -> Iterator[bytes]:
            with opened() as file:
                yield from iter(functools.partial(file.read, _CHUNK_BYTES), b"")

        return cls(chunks, digest)

    def is_called(self, prefix: str) -> bool:
        return self._digest is not None and self._digest.startswith(prefix)

    @property
    def digest(self) -> str:
        if self._digest is None:
            hashed = hashlib.sha256()
            for chunk in self.chunks():
                hashed.update(chunk)
            self._digest = hashed.hexdigest()[:32]
        return self._digest


@dataclass(frozen=True)
class Entry:
    """One array: the `blob`, or what the library's `kernel` makes of earlier entries."""

    dtype: str
    shape: tuple[int, ...]
    blob: Blob | None = None
    kernel: str = ""
    inputs: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        if self.dtype not in DTYPES or not all(int(n) >= 0 for n in self.shape):
            raise ValueError("its weights have an unknown type or a negative size")

    @property
    def size(self) -> int:
        return math.prod(self.shape) * dtype_called(self.dtype).itemsize


@dataclass(frozen=True)
class Weights:
    """`arguments` are the entries that `main` takes. If `held` has them, nothing is left to do."""

    entries: Sequence[Entry] = ()
    arguments: Sequence[int] = ()
    held: Sequence[np.ndarray] | None = None
    loaded: dict[int, np.ndarray] = field(default_factory=dict, init=False, compare=False)

    @classmethod
    def from_block(cls, entries: Sequence[Entry], file: IO[bytes]) -> "Weights":
        """From packed arrays that lie one after another, as in version 1 of the format."""
        held = _allocate(entries)
        for array in held:
            sizes = (
                min(_CHUNK_BYTES, array.nbytes - n) for n in range(0, array.nbytes, _CHUNK_BYTES)
            )
            _fill(array, map(file.read, sizes))
        stored = [Entry(x.dtype.name, x.shape, Blob.of_array(x.view)) for x in held]
        return cls(stored, range(len(held)), held)

    def load(self, kernel: Callable[[str], Any]) -> Sequence[np.ndarray]:
        """The arguments, side by side in one block of this process's memory."""
        if self.held is not None:
            return self.held
        known = {identity(x.recipes, n): y for x in _OTHERS.get() for n, y in x.loaded.items()}
        # Both branches of a merged decoder pack the same weights.
        names = {n: identity(self.recipes, n) for n in self.arguments}
        own = list({name: n for n, name in names.items() if name not in known}.values())
        loader = _Loader(self, own, kernel)
        # The largest come first, so that their sources are gone before the block is full.
        order = sorted(own, key=lambda n: -self.entries[n].size)
        for is_stored in (True, False):
            due = [n for n in order if bool(self.entries[n].blob) == is_stored]
            parallel.mapped(loader.argument, due, host.usable_threads(None))
        known |= {names[n]: array for n, array in loader.targets.items()}
        self.loaded.update({n: known[name] for n, name in names.items()})
        return [self.loaded[n] for n in self.arguments]

    @functools.cached_property
    def recipes(self) -> list[Recipe]:
        return [
            Recipe(x.dtype, x.shape, x.blob.digest if x.blob else "", x.kernel, x.inputs)
            for x in self.entries
        ]

    def send(
        self,
        kernel: Callable[[str], Any],
        upload: Callable[[np.ndarray], Any],
        empty: Callable[[Sequence[int], str], Any],
    ) -> list[Any]:
        """The arguments, made on a remote device."""

        def read(number: int) -> Any:
            return upload(_read(self.entries[number]))

        def pack(number: int, operands: Sequence[Any]) -> Any:
            entry = self.entries[number]
            kernel(entry.kernel)(*operands, result := empty(entry.shape, entry.dtype))
            return result

        return [made(self.recipes, number, read, pack) for number in self.arguments]


_OTHERS = contextvars.ContextVar[Sequence[Weights]]("others", default=())


@contextlib.contextmanager
def shared_with(others: Sequence[Weights]) -> Iterator[None]:
    """Programs that are loaded within take from those whatever they have in common."""
    token = _OTHERS.set(others)
    try:
        yield
    finally:
        _OTHERS.reset(token)


class _Loader:
    def __init__(
        self, weights: Weights, numbers: Sequence[int], kernel: Callable[[str], Any]
    ) -> None:
        entries = weights.entries
        self._entries, self._recipes = entries, weights.recipes
        self._kernels = {x.kernel: kernel(x.kernel) for x in entries if x.kernel}
        self.targets = dict(zip(numbers, _allocate([entries[n] for n in numbers])))

    def argument(self, wanted: int) -> None:
        """Those that are stored come first, since the others may be made from them."""

        def read(number: int) -> np.ndarray:
            if number != wanted and number in self.targets:
                return self.targets[number]
            return _read(self._entries[number], self.targets.get(number))

        def pack(number: int, operands: Sequence[np.ndarray]) -> np.ndarray:
            entry = self._entries[number]
            result = self.targets[number] if number == wanted else _allocate([entry])[0]
            tensors = [arrays.to_tensor(x) for x in (*operands, result)]
            pool.with_threads(1, lambda: self._kernels[entry.kernel](*tensors))
            return result

        made(self._recipes, wanted, read, pack)


def _allocate(entries: Sequence[Entry]) -> list[np.ndarray]:
    *places, end = block_places([entry.size for entry in entries])
    block = np.empty(end + CACHE_LINE, np.uint8)
    block = block[-block.ctypes.data % CACHE_LINE :]
    return [
        block[start : start + x.size].view(dtype_called(x.dtype)).reshape(x.shape)
        for start, x in zip(places, entries)
    ]


def _read(entry: Entry, target: np.ndarray | None = None) -> np.ndarray:
    assert entry.blob
    array = _allocate([entry])[0] if target is None else target
    _fill(array, entry.blob.chunks())
    return array


def _fill(array: np.ndarray, chunks: Iterable[Any]) -> None:
    flat, end = array.reshape(-1).view(np.uint8), 0
    for chunk in chunks:
        flat[end : end + len(chunk)] = np.frombuffer(chunk, np.uint8)
        end += len(chunk)
    if end != flat.size:
        raise ValueError("a tensor does not have the size that the manifest gives")
