"""Runs a model and compares its outputs with a reference."""

import contextlib
import dataclasses
import logging
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx

from tvm_ext.compiler.entry import compile as compile_model
from tvm_ext.errors import Error, cause, choices
from tvm_ext.frontend.onnx import onnx_file
from tvm_ext.ir.signature import Port, Shapes, Signature
from tvm_ext.options.records import Sources
from tvm_ext.rpc.config import Device, DeviceLike
from tvm_ext.runtime.failures import InputsRefused
from tvm_ext.runtime.model import Model, source_of, target_of
from tvm_ext.support import files, tensor_files
from tvm_ext.verify import locating
from tvm_ext.verify.reference import Inputs, Runner
from tvm_ext.verify.reference import inputs as generated
from tvm_ext.verify.reference.compare import Comparison, default_rtol
from tvm_ext.verify.reference.evaluator import evaluator
from tvm_ext.verify.reference.judging import Tolerance, model_rtol
from tvm_ext.verify.reference.ort import onnx_runtime

if TYPE_CHECKING:
    from tvm_ext.hardware.targets import TargetLike
    from tvm_ext.rpc.remote import RemoteDevice

_log = logging.getLogger(__name__)

# In the order in which they are asked.
REFERENCES: dict[str, Callable[[onnx.ModelProto], Runner]] = {
    "onnxruntime": lambda model: onnx_runtime(model.SerializeToString()),
    "float64": evaluator,
}
_SAVED = "saved"

Arrays = Mapping[str, np.ndarray] | Sequence[np.ndarray] | files.PathLike


@dataclass(frozen=True)
class Report:
    """The result of `check`. It is true if every output agrees with `reference`."""

    reference: str
    outputs: tuple[Comparison, ...]
    notes: tuple[str, ...] = ()
    culprit: locating.Culprit | None = None

    @property
    def passed(self) -> bool:
        return not any(output.fault for output in self.outputs)

    def __bool__(self) -> bool:
        return self.passed

    def __str__(self) -> str:
        verdict = f"{'PASSED' if self.passed else 'FAILED'} against the {self.reference} reference"
        culprit = [str(self.culprit)] if self.culprit else []
        return "\n".join([*map(str, self.outputs), *self.notes, *culprit, verdict])

    __repr__ = __str__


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
        device: A device file's name or path, or a `Remote`, to compile for and run on.
        inputs: Arrays by name or in order, a `.npz` file or an ONNX `test_data_set` folder.
            Those left out are generated from `seed`.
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
    if isinstance(model, Model):
        source, signature = source_of(model), Signature(model.inputs, model.outputs)
        proto = None if source is None else onnx.load_from_string(source)
        if proto is None and expected is None:
            raise Error("nothing was checked: the compiled model does not hold its ONNX source")
    else:
        proto = onnx_file.read(model, shapes)
        signature = onnx_file.signature(proto)
    if inputs is None and isinstance(expected, str | os.PathLike) and os.path.isdir(expected):
        inputs = expected
    given = _named(
        {} if inputs is None else inputs, [port.name for port in signature.inputs], "input"
    )
    feeds = generated.generate(signature, proto, shapes or {}, given, seed)
    feeds = dict(zip((port.name for port in signature.inputs), signature.arrays(feeds)))
    wanted = None if expected is None else _outputs(expected, signature.outputs)
    with contextlib.ExitStack() as stack:
        remote: Any = device
        if isinstance(device, str | os.PathLike | Device):
            from tvm_ext.rpc.remote import RemoteDevice  # it loads the compiler

            remote = stack.enter_context(RemoteDevice(device))
        usual = target_of(model) if isinstance(model, Model) else "cpu"

        def build(source: Any) -> Model:
            options: dict[str, Any] = {"force": force, "records": records, "winograd": winograd}
            if remote:
                return remote.compile(source, threads=threads, **options)
            return compile_model(source, target or usual, threads=threads, **options)

        tolerances = remote.device.tolerances if remote else {}
        if rtol is None:
            dtypes = (array.dtype.name for array in [*feeds.values(), *(wanted or [])])
            rtol = (
                model_rtol(proto, feeds, tolerances) if proto else default_rtol(dtypes, tolerances)
            )
        judge = _Judge(
            Tolerance(rtol, tolerances.get("absolute") if atol is None else atol), reference
        )
        made_up = [port for port in signature.inputs if port.name not in given]
        actual = _run(model if isinstance(model, Model) else build(proto), feeds, made_up, shapes)
        if remote:
            remote.release()
        report = judge.report(proto, signature.outputs, feeds, actual, wanted)
        if not report and wanted is not None and made_up:
            names = [port.name for port in made_up]
            note = f"the inputs {names} were generated: give those that the saved outputs came from"
            return dataclasses.replace(report, notes=(note,))
        if report or not locate or proto is None:
            return report
        return judge.with_culprit(report, proto, feeds, build, failure_folder)


