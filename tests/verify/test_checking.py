"""`check`: which reference decides, what counts as a mismatch, and the inputs it makes up."""

import numpy as np
import pytest
from graphs import Graph

import tvm_ext
from tvm_ext.frontend.onnx import onnx_file
from tvm_ext.verify import checking
from tvm_ext.verify.reference.compare import compare
from tvm_ext.verify.reference.inputs import generate

EXPECTED = np.float32([1, -2, 0, np.nan, np.inf])


@pytest.mark.parametrize(
    ("actual", "fault"),
    [
        (EXPECTED + np.float32(1e-5), ""),
        (np.float32([1, -2.01, 0, np.nan, np.inf]), "1 of 5 elements differ; the worst, at [1]"),
        (np.float32([1, -2, np.nan, np.nan, np.inf]), "at [2], is nan"),
        (np.float32([1, -2, 0, 0, np.inf]), "should be nan"),
        (np.float32([1, -2, 0, np.nan, -np.inf]), "should be inf"),
        (EXPECTED[None], "the reference is float32[5]"),
        (EXPECTED.astype(np.float64), "the reference is float32[5]"),
    ],
)
def test_comparison(actual, fault):
    found = compare("y", actual, EXPECTED, 1e-4).fault
    assert fault in found and bool(found) == bool(fault)


def test_large_integers_must_be_equal():
    assert compare("y", np.int64([2**60]), np.int64([2**60 + 1]), 1e-4).fault


def test_a_mask_value_does_not_widen_the_tolerance():
    assert compare("y", np.float32([1, 2, 3.5, -1e30]), np.float32([1, 2, 3, -1e30]), 1e-4).fault


def upsampling(dtype="float32", kernel=3, **attributes):
    g = Graph()
    x = g.input(g.normal(1, 2, 5, dtype=dtype))
    g.ConvTranspose(x, g.normal(2, 2, kernel, dtype=dtype), strides=[2], **attributes)
    return g.model()


def test_float64_runs_what_onnx_runtime_refuses():
    report = tvm_ext.check(upsampling("float64"))
    assert (report.passed, report.reference) == (True, "float64")
    assert "onnxruntime reference cannot run" in report.notes[0]


@pytest.mark.filterwarnings("ignore:ConvTranspose with SAME")
def test_float64_settles_a_dispute():
    model = upsampling(kernel=1, auto_pad="SAME_UPPER")
    assert not tvm_ext.check(model, reference="onnxruntime")
    report = tvm_ext.check(model)
    assert report and "against the onnxruntime reference" in report.notes[0]


def test_no_reference_is_never_a_pass(monkeypatch):
    monkeypatch.delitem(checking.REFERENCES, "float64")
    with pytest.raises(tvm_ext.Error, match="nothing was checked"):
        tvm_ext.check(upsampling("float64"))


def test_generated_targets_are_in_range_and_some_ignored():
    g = Graph()
    scores = g.MatMul(g.input(g.normal(500, 4)), g.normal(4, 7))
    labels = g.Reshape(g.input(np.zeros((5, 100), np.int64), name="labels"), np.int64([-1]))
    g.SoftmaxCrossEntropyLoss(scores, labels, ignore_index=255)
    made = generate(onnx_file.signature(g.model()), g.model(), {})
    assert set(made["labels"].flat) == {*range(7), 255}


def test_guessed_sizes_that_do_not_fit_are_called_a_guess():
    g = Graph()
    g.Einsum(*(g.input(g.normal(2, 2), [f"{x}0", f"{x}1"]) for x in "ab"), equation="ij,jk")
    with pytest.raises(tvm_ext.Error, match="those sizes were a guess"):
        tvm_ext.check(g.model())


def test_the_noise_in_a_silence_does_not_set_the_tolerance():
    signal = np.array([0.5, -0.3, 1e-8, -2e-8, 1e-8, 3e-8], np.float32)
    assert not compare("y", signal + np.float32(1e-7), signal, 1e-4).fault
    assert compare("y", signal + np.float32(1e-3), signal, 1e-4).fault
