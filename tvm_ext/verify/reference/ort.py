"""ONNX Runtime as a runner."""

from pathlib import Path

from tvm_ext.support import real_onnxruntime
from tvm_ext.verify.reference import Runner

# By default it quantises more than the file says, and lets sums of bytes saturate on AVX2.
_AS_WRITTEN, _NO_SATURATION = "session.disable_quant_qdq", "session.x64quantprecision"


def onnx_runtime(model: Path | bytes, threads: int = 0, exact: bool = False) -> Runner:
    """`threads` of 0 leaves the count to ONNX Runtime. `exact` is slower on quantised models."""
    if not exact:
        return _session(model, threads)
    try:
        return _session(model, threads, _AS_WRITTEN, _NO_SATURATION)
    except Exception:
        # The second setting makes weights unsigned, and no kernel takes those with signed data.
        return _session(model, threads, _AS_WRITTEN)


def _session(model: Path | bytes, threads: int, *settings: str) -> Runner:
    import onnxruntime  # a bundle has none, and checks without it

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4  # it raises whatever it would log
    for setting in settings:
        options.add_session_config_entry(setting, "1")
    session = real_onnxruntime.session(model, options, providers=["CPUExecutionProvider"])
    return lambda inputs: list(session.run(None, inputs))
