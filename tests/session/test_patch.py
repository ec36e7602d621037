"""`patch_onnxruntime`, and the command that applies it."""

import sys

import numpy as np
import onnx
import onnxruntime
import pytest
from graphs import Graph, assert_agrees
from onnxruntime import InferenceSession
from processes import execute

import tvm_ext


class Subclass(InferenceSession):
    def __init__(self, model):
        super().__init__(model, onnxruntime.SessionOptions(), onnxruntime.get_available_providers())

    def run(self, feeds):
        return super().run(None, feeds)


def is_ours(session):
    return isinstance(session.get_inputs()[0], tvm_ext.session.describing.NodeArg)


@pytest.fixture
def g():
    g = Graph()
    g.MatMul(g.input(g.normal(2, 3), ["n", 3]), g.normal(3, 4))
    return g


@pytest.fixture
def refused():
    g = Graph()
    g.Cast(g.input(np.array([1, 2])), to=onnx.TensorProto.STRING, name="words")
    return g


@pytest.mark.filterwarnings("error")
def test_earlier_names_and_subclasses_follow_and_references_do_not(g):
    data, expected = g.model().SerializeToString(), g.expected()
    before = InferenceSession(data)
    with tvm_ext.patch_onnxruntime():
        session, own = InferenceSession(path_or_bytes=data), Subclass(data)
        assert not is_ours(tvm_ext.support.real_onnxruntime.session(data))
    assert is_ours(session) and is_ours(own) and session._model_bytes is data
    assert not is_ours(before) and not is_ours(InferenceSession(data))
    assert_agrees(own.run(g.feeds), expected)
    for each in (session, before):
        binding = onnxruntime.IOBinding(each)
        binding.bind_cpu_input("x0", g.feeds["x0"])
        binding.bind_output(each.get_outputs()[0].name)
        each.run_with_iobinding(binding)
        assert_agrees(binding.copy_outputs_to_cpu(), expected)


def test_our_class_may_be_assigned_in_its_place(g, monkeypatch):
    monkeypatch.setattr(onnxruntime, "InferenceSession", tvm_ext.InferenceSession)
    session = onnxruntime.InferenceSession(
        g.model().SerializeToString(), onnxruntime.SessionOptions()
    )
    assert_agrees(session.run(None, g.feeds), g.peer())


def test_a_refused_model_is_left_with_one_warning_unless_strict(refused):
    data = refused.model().SerializeToString()
    with tvm_ext.patch_onnxruntime(), pytest.warns(UserWarning, match="leaves.*'words'") as caught:
        assert InferenceSession(data).run(None, refused.feeds)[0].tolist() == ["1", "2"]
    assert len(caught) == 1
    with tvm_ext.patch_onnxruntime(strict=True), pytest.raises(tvm_ext.Error, match="'words'"):
        InferenceSession(data)


def test_a_model_that_is_refused_in_its_run_is_left_too(monkeypatch):
    g = Graph()
    g.Gather(g.Expand(g.normal(1), g.input(np.array([1 << 20]))), g.input(np.array([0])))
    monkeypatch.setenv("TVM_EXT_MEMORY_LIMIT", "100000")
    with tvm_ext.patch_onnxruntime():
        session = InferenceSession(g.model().SerializeToString())
    with pytest.raises(tvm_ext.Error, match="Gather"):
        session.run(None, {"x0": np.array([2]), "x1": np.array([5])})
    with pytest.warns(UserWarning, match="leaves.*memory limit") as caught:
        for _ in range(2):
            assert_agrees(session.run(None, g.feeds), g.expected())
    assert len(caught) == 1


PROGRAM = """
import multiprocessing, sys

def kind(path):
    import onnxruntime
    return type(onnxruntime.InferenceSession(path).get_inputs()[0]).__module__.split(".")[0]

if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(kind(sys.argv[1]), pool.apply(kind, sys.argv[1:2]), *sys.argv[2:])
    sys.exit(7)
"""


@pytest.mark.parametrize("words", [["program.py"], ["-u", "-m", "program"]])
def test_the_command_patches_a_program_and_its_children(g, tmp_path, words):
    onnx.save(g.model(), tmp_path / "m.onnx")
    (tmp_path / "program.py").write_text(PROGRAM)
    command = [sys.executable, "-m", "tvm_ext", "python", *words, "m.onnx", "--json", "-m", "x"]
    assert execute(*command, cwd=tmp_path, status=7).stdout == "tvm_ext tvm_ext --json -m x\n"


def test_the_command_can_be_strict(refused, tmp_path):
    onnx.save(refused.model(), tmp_path / "m.onnx")
    (tmp_path / "p.py").write_text("import onnxruntime; onnxruntime.InferenceSession('m.onnx')")
    command = [sys.executable, "-m", "tvm_ext", "python"]
    assert "leaves m.onnx" in execute(*command, "p.py", cwd=tmp_path).stderr
    assert "'words'" in execute(*command, "--strict", "p.py", cwd=tmp_path, status=1).stderr
    assert "would not apply" in execute(*command, "-uI", "p.py", cwd=tmp_path, status=2).stderr
    assert "no such script" in execute(*command, "q.py", cwd=tmp_path, status=2).stderr
