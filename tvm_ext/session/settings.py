"""Reads ONNX Runtime's options and providers, and refuses those that would change a result."""

import contextlib
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import onnx
from onnx import helper

from tvm_ext.errors import Error, cause
from tvm_ext.runtime import gpus

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"

# The configuration entries that change results when they are "1", and how.
_REFUSED_ENTRIES = {
    "session.set_denormal_as_zero": "flushes tiny numbers to zero",
    "optimization.enable_gelu_approximation": "replaces Gelu by an approximation",
    "mlas.enable_gemm_fastmath_arm64_bfloat16": "multiplies float32 as bfloat16",
}
# The attributes that ask for a file.
_UNWRITTEN = ("optimized_model_filepath", "enable_profiling")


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


def threads_of(options: Any) -> int | None:
    """Also refuses the options that cannot be honoured."""
    if not hasattr(options, "get_session_config_entry"):
        raise Error(f"sess_options must be a SessionOptions, not a {type(options).__name__}")
    for key, effect in _REFUSED_ENTRIES.items():
        if _entry(options, key) == "1":
            raise Error(f"the option {key!r} {effect}, which tvm-ext never does: leave it out")
    for name in (x for x in _UNWRITTEN if getattr(options, x, None)):
        warnings.warn(f"the option {name} is ignored: no file is written", stacklevel=3)
    threads = options.intra_op_num_threads
    if not isinstance(threads, int) or threads < 0:
        raise Error(f"intra_op_num_threads must be 0 or a positive integer, not {threads!r}")
    return threads or None


def _entry(options: Any, key: str) -> str | None:
    with contextlib.suppress(Error, RuntimeError):
        return str(options.get_session_config_entry(key))
    return None


def refuse_replaced_weights(options: Any, model: onnx.ModelProto) -> None:
    """ONNX Runtime's options do not show what `add_initializer` gave them.

    So it is asked to run a model that only gives out an empty initializer under each of the names.
    """
    if not hasattr(options, "add_initializer") or not model.graph.initializer:
        return
    import onnxruntime

    names = list(dict.fromkeys(tensor.name for tensor in model.graph.initializer))
    tensors = [helper.make_tensor(name, onnx.TensorProto.FLOAT, [0], []) for name in names]
    outputs = [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in names]
    graph = helper.make_graph([], "probe", [], outputs, tensors)
    probe = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    quiet = {"optimized_model_filepath": "", "enable_profiling": False, "log_severity_level": 4}
    given = {name: getattr(options, name) for name in quiet}
    try:
        _assign(options, quiet)
        session = onnxruntime.InferenceSession(probe.SerializeToString(), options, providers=[CPU])
        values = session.run(None, {})
    except Exception as error:  # its exceptions have no base of their own
        raise Error(
            "sess_options holds a setting that tvm-ext cannot honour, such as one from "
            f"add_external_initializers: {cause(error)}"
        ) from None
    finally:
        _assign(options, given)
    for name in (name for name, value in zip(names, values) if value.size):
        raise Error(f"the option add_initializer({name!r}) is not supported: edit the model")


def _assign(options: Any, values: Mapping[str, Any]) -> None:
    for name, value in values.items():
        setattr(options, name, value)


def gpu_of(providers: Sequence[Any] | None, options: Sequence[Any] | None) -> int | None:
    """The CUDA device of the first provider that can be used, or None for the CPU."""
    if isinstance(providers, str) or not isinstance(providers, Sequence | None):
        raise Error(f"providers must be a list such as [{CPU!r}], not {providers!r}")
    if options and len(options) != len(providers or ()):
        raise Error("provider_options must have one dict for each provider")
    for n, provider in enumerate(providers or ()):
        is_pair = isinstance(provider, tuple | list) and len(provider) == 2
        name, settings = provider if is_pair else (provider, options[n] if options else {})
        if not isinstance(name, str) or not isinstance(settings, Mapping):
            raise Error(f"a provider is a name, or a name and a dict, not {provider!r}")
        if name == CPU:
            return None
        try:
            return _cuda_device(name, str(settings.get("device_id", 0)))
        except Error as error:
            warnings.warn(f"the provider {name} is skipped: {error}", stacklevel=3)
    return None


def _cuda_device(provider: str, number: str) -> int:
    if provider != CUDA:
        raise Error(f"tvm-ext has only {CPU} and {CUDA}")
    if not number.isdecimal():
        raise Error(f"device_id must be the number of a device, not {number!r}")
    gpus.require("cuda", int(number))
    return int(number)
