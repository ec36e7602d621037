"""Relay's calls on top of tvm-ext, for scripts that were written for TVM 0.19 or earlier."""

from tvm.support import ndk, utils

from tvm_ext.relay import (
    build_module,
    frontend,
    graph_executor,
    missing,
    nn,
    op,
    rpc,
    testing,
    transform,
    tvm,
    vm,
)
from tvm_ext.relay.build_module import build, build_config, create_executor
from tvm_ext.relay.expr import Expr, Tuple, Var, const, free_vars, var
from tvm_ext.relay.function import Function
from tvm_ext.relay.op import add, einsum
from tvm_ext.relay.ty import Any, TensorType, TupleType

__all__ = [
    "Any",
    "Expr",
    "Function",
    "TensorType",
    "Tuple",
    "TupleType",
    "Var",
    "add",
    "analysis",
    "build",
    "build_config",
    "build_module",
    "const",
    "create_executor",
    "einsum",
    "frontend",
    "graph_executor",
    "graph_runtime",
    "ndk",
    "nn",
    "op",
    "rpc",
    "testing",
    "transform",
    "tvm",
    "utils",
    "var",
    "vm",
]

analysis = missing.namespace("relay.analysis", free_vars=free_vars)
graph_runtime = graph_executor

# Last, since Python also asks it for a module of this package that is yet to be imported.
__getattr__ = missing.refusing("relay", __all__)
