"""`relax.transform.Gradient` on our three operators, beside PyTorch's gradients in float64."""

import random

import numpy as np
import pytest
import torch
import tvm
from graphs import assert_agrees, skip_unless_usable
from torch.nn import functional as F
from tvm import relax
from tvm.relax import op

import tvm_ext


def verify(ours, theirs, arrays, target="cpu", rtol=1e-10):
    """Differentiates the sum of squares by each array of floats."""
    params = [
        relax.Var(f"x{n}", relax.TensorType(x.shape, x.dtype.name)) for n, x in enumerate(arrays)
    ]
    bb, trained = relax.BlockBuilder(), [n for n, x in enumerate(arrays) if x.dtype.kind == "f"]
    with bb.function("loss", params):
        with bb.dataflow():
            result = bb.emit(ours(*params))
            total = bb.emit_output(op.sum(op.multiply(result, result)))
        bb.emit_func_output(total)
    adjoint = relax.transform.Gradient("loss", [params[n] for n in trained])(bb.get())
    mod = tvm_ext.pipeline(target)(adjoint)
    device = tvm.device(tvm_ext.target(target).kind.name.replace("llvm", "cpu"))
    machine = relax.VirtualMachine(tvm.compile(mod, tvm_ext.target(target)), device)
    _, found = machine["loss_adjoint"](*(tvm.runtime.tensor(x, device) for x in arrays))
    tensors = [torch.tensor(x, requires_grad=n in trained) for n, x in enumerate(arrays)]
    wanted = torch.autograd.grad(theirs(*tensors).square().sum(), [tensors[n] for n in trained])
    assert_agrees([x.numpy() for x in found], [x.numpy() for x in wanted], rtol)


def normal(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape)


@pytest.mark.parametrize("seed", [0, 1, 3, 4, 5, 7, 11])  # TVM has its own rule for conv2d
def test_random_convolutions(seed):
    draw, rank, is_transposed = random.Random(seed), 1 + seed // 2 % 3, seed % 2
    kernel, stride, pad, dilation = (
        [draw.randint(low, high) for _ in range(rank)]
        for low, high in ((2, 3), (1, 3), (0, 1), (1, 2))
    )
    groups = draw.choice([1, 2])
    options = {"padding": pad, "dilation": dilation, "groups": groups}
    options |= {"output_padding": [draw.randrange(x) for x in stride]} if is_transposed else {}
    ours = getattr(op.nn, f"conv{rank}d{'_transpose' * is_transposed}")
    theirs = getattr(F, f"conv{'_transpose' * is_transposed}{rank}d")
    arrays = normal(2, 8, *[7] * rank), normal(8, 8 // groups, *kernel)
    verify(
        lambda *x: ours(*x, strides=stride, **options),
        lambda *x: theirs(*x, stride=stride, **options),
        arrays,
    )


@pytest.mark.parametrize("target", ["cpu", "opencl"])
def test_a_transposed_convolution_with_its_channels_last(target):
    skip_unless_usable(target)
    verify(
        lambda x, w: op.nn.conv2d_transpose(x, w, 2, 1, data_layout="NHWC", kernel_layout="HWOI"),
        lambda x, w: F.conv_transpose2d(x.permute(0, 3, 1, 2), w.permute(3, 2, 0, 1), None, 2, 1),
        [np.float32(normal(2, 5, 6, 3)), np.float32(normal(4, 4, 7, 3))],
        target,
        1e-4,
    )


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bij,bjk,kl->bi", [(2, 3, 4), (2, 4, 5), (5, 6)]),
        ("iji,j->i", [(3, 4, 3), (4,)]),
        ("...i,...i->...", [(2, 1, 4), (3, 4)]),
    ],
)
def test_einsums(equation, shapes):
    arrays = [normal(*shape) for shape in shapes]
    verify(lambda *x: op.einsum(list(x), equation), lambda *x: torch.einsum(equation, *x), arrays)


@pytest.mark.parametrize("how", ["none", "mean", "sum"])
def test_the_loss_with_weights_and_ignored_targets(how):
    weights, targets = np.abs(normal(5)), np.int64([[1, -100, 4], [0, 4, -100]])
    verify(
        lambda x, y: op.nn.nll_loss(
            op.nn.log_softmax(x, 1), y, relax.const(weights, "float64"), how, -100
        ),
        lambda x, y: F.cross_entropy(x, y, torch.tensor(weights), reduction=how),
        [normal(2, 5, 3), targets],
    )
