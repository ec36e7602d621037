"""`tvm.testing`, with the decorators that Relay's tests use to pick their targets."""

import importlib
import inspect
from collections.abc import Callable
from typing import Any

import pytest

from tvm_ext.errors import Error
from tvm_ext.relay import missing, tvm
from tvm_ext.runtime import gpus

__all__ = ["parametrize_targets", "requires_cuda", "requires_llvm", "requires_opencl"]
__getattr__ = missing.namespace("tvm.testing", importlib.import_module("tvm.testing")).__getattr__

Test = Callable[..., Any]


def _needing(target: Any) -> pytest.MarkDecorator:
    kind = tvm.target.Target(target).kind.name
    try:
        if kind in gpus.KINDS:
            gpus.require(kind)
    except Error as error:
        return pytest.mark.skip(str(error))
    return pytest.mark.skipif(False, reason="")


def requires_cuda(test: Test) -> Test:
    return _needing("cuda")(test)


def requires_llvm(test: Test) -> Test:
    return _needing("llvm")(test)


def requires_opencl(test: Test) -> Test:
    return _needing("opencl")(test)


def parametrize_targets(*targets: Any) -> Any:
    """Gives a test each `target` in turn, and its `dev` if it takes one. The default is "llvm"."""
    if len(targets) == 1 and inspect.isfunction(targets[0]):
        return parametrize_targets("llvm")(targets[0])

    def decorate(test: Test) -> Test:
        names = ["target", "dev"][: 1 + ("dev" in inspect.signature(test).parameters)]
        cases = [
            pytest.param(*(x, tvm.device(x))[: len(names)], marks=_needing(x), id=str(x))
            for x in targets
        ]
        return pytest.mark.parametrize(names, cases)(test)

    return decorate
