"""`load`, which reaches for the compiler only if the model is later asked to stream."""

from collections.abc import Sequence

from tvm_ext.errors import Error
from tvm_ext.runtime import artifact
from tvm_ext.runtime.executor import InProcess
from tvm_ext.runtime.model import Model, Streaming
from tvm_ext.support.files import PathLike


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
    def streaming(allows_front: bool) -> Streaming:
        from tvm_ext.compiler import entry, protos
        from tvm_ext.options import Options

        if contents.source is None:
            raise Error(f"{path}: was saved without its source, from which a stream is compiled")
        proto, options = protos.restored(contents.source), Options.restored(contents.options)
        order = entry.Order(proto, None, contents.target, options, memory_limit, linker, cache=True)
        return order.streaming(executor, allows_front)

    return Model(contents, executor, threads, memory_limit, streaming=streaming)
