"""Opening ONNX files: the forms that exporters write, and the ones that are broken."""

import os

import numpy as np
import onnx
import pytest
import tvm
from graphs import Graph, assert_agrees
from onnx import helper

import tvm_ext


@pytest.fixture
def g():
    g = Graph()
    x = g.input(g.normal(2, 8, 5), ["n", 8, "length"])
    g.Relu(g.ConvTranspose(x, g.normal(8, 16, 4), strides=[2]))
    return g


def verify(source, g):
    assert_agrees(tvm_ext.compile(source).run(g.feeds), g.expected())


def test_from_onnx_gives_plain_relax(g):
    mod = tvm_ext.from_onnx(g.model(), shapes={"x0": (1, 8, 3)})
    assert "R.nn.conv1d_transpose" in mod.script()
    assert [int(n) for n in mod["main"].ret_ty.shape.values] == [1, 16, 8]
    assert all(isinstance(func, tvm.relax.Function) for func in mod.functions.values())


def test_missing_file(tmp_path):
    with pytest.raises(tvm_ext.Error, match=r"absent\.onnx: no such file"):
        tvm_ext.compile(tmp_path / "absent.onnx")
    with pytest.raises(tvm_ext.Error, match="is a folder"):
        tvm_ext.compile(tmp_path)


@pytest.mark.parametrize("content", [b"", b"not a model\n", b"PK\x03\x04" + bytes(50), b"{}"])
def test_file_that_is_not_onnx(tmp_path, content):
    (tmp_path / "m.onnx").write_bytes(content)
    with pytest.raises(tvm_ext.Error, match=r"m\.onnx: is not an ONNX model"):
        tvm_ext.compile(tmp_path / "m.onnx")


def test_every_truncation_is_refused(g, tmp_path):
    whole = g.model().SerializeToString()
    for length in range(len(whole)):
        (tmp_path / "m.onnx").write_bytes(whole[:length])
        with pytest.raises(tvm_ext.Error, match=r"m\.onnx: .*cut short"):
            tvm_ext.from_onnx(tmp_path / "m.onnx")


def test_unsupported_operators_are_listed_at_once():
    g = Graph()
    g.Relu(g.Spin(g.Twist(g.Spin(g.input(g.normal(3)), name="first"))), domain="acme")
    with pytest.raises(tvm_ext.Error) as caught:
        tvm_ext.compile(g.model())
    assert str(caught.value) == (
        "unsupported operators: Spin (nodes 'first', 'Spin_2'), Twist (node 'Twist_1'), "
        "acme.Relu (node 'Relu_3')"
    )


def test_dangling_input_is_named():
    g = Graph()
    g.Add(g.input(g.normal(3)), "ghost", name="sum")
    with pytest.raises(tvm_ext.Error, match=r"node 'sum' .*'ghost' is not produced"):
        tvm_ext.compile(g.model())


def test_initializer_with_too_little_data(g):
    model = g.model()
    model.graph.initializer[0].raw_data = bytes(8)
    with pytest.raises(tvm_ext.Error, match="initializer 'c0' cannot be read"):
        tvm_ext.compile(model)


def save_external(g, folder):
    folder.mkdir()
    onnx.save(g.model(), folder / "m.onnx", save_as_external_data=True, location="weights.bin")
    return folder / "m.onnx"


def test_external_data(g, tmp_path):
    path = save_external(g, tmp_path / "model")
    verify(path, g)
    data = path.with_name("weights.bin")
    data.write_bytes(data.read_bytes()[:100])
    with pytest.raises(tvm_ext.Error, match="external data cannot be read"):
        tvm_ext.compile(path)


