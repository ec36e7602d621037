"""The ONNX model behind a compile, which is parsed only if the cache cannot do without it."""

import copy
import dataclasses
import functools
import hashlib
import json
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from tvm_ext.compiler import cache
from tvm_ext.errors import Error
from tvm_ext.frontend.mxnet.checkpoint import is_checkpoint
from tvm_ext.hardware import host
from tvm_ext.ir.signature import Shapes, Signature
from tvm_ext.runtime.artifact import Source
from tvm_ext.support import files

if TYPE_CHECKING:
    import onnx

_CHUNK_BYTES = 1 << 20
# File systems keep coarse times, so a younger file might change again under the same one.
_SETTLING_NANOSECONDS = 3 * 10**9


class _Stamp(NamedTuple):
    device: int
    inode: int
    size: int
    changed: int  # unlike the time of modification, no program can set it


@dataclasses.dataclass(frozen=True)
class Derived:
    """A model that is made from another only if the cache lacks its program."""

    digest: str
    signature: Signature
    make: Callable[[], "onnx.ModelProto"]


class Origin:
    """`given` is a path, a file's bytes, a ModelProto, a saved model's source or a `Derived`.

    `shapes` are for an MXNet checkpoint.
    """

    def __init__(self, given: Any, shapes: Shapes | None = None, cached: bool = True) -> None:
        self._given, self._shapes = given, shapes
        self._proto: onnx.ModelProto | None = None
        self._stored: Callable[[], Source] | None = None
        self._stamps: dict[Path, _Stamp] = {}
        self._key: str | None = None
        is_file = isinstance(given, str | os.PathLike) and not is_checkpoint(given)
        self._is_cached = cached and cache.capacity() > 0
        if isinstance(given, Derived):
            self.digest, self.signature = given.digest, given.signature
        elif callable(given):
            self.rely_on(given)
            # The graph names each large tensor by its digest.
            self._key = hashlib.sha256(given().model).hexdigest() if self._is_cached else None
        elif self._is_cached and (is_file or isinstance(given, bytes)):
            self._key = self._digest_of_files()
        else:
            self.proto()  # now, whatever the caller later does to it

    def proto(self) -> "onnx.ModelProto":
        from tvm_ext.compiler import protos

        if self._proto is None and self._stored:
            return protos.restored(self._stored)
        if self._proto is None:
            self._proto, self._given = self._read(), None
        return self._proto

    def fact(self, name: str, find: Callable[[], Any]) -> Any:
        """What `find` learns from the model, as JSON holds it. The cache remembers it."""
        entry = cache.fact_entry(self._key, name) if self._key and cache.is_usable() else None
        stored = entry and cache.fetch_bytes(entry)
        if not stored:
            stored = json.dumps(find()).encode()
            if entry:
                cache.store_bytes(entry, stored)
        return json.loads(stored)

    @functools.cached_property
    def signature(self) -> Signature:
        def find() -> dict[str, Any]:
            from tvm_ext.frontend.onnx import onnx_file

            return dataclasses.asdict(onnx_file.signature(self.proto()))

        return Signature.restored(self.fact("signature", find))

    @functools.cached_property
    def digest(self) -> str:
        """It is the same however the model was given."""

        def find() -> str:
            from tvm_ext.compiler import protos

            return protos.digest(self.proto())

        digest = str(self.fact("digest", find))
        self._key = self._key or (digest if self._is_cached else None)
        return digest

    def rely_on(self, stored: Callable[[], Source]) -> None:
        """Lets go of the model. Its own file may change, but an open cache entry does not."""
        self._stored, self._proto, self._given = stored, None, None

    def source(self) -> Source:
        from tvm_ext.compiler import protos

        return self._stored() if self._stored else protos.stored(self.proto())

    def outline(self) -> "onnx.ModelProto":
        from tvm_ext.frontend.graphs import cutting

        return cutting.outline(self._graph())

    def interface(self) -> bytes:
        from tvm_ext.compiler import protos

        return protos.described(self._graph())

    def _graph(self) -> "onnx.ModelProto":
        """The model, with its large tensors' values only if they are at hand."""
        from tvm_ext.compiler import protos

        return protos.bare(self._stored()) if self._stored else self.proto()

    def _read(self) -> "onnx.ModelProto":
        from tvm_ext.frontend.onnx import onnx_file

        given = self._given
        if isinstance(given, Derived):
            return onnx_file.read(given.make())
        if isinstance(given, bytes):
            return onnx_file.prepared(onnx_file.parsed(given), "the model")
        model = onnx_file.read(given, self._shapes)
        self._require_unchanged()
        return copy.deepcopy(model) if model is given else model

    def _digest_of_files(self) -> str | None:
        if isinstance(self._given, bytes):
            return hashlib.sha256(self._given).hexdigest()
        path = files.existing_file(self._given)
        self._key = self._digest(path)
        try:
            others = [files.beside(path, x) for x in self.fact("locations", self._locations)]
        except Error:
            self.proto()  # which names the tensor too
            raise
        return " ".join([self._key, *map(self._digest, others)])

    def _locations(self) -> list[str]:
        from tvm_ext.frontend.onnx import onnx_file, stored_tensors

        model = onnx_file.parsed(self._given)
        found = stored_tensors.locations(model.graph)
        self._require_unchanged()
        if not found:  # then it is whole, and need not be parsed again
            self._proto = onnx_file.prepared(model, str(self._given))
        return found

    def _require_unchanged(self) -> None:
        for path in (x for x, stamp in self._stamps.items() if _stamp(x) != stamp):
            raise Error(f"{path}: changed while it was being read")

    def _digest(self, path: Path) -> str:
        """A file that nothing has touched since it was last hashed is not read again."""
        stamp = self._stamps[path] = _stamp(path)
        is_settled = time.time_ns() - stamp.changed > _SETTLING_NANOSECONDS
        entry = cache.fact_entry(str(path.resolve()), stamp)
        # Files in an image may all have one time, whatever a later image holds in their place.
        is_settled &= not host.stated_level()
        if known := is_settled and cache.fetch_bytes(entry):
            return known.decode()
        digest = hashlib.sha256()
        with path.open("rb") as file:
            for chunk in iter(functools.partial(file.read, _CHUNK_BYTES), b""):
                digest.update(chunk)
        if is_settled and _stamp(path) == stamp:
            cache.store_bytes(entry, digest.hexdigest().encode())
        return digest.hexdigest()


def _stamp(path: Path) -> _Stamp:
    status = files.existing_file(path).stat()
    return _Stamp(status.st_dev, status.st_ino, status.st_size, status.st_ctime_ns)
