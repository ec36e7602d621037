"""NegativeLogLikelihoodLoss and SoftmaxCrossEntropyLoss."""

from tvm import relax

from tvm_ext.errors import Error
from tvm_ext.frontend.onnx.node import Node, common_dtype
from tvm_ext.frontend.onnx.registry import operator
from tvm_ext.ir import losses
from tvm_ext.ir.signature import FLOATS
from tvm_ext.ir.tensors import Expr, describe, dims_of, dtype_of


@operator("NegativeLogLikelihoodLoss", folds=False)
def negative_log_likelihood(node: Node) -> Expr:
    return _loss(node, _scores(node))


@operator("SoftmaxCrossEntropyLoss", folds=False)
def softmax_cross_entropy(node: Node) -> Expr:
    log_probabilities = node.builder.emit(relax.op.nn.log_softmax(_scores(node), axis=1))
    loss = _loss(node, log_probabilities)
    return loss if node.output_count == 1 else relax.Tuple([loss, log_probabilities])


def _scores(node: Node) -> Expr:
    scores = node.required(0, "scores")
    common_dtype([scores, node.optional(2)], FLOATS)
    dims = dims_of(scores)
    if len(dims) < 2 or (isinstance(dims[1], int) and dims[1] == 0):
        raise Error(f"scores of shape {describe(dims)} have no classes along axis 1")
    return scores


def _loss(node: Node, log_probabilities: Expr) -> Expr:
    targets, weights = node.required(1, "targets"), node.optional(2)
    if "float" in dtype_of(targets):
        raise Error(
            f"the targets are {dtype_of(targets)}: ONNX takes class indices only, and soft labels, "
            "which PyTorch exports this way, need LogSoftmax, Mul and ReduceSum instead"
        )
    if dtype_of(targets) not in ("int32", "int64"):
        raise Error(f"the targets must be int32 or int64, not {dtype_of(targets)}")
    batch, classes, *rest = dims_of(log_probabilities)
    return losses.nll_loss(
        log_probabilities,
        node.conform(targets, [batch, *rest], "targets"),
        None if weights is None else node.conform(weights, [classes], "weights"),
        node.text("reduction", "mean", ("none", "sum", "mean")),
        node.integer("ignore_index", None),
    )
