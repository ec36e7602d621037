"""Runs a model and compares its outputs with a reference."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import onnx

import tvm_ext
from tvm_ext import onnx_file
from tvm_ext.errors import Error, cause, choices
from tvm_ext.reference import Inputs, Runner
from tvm_ext.reference import inputs as generated
from tvm_ext.reference.compare import Comparison, compare, default_rtol, is_float, typical_magnitude
from tvm_ext.reference.evaluator import evaluator
from tvm_ext.reference.ort import onnx_runtime
from tvm_ext.runtime.model import Model, source_of
from tvm_ext.runtime.signature import Shapes, Signature

if TYPE_CHECKING:
    from tvm_ext.targets import TargetLike

_log = logging.getLogger(__name__)

# In the order in which they are asked.
REFERENCES: dict[str, Callable[[onnx.ModelProto], Runner]] = {
    "onnxruntime": lambda model: onnx_runtime(model.SerializeToString()),
    "float64": evaluator,
}


@dataclass(frozen=True)
class Report:
    """The result of `check`. It is true if every output agrees with `reference`."""

    reference: str
    outputs: tuple[Comparison, ...]
    notes: tuple[str, ...]

    @property
    def passed(self) -> bool:
        return not any(output.fault for output in self.outputs)

    def __bool__(self) -> bool:
        return self.passed

    def __str__(self) -> str:
        verdict = f"{'PASSED' if self.passed else 'FAILED'} against the {self.reference} reference"
        return "\n".join([*map(str, self.outputs), *self.notes, verdict])


def check(
    model: onnx_file.Source | Model,
    target: "TargetLike" = "cpu",
    *,
    inputs: Inputs | None = None,
    shapes: Shapes | None = None,
    force: Mapping[str, str] | None = None,
    threads: int | None = None,
    reference: str | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    seed: int = 0,
) -> Report:
    """Compiles and runs a model, and compares. Raises `Error` if no reference can run it.

    Args:
        model: A path to an ONNX file, an `onnx.ModelProto`, or a `Model` that has its source.
        target, force, threads: As for `compile`; unused if `model` is compiled already.
        inputs: Arrays by name. Those left out are generated from `seed`.
        shapes: The shapes of generated inputs. The compiled model's sizes stay symbolic.
        reference: "onnxruntime" or "float64". By default ONNX Runtime is asked first, and the
            float64 reference decides if it refuses the model or disagrees.
        rtol, atol: An element may be off by `rtol * |expected| + atol`. See docs/checking.md.
    """
    if reference is not None and reference not in REFERENCES:
        raise Error(f"no reference is called {reference!r}: {choices(reference, REFERENCES)}")
    if not all(bound is None or 0 <= bound < np.inf for bound in (rtol, atol)):
        raise Error("rtol and atol must be finite and not negative")
    proto = _source(model) if isinstance(model, Model) else onnx_file.read(model)
    signature = onnx_file.signature(proto)
    if isinstance(model, Model):
        signature = Signature(model.inputs, model.outputs)
    feeds = generated.generate(signature, proto, shapes or {}, inputs, seed)
    signature.arrays(feeds)
    if not isinstance(model, Model):
        model = tvm_ext.compile(proto, target, force=force, threads=threads)
    actual = model.run(feeds)
    rtol = default_rtol(onnx_file.element_types(proto)) if rtol is None else rtol
    decided: Report | None = None
    notes: list[str] = []
    for name in [reference] if reference else REFERENCES:
        _log.info("running the %s reference", name)
        try:
            outputs = _judge(REFERENCES[name](proto), feeds, model.outputs, actual, rtol, atol)
        except Exception as error:
            # Both libraries raise anything at all.
            notes.append(f"the {name} reference cannot run the model: {cause(error)}")
            continue
        if decided is not None:
            disputed = next(output for output in decided.outputs if output.fault)
            notes.append(f"against the {decided.reference} reference, {disputed}")
        if decided := Report(name, outputs, ()):
            break
    if decided is None:
        raise Error(f"nothing was checked: {'; '.join(notes)}")
    return Report(decided.reference, decided.outputs, tuple(notes))


def _source(model: Model) -> onnx.ModelProto:
    source = source_of(model)
    if source is None:
        raise Error("nothing was checked: the compiled model does not hold its ONNX source")
    return onnx.load_from_string(source)


def _judge(
    run: Runner,
    feeds: Inputs,
    names: Sequence[str],
    actual: Sequence[np.ndarray],
    rtol: float,
    atol: float | None,
) -> tuple[Comparison, ...]:
    expected = run(feeds)
    outputs = tuple(
        compare(*output, rtol, atol) for output in zip(names, actual, expected, strict=True)
    )
    if atol is not None or not any(output.fault for output in outputs):
        return outputs
    floors = (
        rtol * typical_magnitude(wanted) + noise
        for wanted, noise in zip(expected, _rounding_noise(run, feeds, expected, rtol / 16))
    )
    return tuple(compare(n, a, e, rtol, f) for n, a, e, f in zip(names, actual, expected, floors))


def _rounding_noise(
    run: Runner, feeds: Inputs, expected: Sequence[np.ndarray], step: float
) -> list[float]:
    """How far each output typically moves when the inputs are off by a rounding-sized `step`.

    A long sum that cancels to almost nothing has an error that its own size does not show.
    """
    random, noise = np.random.default_rng(0), [0.0] * len(expected)
    for _ in range(2):
        nudged = {
            name: np.asarray(x * random.uniform(1 - step, 1 + step, x.shape)).astype(x.dtype)
            for name, x in feeds.items()
            if is_float(x.dtype)
        }
        for n, (moved, wanted) in enumerate(zip(run({**feeds, **nudged}), expected)):
            if moved.shape == wanted.shape and moved.size:
                with np.errstate(all="ignore"):
                    change = np.abs(moved.astype(np.float64) - wanted.astype(np.float64))
                noise[n] = max(noise[n], float(np.median(np.nan_to_num(change, posinf=0))))
    return noise
