"""Runs a model and compares its outputs with a reference."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tvm_ext.compiler.entry import compile as compile_model
from tvm_ext.compiler.protos import source_of
from tvm_ext.errors import Error, choices
from tvm_ext.frontend.onnx import onnx_file
from tvm_ext.ir.signature import Port, Shapes, Signature
from tvm_ext.options.records import Sources
from tvm_ext.rpc.config import Device, DeviceLike
from tvm_ext.runtime.failures import InputsRefused
from tvm_ext.runtime.model import Model, contents_of, target_of
from tvm_ext.support import files, tensor_files
from tvm_ext.verify import noise
from tvm_ext.verify.judge import REFERENCES, Judge
from tvm_ext.verify.reference import Inputs, Runner
from tvm_ext.verify.reference import inputs as generated
from tvm_ext.verify.reference.compare import default_rtol, is_float
from tvm_ext.verify.reference.tolerance import Tolerance, model_rtol
from tvm_ext.verify.report import Report

if TYPE_CHECKING:
    from tvm_ext.hardware.targets import TargetLike
    from tvm_ext.rpc.remote import RemoteDevice

Arrays = Mapping[str, np.ndarray] | Sequence[np.ndarray] | files.PathLike
ROUGH_PRECISIONS = ("split-bf16", "tf32", "int16")


def check(
    model: onnx_file.Source | Model,
    target: "TargetLike | None" = None,
    *,
    device: "DeviceLike | RemoteDevice | None" = None,
    inputs: Arrays | None = None,
    expected: Arrays | None = None,
    shapes: Shapes | None = None,
    force: Mapping[str, str] | None = None,
    records: Sources | None = None,
    winograd: bool = True,
    precision: str = "split",
    threads: int | None = None,
    reference: str | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    seed: int = 0,
    locate: bool = True,
    failure_folder: files.PathLike | None = None,
) -> Report:
    """Compiles and runs a model, and compares. Raises `Error` if no reference can run it.

    Args:
        model: A path to an ONNX file, an `onnx.ModelProto`, or a `Model`.
        target, force, records, winograd, threads: As for `compile`; unused for a `Model`.
        precision: As for `compile`. The three rougher ones get at least float16's tolerance.
        device: A device file's name or path, or a `Remote`, to compile for and run on.
        inputs: Arrays by name or in order, a `.npz` file or an ONNX `test_data_set` folder.
            Those left out are generated from `seed`, which random nodes draw from too.
        expected: Outputs to compare with in place of a reference, in the same forms.
        shapes: The shapes of generated inputs. The compiled model's sizes stay symbolic.
        reference: "onnxruntime" or "float64". By default ONNX Runtime is asked first, and the
            float64 reference decides if it refuses the model or disagrees.
        rtol, atol: An element may be off by `rtol * |expected| + atol`. See docs/checking.md.
        locate: Whether to look for the first wrong node after a mismatch.
        failure_folder: Where that node is saved, in a new folder. By default a temporary one.
    """
    if reference is not None and reference not in REFERENCES:
        raise Error(f"no reference is called {reference!r}: {choices(reference, REFERENCES)}")
    if not all(bound is None or 0 <= bound < np.inf for bound in (rtol, atol)):
        raise Error("rtol and atol must be finite and not negative")
    if device is not None and target is not None:
        raise Error("a device has its own target: give one or the other")
    case = _case(model, inputs, expected, shapes, seed)
    if isinstance(model, Model):
        precision = contents_of(model).options.get("precision", precision)
    options: dict[str, Any] = {
        "force": force,
        "records": records,
        "winograd": winograd,
        "precision": precision,
    }
    with _opened(device) as remote:
        usual = target_of(model) if isinstance(model, Model) else "cpu"
        compiler: Any = (
            remote.compile if remote else functools.partial(compile_model, target=target or usual)
        )

        def build(source: Any) -> Model:
            return compiler(source, threads=threads, **options)

        stated = remote.device.tolerances if remote else {}
        tolerance = Tolerance(
            _usual_rtol(case, stated, precision) if rtol is None else rtol,
            stated.get("absolute") if atol is None else atol,
        )
        compiled = model if isinstance(model, Model) else build(case.proto)
        if not remote and compiled is not model:
            contents_of(compiled).platform.check()  # or its error would get a hint about inputs
        actual = _run(functools.partial(compiled.run, seed=seed), case.feeds, case.made_up, shapes)
        del compiled
        if remote:
            remote.release()
        judge = Judge(tolerance, reference, lambda x: functools.partial(build(x).run, seed=seed))
        return _judged(judge, case, actual, locate, failure_folder)


class _Case(NamedTuple):
    """`made_up` are the inputs that were generated, and `wanted` any saved outputs."""

    proto: Any
    signature: Signature
    feeds: Inputs
    made_up: list[Port]
    wanted: list[np.ndarray] | None


def _case(
    model: onnx_file.Source | Model,
    inputs: Arrays | None,
    expected: Arrays | None,
    shapes: Shapes | None,
    seed: int,
) -> _Case:
    if isinstance(model, Model):
        proto, signature = source_of(model), Signature(model.inputs, model.outputs)
        if proto is None and expected is None:
            raise Error("nothing was checked: the compiled model does not hold its ONNX source")
    else:
        proto = onnx_file.read(model, shapes)
        signature = onnx_file.signature(proto)
    if inputs is None and isinstance(expected, str | os.PathLike) and os.path.isdir(expected):
        inputs = expected
    names = [port.name for port in signature.inputs]
    given = _named({} if inputs is None else inputs, names, "input")
    arrays = signature.arrays(generated.generate(signature, proto, shapes or {}, given, seed))
    made_up = [port for port in signature.inputs if port.name not in given]
    wanted = None if expected is None else _outputs(expected, signature.outputs)
    return _Case(proto, signature, dict(zip(names, arrays)), made_up, wanted)


def _opened(device: Any) -> contextlib.AbstractContextManager[Any]:
    if not isinstance(device, str | os.PathLike | Device):
        return contextlib.nullcontext(device)
    from tvm_ext.rpc.remote import RemoteDevice  # it loads the compiler

    return RemoteDevice(device)


def _usual_rtol(case: _Case, stated: Mapping[str, float], precision: str) -> float:
    dtypes = (array.dtype.name for array in [*case.feeds.values(), *(case.wanted or [])])
    rtol = (
        model_rtol(case.proto, case.feeds, stated) if case.proto else default_rtol(dtypes, stated)
    )
    return max(rtol, default_rtol(["float16"], stated)) if precision in ROUGH_PRECISIONS else rtol


def _judged(
    judge: Judge, case: _Case, actual: list[np.ndarray], locate: bool, folder: files.PathLike | None
) -> Report:
    proto, signature, feeds, _, wanted = case
    if proto is not None and noise.is_random(proto):
        judge = judge.with_noise(proto, feeds)
    if wanted is None:
        verdict = judge.against_references(proto, feeds, actual)
    else:
        verdict = judge.against_saved(proto, feeds, signature.outputs, actual, wanted)
    report, names = verdict.report, [port.name for port in case.made_up]
    if report and names and all(map(_is_all_nan, actual)):
        raise Error(f"nothing was checked: every output is NaN; give {names} with -i")
    if not report and wanted is not None and names:
        note = f"the inputs {names} were generated: give those that the saved outputs came from"
        return dataclasses.replace(report, notes=(note,))
    if not report and locate and proto is not None:
        report = judge.with_culprit(verdict, folder)
    if judge.drawn and wanted is None:
        note = f"the reference was given our random numbers for {list(judge.drawn)}"
        report = dataclasses.replace(report, notes=(*report.notes, note))
    return report


def _run(
    run: Runner, feeds: Inputs, made_up: Sequence[Port], shapes: Shapes | None
) -> list[np.ndarray]:
    try:
        return run(feeds)
    except Error as error:
        is_guess = any(
            port.name not in (shapes or {}) and port.shape != feeds[port.name].shape
            for port in made_up
        )
        if is_guess and isinstance(error, InputsRefused):
            raise Error(f"{error}; those sizes were a guess: give others with --shape") from None
        if made_up:
            names = [port.name for port in made_up]
            hint = f"the values of {names} were generated: give real ones with -i"
            raise type(error)(f"{error}; {hint}") from None
        raise


def _is_all_nan(array: np.ndarray) -> bool:
    return is_float(array.dtype) and array.size > 0 and bool(np.isnan(array).all())


def _named(arrays: Arrays, names: Sequence[str], role: str) -> dict[str, np.ndarray]:
    found: Any = arrays
    if isinstance(arrays, str | os.PathLike):
        found = tensor_files.read_any(arrays, names, role)
    if isinstance(found, Mapping):
        return dict(found)
    listed = [found] if isinstance(found, np.ndarray) else list(found)
    if len(listed) != len(names):
        raise Error(f"{len(listed)} arrays were given for the {role}s {list(names)}")
    return dict(zip(names, listed))


def _outputs(expected: Arrays, names: Sequence[str]) -> list[np.ndarray]:
    arrays = _named(expected, names, "output")
    for name in names:
        if name not in arrays:
            raise Error(f"the expected outputs lack {name!r}: they hold {list(arrays)}")
    return [np.asarray(arrays[name]) for name in names]
