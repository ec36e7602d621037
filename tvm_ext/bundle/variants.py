"""The forms in which a bundle holds each workload: its precisions, and other tiles to sweep."""

import copy
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

FORMS = ("float32", "tf32", "float16")
_PATTERN = 251  # weights of a sweep repeat after so many, so that its many copies compress


def in_form(model: onnx.ModelProto, form: str) -> onnx.ModelProto:
    """For "float16" every float32 tensor is narrowed."""
    if form != "float16":
        return model
    model = copy.deepcopy(model)
    for tensor in (x for x in model.graph.initializer if x.data_type == TensorProto.FLOAT):
        narrow = numpy_helper.to_array(tensor).astype(np.float16)
        tensor.CopyFrom(numpy_helper.from_array(narrow, tensor.name))
    for info in (*model.graph.input, *model.graph.output):
        if info.type.tensor_type.elem_type == TensorProto.FLOAT:
            info.type.tensor_type.elem_type = TensorProto.FLOAT16
    return model


def with_plain_weights(model: onnx.ModelProto) -> onnx.ModelProto:
    model, pattern = copy.deepcopy(model), np.random.default_rng(0).integers(-1, 2, _PATTERN) / 16
    for tensor in (x for x in model.graph.initializer if x.data_type == TensorProto.FLOAT):
        values = np.resize(pattern.astype(np.float32), tuple(tensor.dims))
        tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
    return model


def swept(
    model: onnx.ModelProto, target: str, count: int, folder: Path, stem: str
) -> Iterator[dict[str, Any]]:
    """Compiles a model of one layer with each of its best `count` tiles, the default first."""
    import tvm_ext
    from tvm_ext.compiler.driver import Job
    from tvm_ext.options.records import Record, problem_key
    from tvm_ext.passes.fuse.choosing import Chooser, target_key
    from tvm_ext.tuning import layers

    job = Job(model, target)
    shapes = {port.name: [*map(int, port.shape or ())] for port in job.signature.inputs}
    found = layers.of(job, shapes, True)
    if len(found) != 1:
        return
    problem, entry = found[0].problem, found[0].implementations[0]
    keys = {"problem": problem_key(problem), "target": target_key(job.target)}
    choices = entry.choices(problem, Chooser(job.target, job.options).machine)[:count]
    for n, choice in enumerate(choices if len(choices) > 1 else ()):
        trial = {**keys, "implementation": entry.name, "choice": dict(choice)}
        path, name = folder / f"{stem}.jsonl", f"{stem}.tile{n}.tvmx"
        path.write_text(Record(**trial, status="confirmed", ms=1, baseline_ms=2).line())  # type: ignore[arg-type]
        tvm_ext.compile(model, target, records=path).save(folder / name, source=False)
        path.unlink()
        yield {"file": name, "trial": trial}
