"""Memory and time follow the tensors, however large an attribute or a bound is."""

import numpy as np
import pytest
from graphs import Graph, assert_agrees

pytestmark = pytest.mark.usefixtures("each_target")

i64, HUGE, LIMIT = np.int64, 10**9, 1 << 24


@pytest.mark.parametrize(
    "cut",
    [
        lambda g, x: g.Slice(x, i64([0]), i64([HUGE])),
        lambda g, x: g.Slice(x, i64([-(2**35)]), i64([2**33])),
        lambda g, x: g.Slice(x, i64([0]), g.Mod(g.Shape(x, end=1), i64([HUGE]))),
    ],
)
def test_a_slice_with_a_far_end(cut):
    g = Graph()
    x = cut(g, g.input(g.normal(2, 512), ["n", 512]))
    g.Softmax(g.MatMul(x, g.normal(512, 512) / 20))
    g.verify(memory_limit=LIMIT)


@pytest.mark.parametrize("shape", [None, ["n", 3, "h", "w"]])
@pytest.mark.parametrize(
    "window",
    [
        {"strides": [HUGE] * 2, "ceil_mode": 1},
        {"strides": [HUGE] * 2, "auto_pad": "SAME_UPPER"},
        {"strides": [HUGE] * 2, "pads": [HUGE // 2] * 4},
    ],
)
def test_a_pool_wider_than_its_input(window, shape):
    g = Graph()
    x, window = g.normal(2, 3, 5, 7), window | {"kernel_shape": [HUGE] * 2}
    data = g.input(x, shape)
    outputs = [g.AveragePool(data, **window), g.LpPool(data, p=1, **window)]
    outputs += g.MaxPool(data, **window, outputs=2)
    places = x.reshape(6, -1).argmax(1) + 35 * np.arange(6)
    expected = [x.mean((2, 3)), np.abs(x).sum((2, 3)), x.max((2, 3)), places]
    assert_agrees(g.run(*outputs, memory_limit=LIMIT), [y.reshape(2, 3, 1, 1) for y in expected])


@pytest.mark.parametrize("counts_pads", [0, 1])
def test_wide_windows_that_overlap(counts_pads):
    g = Graph()
    window = {"kernel_shape": [40, 2], "pads": [37, 1, 39, 0], "strides": [3, 1]}
    x = g.input(g.normal(1, 2, 9, 4), [1, 2, "h", 4])
    outputs = [g.AveragePool(x, count_include_pad=counts_pads, **window)]
    outputs += g.MaxPool(x, **window | {"kernel_shape": [41, 2], "dilations": [2, 1]}, outputs=2)
    g.verify_with_peer(*outputs)


@pytest.mark.parametrize("channels", [5, "c"])
def test_a_normalisation_over_more_channels_than_there_are(channels):
    g = Graph()
    x = g.normal(1, 5, 2, 2)
    g.LRN(g.input(x, [1, channels, 2, 2]), size=HUGE + 1, alpha=float(HUGE), beta=1.0)
    assert_agrees(g.run(memory_limit=LIMIT), [x / (1 + (x * x).sum(1, keepdims=True))])


@pytest.mark.parametrize("shape", [None, [1, 8, "h", "w"]])
@pytest.mark.parametrize("op", ["strided", "dilated", "transposed"])
def test_a_convolution_that_reaches_far(op, shape):
    g, far = Graph(), 10**5
    x, w = g.normal(1, 8, 4, 4), g.normal(8, 8, 3, 3)
    data = g.input(x, shape)
    centre = np.einsum("nchw,oc->nohw", x, w[:, :, 1, 1])
    if op == "dilated":
        g.Conv(data, w, dilations=[far] * 2, pads=[far] * 4)
    elif op == "transposed":
        g.ConvTranspose(data, w.swapaxes(0, 1), dilations=[far] * 2, pads=[far] * 4)
    else:
        g.Conv(data, w[:, :, 1:2, 1:2], strides=[far] * 2, pads=[far, far, 0, 0])
        centre = np.pad(centre[:, :, :1, :1], [(0, 0), (0, 0), (1, 0), (1, 0)])
    assert_agrees(g.run(memory_limit=LIMIT), [centre])
