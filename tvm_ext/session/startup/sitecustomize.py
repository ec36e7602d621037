"""Patches ONNX Runtime as it is imported, in a program and in each Python that it starts."""

import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any


class _Patching:
    def find_spec(self, name: str, *where: Any) -> ModuleSpec | None:
        # Another environment's Python may lack the package.
        if name != "onnxruntime" or importlib.util.find_spec("tvm_ext") is None:
            return None
        finders = (x for x in sys.meta_path if x is not self and hasattr(x, "find_spec"))
        spec = next(filter(None, (x.find_spec(name, *where) for x in finders)), None)
        loader: Any = spec and spec.loader
        if loader:
            execute = loader.exec_module

            def execute_and_patch(module: Any) -> None:
                import tvm_ext

                execute(module)
                tvm_ext.patch_onnxruntime(strict=os.environ.get("TVM_EXT_STRICT") == "1")

            loader.exec_module = execute_and_patch
        return spec


def _run_the_hidden_one() -> None:
    """Python runs only the first module of this name."""
    here = os.path.dirname(__file__)
    spec = PathFinder.find_spec("sitecustomize", [x for x in sys.path if x != here])
    if spec and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _Patching())
    _run_the_hidden_one()
