"""Registering, choosing and forcing implementations."""

import dataclasses
import runpy

import pytest
from graphs import Graph
from machines import AVX2, AVX512
from processes import ROOT

import tvm_ext
from tvm_ext.strategies import table

pytestmark = pytest.mark.usefixtures("own_tables")


def product(equation, *shapes):
    g = Graph()
    g.Relu(g.Einsum(*(g.input(g.normal(*x)) for x in shapes), equation=equation, name="product"))
    return g


def test_a_registered_implementation_wins_where_it_applies():
    runpy.run_path(ROOT / "examples/own_implementation.py")
    outer, inner = product("i,jk->ijk", [5], [3, 4]), product("ik,kj", [50, 30], [30, 40])
    assert outer.kernels()[0].implementation == "outer_product"
    outer.verify()
    assert inner.kernels()[0].passed_over["outer_product"] == "it is not an outer product"


def test_another_kind_of_target_is_not_considered():
    tvm_ext.register(tvm_ext.Implementation("einsum", "elsewhere", None, target_kind="metal"))
    (kernel,) = product("ik,kj", [50, 30], [30, 40]).kernels()
    assert "elsewhere" not in [kernel.implementation, *kernel.passed_over]


@pytest.mark.parametrize("force", [{"einsum": "naive"}, {"einsum": "gemm", "product": "naive"}])
def test_forcing_by_operator_or_by_node(force):
    g = product("ik,kj", [50, 30], [30, 40])
    kernel = g.kernels(force=force)[0]
    assert (kernel.implementation, kernel.reason) == ("naive", "forced")
    g.verify(force=force)


@pytest.mark.parametrize(
    ("force", "cause"),
    [
        ({"einsum": "gem"}, "did you mean 'gemm'"),
        ({"prodcut": "gemm"}, "did you mean 'product'"),
        ({"product": "transpose"}, "node 'product': .*cannot be used: it is not a permutation"),
        ({"loss": "absent"}, "loss has no implementation called 'absent'"),
    ],
)
def test_forcing_what_cannot_be(force, cause):
    with pytest.raises(tvm_ext.Error, match=cause):
        tvm_ext.compile(product("ik,kj", [5, 3], [3, 4]).model(), force=force)


def test_registering_twice_or_for_no_operator():
    known = table._TABLES["einsum"][0]
    with pytest.raises(tvm_ext.Error, match="already has an implementation"):
        tvm_ext.register(known)
    with pytest.raises(tvm_ext.Error, match="did you mean 'einsum'"):
        tvm_ext.register(dataclasses.replace(known, operator="Einsum"))


@pytest.mark.parametrize(
    ("shape", "outputs", "chosen"),
    [((1, 256, 4, 4), 256, "channel_lanes"), ((1, 32, 90, 90), 3, "spatial_lanes")],
)
@pytest.mark.parametrize("machine", [AVX2, AVX512], ids=["avx2", "avx512"])
def test_the_lanes_go_where_there_are_enough_elements(shape, outputs, chosen, machine):
    g = Graph()
    g.ConvTranspose(g.input(g.normal(*shape)), g.normal(shape[1], outputs, 4, 4), strides=[2, 2])
    assert g.kernels(target=machine, winograd=False)[0].implementation == chosen


def test_a_fault_in_an_implementation_is_named_at_once():
    tvm_ext.register(tvm_ext.Implementation("einsum", "mine", lambda *arguments: 1 / 0))
    g = Graph()
    g.Einsum(g.input(g.normal(2, 3), ["n", 3]), equation="ij->i")
    with pytest.raises(tvm_ext.Error, match=r"^the einsum .* 'mine' failed at .*test_table\.py"):
        tvm_ext.compile(g.model())