@pytest.mark.parametrize("way_out", ["parent", "absolute", "link"])
def test_external_data_cannot_leave_the_folder(g, tmp_path, way_out):
    path = save_external(g, tmp_path / "model")
    outside = path.with_name("weights.bin").rename(tmp_path / "weights.bin")
    path.with_name("link.bin").symlink_to(outside)
    location = {"parent": "../weights.bin", "absolute": str(outside), "link": "link.bin"}[way_out]
    model = onnx.load(path, load_external_data=False)
    model.graph.initializer[0].external_data[0].value = location
    path.write_bytes(model.SerializeToString())
    with pytest.raises(tvm_ext.Error, match="external data cannot be read"):
        tvm_ext.compile(path)


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_a_model_and_its_data_may_be_links_into_one_folder(g, tmp_path, link):
    path = save_external(g, tmp_path / "blobs")
    (tmp_path / "snapshot").mkdir()
    for name in (path.name, "weights.bin"):
        link(path.with_name(name), tmp_path / "snapshot" / name)
    verify(tmp_path / "snapshot" / path.name, g)


def test_new_external_data_is_not_mistaken_for_the_old(g, tmp_path):
    path = save_external(g, tmp_path / "model")
    first, data = tvm_ext.compile(path), path.with_name("weights.bin")
    (-np.fromfile(data, np.float32)).tofile(data)
    assert_agrees(tvm_ext.compile(path).run(g.feeds), tvm_ext.compile(onnx.load(path)).run(g.feeds))
    path.write_bytes(b"overwritten")
    first.save(tmp_path / "first.tvmx")
    assert_agrees(tvm_ext.load(tmp_path / "first.tvmx").run(g.feeds), g.expected())


@pytest.mark.parametrize("indices", [[1, 5], [[0, 1], [1, 2]]])
def test_a_sparse_initializer(indices):
    g = Graph()
    g.Add(g.input(g.normal(2, 3)), "w")
    model, values = g.model(), onnx.numpy_helper.from_array(np.float32([5, 7]), "w")
    places = onnx.numpy_helper.from_array(np.array(indices))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, places, [2, 3]))
    expected = g.feeds["x0"] + np.float32([[0, 5, 0], [0, 0, 7]])
    assert_agrees(tvm_ext.compile(model).run(g.feeds), [expected])
    assert model.graph.sparse_initializer


def test_initializers_listed_as_inputs_are_constants(g):
    model = g.model()
    model.graph.input.append(helper.make_tensor_value_info("c0", 1, [8, 16, 4]))
    verify(model, g)


def test_stale_annotations_are_ignored(g):
    model = g.model()
    model.graph.value_info.append(helper.make_tensor_value_info(g.nodes[0].output[0], 1, [7, 7]))
    model.graph.output[0].CopyFrom(helper.make_tensor_value_info(g.nodes[1].output[0], 1, [1]))
    verify(model, g)


def test_an_input_with_no_shape_is_compiled_on_first_use(g):
    model = g.model()
    model.graph.input[0].type.tensor_type.ClearField("shape")
    verify(model, g)


def test_local_functions_and_the_newest_opset(g):
    g.opset = onnx.defs.onnx_opset_version()
    model = g.model()
    ports = ["x0", "c0"], [g.nodes[-1].output[0]]
    model.functions.append(helper.make_function("mine", "Up", *ports, g.nodes, model.opset_import))
    model.opset_import.append(helper.make_opsetid("mine", 1))
    del model.graph.node[:]
    model.graph.node.append(helper.make_node("Up", *ports, domain="mine"))
    verify(model, g)


@pytest.mark.parametrize("name", ['a"); exit(1); //', "%s%n\\", "名前 \n", "0", "x" * 5000])
def test_odd_names_stay_text(name, tmp_path):
    g = Graph()
    scores = g.input(g.normal(2, 3), [name, 3], name=name)
    g.SoftmaxCrossEntropyLoss(g.Neg(scores), g.input([0, 2], [name]), name=name)
    g.verify().save(tmp_path / "m.tvmx")
    model = tvm_ext.load(tmp_path / "m.tvmx")
    assert_agrees(model.run(g.feeds), g.expected())
    with pytest.raises(tvm_ext.Error, match="target 7") as caught:
        model.run(g.feeds | {"x1": np.int64([7, 0])})
    assert repr(name)[:50] in str(caught.value)
