"""Checkpoints in our compiler: the predictor and the command line."""

import json
import shutil

import numpy as np
import onnx
import pytest
from fixtures.mxnet.recorded import FOLDER, LAYERS, arrays, assert_close, contents, runs
from graphs import Graph
from processes import command_line, python

from tvm_ext import Error, Predictor
from tvm_ext.compiler import driver
from tvm_ext.frontend.onnx import onnx_file


@pytest.fixture(scope="module")
def fcn():
    return Predictor(*contents("fcn"), {"data": (1, 3, 12, 10), "softmax_label": (1, 12, 10)})


@pytest.fixture(scope="module")
def artifact(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dcgan")
    for path in FOLDER.glob("dcgan-*"):
        shutil.copy(path, folder)
    command_line("compile", folder / "dcgan-0000.params", "--shape=noise=1,10,1,1", "--no-source")
    return folder / "dcgan.tvmx"


def output(predictor, **inputs):
    predictor.forward(**inputs)
    return predictor.get_output(0)


def test_reshaping_compiles_nothing_and_keeps_the_outputs(fcn, monkeypatch):
    monkeypatch.setattr(driver.Job, "build", None)
    (x, y), (other_x, other_y) = runs("fcn")
    fcn.forward(data=x, softmax_label=np.zeros(1))
    assert_close(output(fcn.reshape({"data": other_x.shape}), data=other_x), other_y)
    assert_close(fcn.get_output(0), y)
    fcn.reshape({"data": x.shape})  # for the other tests


def test_reshape_works_in_place_and_refuses_the_old_shapes():
    (x, _), (other_x, other_y) = runs("fcn")
    symbol, params = contents("fcn")
    predictor = Predictor(
        symbol_file=symbol,
        param_raw_bytes=params,
        input_shapes={"data": x.shape},
        dev_type="cpu_pinned",
    )
    with pytest.raises(Error, match="call `reshape`"):
        predictor.forward(data=other_x)
    predictor.reshape({"data": other_x.shape})
    assert_close(output(predictor, data=other_x.ravel()), other_y)
    with pytest.raises(Error, match="call `reshape`"):
        predictor.forward(data=x)
    with pytest.raises(Error, match="symbol_json or symbol_file, not both"):
        Predictor(symbol, params, {}, symbol_file=symbol)


def test_a_graph_that_needs_its_sizes_is_compiled_again():
    case = LAYERS["adaptive-4"]
    predictor = Predictor(*contents("adaptive-4"), {"x": (1, 4, 4, 4)})
    inputs, (wanted,) = arrays(case["inputs"]), arrays(case["outputs"]).values()
    assert_close(output(predictor.reshape({"x": inputs["x"].shape}), **inputs), wanted)


def test_gluon_export():
    x, y = runs("gluon")[1]
    assert_close(output(Predictor(*contents("gluon"), {"data": x.shape}), data=x), y)


def test_inputs_are_converted_but_never_reordered(fcn):
    x, y = runs("fcn")[0]
    for given in (x.astype("float64"), x[0], x.ravel(), x.tolist()):
        assert_close(output(fcn, data=given), y)
    fcn.get_output(0).fill(0)
    assert_close(fcn.get_output(0), y)
    with pytest.raises(Error, match=r"has shape \[12, 10, 3\], but the predictor takes"):
        fcn.forward(data=x[0].transpose(1, 2, 0))
    with pytest.raises(Error, match="call forward first"):
        fcn.get_output(0)


def test_type_dict():
    inputs = arrays(LAYERS["batch-norm-half"]["inputs"])
    (wanted,) = arrays(LAYERS["batch-norm-half"]["outputs"]).values()
    shapes, types = {"x": wanted.shape}, {"x": np.float16}
    predictor = Predictor(*contents("batch-norm-half"), shapes, type_dict=types)
    assert_close(output(predictor, **inputs), wanted)


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda p: p.forward(), "no value was given for the input data"),
        (lambda p: p.forward(date=0), "did you mean 'data'"),
        (lambda p: p.forward(data="text"), "not real numbers"),
        (lambda p: p.get_output(1), "there is no output 1"),
        (lambda p: p.reshape({"data": (1, 4, 8, 8)}), r"node 'conv0' \(Convolution\): its weight"),
        (lambda p: p.set_monitor_callback(3), "must be a function"),
        (lambda p: Predictor(*contents("fcn"), {}, "tpu"), "dev_type must be one of"),
        (lambda p: Predictor(*contents("fcn"), {}, "gpu", 1), "only dev_id 0"),
        (lambda p: Predictor("fcn-symbol.json", b"", {}), "symbol_json: not valid JSON"),
    ],
)
def test_misuse_is_refused(fcn, misuse, message):
    with pytest.raises(Error, match=message):
        misuse(fcn)


