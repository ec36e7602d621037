"""Finds and reads the two files of a checkpoint."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tvm_ext.errors import Error
from tvm_ext.frontend.mxnet import symbol
from tvm_ext.frontend.mxnet.params import Bytes, load_ndarray_file
from tvm_ext.support.files import PathLike, existing_file

# What an ONNX model can hold, less room for its graph.
MAX_PARAMS_BYTES = 2_000_000_000


@dataclass(frozen=True)
class Checkpoint:
    symbol: symbol.Symbol
    arrays: dict[str, np.ndarray]


def is_checkpoint(path: PathLike) -> bool:
    return Path(path).suffix.lower() in (".json", ".params")


def prefix(path: Path) -> str:
    """`net`, from `net-symbol.json`, `net-0010.params` or `net.params`."""
    return re.sub(r"-(symbol|[0-9]{4,})$", "", path.stem)


def locate(either: PathLike, params: PathLike | None = None) -> tuple[Path, Path]:
    """The symbol file and the parameter file, from the path of one or both."""
    path = existing_file(either)
    if params is not None:
        return path, existing_file(params)
    if not is_checkpoint(path):
        raise Error(f"{path}: is not an MXNet checkpoint: give its .json or its .params file")
    if path.suffix.lower() == ".params":
        found = [x for x in _relatives(path, ".json") if not re.search(r"-[0-9]{4,}$", x.stem)]
        return _only(found, path, f"{prefix(path)}-symbol.json"), path
    return path, _only(_relatives(path, ".params"), path, f"{prefix(path)}-NNNN.params")


def _relatives(path: Path, suffix: str) -> list[Path]:
    with _naming(path.parent):
        others = sorted(path.parent.iterdir())
    return [x for x in others if x.suffix.lower() == suffix and prefix(x) == prefix(path)]


def _only(found: list[Path], path: Path, pattern: str) -> Path:
    if not found:
        raise Error(f"{path}: there is no {pattern} beside it")
    if len(found) > 1:
        raise Error(
            f"{path}: {len(found)} files go with it, {found[0].name} to {found[-1].name}: "
            "give the path of the one that you mean"
        )
    return existing_file(found[0])


def read(symbol_path: Path, params_path: Path) -> Checkpoint:
    with _naming(symbol_path):
        graph = symbol.parse(_contents(symbol_path, symbol.MAX_BYTES))
    with _naming(params_path):
        return Checkpoint(graph, _arrays(_contents(params_path, MAX_PARAMS_BYTES)))


def parse(symbol_json: str | bytes, param_bytes: Bytes) -> Checkpoint:
    with _naming("symbol_json"):
        graph = symbol.parse(symbol_json)
    with _naming("param_bytes"):
        return Checkpoint(graph, _arrays(param_bytes))


def _contents(path: Path, limit: int) -> bytes:
    if not path.is_file():
        raise Error("is not a plain file")
    if (size := path.stat().st_size) > limit:
        raise Error(f"has {size:,} bytes, over the limit of {limit:,}")
    return path.read_bytes()


def _arrays(contents: Bytes) -> dict[str, np.ndarray]:
    loaded = load_ndarray_file(contents)
    if isinstance(loaded, list):
        if loaded:
            raise Error("it holds a list of arrays without names, which no layer can refer to")
        return {}
    arrays: dict[str, np.ndarray] = {}
    for key, array in loaded.items():
        name = re.sub(r"^(arg|aux):", "", key)
        if name in arrays:
            raise Error(f"two arrays are called {name!r}")
        arrays[name] = array
    return arrays


@contextlib.contextmanager
def _naming(source: PathLike) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Error(f"{source}: cannot be read: {error.strerror or error}") from None
    except Error as error:
        raise Error(f"{source}: {error}") from None
