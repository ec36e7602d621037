"""What a library says about itself, so that it can be run where its model is not known."""

import dataclasses
import hashlib
import json
import zlib
from dataclasses import dataclass
from typing import Any

import numpy as np
import tvm

from tvm_ext.errors import Error
from tvm_ext.ir.signature import Port, Signature
from tvm_ext.runtime.program import Platform

FUNCTION = "tvm_ext_manifest"
VERSION = 1


@dataclass(frozen=True)
class Manifest:
    """`bound` names the weights that became constants; `checked` is as in `Program`."""

    name: str
    signature: Signature
    platform: Platform
    checked: tuple[str, ...]
    bound: tuple[str, ...]
    returns_tuple: bool
    graph: str
    digests: dict[str, tuple[str, str | int]]  # of the bound weights: each one's type and checksum

    def text(self) -> str:
        return json.dumps({"version": VERSION, "tvm": _release(), **dataclasses.asdict(self)})

    @staticmethod
    def of(module: Any) -> "Manifest":
        """That of a loaded library or of its virtual machine, here or on a device."""
        try:
            read = module.get_function(FUNCTION, query_imports=True)
        except (AttributeError, RuntimeError):
            raise Error("this is not a library that tvm_ext.relay exported") from None
        entries = json.loads(read())
        if entries["version"] > VERSION:
            raise Error(
                f"the library has format version {entries['version']}, "
                f"and this tvm-ext reads up to {VERSION}: upgrade it"
            )
        if entries["tvm"] != _release():
            raise Error(
                f"the library is for TVM {entries['tvm']}, not {_release()}: build it again"
            )
        signature, needs = entries["signature"], entries["platform"]
        inputs = (Port(x["name"], x["dtype"], tuple(x["shape"])) for x in signature["inputs"])
        return Manifest(
            entries["name"],
            Signature(tuple(inputs), tuple(signature["outputs"])),
            Platform(needs["architecture"], tuple(needs["features"]), needs["device"]),
            tuple(entries["checked"]),
            tuple(entries["bound"]),
            entries["returns_tuple"],
            entries["graph"],
            {name: (x[0], x[1]) for name, x in entries.get("digests", {}).items()},
        )


def digest(values: np.ndarray) -> tuple[str, str]:
    return values.dtype.name, hashlib.sha256(values.tobytes()).hexdigest()


def has_digest(values: np.ndarray, stored: str | int) -> bool:
    """Libraries of earlier releases hold a CRC-32."""
    return stored == (
        digest(values)[1] if isinstance(stored, str) else zlib.crc32(values.tobytes())
    )


def _release() -> str:
    return ".".join(tvm.__version__.split(".")[:2])