def _run(
    model: Model, feeds: Inputs, made_up: Sequence[Port], shapes: Shapes | None
) -> list[np.ndarray]:
    try:
        return model.run(feeds)
    except Error as error:
        is_guess = any(
            port.name not in (shapes or {}) and port.shape != feeds[port.name].shape
            for port in made_up
        )
        if is_guess and isinstance(error, InputsRefused):
            raise Error(f"{error}; those sizes were a guess: give others with --shape") from None
        raise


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


@dataclass(frozen=True)
class _Judge:
    tolerance: Tolerance
    only: str | None

    def report(
        self,
        model: onnx.ModelProto | None,
        names: Sequence[str],
        feeds: Inputs,
        actual: Sequence[np.ndarray],
        expected: Sequence[np.ndarray] | None = None,
    ) -> Report:
        if expected is not None:

            def run(inputs: Inputs) -> list[np.ndarray]:
                assert model, "without the source there is no noise to measure"
                return self._runner(model)(inputs)

            outputs = self.tolerance.judge(names, actual, expected, run, feeds)
            return Report(_SAVED, outputs)
        assert model
        decided: Report | None = None
        notes: list[str] = []
        for name in [self.only] if self.only else REFERENCES:
            _log.info("running the %s reference", name)
            try:
                runner = REFERENCES[name](model)
                outputs = self.tolerance.judge(names, actual, runner(feeds), runner, feeds)
            except Exception as error:
                # Both libraries raise anything at all.
                notes.append(f"the {name} reference cannot run the model: {cause(error)}")
                continue
            earlier, decided = decided, Report(name, outputs)
            if decided.passed and earlier is not None:
                disputed = next(output for output in earlier.outputs if output.fault)
                notes.append(f"against the {earlier.reference} reference, {disputed}")
            if decided.passed:
                break
        if decided is None:
            raise Error(f"nothing was checked: {'; '.join(notes)}")
        return dataclasses.replace(decided, notes=tuple(notes))

    def with_culprit(
        self,
        report: Report,
        model: onnx.ModelProto,
        feeds: Inputs,
        build: Callable[[onnx.ModelProto], Model],
        folder: files.PathLike | None,
    ) -> Report:
        def differs(part: onnx.ModelProto, inputs: Inputs) -> bool:
            compiled = build(part)
            return not self.report(part, compiled.outputs, inputs, compiled.run(inputs))

        try:
            culprit = locating.locate(model, feeds, differs, self._runner, folder)
            note = "no node is wrong: a fresh compile agrees with a run of the reference"
        except Error as error:
            culprit, note = None, f"the first wrong node was not found: {error}"
        notes = report.notes if culprit else (*report.notes, note)
        return dataclasses.replace(report, notes=notes, culprit=culprit)

    def _runner(self, model: onnx.ModelProto) -> Runner:
        """The most exact reference that can run the model."""

        def run(inputs: Inputs) -> list[np.ndarray]:
            for name in [self.only] if self.only else reversed(REFERENCES):
                with contextlib.suppress(Exception):
                    return REFERENCES[name](model)(inputs)
            raise Error("no reference can run a part of the model")

        return run
