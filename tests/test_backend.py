"""ONNX's own node tests, through the `onnx.backend` interface."""

import re
import warnings

import numpy as np
import onnx
import pytest
from graphs import Graph, skip_unless_usable
from onnx.backend.test.case.node import collect_testcases

import tvm_ext
from tvm_ext import backend
from tvm_ext.frontend.onnx import onnx_file

with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    PREFIXES = ("test_convtranspose", "test_nllloss", "test_sce", "test_einsum")
    PREFIXES += ("test_lstm", "test_gru", "test_rnn", "test_simple_rnn")
    PREFIXES += ("test_dft", "test_stft", "test_melweight", "test_col2im")
    PREFIXES += ("test_blackman", "test_hamming", "test_hann")
    PREFIXES += (
        "test_quantizelinear",
        "test_dequantizelinear",
        "test_dynamicquantize",
        "test_qlinear",
    )
    PREFIXES += ("test_convinteger", "test_matmulinteger")
    CASES = [case for case in collect_testcases(None) if case.name.startswith(PREFIXES)]
# No tensor of ours has fewer than 8 bits, or holds floats of 8.
CASES = [case for case in CASES if not re.search("e[2-5]m[1-3]|int[24]", case.name)]
# These expect the rounding noise of NumPy's float32 transform where the true value is zero.
NOISY, NOISE = ("test_dft_inverse", "test_dft_irfft"), 1e-4


def as_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def test_the_cases_were_found():
    assert len(CASES) >= 100


@pytest.mark.filterwarnings("ignore:ConvTranspose with SAME")
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_node(case, each_target):
    skip_unless_usable(each_target, onnx_file.element_types(case.model))
    prepared = backend.prepare(case.model, each_target.upper())
    for inputs, expected in case.data_sets:
        outputs = prepared.run([as_array(x) for x in inputs])
        for got, wanted in zip(outputs, map(as_array, expected), strict=True):
            assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
            # As ONNX's runner has it: two of bfloat16's last places.
            rtol = max(case.rtol, 2**-6) if got.dtype.name == "bfloat16" else case.rtol
            atol = NOISE if case.name.startswith(NOISY) else case.atol
            np.testing.assert_allclose(got.astype(float), wanted.astype(float), rtol, atol)


def test_the_rest_of_the_interface():
    g = Graph()
    a = g.normal(2, 3)
    name = g.Einsum(g.input(a), equation="ij->ji")
    for outputs in (backend.run_model(g.model(), a), backend.run_node(g.nodes[0], [a])):
        np.testing.assert_array_equal(outputs[name], a.T)
    assert backend.is_compatible(g.model()) and backend.supports_device("CPU")
    with pytest.raises(tvm_ext.Error, match="2 inputs were given"):
        backend.run_model(g.model(), [a, a])
    with pytest.raises(tvm_ext.Error, match="the device 'TPU' is not supported"):
        backend.prepare(g.model(), "TPU")
    g.LSTM(name)
    assert not backend.is_compatible(g.model())
