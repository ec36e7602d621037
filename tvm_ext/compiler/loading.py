"""`load`, which reaches for the compiler only for a later stream or state."""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING

from tvm_ext.errors import Error
from tvm_ext.ir.signature import Signature
from tvm_ext.runtime import artifact
from tvm_ext.runtime.executor import InProcess
from tvm_ext.runtime.model import Model, Streaming
from tvm_ext.runtime.state import Ties
from tvm_ext.support.files import PathLike

if TYPE_CHECKING:
    from tvm_ext.compiler.entry import CompileRequest


def load(
    path: PathLike, *, threads: int | None = None, memory_limit: int | None = None, gpu: int = 0
) -> Model:
    """Opens a file that `Model.save` wrote, without loading the compiler.

    The file holds native code: load only what you trust. The options are those of `compile`.
    """
    return model_of(artifact.read(path), path, InProcess(gpu), threads, memory_limit)


def model_of(
    contents: artifact.Contents,
    path: PathLike,
    executor: InProcess,
    threads: int | None = None,
    memory_limit: int | None = None,
    linker: Sequence[str] = (),
) -> Model:
    @functools.cache
    def order() -> "CompileRequest":
        from tvm_ext.compiler.entry import CompileRequest
        from tvm_ext.options import Options

        if contents.source is None:
            raise Error(f"{path}: was saved without its source, from which a stream is compiled")
        options = Options.restored(contents.options)
        return CompileRequest(
            contents.source, None, contents.target, options, memory_limit, linker, True
        )

    def streaming(allows_front: bool) -> Streaming:
        return order().streaming(executor, allows_front)

    def keeping(declared: Signature, ties: Ties) -> Model | None:
        return order().keeping(executor, declared, ties) if contents.source else None

    return Model(contents, executor, threads, memory_limit, streaming=streaming, keeping=keeping)
