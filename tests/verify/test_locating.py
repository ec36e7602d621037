"""What `check` says and saves when a result is wrong, and comparing with saved outputs."""

import dataclasses
import runpy
from pathlib import Path

import numpy as np
import onnx
import pytest
import samples
from graphs import Graph
from processes import ROOT

import tvm_ext
from tvm_ext.problems import Elementwise
from tvm_ext.strategies import table
from tvm_ext.support import tensor_files
from tvm_ext.verify.reference.tolerance import model_rtol

pytestmark = pytest.mark.usefixtures("own_tables")


def network():
    g = Graph(opset=17)
    x = g.input(g.normal(1, 3, 8, 8), ["n", 3, 8, 8])
    skip = g.Relu(g.Conv(x, g.normal(4, 3, 3, 3), pads=[1] * 4))
    low = g.MaxPool(skip, kernel_shape=[2, 2], strides=[2, 2])
    up = g.ConvTranspose(low, g.Neg(g.normal(4, 4, 2, 2)), strides=[2, 2], name="up")
    y = g.Tanh(g.Add(g.Mul(up, np.float32(0.01), name="scale"), skip))
    g.Einsum(y, g.normal(4, 5), equation="nchw,cd->nd")
    return g


@pytest.mark.parametrize("device", [None, "local-cpu"])
def test_a_wrong_implementation_is_named_and_saved(device, tmp_path):
    runpy.run_path(ROOT / "tests/wrong_implementation.py")
    report = tvm_ext.check(network().model(), device=device, failure_folder=tmp_path)
    assert not report and (report.culprit.node, report.culprit.op_type) == ("up", "ConvTranspose")
    assert all(words in str(report) for words in ("the worst, at", "median", "first wrong node"))
    folder = Path(report.culprit.folder)
    model, data = folder / "model.onnx", folder / "test_data_set_0"
    assert [node.op_type for node in onnx.load(model).graph.node] == ["Neg", "ConvTranspose"]
    assert not tvm_ext.check(model, expected=data, locate=False)
    assert tvm_ext.check(model, expected=data, force={"up": "naive"})


def test_a_fault_that_needs_fusion_is_found(tmp_path):
    sound = next(x for x in table._TABLES["conv_transpose"] if x.name == "spatial_lanes")

    def forgetful(problem, machine, choice):
        epilogue = Elementwise((), problem.epilogue.operands)
        return sound.build(dataclasses.replace(problem, epilogue=epilogue), machine, choice)

    tvm_ext.register(dataclasses.replace(sound, name="forgetful", build=forgetful, priority=100))
    culprit = tvm_ext.check(network().model(), failure_folder=tmp_path).culprit
    assert culprit.node == "scale"
    saved = onnx.load(Path(culprit.folder) / "model.onnx")
    assert [node.op_type for node in saved.graph.node] == ["Neg", "ConvTranspose", "Mul"]


def test_saved_outputs(tmp_path):
    g = samples.loss()
    outputs = dict(zip(g.nodes[-1].output, g.expected()))
    tensor_files.write(tmp_path / "out.npz", outputs)
    tensor_files.write_data_set(tmp_path / "set", g.feeds, outputs)
    assert tvm_ext.check(g.model(), expected=tmp_path / "set").reference == "saved"
    assert tvm_ext.check(g.model(), inputs=g.feeds, expected=tmp_path / "out.npz")
    stale = tvm_ext.check(g.model(), inputs=g.feeds, expected=[x + 1 for x in g.expected()])
    assert not stale and "no node is wrong" in stale.notes[0]
    with pytest.raises(tvm_ext.Error, match="the expected outputs lack 'loss:1'"):
        tvm_ext.check(g.model(), expected={"loss:0": np.float32(1)})
    (tmp_path / "set/output_1.pb").write_bytes(b"\xff" * 9)
    with pytest.raises(tvm_ext.Error, match=r"output_1\.pb: is not an ONNX tensor"):
        tvm_ext.check(g.model(), expected=tmp_path / "set")


@pytest.mark.parametrize(
    ("dtype", "length", "rtol"),
    [("float32", 100, 1e-4), ("float32", 1 << 20, 8e-4), ("float16", 1 << 20, 1e-2)],
)
def test_the_tolerance_follows_the_type_and_the_length_of_the_sum(dtype, length, rtol):
    g = Graph()
    x = g.input(np.zeros((2, length), dtype))
    g.Einsum(x, x, equation="...k,...k->...")
    assert model_rtol(g.model(), g.feeds, {}) == pytest.approx(rtol)
    assert model_rtol(g.model(), g.feeds, {dtype: 0.5}) >= 0.5
