"""What PyTorch's exporters and ONNX Runtime's tools write for speech layers."""

import numpy as np
import onnx
import pytest
import torch
from exporting import export
from onnxruntime import quantization
from torch import nn

import tvm_ext
from tvm_ext.runtime.model import is_built

pytestmark = pytest.mark.filterwarnings("ignore")
FRAME, HOP = 64, 16
SIGNAL = {"x": {0: "batch", 1: "samples"}}


class Enhancer(nn.Module):
    """A mask from recurrent layers over a spectrogram, then overlap-add."""

    def __init__(self):
        super().__init__()
        bins = FRAME // 2 + 1
        self.register_buffer("window", torch.hann_window(FRAME))
        self.before = nn.Conv1d(bins, 24, 3, padding=1)
        self.lstm = nn.LSTM(24, 20, num_layers=2, bidirectional=True, batch_first=True)
        self.gru = nn.GRU(40, 24, batch_first=True)
        self.mask = nn.Linear(24, bins)
        self.after = nn.ConvTranspose1d(bins, 1, FRAME, HOP)

    def forward(self, x):
        power = torch.stft(x, FRAME, HOP, window=self.window, return_complex=False).square().sum(-1)
        features = self.before(power.log1p()).relu().transpose(1, 2)
        return self.after(
            power * self.mask(self.gru(self.lstm(features)[0])[0]).sigmoid().transpose(1, 2)
        )


class Packed(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(5, 8, bidirectional=True)

    def forward(self, x, lengths):
        packed = nn.utils.rnn.pack_padded_sequence(x, lengths, enforce_sorted=False)
        return nn.utils.rnn.pad_packed_sequence(self.lstm(packed)[0])[0]


class Filter(nn.Module):
    def forward(self, x):
        return torch.fft.irfft(torch.fft.rfft(x, n=600) * 2, n=600)


def check_at(path, *sizes):
    model = tvm_ext.compile(path)
    assert is_built(model)
    for shape in sizes:
        report = tvm_ext.check(model, shapes={"x": shape})
        assert report, report


def enhancer(folder):
    torch.manual_seed(0)
    return export(Enhancer(), {"x": torch.randn(2, 500)}, "torchscript", folder, SIGNAL)


def test_an_enhancer(tmp_path):
    check_at(enhancer(tmp_path), (1, 333), (3, 1000))


def test_packed_sequences(tmp_path):
    inputs = {"x": torch.randn(6, 3, 5), "lengths": torch.tensor([4, 6, 2])}
    axes = {"x": {0: "steps", 1: "batch"}, "lengths": {0: "batch"}}
    model = tvm_ext.compile(export(Packed(), inputs, "torchscript", tmp_path, axes))
    report = tvm_ext.check(model, inputs={"lengths": np.array([2, 9])}, shapes={"x": (9, 2, 5)})
    assert report, report


def test_a_filter_in_the_frequency_domain(tmp_path):
    path = export(Filter(), {"x": torch.randn(2, 50)}, "dynamo", tmp_path, SIGNAL)
    check_at(path, (1, 77), (3, 600))


class Samples(quantization.CalibrationDataReader):
    def __init__(self):
        self._left = [{"x": np.random.default_rng(0).standard_normal((2, 500), np.float32)}]

    def get_next(self):
        return self._left.pop() if self._left else None


@pytest.mark.parametrize("form", ["dynamic", "QOperator", "QDQ"])
def test_a_quantised_enhancer(form, tmp_path):
    source, path = enhancer(tmp_path), tmp_path / "quantised.onnx"
    unsigned = {"weight_type": quantization.QuantType.QUInt8}
    if form == "dynamic":
        quantization.quantize_dynamic(source, path, **unsigned)
    else:
        chosen = {"quant_format": quantization.QuantFormat[form], "per_channel": True}
        chosen["op_types_to_quantize"] = ["Conv", "MatMul", "Add", "Mul", "Sigmoid"]
        quantization.quantize_static(
            source, path, Samples(), activation_type=quantization.QuantType.QUInt8, **chosen
        )
    assert any("Quantize" in node.op_type for node in onnx.load(path).graph.node)
    check_at(path, (1, 700))
