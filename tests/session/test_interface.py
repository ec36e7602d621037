"""The rest of ONNX Runtime's interface, each member beside the real one."""

import inspect
import json
import pickle
import queue
import threading

import numpy as np
import onnx
import onnx.parser
import onnxruntime
import pytest
from graphs import Graph, assert_agrees
from onnxruntime import OrtValue
from onnxruntime.capi import _pybind_state as native

import tvm_ext

KINDS = (tvm_ext.InferenceSession, onnxruntime.InferenceSession)
X = np.arange(6, dtype="float32").reshape(2, 3)


def text(graph):
    return onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]> g {graph}')


@pytest.fixture(scope="module")
def pair():
    model = text(
        "(float[n, 3] x, int64[1] i) => (float[n, 3] y, float[1, 3] row, float sum)"
        "{ y = Neg(x) row = Gather(x, i) sum = ReduceSum<keepdims = 0>(x) }"
    )
    return [kind(model.SerializeToString()) for kind in KINDS]


FEEDS = {"x": X, "i": np.array([1])}


def parameters(thing):
    names = (x for x in dir(thing) if not x.startswith("_") and callable(getattr(thing, x)))
    return {x: list(inspect.signature(getattr(thing, x)).parameters) for x in names}


def test_the_public_members_are_the_same(pair):
    ours, theirs = map(parameters, pair)
    assert ours.keys() == theirs.keys()
    assert {x for x in ours if ours[x] != theirs[x]} <= {"create_ortvalue_from_shape_and_type"}
    ours, theirs = (parameters(x.io_binding()) for x in pair)
    assert ours == theirs | {"bind_state": ["ties", "length"]}


def test_the_small_members_answer_alike(pair):
    def answers(session):
        session.set_providers(["CPUExecutionProvider"])
        session.disable_fallback()
        made = session.create_ortvalue_from_shape_and_type([2], np.float32, "cpu")
        places = [*session.get_input_memory_infos(), *session.get_output_memory_infos()]
        return [
            (session.get_providers(), session.get_provider_options(), session.get_tuning_results()),
            (session.end_profiling(), session.get_profiling_start_time_ns(), made.shape()),
            [(x.name, x.device_id) for x in places],
            [x.ep_name for x in session.get_input_epdevices()],
            type(session.get_session_options()),
        ]

    assert answers(pair[0]) == answers(pair[1])


def test_ort_values_outlive_their_wrappers(pair):
    given = {name: OrtValue.ortvalue_from_numpy(x) for name, x in FEEDS.items()}
    ours, theirs = ([x.numpy() for x in y.run_with_ort_values(None, given)] for y in pair)
    pair[0].run(None, FEEDS | {"x": X + 1})
    assert_agrees(ours, theirs)
    feeds, fetches = native.OrtValueVector(), native.OrtValueVector()
    for value in given.values():
        feeds.push_back(value._get_c_value())
    pair[0].run_with_ortvaluevector(None, [*given], feeds, ["y"], fetches, [])
    assert_agrees([fetches[0].numpy()], [-X])


def test_bound_memory_is_read_and_written_in_each_run(pair):
    def results(session):
        x, y, binding = X.copy(), np.zeros_like(X), session.io_binding()
        row = OrtValue.ortvalue_from_shape_and_type([1, 3], np.float32)
        binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
        binding.bind_cpu_input("i", np.array([1]))
        binding.bind_output("sum")
        binding.bind_output("y", "cpu", 0, 1, y.shape, y.ctypes.data)
        binding.bind_ortvalue_output("row", row)
        session.run_with_iobinding(binding)
        first = binding.copy_outputs_to_cpu()
        x *= 3
        binding.bind_ortvalue_input("i", OrtValue.ortvalue_from_numpy(place := np.array([0])))
        session.run_with_iobinding(binding)
        last = [x.numpy().copy() for x in binding.get_outputs()]
        return [*first, y, row.numpy(), *last, place, binding.get_outputs_as_ortvaluevector()[0]]

    ours, theirs = map(results, pair)
    assert_agrees(ours[:-1], theirs[:-1])
    assert ours[-1].numpy() == 45


def test_bound_memory_of_another_shape_is_never_written(pair):
    binding, y, row = pair[0].io_binding(), np.zeros(5, "f"), np.zeros((1, 3), "f")
    for name, value in FEEDS.items():
        binding.bind_cpu_input(name, value)
    binding.bind_output("row", "cpu", 0, np.float32, row.shape, row.ctypes.data)
    binding.bind_output("y", "cpu", 0, np.float32, y.shape, y.ctypes.data)
    with pytest.raises(RuntimeError, match=r"'y' is float32\[2, 3\].* float32\[5\]"):
        pair[0].run_with_iobinding(binding)
    assert not y.any() and not row.any()


def test_run_async_calls_back_with_outputs_or_an_error(pair):
    answers = queue.Queue()
    pair[0].run_async(["y"], FEEDS, lambda *x: answers.put(x), "first")
    outputs, *rest = answers.get(timeout=60)
    assert_agrees(outputs, [-X])
    assert rest == ["first", ""]
    pair[0].run_async(None, FEEDS | {"x": X.T}, lambda *x: answers.put(x), "second")
    outputs, data, message = answers.get(timeout=60)
    assert (outputs, data) == ([], "second") and "input 'x'" in message


