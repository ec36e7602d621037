"""Compiles the cases, and packs them with TVM's runtime and our own."""

import importlib.metadata
import json
import logging
import shutil
import subprocess
import sys
import tempfile
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx

import tvm_ext
from tvm_ext.bench import workloads
from tvm_ext.bundle import variants
from tvm_ext.errors import Error, cause
from tvm_ext.frontend.onnx import onnx_file
from tvm_ext.hardware import nvcc
from tvm_ext.runtime import library, plugin
from tvm_ext.support import files, tensor_files
from tvm_ext.verify.reference.ort import onnx_runtime

_log = logging.getLogger(__name__)

VERSION = 2  # a bundle holds the code that runs it, so an older one needs nothing of ours
_VOICE, _DECODER = "piper", "piper-decoder"
_TILES = 4  # in a workload's sweep
_NODE_TESTS = ("test_convtranspose", "test_nllloss", "test_sce", "test_einsum")
_WHEELS = ("apache-tvm-ffi", "ml_dtypes", "onnx", "protobuf", "typing_extensions")


def build(path: Path, target: str, python: str, only: Sequence[str]) -> dict[str, Any]:
    """`only` has workloads, families, "piper", or the starts of the names of ONNX's node tests."""
    tests = tuple(name for name in only if name.startswith("test_"))
    timed = [name for name in only if name not in (*tests, _VOICE)]
    selected = workloads.select("standard", timed) if timed or not only else []
    selected += [] if only else workloads.select("models", [_DECODER])
    kind = tvm_ext.target(target).kind.name
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        _install_runtime(folder, kind, python)
        cases = list(_node_tests(folder, target, tests if only else _NODE_TESTS))
        forms, sweeps = variants.FORMS if kind == "cuda" else variants.FORMS[:1], {}
        for workload in selected:
            _log.info("compiling %s", workload.name)
            model = workload.model()
            for form in forms:
                precision = "tf32" if form == "tf32" else "split"
                compiled = tvm_ext.compile(
                    variants.in_form(model, form), target, precision=precision
                )
                compiled.save(folder / f"{workload.name}.{form}.tvmx", source=False)
            if kind == "cuda" and workload.family != "model":
                plain = variants.with_plain_weights(model)
                sweeps[workload.name] = list(
                    variants.swept(plain, target, _TILES, folder, workload.name)
                )
        voices = [_voice(folder, target)] if _VOICE in only or not only else []
        listing = {"version": VERSION, "python": python, "device": kind.replace("llvm", "cpu")}
        listing |= {"cases": cases, "workloads": [workload.name for workload in selected]}
        listing |= {"forms": forms, "sweeps": sweeps, "voices": voices}
        (folder / "bundle.json").write_text(json.dumps(listing))
        shutil.copy(Path(__file__).with_name("start.py"), folder / "__main__.py")
        with (
            files.atomic(path) as partial,
            zipfile.ZipFile(partial, "w", zipfile.ZIP_DEFLATED) as out,
        ):
            for member in sorted(folder.rglob("*")):
                out.write(member, member.relative_to(folder))
    return listing


def _voice(folder: Path, target: str) -> str:
    """The whole published voice, with what ONNX Runtime makes of a sentence."""
    _log.info("compiling %s", _VOICE)
    (workload,) = workloads.select("published", [_VOICE])
    model, inputs = workload.model(), workload.inputs()
    compiled = tvm_ext.compile(model, target)
    compiled.save(folder / f"{_VOICE}.tvmx", source=False)
    outputs = onnx_runtime(model.SerializeToString(), 0)(inputs)
    tensor_files.write_data_set(folder / _VOICE, inputs, dict(zip(compiled.outputs, outputs)))
    return _VOICE


def _node_tests(folder: Path, target: str, starts: tuple[str, ...]) -> Iterator[dict[str, Any]]:
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for case in collect_testcases(None) if starts else []:
            model: Any = case.model
            if not case.name.startswith(starts) or not case.data_sets:
                continue
            _log.info("compiling %s", case.name)
            tvm_ext.compile(model, target).save(folder / f"{case.name}.tvmx")
            inputs, outputs = (
                {info.name: _array(value) for info, value in zip(infos, values)}
                for infos, values in zip((model.graph.input, model.graph.output), case.data_sets[0])
            )
            tensor_files.write_data_set(folder / case.name, inputs, outputs)
            yield {"name": case.name, "dtypes": sorted(onnx_file.element_types(model))}


def _array(value: Any) -> np.ndarray:
    is_proto = isinstance(value, onnx.TensorProto)
    return onnx.numpy_helper.to_array(value) if is_proto else np.asarray(value)


def _install_runtime(folder: Path, kind: str, python: str) -> None:
    """Everything but NumPy and PyTorch, which are too large and must be the machine's own."""
    _log.info("fetching wheels for Python %s", python)
    site, version = folder / "site", importlib.metadata.version
    command = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"]
    command += ["--only-binary=:all:", f"--python-version={python}", f"--target={site}"]
    pins = [f"{name}=={version(name)}" for name in _WHEELS]
    done = subprocess.run([*command, *pins], capture_output=True, text=True)
    if done.returncode:
        raise Error(
            f"pip cannot fetch wheels for Python {python}: {cause(Exception(done.stderr[-400:]))}"
        )
    shutil.rmtree(site / "onnx/backend/test", ignore_errors=True)
    caches = shutil.ignore_patterns("__pycache__")
    shutil.copytree(Path(tvm_ext.__file__).parent, site / "tvm_ext", ignore=caches)
    (site / "tvm/lib").mkdir(parents=True)
    (site / "tvm/__init__.py").write_text('raise ImportError("a bundle has no compiler")\n')
    libraries = list(library.package_folder().glob("lib/*runtime*"))
    if kind == "cuda":
        libraries.append(nvcc.runtime_library())
    for source in libraries:
        shutil.copy(source, site / "tvm/lib")
    metadata = site / f"apache_tvm-{version('apache-tvm')}.dist-info/METADATA"
    metadata.parent.mkdir()
    metadata.write_text(f"Name: apache-tvm\nVersion: {version('apache-tvm')}\n")
    if kind == "opencl":
        plugin.native()
        (folder / "cache").mkdir()
        shutil.copy(plugin.library_path(), folder / "cache")
