"""Every GPU implementation, with any of its parameter choices and either block size, is right."""

import dataclasses

import cases
import numpy as np
import pytest
from graphs import Graph, skip_unless_usable
from random_choices import Trial

import tvm_ext
from tvm_ext.hardware import targets

pytestmark = pytest.mark.filterwarnings("ignore:ConvTranspose with SAME")


@pytest.fixture(params=["opencl", "cuda"])
def verify(request, monkeypatch, tmp_path, seed):
    """Half the cases take the tiles of a large GPU, whatever this one is."""
    skip_unless_usable(request.param)
    random = np.random.default_rng([seed, 2])
    machine = targets.machine(tvm_ext.target(["cuda", "opencl"][random.integers(2)]))
    threads = int(random.choice([64, 256, 256]))
    machine = dataclasses.replace(
        machine, kind=request.param, threads=threads, shared_bytes=16 << 10, oldest=0, newest=0
    )
    monkeypatch.setattr(targets, "machine", lambda target: machine)
    monkeypatch.setattr(Graph, "target", request.param)

    return lambda make_case, kernel: Trial(monkeypatch, random, tmp_path, kernel).verify(
        make_case, seed
    )


@cases.seeds(18)
def test_conv_transpose(seed, verify):
    name = [*["tiled", "direct"] * 2, *["tiled", "patch"] * 2, "naive"][seed % 9]
    verify(cases.conv_transpose, f"conv_transpose.{name}")


@cases.seeds(8)
def test_conv(seed, verify):
    verify(cases.conv, ["conv.tiled", "conv.patch", "conv.tiled", "conv.direct"][seed % 4])


@cases.seeds(28)
def test_einsum(seed, verify):
    name = [*["tiled", "stream", "tiled"] * 2, "naive"][seed % 7]
    verify(cases.einsum, f"einsum.{name}")


@cases.seeds(12)
def test_loss(seed, verify):
    verify(cases.loss, "loss.one_pass")


@cases.seeds(6)
def test_softmax(seed, verify):
    verify(cases.softmax, "softmax.online")


@pytest.fixture(params=["opencl", "cuda"])
def on_default_machine(request, monkeypatch, tmp_path, seed):
    skip_unless_usable(request.param)
    monkeypatch.setattr(Graph, "target", request.param)
    random = np.random.default_rng([seed, 3])
    return lambda make, kernel: Trial(monkeypatch, random, tmp_path, kernel).verify(make, seed)


@pytest.fixture
def verify_product(seed, monkeypatch, tmp_path):
    def verify(target, implementation):
        skip_unless_usable(target)
        monkeypatch.setattr(Graph, "target", target)
        operator = ["conv_transpose", "conv", "einsum"][seed % 3]
        random = np.random.default_rng([seed, 3])
        trial = Trial(monkeypatch, random, tmp_path, f"{operator}.{implementation}")
        trial.verify(getattr(cases, operator), seed)

    return verify


@cases.seeds(18)
def test_private_tiles(seed, verify_product):
    verify_product("opencl", "private_tiles")


def test_one_threads_long_softmax_does_not_drift(monkeypatch):
    skip_unless_usable("opencl")
    monkeypatch.setattr(Graph, "target", "opencl")
    g, scores = Graph(), np.full((1, 3_000_000), -0.1, np.float32)
    scores[0, 0] = 0
    g.Softmax(g.input(scores))
    np.testing.assert_allclose(g.run()[0], g.expected()[0], rtol=2e-6)


@cases.seeds(24)
def test_tensor_cores(seed, verify_product):
    verify_product("cuda", "tensor_cores")


@cases.seeds(12)
def test_attention_on_tensor_cores(seed, monkeypatch, tmp_path):
    skip_unless_usable("cuda")
    monkeypatch.setattr(Graph, "target", "cuda")
    trial = Trial(monkeypatch, np.random.default_rng([seed, 3]), tmp_path, "attention.tensor_cores")
    dtype = ["float32", "float16", "float32"][seed % 3]
    trial.verify(lambda n: cases.attention(n, dtype, multiple=[8, 1][seed % 2]), seed)


@cases.seeds(16)
def test_fused_kernels_and_transposes(seed, on_default_machine):
    kernel = ["attention.online", "linear_loss.online", "normalisation.rows", "einsum.transpose"]
    kernel = kernel[seed % 4]
    on_default_machine(
        getattr(cases, kernel.partition(".")[0]) if seed % 4 < 3 else cases.transpose, kernel
    )


def test_online_attention_on_tensor_cores_with_many_keys(monkeypatch, tmp_path):
    skip_unless_usable("cuda")
    monkeypatch.setattr(Graph, "target", "cuda")

    def attention(_):
        g = Graph()
        queries, keys, values = (g.input(g.normal(*x)) for x in [(20, 8), (8, 150), (150, 8)])
        g.MatMul(g.Softmax(g.MatMul(queries, keys)), values)
        return g

    Trial(monkeypatch, np.random.default_rng(0), tmp_path, "attention.online").verify(attention, 0)
