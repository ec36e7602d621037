"""Each layer, converted, gives what real MXNet gave."""

import contextlib
import json
import struct

import numpy as np
import onnx
import onnxruntime
import pytest
from fixtures.mxnet.recorded import FOLDER as FIXTURES
from fixtures.mxnet.recorded import LAYERS, NETWORKS, arrays, assert_close, contents, runs
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import tvm_ext
from tvm_ext.errors import NeedsStaticSizes
from tvm_ext.frontend.mxnet import checkpoint
from tvm_ext.frontend.mxnet.convert import Conversion
from tvm_ext.frontend.onnx import onnx_file

# These cannot be written without knowing their input's sizes.
STATIC = {"adaptive-4", "adaptive-(2, 7)", "nearest-concat", "nearest-sum", "squeeze-all"}
STATIC |= {"resize-inexact-scale"}
NO_ARRAYS = struct.pack("<4Q", 0x112, 0, 0, 0)


def converted(files, inputs, symbolic):
    shapes = {
        name: [None if symbolic and axis != 1 else size for axis, size in enumerate(x.shape)]
        for name, x in inputs.items()
    }
    dtypes = {name: x.dtype for name, x in inputs.items()}
    return Conversion(checkpoint.parse(*files), shapes, dtypes).model()


def in_onnx_runtime(model, inputs):
    onnx.checker.check_model(model, full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, inputs)


def assert_as_recorded(name, outputs):
    inputs, wanted = arrays(LAYERS[name]["inputs"]), arrays(LAYERS[name]["outputs"])
    for got, expected in zip(outputs, wanted.values(), strict=True):
        assert_close(got, expected, half=inputs["x"].dtype == "float16")


@pytest.mark.parametrize("name", LAYERS)
def test_layer_in_onnx_runtime(name):
    inputs = arrays(LAYERS[name]["inputs"])
    for symbolic in (False, True):
        is_refused = symbolic and name in STATIC
        with pytest.raises(NeedsStaticSizes) if is_refused else contextlib.nullcontext():
            model = converted(contents(name), inputs, symbolic)
            assert_as_recorded(name, in_onnx_runtime(model, inputs))
    if name != "input-as-output":
        assert [x.name for x in model.graph.output] == list(LAYERS[name]["outputs"])


@pytest.mark.parametrize(
    "name", ["deconvolution-target-2d", "pooling-avg-full-2d", "resize-odd-scale", "embedding"]
)
def test_layer_compiled_with_symbolic_sizes(name):
    inputs = arrays(LAYERS[name]["inputs"])
    model = tvm_ext.compile(converted(contents(name), inputs, symbolic=True))
    assert_as_recorded(name, model.run(inputs))


@pytest.mark.parametrize(
    ("name", "signature"),
    [
        ("dcgan", "noise: float32[noise_batch, 10, noise_height, noise_width]"),
        ("fcn", "data: float32[data_batch, 3, data_height, data_width]"),
        ("gluon", "data: float32[data_batch, 5]"),
    ],
)
def test_network_needs_no_shape_and_runs_in_onnx_runtime(name, signature):
    model = tvm_ext.from_mxnet(FIXTURES / f"{name}-symbol.json")
    assert onnx_file.signature(model).describe() == signature
    layers = {x["name"] for x in json.loads(contents(name)[0])["nodes"] if x["op"] != "null"}
    assert layers <= {node.name for node in model.graph.node}
    for x, y in runs(name):
        assert_close(*in_onnx_runtime(model, {NETWORKS[name]: x}), y)


@pytest.mark.parametrize(("name", "shape"), [("crop", (1, 4, 2, 6)), ("crop-centre", (1, 4, 5, 2))])
def test_crop_of_too_small_an_image_fails_at_run_time(name, shape):
    inputs = {"x": np.zeros(shape, "float32")}
    model = converted(contents(name), inputs, symbolic=True)
    with pytest.raises(Exception, match="cannot be reshaped"):
        in_onnx_runtime(model, inputs)


def one_layer(op, inputs, **attributes):
    nodes = [{"op": "null", "name": name} for name in inputs]
    edges, texts = [[n, 0] for n in range(len(inputs))], {k: str(x) for k, x in attributes.items()}
    nodes.append({"op": op, "name": "layer", "attrs": texts, "inputs": edges})
    return json.dumps({"nodes": nodes, "heads": [[len(inputs), 0]]}), NO_ARRAYS


@settings(max_examples=60)
@given(*(st.integers(1, 4) for _ in range(4)), st.integers(0, 3), st.integers(0, 5), st.booleans())
def test_deconvolution_is_a_cropped_scatter(size, kernel, stride, dilation, adj, crop, by_target):
    x, w = np.arange(1, size + 1, dtype="float32"), 10 ** np.arange(kernel, dtype="float32")
    full = np.zeros((size - 1) * stride + (kernel - 1) * dilation + 1, "float32")
    for i, j in np.ndindex(size, kernel):
        full[i * stride + j * dilation] += x[i] * w[j]
    if by_target:
        assume(crop < len(full))
        wanted = full[(crop + 1) // 2 :][: len(full) - crop]
        options = {"target_shape": wanted.shape}
    else:
        assume(2 * crop < len(full) + adj % stride)
        wanted = np.pad(full, (0, adj % stride))[crop : -crop or None]
        options = {"pad": (crop,), "adj": (adj % stride,)}
    options |= {"kernel": (kernel,), "stride": (stride,), "dilate": (dilation,), "num_filter": 1}
    inputs = {"x": x[None, None], "w": w[None, None]}
    for symbolic in (False, True):
        model = converted(one_layer("Deconvolution", inputs, **options), inputs, symbolic)
        np.testing.assert_array_equal(in_onnx_runtime(model, inputs)[0], wanted[None, None])


@settings(max_examples=80)
@given(
    *(st.integers(1, most) for most in (8, 4, 3)),
    st.integers(0, 2),
    st.sampled_from(["max", "sum", "avg"]),
    *(st.booleans() for _ in range(3)),
)
def test_pooling_is_a_loop_over_windows(size, kernel, stride, pad, kind, full, counted, symbolic):
    x, room = -(np.arange(1, size + 1, dtype="float32") ** 2), size + 2 * pad - kernel
    starts = range(-pad, -pad + room + (stride if full else 1), stride)
    windows = [x[max(start, 0) : max(start + kernel, 0)] for start in starts]
    assume(room >= 0 and all(map(len, windows)))
    wanted = np.float32([window.max() if kind == "max" else window.sum() for window in windows])
    if kind == "avg":
        padded = [min(kernel, size + pad - start) for start in starts]
        wanted /= np.float32(padded if counted else list(map(len, windows)))
    options = {"kernel": (kernel,), "stride": (stride,), "pad": (pad,), "pool_type": kind}
    options |= {"pooling_convention": "full" if full else "valid", "count_include_pad": counted}
    inputs = {"x": x[None, None]}
    files = one_layer("Pooling", inputs, **options)
    try:
        model = converted(files, inputs, symbolic)
    except NeedsStaticSizes:
        model = converted(files, inputs, False)
    assert_close(*in_onnx_runtime(model, inputs), wanted[None, None])
