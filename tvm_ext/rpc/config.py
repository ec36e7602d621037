"""Reads a device file. Nothing here needs TVM."""

import dataclasses
import io
import json
import math
import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tvm_ext.errors import Error, cause, choices
from tvm_ext.ir.signature import FLOATS
from tvm_ext.rpc_configs import shipped
from tvm_ext.support.files import PathLike, existing_file

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

VERSION = 1
LOOPBACK, SERVER_PORT, TRACKER_PORT = "127.0.0.1", 9090, 9190
MEMORY_FUNCTION = "tvm_ext.memory"  # our server's: it knows a container's limit, unlike TVM's
_MAX_BYTES = 1 << 20
_MAX_SECONDS = 1e6
_NUMBER = (int, float)
# Each key's types, or the keys of a table.
_KEYS: dict[str, Any] = {
    "version": (int,),
    "target": (str, dict),
    "host": (dict,),
    "cross_compiler": (str, list),
    "threads": (int,),
    "connection": {"kind": (str,), "host": (str,), "port": (int,), "key": (str,)},
    "timeouts": {"connect": _NUMBER, "run": _NUMBER},
    "tolerances": dict.fromkeys((*FLOATS, "absolute"), _NUMBER),
}
_TYPE_NAMES = {
    int: "a whole number",
    float: "a number",
    str: "text",
    dict: "a table",
    list: "a list",
}
_KINDS = ("local", "server", "tracker")


@dataclass(frozen=True)
class Connection:
    kind: str = "local"
    host: str = LOOPBACK
    port: int = 0
    key: str = ""

    def __str__(self) -> str:
        return f"the {'tracker' if self.kind == 'tracker' else 'server'} at {self.host}:{self.port}"


@dataclass(frozen=True)
class Timeouts:
    """Seconds to wait for a free device, and for one upload or run on it."""

    connect: float = 30
    run: float = 120


@dataclass(frozen=True)
class Device:
    """The contents of a device file, with the environment's overrides applied."""

    name: str
    target: Any = "cpu"
    host: Mapping[str, Any] | None = None
    cross_compiler: tuple[str, ...] = ()
    threads: int | None = None
    connection: Connection = Connection()
    timeouts: Timeouts = Timeouts()
    tolerances: Mapping[str, float] = field(default_factory=dict)


DeviceLike = PathLike | Device


def device(source: DeviceLike) -> Device:
    """Reads a device file: a path, or the name of one that comes with tvm-ext."""
    if isinstance(source, Device):
        return source
    if not isinstance(source, str | os.PathLike):
        raise Error(f"a device is a name or a path, not {source!r}")
    name, known = str(source), shipped()
    path = known.get(name) or Path(name).expanduser()
    if not path.exists() and path.name == name and not path.suffix:
        raise Error(f"no device or file is called {name!r}: {choices(name, known)}")
    path = existing_file(path)
    try:
        return _with_environment(_device(name, _parse(path)))
    except Error as error:
        raise Error(f"{name}: {error}") from None


def _parse(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        data = file.read(_MAX_BYTES + 1)
    if len(data) > _MAX_BYTES:
        raise Error("is over 1 MiB, so it is not a device file")
    try:
        text = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data), errors="replace")
        return tomllib.loads(text.read())
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        backslash = "Unescaped" in str(error) or "hex" in str(error)
        hint = "; put a Windows path in 'single quotes'" if backslash else ""
        raise Error(f"is not valid TOML: {cause(error)}{hint}") from None


def _check_keys(table: Mapping[str, Any], allowed: Mapping[str, Any], prefix: str = "") -> None:
    for key, value in table.items():
        if key not in allowed:
            misplaced = prefix and key in _KEYS
            hint = "move it above the first [table]" if misplaced else choices(key, allowed)
            raise Error(f"unknown key {prefix + key!r}: {hint}")
        kinds = (dict,) if isinstance(allowed[key], dict) else allowed[key]
        if type(value) not in kinds:
            wanted = " or ".join(_TYPE_NAMES[kind] for kind in kinds[kinds == _NUMBER :])
            raise Error(f"{prefix + key} must be {wanted}, not {value!r}")
        if isinstance(allowed[key], dict):
            _check_keys(value, allowed[key], f"{key}.")


def _device(name: str, table: dict[str, Any]) -> Device:
    version = table.get("version")
    if type(version) is int and version > VERSION:
        raise Error(f"has version {version}, and this tvm-ext reads up to {VERSION}: upgrade it")
    _check_keys(table, _KEYS)
    if version != VERSION:
        raise Error(f"must start with 'version = {VERSION}'")
    if "target" not in table or "kind" not in table.get("connection", {}):
        raise Error("must give a target, and a [connection] with its kind")
    kind = table["connection"]["kind"]
    if kind not in _KINDS:
        raise Error(f"connection.kind cannot be {kind!r}: {choices(kind, _KINDS)}")
    if kind == "local" and len(table["connection"]) > 1:
        raise Error("a local connection takes no host, port or key")
    compiler = table.get("cross_compiler", [])
    words = [compiler] if isinstance(compiler, str) else compiler
    if not all(isinstance(word, str) and word and "\0" not in word for word in words):
        raise Error(f"cross_compiler must be a program, or a list of it and its flags: {words}")
    for key, seconds in table.get("timeouts", {}).items():
        if not 0 < seconds <= _MAX_SECONDS:
            raise Error(f"timeouts.{key} must be over 0 and at most 1e6 seconds, not {seconds}")
    for key, bound in table.get("tolerances", {}).items():
        if not 0 <= bound < math.inf:
            raise Error(f"tolerances.{key} must be finite and not negative, not {bound}")
    if table.get("threads", 1) < 1:
        raise Error(f"threads must be at least 1, not {table['threads']}")
    port = {"server": SERVER_PORT, "tracker": TRACKER_PORT}.get(kind, 0)
    return Device(
        name,
        table["target"],
        table.get("host"),
        tuple(words),
        table.get("threads"),
        Connection(**{"port": port, **table["connection"]}),
        Timeouts(**table.get("timeouts", {})),
        table.get("tolerances", {}),
    )


def _with_environment(read: Device) -> Device:
    """The variables that TVM's own scripts honour."""
    connection, compiler, setting = read.connection, read.cross_compiler, os.environ.get
    if connection.kind == "tracker":
        port = setting("TVM_TRACKER_PORT", "").strip() or str(connection.port)
        if not port.lstrip("-").isdecimal():
            raise Error(f"TVM_TRACKER_PORT must be a number, not {port!r}")
        host = setting("TVM_TRACKER_HOST") or connection.host
        connection = dataclasses.replace(connection, host=host, port=int(port))
    if connection.kind != "local":
        connection = dataclasses.replace(
            connection, key=setting("RPC_DEVICE_KEY") or connection.key
        )
        if not 0 < connection.port < 1 << 16:
            raise Error(f"the port must be from 1 to 65535, not {connection.port}")
        check_key(connection.key, connection.kind == "tracker")
    if (ndk := setting("TVM_NDK_CC")) and "android" in str(read.host or read.target):
        compiler = (ndk, *compiler[1:])
    return dataclasses.replace(read, connection=connection, cross_compiler=compiler)


def check_key(key: str, with_tracker: bool) -> None:
    """TVM splits keys at spaces and colons."""
    if with_tracker and not key:
        raise Error("a tracker needs a key, which names the pool of devices")
    if not (key.isascii() and key.isprintable()) or set(key) & set(" :") or len(key) > 100:
        raise Error(f"the key {key!r} must be at most 100 ASCII characters, with no space or ':'")
