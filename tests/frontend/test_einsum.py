"""The corners of Einsum that docs/operators.md lists, against equations that spell them out."""

import itertools
import string

import numpy as np
import pytest
from graphs import BFLOAT16, Graph

import tvm_ext
from tvm_ext.ir.equation import parse
from tvm_ext.passes.normalise.einsum_plan import plan

pytestmark = pytest.mark.usefixtures("each_target")


def einsum(equation, *shapes, dtype="float32"):
    g = Graph()
    operands = [g.input(g.random.integers(-3, 4, shape).astype(dtype)) for shape in shapes]
    g.Einsum(*operands, equation=equation, name="product")
    return g


@pytest.mark.parametrize(
    ("equation", "shapes", "answer"),
    [
        ("aj,jB", [(2, 3), (3, 4)], lambda a, b: (a @ b).T),
        ("...ij,...jk->...ik", [(2, 3, 4), (4, 6)], lambda a, b: a @ b),
        ("...ij,...jk", [(2, 1, 3, 4), (5, 4, 6)], lambda a, b: a @ b),
        ("...i,...i->i", [(2, 5, 3), (5, 3)], lambda a, b: (a * b).sum((0, 1))),
        ("i...->...i", [(2, 3, 4)], lambda a: np.moveaxis(a, 0, -1)),
        ("bi,bi->b", [(1, 3), (4, 3)], lambda a, b: (a * b).sum(1)),
        ("ij,jk->ik", [(2, 1), (3, 4)], lambda a, b: a * b.sum(0)),
        ("ij,jk->ik", [(2, 0), (0, 3)], lambda a, b: np.zeros((2, 3))),
        ("ij,jk->ik", [(0, 2), (2, 3)], lambda a, b: np.zeros((0, 3))),
        ("ii", [(5, 5)], np.trace),
        ("iji->ji", [(4, 3, 4)], lambda a: np.diagonal(a, 0, 0, 2)),
        (" i j , j -> i ", [(2, 3), (3,)], lambda a, b: a @ b),
        (",i->i", [(), (3,)], lambda a, b: a * b),
        (",", [(), ()], lambda a, b: a * b),
        ("ij->ij", [(2, 3)], lambda a: a),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_corner(equation, shapes, answer):
    g = einsum(equation, *shapes)
    expected = np.asarray(answer(*g.feeds.values()), np.float32)
    np.testing.assert_array_equal(g.run()[0], expected, strict=True)
    np.testing.assert_array_equal(g.expected()[0], expected, strict=True)


def test_a_dozen_operands():
    terms = map("".join, itertools.pairwise(string.ascii_lowercase[:13]))
    shapes = itertools.pairwise([3, 20, 2, 9, 30, 4, 7, 7, 1, 12, 5, 18, 6])
    g = einsum(",".join(terms), *shapes, dtype="int64")
    np.testing.assert_array_equal(g.run()[0], np.linalg.multi_dot(list(g.feeds.values())))


@pytest.mark.parametrize("dtype", [f"{u}int{bits}" for u in ("", "u") for bits in (8, 16, 32, 64)])
def test_integers_are_exact_and_wrap_round(dtype):
    g, limits = Graph(), np.iinfo(dtype)
    a, b = g.random.integers(limits.min, limits.max, (2, 19, 19), dtype)
    g.Einsum(g.input(a), b, equation="ij,jk")
    np.testing.assert_array_equal(g.run()[0], a @ b, strict=True)


@pytest.mark.parametrize("dtype", [np.float16, BFLOAT16])
def test_half_types_accumulate_in_float32(dtype):
    g = Graph()
    g.Einsum(*(g.input(np.ones((2, 8192), dtype)) for _ in "ab"), equation="ik,jk")
    assert g.run()[0].tolist() == [[8192] * 2] * 2


def test_a_long_sum_stays_accurate():
    g = Graph()
    g.Einsum(g.input(np.full(30_000_000, 0.1, np.float32)), equation="i->")
    np.testing.assert_allclose(g.run()[0], 3e6, rtol=1e-5)


def test_a_symbolic_size_may_turn_out_to_be_one_and_broadcast():
    g = Graph()
    a, b = g.input(g.normal(4, 3), ["m", 3]), g.input(g.normal(4, 3), ["n", 3])
    g.Einsum(a, b, equation="bi,bi->b")
    model = g.verify()
    g.feeds[a] = g.normal(1, 3)
    np.testing.assert_allclose(model.run(g.feeds)[0], g.expected()[0], atol=1e-6)
    with pytest.raises(tvm_ext.Error, match="size 2 in one operand and 4 in another"):
        model.run(g.feeds | {a: g.normal(2, 3)})


@pytest.mark.parametrize(
    ("equation", "shapes", "cause"),
    [
        ("ii->i", [(1, 3)], "repeats on axes of sizes 1 and 3"),
        ("i->ii", [(3,)], "the output repeats the label 'i'"),
        ("01->10", [(2, 3)], "labels are letters"),
        ("ij,jk", [(2, 3), (4, 5)], "'j' has size 3 in one operand and 4 in another"),
        ("...i,...i", [(2, 3), (4, 3)], "an axis under '...' has size 2"),
        ("ij->k", [(2, 3)], "'k' is in no input"),
        ("ij,jk", [(2, 3)], "2 input terms but there are 1 operands"),
        ("ijk", [(2, 3)], "does not fit an operand of rank 2"),
        ("i..j", [(2, 3)], "labels are letters"),
        ("...i...", [(2, 3)], "at most one '...'"),
        ("i->i->i", [(2,)], "labels are letters"),
        ("é", [(2,)], "labels are letters"),
    ],
)
def test_invalid_form_is_refused(equation, shapes, cause):
    with pytest.raises(tvm_ext.Error, match=f"node 'product' .*{cause}"):
        tvm_ext.compile(einsum(equation, *shapes).model())


def test_the_order_counts_what_an_intermediate_costs_to_store():
    # The outer product of the vectors takes the fewest operations, and is half as large again.
    steps = plan(parse("bi,oij,bj->bo", [(577, 96), (64, 96, 48), (577, 48)]))
    assert set(steps[0].result) == set("boj")