def test_terminate_ends_a_loop_and_the_session_lives_on():
    model = text(
        """(float[2] x, int64 n) => (float[2] y) <bool go = {1}> { y = Loop(n, go, x) <body =
        b (int64 i, bool c, float[2] a) => (bool d, float[2] e) { d = Identity(c) e = Sin(a) }> }"""
    )
    session, options = tvm_ext.InferenceSession(model.SerializeToString()), onnxruntime.RunOptions()
    threading.Timer(0.2, setattr, (options, "terminate", True)).start()
    with pytest.raises(native.Fail, match="terminate"):
        session.run(None, {"x": X[0, :2], "n": np.array(2**39)}, options)
    options.terminate = False
    outputs = session.run(None, {"x": X[0, :2], "n": np.array(1)}, options)
    assert_agrees(outputs, [np.sin(X[0, :2])])


@pytest.mark.parametrize(
    ("names", "feeds"),
    [
        (None, {"x": X}),
        (None, FEEDS | {"z": X}),
        (["z"], FEEDS),
        (None, FEEDS | {"x": X.T}),
        (None, FEEDS | {"x": X.astype(float)}),
        (None, FEEDS | {"x": "text"}),
        (None, FEEDS | {"i": np.array([9])}),
    ],
)
def test_a_clause_for_its_error_in_a_run_catches_ours(pair, names, feeds):
    with pytest.raises(Exception) as theirs:
        pair[1].run(names, feeds)
    with pytest.raises(theirs.type) as ours:
        pair[0].run(names, feeds)
    sent = pickle.loads(pickle.dumps(ours.value))
    assert isinstance(sent, tvm_ext.Error) and isinstance(sent, theirs.type)


@pytest.mark.parametrize(
    "model",
    ["absent.onnx", b"\xff\xff", 3, text("(float x) => (float y) { y = Novel(x) }")],
    ids=type,
)
def test_a_clause_for_its_error_in_loading_catches_ours(model):
    model = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    with pytest.raises(Exception) as theirs:
        onnxruntime.InferenceSession(model)
    with pytest.raises(theirs.type) as ours:
        tvm_ext.InferenceSession(model)
    assert isinstance(ours.value, tvm_ext.Error)


@pytest.mark.filterwarnings("ignore:the model is compiled once more")
def test_a_scalar_may_have_axes():
    model = text("(float[3] x, float s) => (float[3] y, float z) { y = Mul(x, s) z = Neg(s) }")
    sessions = [kind(model.SerializeToString()) for kind in KINDS]
    for shape in ((1,), (), (3,), (1, 1), (1,)):
        feeds = {"x": X[1], "s": np.full(shape, 2, "f")}
        assert_agrees(*(x.run(None, feeds) for x in sessions))


@pytest.mark.parametrize("way", ["shared", "external", "external, absent", "files"])
def test_weights_from_the_options_replace_the_models(way, tmp_path):
    g, path, options = Graph(), tmp_path / "m.onnx", onnxruntime.SessionOptions()
    g.Add(g.MatMul(g.input(X), g.normal(3, 400)), g.normal(400))
    split = {"save_as_external_data": True, "all_tensors_to_one_file": False}
    onnx.save(g.model(), path, **({} if way == "shared" else split))
    plain = tvm_ext.InferenceSession(path, onnxruntime.SessionOptions()).run(None, g.feeds)
    value = OrtValue.ortvalue_from_numpy(weights := g.normal(3, 400))
    if way == "shared":
        options.add_initializer("c0", value)
    elif way == "files":
        data = [weights, (tmp_path / "c1").read_bytes()]
        options.add_external_initializers_from_files_in_memory(["c0", "c1"], data, [4800, 1600])
    else:
        options.add_external_initializers(["c0"], [value])
    if way == "external, absent":
        (tmp_path / "c0").unlink()
    outputs = tvm_ext.InferenceSession(path, options).run(None, g.feeds)
    assert_agrees(outputs, [X @ weights + onnx.numpy_helper.to_array(g.initializers[1])])
    assert not np.allclose(outputs, plain)


def test_the_files_that_options_ask_for_are_written(tmp_path):
    model = text("(float[2, 3] x) => (float[2, 3] y) { y = Neg(x) }")
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "better.onnx")
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "trace")
    session = tvm_ext.InferenceSession(model.SerializeToString(), options)
    session.run(None, {"x": X})
    with open(session.end_profiling()) as file:
        opening, kernel, run = json.load(file)
    assert (opening["name"], run["name"]) == ("session_initialization", "model_run")
    assert kernel["args"]["output_type_shape"] == [{"float32": [2, 3]}]
    assert run["ts"] <= kernel["ts"] and kernel["dur"] <= run["dur"]
    again = onnxruntime.InferenceSession(tmp_path / "better.onnx")
    assert_agrees(again.run(None, {"x": X}), [-X])


def test_a_merged_decoder_is_compiled_once(recwarn):
    model = text(
        """(float[n, 3] x, float[n, 3] past, bool[1] cached) => (float[n, 3] y) { y = If(cached)
        <then_branch = a () => (float[] p) { p = Add(x, past) },
         else_branch = b () => (float[] q) { q = Neg(x) }> }"""
    )
    sessions = [kind(model.SerializeToString()) for kind in KINDS]
    for past in (X[:0], X):
        feeds = {"x": X, "past": past, "cached": np.array([len(past) > 0])}
        assert_agrees(*(x.run(None, feeds) for x in sessions))
    assert not recwarn
