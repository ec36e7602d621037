"""Our session beside ONNX Runtime's, on the same calls."""

import os
import pty
import re
import subprocess
import sys
import termios

import numpy as np
import onnx
import onnxruntime
import pytest
from graphs import Graph, assert_agrees
from onnx import TensorProto, helper

import tvm_ext

METADATA = "producer_name graph_name domain description graph_description version"


def example():
    g = Graph()
    x = g.input(g.normal(2, 3, 5), ["batch", 3, None], "x")
    steps = g.input(np.array([1, 2]), ["batch"], "steps")
    up = g.ConvTranspose(x, g.normal(3, 40, 4), strides=[2], name="up")
    model = g.model(g.Mul(steps, np.array(3), name="scaled"), up, g.ReduceSum(up, keepdims=0))
    model.graph.input.append(helper.make_tensor_value_info("c1", TensorProto.INT64, []))
    model.producer_name, model.doc_string, model.graph.doc_string = "tests", "Wörds", "More"
    helper.set_model_props(model, {"rate": "22050"})
    return model, g.feeds


@pytest.fixture(scope="module")
def pair():
    data = example()[0].SerializeToString()
    return tvm_ext.InferenceSession(data), onnxruntime.InferenceSession(data)


def described(session, *lists):
    meta, lists = session.get_modelmeta(), (*lists, "get_inputs", "get_outputs")
    return (
        [[(x.name, x.type, x.shape) for x in getattr(session, name)()] for name in lists],
        [getattr(meta, name) for name in (*METADATA.split(), "custom_metadata_map")],
        session.get_providers()[-1],
    )


def test_it_describes_a_model_as_onnx_runtime_does(pair):
    ours, theirs = (described(x, "get_overridable_initializers") for x in pair)
    assert ours == theirs


@pytest.mark.parametrize("source", [True, False])
def test_paths_bytes_and_saved_models(pair, tmp_path, source):
    (model, feeds), saved = example(), tmp_path / "m.tvmx"
    onnx.save(model, tmp_path / "m.onnx")
    tvm_ext.compile(model).save(saved, source=source)
    for given in (str(tmp_path / "m.onnx"), saved, saved.read_bytes()):
        session = tvm_ext.InferenceSession(given, providers=["CPUExecutionProvider"])
        assert described(session) == described(pair[1])
        assert_agrees(session.run(None, feeds), pair[1].run(None, feeds))


@pytest.mark.parametrize("names", [None, [], ["up:0"], ["up:0", "scaled:0"]])
def test_it_accepts_what_onnx_runtime_accepts(pair, names):
    x = example()[1]["x"]
    for feeds in (
        {"x": x.tolist(), "steps": [4, 5]},
        {"x": np.asfortranarray(x)[:, ::-1], "steps": np.arange(4)[::2]},
        {"x": onnxruntime.OrtValue.ortvalue_from_numpy(x), "steps": np.arange(2)},
    ):
        assert_agrees(*(x.run(names, feeds, onnxruntime.RunOptions()) for x in pair))


@pytest.mark.parametrize("change", [{"c1": np.array(7)}, {"steps": np.arange(5)}])
def test_a_default_may_be_replaced_and_sizes_of_one_name_may_differ(pair, change):
    feeds = example()[1] | change
    with pytest.warns(UserWarning, match="compiled once more"):
        assert_agrees(*(x.run(None, feeds) for x in pair))


def test_sizes_that_must_agree_are_refused_without_a_compile(monkeypatch):
    g = Graph()
    g.Add(g.input(g.normal(3), ["n"], "a"), g.input(g.normal(4), ["n"], "b"))
    session = tvm_ext.InferenceSession(g.model().SerializeToString())
    monkeypatch.setattr(session._engine, "_compiled", None)
    with pytest.raises(tvm_ext.Error, match=r"input 'b' has shape \[4\].* 3 in input 'a'"):
        session.run(None, g.feeds)


def test_wrong_inputs_are_named_and_the_session_still_works(pair):
    feeds = example()[1]
    x = feeds["x"]
    for wrong in (x.astype(float), x[0], x[:, :2], [[1], [2, 3]], "text", None):
        with pytest.raises(tvm_ext.Error, match="input 'x'"):
            pair[0].run(None, feeds | {"x": wrong})
    for names, given, message in (
        (None, {"x": x}, "input steps"),
        (None, feeds | {"stepz": x}, "no input called 'stepz'"),
        (["up"], feeds, "no output called 'up'"),
        ("up:0", feeds, "must be a list"),
    ):
        with pytest.raises(tvm_ext.Error, match=message):
            pair[0].run(names, given)
    assert_agrees(*(x.run(None, feeds) for x in pair))


def test_sequences_go_in_and_out_as_lists():
    g = Graph()
    g.infos.append(helper.make_tensor_sequence_value_info("items", TensorProto.FLOAT, None))
    model = g.model(g.SequenceInsert("items", g.input(g.normal(2))))
    model.graph.output[0].type.CopyFrom(g.infos[0].type)
    data, feeds = model.SerializeToString(), g.feeds | {"items": [g.normal(3)]}
    pair = tvm_ext.InferenceSession(data), onnxruntime.InferenceSession(data)
    assert described(pair[0]) == described(pair[1])
    assert_agrees(*(x.run(None, feeds)[0] for x in pair))


@pytest.mark.parametrize("kind", [tvm_ext.SessionOptions, onnxruntime.SessionOptions])
def test_options(kind):
    data, options = example()[0].SerializeToString(), kind()
    options.intra_op_num_threads = 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    assert tvm_ext.InferenceSession(data, options)._engine.model.threads == 1
    options.add_session_config_entry("session.set_denormal_as_zero", "1")
    with pytest.raises(tvm_ext.Error, match="set_denormal_as_zero"):
        tvm_ext.InferenceSession(data, sess_options=options)


def test_a_provider_that_cannot_be_used_is_skipped_with_a_warning():
    providers = ["TensorrtExecutionProvider", ("CUDAExecutionProvider", {"device_id": 99})]
    with pytest.warns(UserWarning, match="is skipped") as caught:
        session = tvm_ext.InferenceSession(example()[0].SerializeToString(), providers=providers)
    assert len(caught) == 2 and session.get_providers() == ["CPUExecutionProvider"]


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ([b"\xff\xff"], {}, "not an ONNX model"),
        ([b"PK\x03\x04"], {}, "cut short"),
        (["absent.onnx"], {}, "no such file"),
        ([3], {}, "path or bytes"),
        ([b"", {}], {}, "must be a SessionOptions"),
        ([b""], {"providers": "CPUExecutionProvider"}, "must be a list"),
        ([b""], {"recods": 1}, "'recods' is not supported"),
    ],
)
def test_bad_arguments(arguments, options, message):
    with pytest.raises(tvm_ext.Error, match=message):
        tvm_ext.InferenceSession(*arguments, **options)


def test_progress_shows_on_a_terminal(tmp_path):
    onnx.save(example()[0], tmp_path / "m.onnx")
    code = """import tvm_ext.support.progress as progress, tvm_ext
progress._QUIET_SECONDS = 0
tvm_ext.InferenceSession('m.onnx')"""
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 100))
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, stderr=terminal, check=True)
    os.close(terminal)
    with open(screen, "rb", buffering=0) as shown:
        assert re.search(rb"\d+%.*\d\d:\d\d left", shown.read(4096))
