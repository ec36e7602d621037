"""Modules from TVM's own frontends end up on our kernels."""

import runpy

import pytest
import torch
from graphs import Graph, assert_agrees, kernels
from processes import ROOT
from torch import nn
from torch.nn import functional
from tvm.relax.frontend.onnx import from_onnx
from tvm.relax.frontend.torch import from_exported_program

import tvm_ext
from tvm_ext.frontend.pytorch import CONVERTERS

pytestmark = pytest.mark.filterwarnings("ignore")


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def exported_kernels(function, inputs, **options):
    """The kernels, once their result has been compared with PyTorch's."""
    mod = from_exported_program(torch.export.export(Calling(function), inputs), **options)
    model = tvm_ext.compile(mod)
    outputs = model.run({port.name: x.numpy() for port, x in zip(model.inputs, inputs)})
    assert_agrees(outputs, [function(*inputs).detach().numpy()])
    return [x.operator for x in kernels(mod)]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize(
    ("loss", "shape"),
    [
        (nn.CrossEntropyLoss(), (6, 5)),
        (nn.CrossEntropyLoss(torch.arange(1.0, 6), reduction="none"), (2, 5, 3)),
        (nn.NLLLoss(torch.arange(1.0, 6)), (2, 5, 3, 2)),
    ],
)
def test_decomposed_losses(loss, shape):
    targets = torch.randint(5, (shape[0], *shape[2:]))
    targets.view(-1)[1] = -100
    # The first counts negative targets from the end, as the gather did.
    assert exported_kernels(loss, (-4 * torch.rand(shape), targets)) == ["other", "loss"]


def test_a_decomposed_einsum_is_one_kernel():
    inputs = torch.randn(2, 3, 4, 5), torch.randn(2, 3, 6, 5)
    assert exported_kernels(lambda *x: torch.einsum("bhid,bhjd->bhij", *x), inputs) == ["einsum"]


def test_an_einsum_whose_axes_cannot_be_joined_in_place():
    inputs = torch.randn(2, 3, 4, 5), torch.randn(5, 6, 3)
    assert "einsum" in exported_kernels(lambda *x: torch.einsum("abcd,deb->eca", *x), inputs)


def test_transposed_convolution():
    layer = nn.Sequential(nn.ConvTranspose2d(4, 6, 3, 2, 1, 1, groups=2), nn.ReLU())
    assert exported_kernels(layer, (torch.randn(1, 4, 5, 4),)) == ["conv_transpose"]


def test_our_converter_takes_what_tvms_refuses():
    w = torch.randn(2, 2, 1, 2, 2)
    layer = nn.ConvTranspose3d(4, 2, 3, 1, 1, 1, dilation=2)
    layers = nn.Sequential(layer, Calling(lambda x: functional.conv3d(x, w, None, 2, 1)))
    listed = exported_kernels(layers, (torch.randn(1, 4, 2, 3, 4),), custom_convert_map=CONVERTERS)
    assert listed == ["conv_transpose", "conv"]


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bij,bjk,kk->bi", [(1, 3, 4), (2, 4, 5), (5, 5)]),
        ("...i,j->j...i", [(2, 3), (4,)]),
        ("ij,ij->", [(3, 4), (3, 4)]),
    ],
)
def test_einsum_from_tvms_onnx_frontend(equation, shapes):
    g = Graph(opset=17)
    g.Einsum(*(g.input(g.normal(*shape)) for shape in shapes), equation=equation)
    mod = from_onnx(g.model())
    # Unless they are forced, such tiny steps are merged.
    assert {x.operator for x in kernels(mod, force={"einsum": "naive"})} == {"einsum"}
    assert_agrees(tvm_ext.compile(mod).run(g.feeds), g.expected())


def test_layers_from_tvms_onnx_frontend():
    g = Graph(opset=17)
    x, options = g.input(g.normal(2, 4, 5, 6)), {"pads": [1, 0, 0, 2], "output_padding": [1, 0]}
    y = g.ConvTranspose(x, g.normal(4, 3, 3, 3), g.normal(3), strides=[2, 2], **options)
    g.LogSoftmax(g.Relu(y), axis=1)
    mod = from_onnx(g.model())
    assert [x.operator for x in kernels(mod)] == ["conv_transpose", "softmax"]
    assert_agrees(tvm_ext.compile(mod).run(g.feeds), g.expected())


def test_the_example_of_a_users_pipeline(capsys):
    runpy.run_path(str(ROOT / "examples/own_pipeline.py"), run_name="__main__")
    assert "conv_transpose" in capsys.readouterr().out