def test_monitor_sees_what_mxnets_does():
    case = LAYERS["monitored"]
    inputs = arrays(case["inputs"])
    predictor, seen = Predictor(*contents("monitored"), {"x": inputs["x"].shape}), {}
    for key in ("monitor", "monitor_all"):
        predictor.set_monitor_callback(seen.__setitem__, monitor_all=key == "monitor_all")
        assert_close(output(predictor, **inputs), *arrays(case["outputs"]).values())
        # Dropout's mask is for training, and MXNet only numbers the inputs of some layers.
        recorded = {k.replace("input0", "data"): x for k, x in case[key].items() if "mask" not in k}
        assert seen.keys() == recorded.keys()
        for name, wanted in arrays(recorded).items():
            assert_close(seen.pop(name), wanted)
    predictor.set_monitor_callback(None)
    predictor.forward(**inputs)
    assert not seen


def test_any_saved_model_is_a_predictor(tmp_path):
    g, seen = Graph(), {}
    g.Neg(g.Relu(g.input(g.normal(2), ["n"]), name="relu"), name="neg")
    g.compile().save(tmp_path / "m.tvmx")
    predictor = Predictor.from_artifact(tmp_path / "m.tvmx")
    predictor.set_monitor_callback(lambda name, array: seen.update({name: array.tolist()}))
    assert output(predictor, x0=[1, -2, 3]).tolist() == [-1, 0, -3]
    assert seen == {"relu:0": [1, 0, 3], "neg:0": [-1, 0, -3]}
    with pytest.raises(Error, match="the predictor takes"):
        predictor.reshape({"x0": (2,)}).forward(x0=[1, -2, 3])


def test_artifact_predicts_without_the_compiler(artifact, tmp_path):
    code = """
        import sys
        import numpy as np, tvm_ext
        predictor = tvm_ext.Predictor.from_artifact(sys.argv[1])
        predictor.forward(noise=np.load(sys.argv[2])["x0"])
        np.save(sys.argv[3], predictor.get_output(0))
        tvm_ext.load_ndarray_file(open(sys.argv[4], "rb").read())
        print({"tvm", "onnx", "onnxruntime"} & set(sys.modules))
    """
    paths = artifact, FOLDER / "dcgan.npz", tmp_path / "y.npy", FOLDER / "arrays-dict.nd"
    assert python(code, *paths) == "set()\n"
    assert_close(np.load(tmp_path / "y.npy"), runs("dcgan")[0][1])


def test_artifact_says_what_it_cannot_do(artifact):
    predictor = Predictor.from_artifact(artifact)
    with pytest.raises(Error, match=r"the model takes \[1, 10, 1, 1\]"):
        predictor.reshape({"noise": (2, 10, 1, 1)})
    with pytest.raises(Error, match="saved without its source"):
        predictor.set_monitor_callback(print)


def test_convert_command(tmp_path):
    for path in FOLDER.glob("fcn-*"):
        shutil.copy(path, tmp_path)
    symbol, params = tmp_path / "fcn-symbol.json", tmp_path / "fcn-0000.params"
    done = command_line("convert", symbol, "--shape", "data=0,3,9,15", "--json")
    assert json.loads(done.stdout)["outputs"] == ["softmax_output"]
    written = onnx_file.signature(onnx.load(tmp_path / "fcn.onnx"))
    assert written.describe() == "data: float32[data_batch, 3, 9, 15]"
    refused = command_line("convert", symbol, "-o", params, status=2)
    assert "is one of the files being read" in refused.stderr
