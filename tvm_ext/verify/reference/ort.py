"""ONNX Runtime as a runner."""

from pathlib import Path

from tvm_ext.verify.reference import Runner


def onnx_runtime(model: Path | bytes, threads: int = 0) -> Runner:
    """`threads` of 0 leaves the count to ONNX Runtime."""
    import onnxruntime  # a bundle has none, and checks without it

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4  # it raises whatever it would log
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    return lambda inputs: list(session.run(None, inputs))
