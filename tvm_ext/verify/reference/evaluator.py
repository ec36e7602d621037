"""ONNX's evaluator, with our float64 operators in place of its own."""

from typing import Any

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

from tvm_ext.verify.reference import Inputs, Runner, operators
from tvm_ext.verify.reference.widening import widened


def evaluator(model: onnx.ModelProto) -> Runner:
    ours = [ConvTranspose, Einsum, LogSoftmax, NegativeLogLikelihoodLoss, SoftmaxCrossEntropyLoss]
    session = ReferenceEvaluator(
        widened(model), new_ops=[*ours, BatchNormalization, Hardmax, Softmax]
    )

    def run(inputs: Inputs) -> list[np.ndarray]:
        with np.errstate(all="ignore"):
            return [np.asarray(output) for output in session.run(None, dict(inputs))]

    return run


class _Float64Operator(OpRun):
    """The evaluator finds a subclass by its name. Results are rounded once, to the input's type."""

    def _run(self, *inputs: np.ndarray, **defaults: Any) -> tuple[np.ndarray, ...]:
        values = {a.name: onnx.helper.get_attribute_value(a) for a in self.onnx_node.attribute}
        attributes = {k: v.decode() if isinstance(v, bytes) else v for k, v in values.items()}
        results = self.compute(*inputs, **attributes)[: len(self.onnx_node.output)]
        return tuple(result.astype(inputs[0].dtype) for result in results)

    def compute(self, *inputs: Any, **attributes: Any) -> list[np.ndarray]:
        raise NotImplementedError


class BatchNormalization(_Float64Operator):
    """Before operator set 14, ONNX's own mixes the batch's statistics into the stored ones."""

    def compute(self, *inputs: Any, **attributes: Any) -> list[np.ndarray]:
        x, *vectors = (np.asarray(x, np.float64) for x in inputs)
        scale, bias, mean, variance = (
            v.reshape(*v.shape, *[1] * (x.ndim - 1 - v.ndim)) for v in vectors
        )
        running, share = [], attributes.get("momentum", 0.9)
        if attributes.get("training_mode"):
            axes = (0, *range(2, x.ndim))
            found = x.mean(axes, keepdims=True), x.var(axes, keepdims=True)
            running = [
                a.ravel() * share + b.ravel() * (1 - share) for a, b in zip((mean, variance), found)
            ]
            mean, variance = found
        deviation = np.sqrt(variance + attributes.get("epsilon", 1e-5))
        return [(x - mean) / deviation * scale + bias, *running]


class ConvTranspose(_Float64Operator):
    def compute(self, *inputs: Any, **attributes: Any) -> list[np.ndarray]:
        return [operators.conv_transpose(*inputs, **attributes)]


class Einsum(_Float64Operator):
    def compute(self, *inputs: Any, **attributes: Any) -> list[np.ndarray]:
        return [operators.einsum(*inputs, **attributes)]


class LogSoftmax(_Float64Operator):
    """The evaluator's own takes the logarithm of a softmax, which underflows."""

    def compute(self, *inputs: Any, **attributes: Any) -> list[np.ndarray]:
        (scores,) = inputs
        if self.run_params["opsets"][""] >= 13:
            return [operators.log_softmax(scores, attributes.get("axis", -1))]
        rows = scores.reshape(*scores.shape[: attributes.get("axis", 1)], -1)
        return [operators.log_softmax(rows, -1).reshape(scores.shape)]


class Softmax(LogSoftmax):
    """The evaluator's own adds up in the input's type."""

    def compute(self, *inputs: Any, **attributes: Any) -> list[np.ndarray]:
        return [np.exp(logs) for logs in super().compute(*inputs, **attributes)]


class Hardmax(_Float64Operator):
    """The evaluator's own gives every operator set the meaning of the newest."""

    def compute(self, *inputs: Any, **attributes: Any) -> list[np.ndarray]:
        (scores,), is_old = inputs, self.run_params["opsets"][""] < 13
        axis = attributes.get("axis", 1 if is_old else -1) % scores.ndim
        if not scores.size:
            return [scores]
        rows = scores.reshape(*scores.shape[:axis], -1) if is_old else scores
        flags = np.zeros(rows.shape)
        np.put_along_axis(flags, rows.argmax(axis, keepdims=True), 1, axis)
        return [flags.reshape(scores.shape)]


class NegativeLogLikelihoodLoss(_Float64Operator):
    def compute(self, *inputs: Any, **attributes: Any) -> list[np.ndarray]:
        return [operators.negative_log_likelihood(*inputs, **attributes)]


class SoftmaxCrossEntropyLoss(_Float64Operator):
    def compute(self, *inputs: Any, **attributes: Any) -> list[np.ndarray]:
        logs = operators.log_softmax(inputs[0])
        return [operators.negative_log_likelihood(logs, *inputs[1:], **attributes), logs]
