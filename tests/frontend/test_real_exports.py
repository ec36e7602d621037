"""Real architectures as PyTorch's two exporters and tf2onnx write them, at symbolic sizes."""

from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from architectures import ARCHITECTURES
from exporting import EXPORTERS, export
from graphs import Graph, assert_agrees, kernels
from onnxruntime import quantization

import tvm_ext
from tvm_ext.verify.reference.ort import onnx_runtime

pytestmark = pytest.mark.filterwarnings("ignore")

KERAS = Path(__file__).parent.parent / "fixtures/keras"


def reloaded(source, folder):
    """Saving fails unless the one compiled program takes every size."""
    tvm_ext.compile(source).save(folder / "model.tvmx")
    return tvm_ext.load(folder / "model.tvmx")


@pytest.mark.parametrize("exporter", EXPORTERS)
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_pytorch(name, exporter, tmp_path):
    torch.manual_seed(0)
    build, shapes = ARCHITECTURES[name]
    module = build()
    inputs = [torch.randn(x) if len(x) > 2 else torch.randint(50, x) for x in shapes]
    axes = {n: f"size{n}" for n in range(len(shapes[0])) if n != 1 or len(shapes[0]) == 2}
    model = reloaded(export(module, {"x": inputs[0]}, exporter, tmp_path, {"x": axes}), tmp_path)
    for x in inputs:
        assert_agrees(model.run({"x": x.numpy()}), [module(x).detach().numpy()], rtol=1e-4)


@pytest.mark.parametrize("name", ["static", "dynamic", "volume"])
def test_keras(name, tmp_path):
    model, saved = reloaded(KERAS / f"{name}.onnx", tmp_path), np.load(KERAS / f"{name}.npz")
    assert any(x.operator == "conv_transpose" for x in kernels(KERAS / f"{name}.onnx"))
    for n in range(len(saved) // 2):
        assert_agrees(model.run({"x": saved[f"x{n}"]}), [saved[f"y{n}"]], rtol=1e-4)


class Samples(quantization.CalibrationDataReader):
    def __init__(self, feeds):
        self._left = iter([feeds])

    def get_next(self):
        return next(self._left, None)


@pytest.mark.parametrize("per_channel", [False, True])
def test_quantise_and_dequantise_pairs_run_in_float(per_channel, tmp_path):
    g = Graph(opset=17)
    x = g.input(g.normal(2, 4, 6, 6))
    y = g.Relu(g.ConvTranspose(x, g.normal(4, 5, 3, 3), g.normal(5), strides=[2, 2]))
    g.Einsum(y, g.normal(5, 7), equation="bchw,cd->bd")
    source, path = onnx.shape_inference.infer_shapes(g.model()), tmp_path / "quantised.onnx"
    options = {"per_channel": per_channel, "op_types_to_quantize": ["ConvTranspose", "Einsum"]}
    quantization.quantize_static(source, path, Samples(g.feeds), **options)
    assert sum(node.op_type == "DequantizeLinear" for node in onnx.load(path).graph.node) >= 4
    assert_agrees(tvm_ext.compile(path).run(g.feeds), onnx_runtime(path, 1)(g.feeds), rtol=1e-2)
