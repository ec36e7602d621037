"""Reads ONNX Runtime's options and providers, and refuses those that would change a result."""

import contextlib
import sys
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tvm_ext.errors import Error
from tvm_ext.runtime import gpus
from tvm_ext.session.errors import BadArgument

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"

# The configuration entries that change results when they are "1", and how.
_REFUSED_ENTRIES = {
    "session.set_denormal_as_zero": "flushes tiny numbers to zero",
    "optimization.enable_gelu_approximation": "replaces Gelu by an approximation",
    "mlas.enable_gemm_fastmath_arm64_bfloat16": "multiplies float32 as bfloat16",
}
# ONNX Runtime lists it as available, so programs ask for it. It runs no standard operator.
_REMOTE = "AzureExecutionProvider"


@dataclass
class SessionOptions:
    """ONNX Runtime's class of this name, for programs that do not import that.

    Only `intra_op_num_threads` has an effect. Its default, 0, is one for each physical core.
    """

    intra_op_num_threads: int = 0
    inter_op_num_threads: int = 0
    _entries: dict[str, str] = field(default_factory=dict, init=False, repr=False)

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        if key not in self._entries:
            raise Error(f"the options have no entry called {key!r}")
        return self._entries[key]


def defaults() -> Any:
    """ONNX Runtime's options, if the program uses that."""
    return getattr(sys.modules.get("onnxruntime"), "SessionOptions", SessionOptions)()


def threads_of(options: Any) -> int | None:
    """Also refuses the options that cannot be honoured."""
    if not hasattr(options, "get_session_config_entry"):
        raise BadArgument(f"sess_options must be a SessionOptions, not a {type(options).__name__}")
    for key, effect in _REFUSED_ENTRIES.items():
        if entry(options, key) == "1":
            raise Error(f"the option {key!r} {effect}, which tvm-ext never does: leave it out")
    threads = options.intra_op_num_threads
    if not isinstance(threads, int):
        raise Error(f"intra_op_num_threads must be an integer, not {threads!r}")
    return threads if threads > 0 else None


def entry(options: Any, key: str) -> str | None:
    with contextlib.suppress(Error, RuntimeError, AttributeError):
        return str(options.get_session_config_entry(key))
    return None


def place_of(providers: Sequence[Any] | None, options: Sequence[Any] | None) -> dict[str, Any]:
    """The `target` and the `gpu` of `tvm_ext.compile`."""
    gpu = _gpu_of(providers, options)
    return {"target": "cpu" if gpu is None else "cuda", "gpu": gpu or 0}


def _gpu_of(providers: Sequence[Any] | None, options: Sequence[Any] | None) -> int | None:
    """The CUDA device of the first provider that can be used, or None for the CPU."""
    if isinstance(providers, str) or not isinstance(providers, Sequence | None):
        raise BadArgument(f"providers must be a list such as [{CPU!r}], not {providers!r}")
    if options and len(options) != len(providers or ()):
        raise BadArgument("provider_options must have one dict for each provider")
    for n, provider in enumerate(providers or ()):
        is_pair = isinstance(provider, tuple | list) and len(provider) == 2
        name, settings = provider if is_pair else (provider, options[n] if options else {})
        if not isinstance(name, str) or not isinstance(settings, Mapping):
            raise BadArgument(f"a provider is a name, or a name and a dict, not {provider!r}")
        if name == CPU:
            return None
        if name == _REMOTE:
            continue
        try:
            return _cuda_device(name, str(settings.get("device_id", 0)))
        except Error as error:
            warnings.warn(f"the provider {name} is skipped: {error}", stacklevel=4)
    return None


def _cuda_device(provider: str, number: str) -> int:
    if provider != CUDA:
        raise Error(f"tvm-ext has only {CPU} and {CUDA}")
    if not number.isdecimal():
        raise Error(f"device_id must be the number of a device, not {number!r}")
    gpus.require("cuda", int(number))
    return int(number)
