"""The kernel that docs/writing-a-kernel.md explains."""

import runpy

import pytest
from graphs import Graph
from processes import ROOT


@pytest.fixture(autouse=True)
def registered(own_tables):
    runpy.run_path(ROOT / "examples/own_kernel.py")


@pytest.mark.parametrize(
    ("rows", "declared", "columns"), [(19, "n", 37), (3, "n", 32), (11, 11, 5), (16, 16, 64)]
)
def test_it_is_chosen_and_right_at_ragged_edges(rows, declared, columns):
    g = Graph()
    g.Relu(g.MatMul(g.input(g.normal(rows, 23), [declared, 23]), g.normal(23, columns)))
    kernel = g.kernels()[0]
    assert (kernel.implementation, kernel.parameters) == ("panels", {"rows": 8})
    assert kernel.fused[-1] == "relu"
    g.verify()


@pytest.mark.parametrize(
    ("equation", "shape", "reason"),
    [
        ("ik,jk->ij", (7, 5), "it is not of the form ik,kj->ij"),
        ("ik,k->i", (5,), "it is not a product of two matrices"),
    ],
)
def test_it_leaves_other_products_to_the_built_in_kernels(equation, shape, reason):
    g = Graph()
    g.Einsum(g.input(g.normal(6, 5)), g.normal(*shape), equation=equation)
    assert g.kernels()[0].passed_over["panels"] == reason
