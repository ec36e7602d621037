"""Every implementation, with any of its parameter choices and on any vector width, is right."""

import dataclasses

import cases
import numpy as np
import pytest
from graphs import RTOL
from random_choices import prefer, verify_case

import tvm_ext
from tvm_ext.hardware import targets

pytestmark = pytest.mark.filterwarnings("ignore:ConvTranspose with SAME")

# Vector bytes and registers of NEON, AVX2 and AVX-512. LLVM splits or pads them for this host.
REGISTER_FILES = [(16, 32), (32, 16), (64, 32)]


@pytest.fixture
def verify(monkeypatch, seed):
    """Compiles for a random machine with a random choice, preferring one implementation."""
    random = np.random.default_rng([seed, 1])
    vector_bytes, registers = REGISTER_FILES[random.integers(3)]
    machine = dataclasses.replace(
        targets.machine(tvm_ext.target()),
        vector_bytes=vector_bytes,
        registers=registers,
        l2_bytes=int(random.choice([2 << 10, 16 << 10, 512 << 10])),
    )
    monkeypatch.setattr(targets, "machine", lambda target: machine)

    def verify(case, preferred=None, rtol=None, kernel=None):
        prefer(monkeypatch, random, preferred)
        verify_case(case, rtol)
        if kernel:
            listed = case.kernels()
            is_used = kernel in [f"{x.operator}.{x.implementation}" for x in listed]
            assert is_used or (machine.l2_bytes < 20_000 and "no form" in str(listed))

    return verify


@cases.seeds(36)
def test_conv_transpose(seed, verify):
    preferred = [*["channel_lanes", "spatial_lanes"] * 4, "naive"][seed % 9]
    verify(cases.convolution(seed, "ConvTranspose"), preferred)


@pytest.mark.parametrize("seed", [1009])
def test_narrow_vectors_at_odd_offsets_of_a_window_on_the_stack(seed, verify):
    verify(cases.convolution(seed, "ConvTranspose"), "spatial_lanes")


@cases.seeds(10)
def test_conv_transpose_with_few_channels(seed, verify):
    verify(cases.few_channels(seed), "spatial_lanes")


@cases.seeds(14)
def test_conv(seed, verify):
    verify(
        cases.convolution(seed, "Conv"),
        [*["channel_lanes", "spatial_lanes"] * 3, "naive"][seed % 7],
    )


@cases.seeds(56)
def test_einsum(seed, verify):
    verify(cases.einsum(seed), [*["gemm", "stream", None] * 2, "naive"][seed % 7])


@pytest.mark.parametrize("seed", [2102, 2160])
def test_a_short_outer_axis_with_nothing_to_sum(seed, verify):
    verify(cases.einsum(seed), "stream")


@cases.seeds(8)
def test_einsum_with_the_batch_last(seed, verify):
    verify(cases.batch_last_product(seed), "batch_lanes")


@cases.seeds(8)
def test_einsum_with_few_rows(seed, verify):
    verify(cases.few_rows_product(seed), "gemm")


@cases.seeds(8)
def test_einsum_with_few_vectors(seed, verify):
    verify(cases.few_vectors_product(seed), "stream")


@cases.seeds(24)
def test_loss(seed, verify):
    verify(cases.loss(seed))


@cases.seeds(10)
def test_softmax(seed, verify):
    verify(cases.softmax(seed))


@cases.seeds(20)
def test_winograd(seed, verify):
    op_type, operator = [("Conv", "conv"), ("ConvTranspose", "conv_transpose")][seed % 2]
    case = cases.winograd(seed, op_type)
    verify(case, "winograd", max(6e-5, RTOL[case.dtype]), f"{operator}.winograd")


@cases.seeds(12)
def test_attention(seed, verify):
    verify(cases.attention(seed), kernel="attention.online")


@cases.seeds(12)
def test_linear_loss(seed, verify):
    verify(cases.linear_loss(seed), kernel="linear_loss.online")


@cases.seeds(10)
def test_normalisation(seed, verify):
    verify(cases.normalisation(seed), kernel="normalisation.rows")
