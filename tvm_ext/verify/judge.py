"""Asks the references for a verdict on our outputs, and for the node that is to blame."""

import contextlib
import dataclasses
import logging
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx

from tvm_ext.errors import Error, cause
from tvm_ext.support import files
from tvm_ext.verify import conditioning, cuts, locating, noise, parts, sensitivity
from tvm_ext.verify.parts import Reference
from tvm_ext.verify.reference import Inputs, Runner
from tvm_ext.verify.reference.evaluator import evaluator
from tvm_ext.verify.reference.ort import onnx_runtime
from tvm_ext.verify.reference.tolerance import Tolerance
from tvm_ext.verify.report import Report
from tvm_ext.verify.sections import Sections

_log = logging.getLogger(__name__)

# In the order in which they are asked.
REFERENCES: dict[str, Reference] = {
    "onnxruntime": lambda model: onnx_runtime(model.SerializeToString(), exact=True),
    "float64": evaluator,
}
_SAVED = "saved"
_ILL_CONDITIONED = (
    "some elements are outside the tolerance, but only as far as the reference itself moves when "
    "its weights change in their last places"
)
_MAX_LISTED = 5  # of the sections that differ

Case = tuple[onnx.ModelProto, Inputs]


@dataclass(frozen=True)
class Verdict:
    """`wrong` holds models that should show the fault, with their inputs: the smallest first."""

    report: Report
    wrong: Sequence[Case]


