"""ONNX's own node tests, through the `onnx.backend` interface."""

import re
import warnings

import numpy as np
import onnx
import pytest
from graphs import Graph, skip_unless_usable
from long_cases import ALWAYS, long_ones
from onnx.backend.test.case.node import collect_testcases

import tvm_ext
from tvm_ext import backend
from tvm_ext.frontend.onnx import onnx_file, support

with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    CASES = collect_testcases(None)
# No tensor of ours has fewer than 8 bits, or holds floats of 8 or strings.
UNSUPPORTED_TYPE = (
    r"(float[468]\w*|u?int[24]|strings?),? (which )?is not supported|is not among its"
)
REFUSED = {
    "test_if_opt": "an optional value cannot pass through",
    "test_loop16_seq_none": "must have one rank",
    "test_affine_grid_.d.*_expanded": "must have one rank|without axes",
}
# These expect NumPy's own random numbers, so only their shapes and types can be compared.
RANDOM = r"test_bernoulli|test_training_dropout(?!_zero_ratio)"
# These expect the rounding noise of NumPy's float32 transform where the true value is zero.
NOISY, NOISE = ("test_dft_inverse", "test_dft_irfft"), 1e-4
# This expects float16's rounding after every step. Its answer is 9e-4 from the exact one, and ours
# is 7e-4 from it, so the two can be more than the case's 1e-3 apart.
ROUNDED_OFTEN = "test_attention_4d_causal_fp16_expanded"


def as_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def test_the_cases_were_found():
    assert len(CASES) >= 2000
    ours = {"ConvTranspose", "Einsum", "NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"}
    names = [f"test_backend.py::test_node[cpu-{case.name}]" for case in CASES]
    always = set(names) - long_ones(names)
    for name, case in zip(names, CASES):
        assert name in always or ours.isdisjoint(node.op_type for node in case.model.graph.node)
    assert sum(bool(re.search(ALWAYS, name)) for name in names) >= 148


@pytest.mark.filterwarnings("ignore:ConvTranspose with SAME")
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_node(case, each_target):
    skip_unless_usable(each_target, onnx_file.element_types(case.model))
    for inputs, expected in case.data_sets:
        try:
            outputs = backend.prepare(case.model, each_target.upper()).run([*map(as_array, inputs)])
        except tvm_ext.Error as error:
            if not is_due(case, str(error)):
                raise
            pytest.skip("refused by name")
        assert_same(case, outputs, expected)


def is_due(case, message):
    if message.startswith("unsupported operators") and not backend.is_compatible(case.model):
        return True
    causes = [cause for name, cause in REFUSED.items() if re.match(name, case.name)]
    return any(re.search(cause, message) for cause in (UNSUPPORTED_TYPE, *causes))


def assert_same(case, outputs, expected):
    for got, wanted in zip(outputs, map(as_array, expected), strict=True):
        if isinstance(wanted, list):
            assert_same(case, got, wanted)
            continue
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
        if re.match(RANDOM, case.name):
            continue
        if "float" not in got.dtype.name:
            np.testing.assert_array_equal(got, wanted)
        # As ONNX's runner has it: two of bfloat16's last places.
        rtol = max(case.rtol, 2**-6) if got.dtype.name == "bfloat16" else case.rtol
        if case.name == ROUNDED_OFTEN:
            rtol = 2 * case.rtol
        atol = NOISE if case.name.startswith(NOISY) else case.atol
        np.testing.assert_allclose(got.astype(float), wanted.astype(float), rtol, atol)


def test_only_strings_images_and_packed_weights_are_missing():
    standard = {schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain}
    missing = standard - {entry.name for entry in support.operators_known() if not entry.domain}
    assert all(re.match("String|Regex|TfIdf|ImageDecoder|DequantizePacked", x) for x in missing)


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
    g.StringNormalizer(name)
    assert not backend.is_compatible(g.model())
