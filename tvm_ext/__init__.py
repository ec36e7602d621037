"""Fast, correct transposed convolution, NLL / cross-entropy loss and einsum for Apache TVM."""

import importlib
import os
from typing import TYPE_CHECKING, Any

from tvm_ext.errors import Error
from tvm_ext.support import starting as _starting
from tvm_ext.support import system as _system
from tvm_ext.support.version import VERSION

__version__ = VERSION

# TVM's own pool would narrow its caller to half the CPUs, which a later run has to respect.
os.environ.setdefault("TVM_BIND_THREADS", "0")

__all__ = [
    "Error",
    "Implementation",
    "InferenceSession",
    "Model",
    "Predictor",
    "Remote",
    "SessionOptions",
    "State",
    "Stream",
    "backend",
    "check",
    "compile",
    "connect",
    "device",
    "from_mxnet",
    "from_onnx",
    "load",
    "load_ndarray_file",
    "memory_scopes",
    "patch_onnxruntime",
    "pipeline",
    "register",
    "relay",
    "target",
    "tune",
]

if TYPE_CHECKING:
    from tvm_ext import backend, relay
    from tvm_ext.compiler.entry import compile
    from tvm_ext.compiler.loading import load
    from tvm_ext.explain.explaining import memory_scopes
    from tvm_ext.frontend.mxnet.convert import from_mxnet
    from tvm_ext.frontend.mxnet.params import load_ndarray_file
    from tvm_ext.frontend.onnx.entry import from_onnx
    from tvm_ext.hardware.targets import target
    from tvm_ext.mxnet.predictor import Predictor
    from tvm_ext.passes.pipeline import pipeline
    from tvm_ext.rpc.config import device
    from tvm_ext.runtime.model import Model
    from tvm_ext.runtime.state import State
    from tvm_ext.runtime.stream import Stream
    from tvm_ext.session.inference import InferenceSession
    from tvm_ext.session.patching import patch_onnxruntime
    from tvm_ext.session.settings import SessionOptions
    from tvm_ext.strategies import Implementation, register
    from tvm_ext.tuning.tuner import tune
    from tvm_ext.verify.checking import check
    from tvm_ext.verify.remote import Remote, connect

# Each name is imported on first use, so that a process that only loads never gets the compiler.
_HOMES = {
    "Implementation": "strategies",
    "InferenceSession": "session.inference",
    "Model": "runtime.model",
    "Predictor": "mxnet.predictor",
    "Remote": "verify.remote",
    "SessionOptions": "session.settings",
    "State": "runtime.state",
    "Stream": "runtime.stream",
    "check": "verify.checking",
    "compile": "compiler.entry",
    "connect": "verify.remote",
    "device": "rpc.config",
    "from_mxnet": "frontend.mxnet.convert",
    "from_onnx": "frontend.onnx.entry",
    "load": "compiler.loading",
    "load_ndarray_file": "frontend.mxnet.params",
    "memory_scopes": "explain.explaining",
    "patch_onnxruntime": "session.patching",
    "pipeline": "passes.pipeline",
    "register": "strategies",
    "target": "hardware.targets",
    "tune": "tuning.tuner",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'tvm_ext' has no attribute {name!r}")
    _system.require_linux()  # not on import, which TVM and pytest do through their entry points
    _starting.import_without_torch("tvm_ffi")
    if name not in _HOMES:
        return importlib.import_module(f"tvm_ext.{name}")
    return getattr(importlib.import_module(f"tvm_ext.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
