"""`tvm` as Relay scripts knew it. Other names are those of the real one, which is not changed."""

import importlib
from typing import Any

import tvm as _real
from tvm.support import cc, ndk, tar, utils

from tvm_ext.relay import graph_executor, missing, nd, rpc, target, vm
from tvm_ext.relay import transform as _passes
from tvm_ext.relay.function import IRModule
from tvm_ext.relay.library import load_module

__all__ = [
    "IRModule",
    "cl",
    "contrib",
    "device",
    "gpu",
    "ir",
    "nd",
    "rpc",
    "runtime",
    "target",
    "transform",
]

# The first imports this module, and the second needs pytest.
_ON_DEMAND = {"relay": "tvm_ext.relay", "testing": "tvm_ext.relay.markers"}
_inherited = missing.namespace("tvm", _real)

cl, gpu = _real.opencl, _real.cuda


def device(dev_type: Any, dev_id: int = 0) -> Any:
    """Also takes a target, or its text."""
    is_target = not isinstance(dev_type, int) and dev_type not in ("cl", "cuda", "gpu")
    if is_target:
        return _real.device_from_target(target.resolve(dev_type), dev_id)
    return _real.device({"cl": "opencl", "gpu": "cuda"}.get(dev_type, dev_type), dev_id)


transform = missing.namespace(
    "tvm.transform", _real.transform, PassContext=_passes.PassContext, Sequential=_passes.Sequential
)
ir = missing.namespace("tvm.ir", _real.ir, IRModule=IRModule, transform=transform)
te = missing.namespace("tvm.te", _real.te)
runtime = missing.namespace(
    "tvm.runtime",
    _real.runtime,
    NDArray=nd.NDArray,
    load_module=load_module,
    ndarray=nd,
    vm=vm,
)
contrib = missing.namespace(
    "tvm.contrib",
    cc=cc,
    download=importlib.import_module("tvm.contrib.download"),
    graph_executor=graph_executor,
    graph_runtime=graph_executor,
    ndk=ndk,
    tar=tar,
    utils=utils,
)


def __getattr__(name: str) -> Any:
    if name in _ON_DEMAND:
        return importlib.import_module(_ON_DEMAND[name])
    return getattr(_inherited, name) if name[0] != "_" else missing.refusing("tvm", ())(name)
