"""No gather or scatter touches memory outside its tensor."""

import numpy as np
import pytest
from graphs import Graph

import tvm_ext

pytestmark = pytest.mark.usefixtures("each_target")

i64 = np.int64

# How each is built from data of shape [5, 3], and valid indices whose first is along axis 0.
FORMS = {
    "Gather": (lambda g, x, i: g.Gather(x, i, name="op"), [[4, -5], [0, -1]]),
    "GatherElements": (lambda g, x, i: g.GatherElements(x, i, name="op"), [[4, -5, 1]]),
    "GatherND": (lambda g, x, i: g.GatherND(x, i, name="op"), [[4, 2], [-5, -3]]),
    "ScatterElements": (
        lambda g, x, i: g.ScatterElements(x, i, g.normal(1, 3), name="op"),
        [[4, -5, 1]],
    ),
    "ScatterND": (lambda g, x, i: g.ScatterND(x, i, g.normal(2), name="op"), [[4, 2], [-5, -3]]),
}


@pytest.mark.parametrize("rows", [5, "rows"])
@pytest.mark.parametrize("form", FORMS)
def test_index_out_of_range(form, rows):
    g, (build, valid) = Graph(), FORMS[form]
    build(g, g.input(g.normal(5, 3), [rows, 3]), g.input(i64(valid), name="i"))
    model = g.verify()
    for index in (5, -6, 2**50):
        g.feeds["i"][0, 0] = index
        with pytest.raises(tvm_ext.Error, match=f"node 'op': index {index} is outside .* size 5"):
            model.run(g.feeds)


def test_constant_index_out_of_range_is_refused_when_compiling():
    g = Graph()
    g.Gather(g.input(g.normal(5, 3)), i64([1, 3]), axis=1, name="op")
    with pytest.raises(tvm_ext.Error, match="node 'op': index 3 is outside an axis of size 3"):
        tvm_ext.compile(g.model())


def test_the_models_own_wrapping_is_kept():
    g = Graph()
    i = g.input(i64([-1, 2]))
    g.GatherND(g.normal(9), g.Unsqueeze(g.Where(g.Less(i, i64(0)), g.Add(i, i64(4)), i), i64([1])))
    g.verify()
