"""A device to compile for and run on."""

import threading
from collections.abc import Mapping
from typing import Any, TypeVar

from tvm.target import Target

from tvm_ext.compiler import driver
from tvm_ext.compiler.entry import CompileRequest
from tvm_ext.errors import Error
from tvm_ext.hardware import targets
from tvm_ext.ir.signature import Shapes
from tvm_ext.options import Options
from tvm_ext.options.records import Sources
from tvm_ext.rpc import config
from tvm_ext.rpc.executor import RemoteExecutor
from tvm_ext.rpc.local import LocalServer
from tvm_ext.runtime import artifact, gpus
from tvm_ext.runtime.model import Model
from tvm_ext.support.files import PathLike

Subclass = TypeVar("Subclass", bound="RemoteDevice")


def device_target(device: config.Device) -> Target:
    try:
        limits = gpus.local_limits(device.target) if device.connection.kind == "local" else {}
        return targets.within(targets.target(device.target, device.host), limits)
    except Error as error:
        raise Error(f"{device.name}: {error}") from None


class RemoteDevice:
    """It holds the device only from a run until `release` or a compile."""

    def __init__(self, source: config.DeviceLike) -> None:
        """Not public: use `connect`."""
        self.device = device = config.device(source)
        self.target = device_target(device)
        self._server: LocalServer | None = None
        self._starting = threading.Lock()
        self._executor = RemoteExecutor(device, self._connection)

    def compile(
        self,
        model: Any,
        *,
        shapes: Shapes | None = None,
        force: Mapping[str, str] | None = None,
        records: Sources | None = None,
        winograd: bool = True,
        precision: str = "split",
        threads: int | None = None,
        memory_limit: int | None = None,
        cache: bool = True,
    ) -> Model:
        """Cross-compiles as `tvm_ext.compile` would. The model runs on the device."""
        self.release()
        count = self.device.threads if threads is None else threads
        options = Options(force, records, winograd, precision, count)
        linker = self.device.cross_compiler
        order = CompileRequest(model, shapes, self.target, options, memory_limit, linker, cache)
        return order.model(threads, self._executor)

    def load(
        self, path: PathLike, *, threads: int | None = None, memory_limit: int | None = None
    ) -> Model:
        """Opens a model that was compiled for the device, to run there."""
        contents = artifact.read(path, driver.platform_of(self.target).covers)
        return Model(contents, self._executor, threads, memory_limit)

    def release(self) -> None:
        """Lets other clients have the device. The next run waits for it again."""
        self._executor.release()

    def close(self) -> None:
        """Releases the device, and stops its server if that is a local one."""
        self.release()
        if self._server:
            self._server.close()
            self._server = None

    def __enter__(self: Subclass) -> Subclass:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _connection(self) -> config.Connection:
        if self.device.connection.kind != "local":
            return self.device.connection
        with self._starting:
            self._server = self._server or LocalServer()
            return self._server.connection


def connection_of(remote: RemoteDevice) -> config.Connection:
    """Starts the device's server, if that is a local one."""
    return remote._connection()