@dataclass(frozen=True)
class Judge:
    """`ours` compiles a model. `drawn` is what its random nodes give."""

    tolerance: Tolerance
    only: str | None
    ours: Reference
    drawn: Inputs = field(default_factory=dict)

    def with_noise(self, model: onnx.ModelProto, feeds: Inputs) -> "Judge":
        def quickest(part: onnx.ModelProto) -> Runner:
            return self._first_able(part, self._names())

        return dataclasses.replace(self, drawn=noise.drawn(model, feeds, self.ours, quickest))

    def against_saved(
        self,
        model: onnx.ModelProto | None,
        feeds: Inputs,
        names: Sequence[str],
        actual: Sequence[np.ndarray],
        expected: Sequence[np.ndarray],
    ) -> Verdict:
        def run(inputs: Inputs) -> list[np.ndarray]:
            assert model, "without the source there is no noise to measure"
            return self._most_exact(model)(inputs)

        report = Report(_SAVED, self.tolerance.judge(names, actual, expected, run, feeds))
        return Verdict(report, [(model, feeds)] if model else [])

    def against_references(
        self,
        model: onnx.ModelProto,
        feeds: Inputs,
        actual: Sequence[np.ndarray],
        may_cut: bool = True,
    ) -> Verdict:
        names, notes = parts.output_names(model), list[str]()
        decided: Report | None = None
        is_final = False
        for name in self._names():
            _log.info("running the %s reference", name)
            try:
                runner = self._reference(name)(model)
                expected = runner(feeds)
                outputs = self.tolerance.judge(names, actual, expected, runner, feeds)
            except Exception as error:
                # Both libraries raise anything at all.
                notes.append(f"the {name} reference cannot run the model: {cause(error)}")
                continue
            strict = self.tolerance.strictly(names, actual, expected)
            if not cuts.is_quantised(model):
                case, reference = (model, feeds), self._reference(name)
                eased = conditioning.excused(
                    strict, actual, expected, case, reference, self.tolerance
                )
                if eased != strict and not any(output.fault for output in eased):
                    notes.append(_ILL_CONDITIONED)
                    strict = outputs = eased
            if is_final and decided is not None:
                if Report(name, outputs).passed:
                    notes.append(f"the {name} reference agrees with us: --reference can choose it")
                break
            earlier, decided = decided, Report(name, outputs)
            # A second reference may settle a shape or a rounding error, but no more.
            is_final = any(x.is_far(self.tolerance.rtol) for x in outputs)
            if decided.passed and earlier is not None:
                disputed = next(output for output in earlier.outputs if output.fault)
                notes.append(f"against the {earlier.reference} reference, {disputed}")
            # Where a model magnifies rounding, the allowance for noise would hide a fault too.
            whole = Report(name, strict, tuple(notes))
            if may_cut and earlier is None and not whole:
                try:
                    if verdict := self._by_sections(model, feeds, actual, whole):
                        return verdict
                except Exception as error:
                    notes.append(f"its sections do not settle it: {cause(error)}")
            if decided.passed:
                break
        if decided is None:
            raise Error(f"nothing was checked: {'; '.join(notes)}")
        return Verdict(dataclasses.replace(decided, notes=tuple(notes)), [(model, feeds)])

    def with_culprit(self, verdict: Verdict, folder: files.PathLike | None) -> Report:
        def differs(part: onnx.ModelProto, inputs: Inputs) -> bool:
            actual = self.ours(part)(inputs)
            return not self.against_references(part, inputs, actual, may_cut=False).report

        report = verdict.report
        note = "no node is wrong: a fresh compile agrees with a run of the reference"
        try:
            for model, feeds in verdict.wrong:
                if culprit := locating.locate(model, feeds, differs, self._most_exact, folder):
                    return dataclasses.replace(report, culprit=culprit)
        except Error as error:
            note = f"the first wrong node was not found: {error}"
        return dataclasses.replace(report, notes=(*report.notes, note))

    def _by_sections(
        self, model: onnx.ModelProto, feeds: Inputs, actual: Sequence[np.ndarray], whole: Report
    ) -> Verdict | None:
        """None if no node of the model magnifies rounding errors."""
        reference = self._reference(whole.reference)
        found = cuts.find(model, feeds, reference)
        if not found.values:
            return None
        sections = Sections(model, feeds, found)
        _log.info("comparing section by section, at %d tensors", len(sections.names))
        computed = dict(zip(sections.names, self.ours(sections.model)(sections.feeds)))
        compared = sections.compare(computed, reference, self.tolerance)
        for second in self._names()[self._names().index(whole.reference) + 1 :]:
            # Only the first: it is slow, and one fault is enough.
            while name := next((name for name, x in compared.items() if x.fault), None):
                if compared[name].is_far(self.tolerance.rtol):
                    break
                with contextlib.suppress(Exception):
                    one = {name: computed[name]}
                    compared |= sections.compare(one, self._reference(second), self.tolerance)
                if compared[name].fault:
                    break
        wrong = [name for name, x in compared.items() if x.fault]
        names = parts.output_names(model)
        outputs = [compared[name] for name in wrong[:_MAX_LISTED]]
        outputs += [x for x in compared.values() if x.name in names and x not in outputs]
        differing = next(output for output in whole.outputs if output.fault)
        note = (
            f"whole, {differing.name} differs ({differing.fault}), and the model is "
            f"{'quantised' if cuts.is_quantised(model) else 'sensitive to rounding'}: so "
            f"{len(compared)} tensors were compared, each from the reference's values before it"
        )
        report = Report(whole.reference, tuple(outputs), (*whole.notes, note), None, len(compared))
        if wrong:
            return Verdict(report, [sections.alone(wrong[:1]), (sections.model, sections.feeds)])
        disputed = {x.name: array for x, array in zip(whole.outputs, actual) if x.fault}
        errors, rtol = sections.errors(computed), self.tolerance.rtol
        if sensitivity.accounts_for(model, feeds, disputed, found.values, errors, reference, rtol):
            return Verdict(report, [])
        raise Error("each agrees, but their rounding errors do not account for the mismatch")

    def _names(self) -> list[str]:
        return [self.only] if self.only else list(REFERENCES)

    def _reference(self, name: str) -> Reference:
        return noise.knowing(self.drawn, REFERENCES[name])

    def _most_exact(self, model: onnx.ModelProto) -> Runner:
        return self._first_able(model, self._names()[::-1])

    def _first_able(self, model: onnx.ModelProto, names: Sequence[str]) -> Runner:
        def run(inputs: Inputs) -> list[np.ndarray]:
            for name in names:
                with contextlib.suppress(Exception):
                    return self._reference(name)(model)(inputs)
            raise Error("no reference can run a part of the model")

        return run
