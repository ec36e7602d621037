"""`tvm.target`: the option strings that TVM no longer parses."""

import shlex
from collections.abc import Mapping
from typing import Any

import tvm

from tvm_ext.errors import Error
from tvm_ext.hardware import targets
from tvm_ext.relay import missing

__all__ = ["Target", "adreno", "cuda"]
__getattr__ = missing.refusing("tvm.target", __all__)

_LISTS = ("cl-opt", "keys", "mattr")
# They chose among Relay's executors and other vendors' libraries.
_OBSOLETE = ("executor", "libs", "link-params", "runtime", "system-lib")


class Target(tvm.target.Target):
    """Also takes strings such as "llvm -mcpu=core-avx2", and the names of `tvm_ext.target`."""

    def __init__(self, target: Any, host: Any = None) -> None:
        super().__init__(resolve(target, host))


def adreno(model: str = "unknown", options: Any = None, clml: bool = False) -> Target:
    return _with_options(f"opencl -device=adreno -model={model}", options)


def cuda(model: str = "unknown", arch: str | None = None, options: Any = None) -> Target:
    return _with_options(f"cuda -model={model}" + (f" -arch={arch}" if arch else ""), options)


def _with_options(text: str, options: str | list[str] | None) -> Target:
    return Target(" ".join([text, *([options] if isinstance(options, str) else options or [])]))


def resolve(target: Any, host: Any = None) -> tvm.target.Target:
    if target is None and (target := tvm.target.Target.current()) is None:
        raise Error("no target was given: pass one, such as 'llvm' or 'cpu'")
    if isinstance(target, Mapping) and "kind" not in target:
        raise Error("a model runs on one device: give one target, not one for each")
    resolved = targets.target(_parsed(target))
    is_hosted = host is not None and resolved.kind.name != "llvm"
    return targets.target(resolved, _parsed(host)) if is_hosted else resolved


def _parsed(target: Any) -> Any:
    if not isinstance(target, str) or " -" not in target or target.lstrip().startswith("{"):
        return target
    try:
        name, *words = shlex.split(target)
    except ValueError as error:
        raise Error(f"the target {target!r} cannot be read: {error}") from None
    options: dict[str, Any] = {}
    while words:
        if not words[0].startswith("-"):
            raise Error(f"the target {target!r} has {words[0]!r} where an option should be")
        key, equals, value = words.pop(0).lstrip("-").partition("=")
        if not equals and words and not words[0].startswith("-"):
            value = words.pop(0)
        if key not in _OBSOLETE:
            is_number = value.isdecimal() and key != "model"
            options[key] = (
                value.split(",") if key in _LISTS else int(value) if is_number else value or True
            )
    if name == "opencl" and isinstance(options.get("device"), str):
        options.setdefault("keys", [options["device"], "opencl", "gpu"])
    # Without an architecture, our "cuda" builds for several.
    portable = (
        dict(targets.target(name).export()) if name == "cuda" and "arch" not in options else {}
    )
    return portable | {"kind": name} | options
