"""Compiles the cases, and packs them with TVM's runtime and our own."""

import importlib.metadata
import json
import logging
import multiprocessing
import shutil
import subprocess
import sys
import tempfile
import warnings
import zipfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx

import tvm_ext
from tvm_ext.bench import workloads
from tvm_ext.bundle import variants
from tvm_ext.errors import Error, cause
from tvm_ext.frontend.onnx import onnx_file
from tvm_ext.hardware import host, nvcc
from tvm_ext.runtime import library, plugin
from tvm_ext.support import files, tensor_files
from tvm_ext.verify.reference.ort import onnx_runtime

_log = logging.getLogger(__name__)

VERSION = 2  # a bundle holds the code that runs it, so an older one needs nothing of ours
_VOICE, _DECODER = "piper", "piper-decoder"
_TILES = 4  # in a workload's sweep
_NODE_TESTS = ("test_convtranspose", "test_nllloss", "test_sce", "test_einsum")
_WHEELS = ("apache-tvm-ffi", "ml_dtypes", "onnx", "protobuf", "typing_extensions")

Job = Callable[[], Any]


def build(path: Path, target: str, python: str, only: Sequence[str]) -> dict[str, Any]:
    """`only` has workloads, families, "piper", or the starts of the names of ONNX's node tests."""
    tests = tuple(name for name in only if name.startswith("test_"))
    timed = [name for name in only if name not in (*tests, _VOICE)]
    selected = workloads.select("standard", timed) if timed or not only else []
    selected += [] if only else workloads.select("models", [_DECODER])
    kind = tvm_ext.target(target).kind.name
    if kind == "opencl":
        target = str(tvm_ext.target(target))  # the name would stand for this machine's device
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        _install_runtime(folder, kind, python)
        forms = variants.FORMS if kind == "cuda" else variants.FORMS[:1]
        swept = [x for x in selected if kind == "cuda" and x.family != "model"]
        voices = [_VOICE] if _VOICE in only or not only else []
        found = list(_node_tests(folder, tests if only else _NODE_TESTS))
        # The longest come first. TVM's passes hold Python's lock, so each core gets a process.
        jobs: list[tuple[str, Job]] = [(x, partial(_voice, folder, target)) for x in voices]
        jobs += [
            (f"{x.name}.{form}", partial(_workload, folder, target, x, form))
            for x in reversed(selected)
            for form in forms
        ]
        jobs += [
            (x["name"], partial(_save, model, target, folder / x["name"])) for x, model in found
        ]
        jobs += [(f"{x.name}.tiles", partial(_sweep, folder, target, x)) for x in swept]
        results = _on_all_cores(jobs)
        cases, sweeps = [x for x, _ in found], {x.name: results[f"{x.name}.tiles"] for x in swept}
        listing = {"version": VERSION, "python": python, "device": kind.replace("llvm", "cpu")}
        listing |= {"cases": cases, "workloads": [workload.name for workload in selected]}
        listing |= {"forms": forms, "sweeps": sweeps, "voices": voices}
        (folder / "bundle.json").write_text(json.dumps(listing))
        shutil.copy(Path(__file__).with_name("start.py"), folder / "__main__.py")
        with (
            files.atomic(path) as unfinished,
            zipfile.ZipFile(unfinished, "w", zipfile.ZIP_DEFLATED) as out,
        ):
            for member in sorted(folder.rglob("*")):
                out.write(member, member.relative_to(folder))
    return listing


def _on_all_cores(jobs: Sequence[tuple[str, Job]]) -> dict[str, Any]:
    pool = ProcessPoolExecutor(len(host.cpus()), multiprocessing.get_context("spawn"))
    try:
        started, results = [(name, pool.submit(job)) for name, job in jobs], {}
        for name, future in started:
            _log.info("compiling %s", name)
            results[name] = future.result()
        return results
    finally:
        pool.shutdown(cancel_futures=True)


def _save(model: onnx.ModelProto, target: str, stem: Path) -> None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        tvm_ext.compile(model, target).save(f"{stem}.tvmx")


def _workload(folder: Path, target: str, workload: workloads.Workload, form: str) -> None:
    model, precision = (
        variants.in_form(workload.model(), form),
        "tf32" if form == "tf32" else "split",
    )
    compiled = tvm_ext.compile(model, target, precision=precision)
    compiled.save(folder / f"{workload.name}.{form}.tvmx", source=False)


def _sweep(folder: Path, target: str, workload: workloads.Workload) -> list[dict[str, Any]]:
    plain = variants.with_plain_weights(workload.model())
    return list(variants.swept(plain, target, _TILES, folder, workload.name))


def _voice(folder: Path, target: str) -> None:
    """The whole published voice, with what ONNX Runtime makes of a sentence."""
    (workload,) = workloads.select("published", [_VOICE])
    model, inputs = workload.model(), workload.inputs()
    compiled = tvm_ext.compile(model, target)
    compiled.save(folder / f"{_VOICE}.tvmx", source=False)
    outputs = onnx_runtime(model.SerializeToString(), 0)(inputs)
    tensor_files.write_data_set(folder / _VOICE, inputs, dict(zip(compiled.outputs, outputs)))


def _node_tests(folder: Path, starts: tuple[str, ...]) -> Iterator[tuple[dict[str, Any], Any]]:
    """Writes the data of each, and gives its entry and its model."""
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for case in collect_testcases(None) if starts else []:
            model: Any = case.model
            if not case.name.startswith(starts) or not case.data_sets:
                continue
            inputs, outputs = (
                {info.name: _array(value) for info, value in zip(infos, values)}
                for infos, values in zip((model.graph.input, model.graph.output), case.data_sets[0])
            )
            tensor_files.write_data_set(folder / case.name, inputs, outputs)
            yield {"name": case.name, "dtypes": sorted(onnx_file.element_types(model))}, model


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
