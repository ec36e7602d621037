"""Every implementation, with any of its parameter choices and on any vector width, is right."""

import dataclasses

import cases
import numpy as np
import pytest
from random_choices import Trial

import tvm_ext
from tvm_ext.hardware import targets

pytestmark = pytest.mark.filterwarnings("ignore:ConvTranspose with SAME")

# Vector bytes and registers of NEON, AVX2 and AVX-512. LLVM splits or pads them for this host.
REGISTER_FILES = [(16, 32), (32, 16), (64, 32)]


@pytest.fixture
def verify(monkeypatch, tmp_path, seed, fenced):
    """Compiles for a random machine with a random choice, and with the kernel that a test names."""
    random = np.random.default_rng([seed, 1])
    vector_bytes, registers = REGISTER_FILES[random.integers(3)]
    machine = dataclasses.replace(
        targets.machine(tvm_ext.target()),
        vector_bytes=vector_bytes,
        registers=registers,
        l2_bytes=int(random.choice([2 << 10, 16 << 10, 512 << 10])),
    )
    monkeypatch.setattr(targets, "machine", lambda target: machine)

    return lambda make_case, kernel: Trial(monkeypatch, random, tmp_path, kernel).verify(
        make_case, seed
    )


@cases.seeds(36)
def test_conv_transpose(seed, verify):
    name = [*["channel_lanes", "spatial_lanes"] * 4, "naive"][seed % 9]
    verify(cases.conv_transpose, f"conv_transpose.{name}")


@pytest.mark.parametrize("seed", [1009])
def test_narrow_vectors_at_odd_offsets_of_a_window_on_the_stack(seed, verify):
    verify(cases.conv_transpose, "conv_transpose.spatial_lanes")


@cases.seeds(10)
def test_conv_transpose_with_few_channels(seed, verify):
    verify(cases.few_channels, "conv_transpose.spatial_lanes")


@cases.seeds(14)
def test_conv(seed, verify):
    name = [*["channel_lanes", "spatial_lanes"] * 3, "naive"][seed % 7]
    verify(cases.conv, f"conv.{name}")


@cases.seeds(56)
def test_einsum(seed, verify):
    """With no kernel named, the estimates choose."""
    verify(cases.einsum, [*["einsum.gemm", "einsum.stream", None] * 2, "einsum.naive"][seed % 7])


@pytest.mark.parametrize("seed", [2102, 2160])
def test_a_short_outer_axis_with_nothing_to_sum(seed, verify):
    verify(cases.einsum, "einsum.stream")


@cases.seeds(8)
def test_einsum_with_the_batch_last(seed, verify):
    verify(cases.batch_last_product, "einsum.batch_lanes")


@cases.seeds(8)
def test_einsum_with_few_rows(seed, verify):
    verify(cases.few_rows_product, "einsum.gemm")


@cases.seeds(8)
def test_einsum_with_few_vectors(seed, verify):
    verify(cases.few_vectors_product, "einsum.stream")


@cases.seeds(24)
def test_loss(seed, verify):
    verify(cases.loss, "loss.one_pass")


@cases.seeds(10)
def test_softmax(seed, verify):
    verify(cases.softmax, "softmax.blocked")


@cases.seeds(20)
def test_winograd(seed, verify):
    op_type, operator = [("Conv", "conv"), ("ConvTranspose", "conv_transpose")][seed % 2]
    verify(lambda seed: cases.winograd(seed, op_type), f"{operator}.winograd")


@cases.seeds(12)
def test_attention(seed, verify):
    verify(cases.attention, "attention.online")


@cases.seeds(40)
def test_attention_with_few_queries(seed, verify):
    verify(lambda seed: cases.attention(seed, queries=(1, 9)), "attention.online")


@cases.seeds(12)
def test_linear_loss(seed, verify):
    verify(cases.linear_loss, "linear_loss.online")


@cases.seeds(10)
def test_normalisation(seed, verify):
    verify(cases.normalisation, "normalisation.rows")
