"""Transposed convolution in image memory, on the `adreno` target."""

import pytest
from graphs import Graph, skip_unless_usable

import tvm_ext
from tvm_ext.bench import workloads

IMAGE, WEIGHTS = "global.texture", "global.texture-weight"


@pytest.fixture(autouse=True)
def adreno(monkeypatch):
    skip_unless_usable("adreno")
    monkeypatch.setattr(Graph, "target", "adreno")


@pytest.mark.parametrize("name", [f"texture-{n}" for n in range(1, 7)])
def test_workload(name):
    (workload,) = workloads.select("standard", [name])
    bias = ["global"] * workload.entry.get("bias", False)
    assert tvm_ext.memory_scopes(workload.model(), "adreno") == {
        "y": [IMAGE, WEIGHTS, *bias, IMAGE]
    }
    assert tvm_ext.check(workload.model(), "adreno", locate=False)


def chain(dtype="float32", constant=True):
    """Channel counts that fill no texel, and an epilogue that is not finite for absent channels."""
    g = Graph()
    weights = [g.normal(*x, dtype=dtype) for x in [(3, 5, 4, 3), (5, 6, 2, 3), (5, 1, 1)]]
    first, second, divisor = weights if constant else map(g.input, weights)
    x = g.LeakyRelu(g.input(g.normal(2, 3, 5, 7, dtype=dtype)), alpha=0.25)
    y = g.Relu(g.Div(g.ConvTranspose(x, first, strides=[2, 3], pads=[1, 0, -1, 2]), divisor))
    g.ConvTranspose(y, second, g.normal(6, dtype=dtype), strides=[1, 2], dilations=[2, 3])
    return g


@pytest.mark.parametrize("constant", [True, False])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_chained_layers_stay_in_images(dtype, constant):
    g = chain(dtype, constant)
    steps = [x.implementation for x in g.kernels() if x.implementation != "default"]
    assert steps == ["to_image", "texture", "texture", "from_image"]
    tvm_ext.compile(g.model(), "adreno")
    g.verify(rtol=1e-2 if dtype == "float16" else None)


def test_saved_and_over_rpc(tmp_path):
    chain().compile().save(tmp_path / "m.tvmx")
    assert tvm_ext.check(tvm_ext.load(tmp_path / "m.tvmx"))
    assert tvm_ext.check(chain().model(), device="local-adreno")


def test_an_image_past_the_limit_stays_a_buffer():
    g = Graph()
    y = g.ConvTranspose(g.input(g.normal(1, 4, 2, 5000)), g.normal(4, 4, 2, 2), strides=[1, 2])
    g.ConvTranspose(y, g.normal(4, 2, 2, 2), strides=[1, 2], name="wide")
    first, second = tvm_ext.memory_scopes(g.model(), "adreno").values()
    assert (first[-1], set(second)) == (IMAGE, {"global"})
    g.verify()
