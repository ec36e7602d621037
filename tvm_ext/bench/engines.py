"""How each engine opens a model. An engine is imported only in the process that times it."""

import os
import sys
import tempfile
import threading
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import tvm_ext
from tvm_ext.verify.reference import Inputs, Runner

OURS, KEPT = "tvm-ext", "state kept"


def _ours(path: Path, inputs: Inputs, threads: int, target: str) -> Runner:
    if path.suffix == ".tvmx":
        return tvm_ext.load(path, threads=threads).run
    session = tvm_ext.InferenceSession(path, tvm_ext.SessionOptions(threads))
    return lambda inputs: list(session.run(None, inputs))  # as ONNX Runtime's is called


def _with_state(path: Path, inputs: Inputs, threads: int, target: str) -> Runner:
    """Each run takes the step back. Only the first fills the state."""
    model = tvm_ext.load(path, threads=threads)
    state, given = model.state(), dict(inputs)
    step = {name: x for name, x in inputs.items() if name not in state.ties.values()}

    def run(feeds: Inputs) -> list[np.ndarray]:
        if given:
            outputs = state.run(given)
            given.clear()
            return outputs
        state.truncate(state.length - 1)
        return state.run(step)

    return run


def _onnx_runtime(path: Path, inputs: Inputs, threads: int, target: str) -> Runner:
    from tvm_ext.verify.reference.ort import onnx_runtime

    return onnx_runtime(path, threads)


def _openvino(path: Path, inputs: Inputs, threads: int, target: str) -> Runner:
    import openvino

    settings = {
        "INFERENCE_NUM_THREADS": threads,
        "PERFORMANCE_HINT": "LATENCY",
        "EXECUTION_MODE_HINT": "ACCURACY",  # or it computes in bfloat16 where it can
    }
    compiled, own = openvino.Core().compile_model(path, "CPU", settings), threading.local()

    def run(feeds: Inputs) -> list[np.ndarray]:
        if not hasattr(own, "request"):
            own.request = compiled.create_infer_request()
        # Shared buffers are its quickest way, though the next run overwrites the outputs.
        return list(own.request.infer(feeds, share_inputs=True, share_outputs=True).values())

    return run


def _pytorch(path: Path, inputs: Inputs, threads: int, target: str) -> Runner:
    from tvm_ext.bench import pytorch

    return pytorch.runner(path, threads)


def _stock_tvm(path: Path, inputs: Inputs, threads: int, target: str) -> Runner:
    os.environ.update(TVM_NUM_THREADS=str(threads), TVM_BIND_THREADS="1")
    import onnx
    import tvm
    from tvm.relax.frontend.onnx import from_onnx

    shapes = {name: list(array.shape) for name, array in inputs.items()}
    model = onnx.load(path)
    names = [info.name for info in model.graph.input if info.name in inputs]
    # On a GPU the schedules are compared, so the losses, which TVM cannot import, are let in.
    mod = from_onnx(model, shapes) if target == "cpu" else tvm_ext.from_onnx(model, shapes=shapes)
    mod = tvm.relax.transform.DecomposeOpsForInference()(mod)
    if target == "cpu":
        built_for = tvm.target.Target(
            {"kind": "llvm", "mcpu": tvm.target.codegen.llvm_get_system_cpu()}
        )
    else:
        built_for = tvm_ext.target(target)  # on a GPU, its pipeline schedules with dlight
    device = tvm.device(built_for.kind.name.replace("llvm", "cpu"))
    main = tvm.relax.VirtualMachine(tvm.compile(mod, built_for), device)["main"]

    def run(feeds: Inputs) -> list[np.ndarray]:
        result: Any = main(*(tvm.runtime.tensor(feeds[name], device) for name in names))
        return [x.numpy() for x in ([result] if hasattr(result, "numpy") else result)]

    return run


class Engine(NamedTuple):
    module: str
    open: Callable[[Path, Inputs, int, str], Runner]


ENGINES = {
    OURS: Engine("tvm_ffi", _ours),
    KEPT: Engine("tvm_ffi", _with_state),
    "onnxruntime": Engine("onnxruntime", _onnx_runtime),
    "openvino": Engine("openvino", _openvino),
    "pytorch": Engine("torch", _pytorch),
    "tvm": Engine("tvm", _stock_tvm),
}
DEFAULT_PEERS = ("onnxruntime", "openvino", "pytorch")


def _module(backend: str | None, freezes: bool = False) -> Engine:
    """Its model is the name of a PyTorch module."""

    def opened(path: Path, inputs: Inputs, threads: int, target: str) -> Runner:
        from tvm_ext.bench import torch_models

        with tempfile.TemporaryDirectory() as empty, warnings.catch_warnings():
            os.environ.update(TORCHINDUCTOR_CACHE_DIR=empty, TVM_EXT_CACHE_BYTES="0")
            # Inductor reads this one on import, and not from a call's options.
            os.environ["TORCHINDUCTOR_FREEZING"] = str(int(freezes))
            warnings.filterwarnings("error", "tvm-ext leaves")
            run = torch_models.runner(path.name, threads, backend)
            run(inputs)
        return run

    return Engine("torch", opened)


BACKEND, EAGER = "backend", "eager"
TORCH_PEERS = ("inductor", EAGER)
# A frozen graph takes its weights as constants, and misses later changes to them.
TORCH_ENGINES = {
    BACKEND: _module("tvm_ext"),
    "inductor": _module("inductor"),
    "inductor-frozen": _module("inductor", freezes=True),
    EAGER: _module(None),
}
EVERY_ENGINE = ENGINES | TORCH_ENGINES


def hide_other_packages(name: str) -> None:
    """tvm_ffi would import PyTorch, and OpenVINO would report its use over the network."""
    for module in {"torch", "openvino_telemetry"} - {EVERY_ENGINE[name].module}:
        sys.modules[module] = None  # type: ignore[assignment]
