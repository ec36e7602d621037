"""Patterns as formulas, and the spellings that they find."""

import numpy as np
import pytest
import tvm
from graphs import Graph, assert_agrees
from tvm import relax

import tvm_ext
from tvm_ext.passes import graph as graphs
from tvm_ext.passes.patterns import named, number, op, scalar

X = named("x")
GELU = X * (op("erf", X / scalar("root")) + number(1)) * number(0.5)


def last_binding(g):
    (block,) = graphs.canonical(tvm_ext.from_onnx(g.model()))["main"].body.blocks
    graph = graphs.Graph(block)
    return graph, graph.bindings[-1].var


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(("same", "one"), [(True, 1), (False, 1), (True, 2)])
def test_a_formula_matches_in_any_order_and_only_itself(order, same, one):
    g = Graph()
    x, other = g.input(g.normal(3)), g.input(g.normal(3))
    total = g.Add(*[g.Erf(g.Div(x if same else other, np.float32(1.5))), np.float32(one)][::order])
    g.Mul(*[g.Mul(*[x, total][::order]), np.float32(0.5)][::order])
    graph, var = last_binding(g)
    found = GELU.match(graph, var)
    assert (found and found["root"]) == (1.5 if same and one == 1 else None)
    assert not found or found.is_private(graph)


@pytest.mark.parametrize("spelling", ["divided", "reciprocal", "reciprocal first"])
def test_spellings_of_a_layer_norm(spelling):
    g = Graph(opset=17)
    x = g.input(g.normal(5, 32) + 3)
    centred = g.Sub(x, g.ReduceMean(x, axes=[-1]))
    variance = g.ReduceMean(g.Pow(centred, np.float32(2)), axes=[-1])
    spread = g.Sqrt(g.Add(np.float32(1e-5), variance))
    if spelling == "divided":
        g.Div(centred, spread)
    else:
        g.Mul(*[centred, g.Reciprocal(spread)][:: 1 if spelling == "reciprocal" else -1])
    assert [x.operator for x in g.kernels()] == ["normalisation"]
    g.verify()


def test_a_filter_of_symbolic_size_is_compiled_once(fenced):
    length, taps = tvm.tirx.Var("n", "int64"), tvm.tirx.Var("taps", "int64")
    x = relax.Var("x", relax.TensorType([1, 2, length], "float32"))
    w = relax.Var("w", relax.TensorType([3, 2, taps], "float32"))
    bb = relax.BlockBuilder()
    with bb.function("main", [x, w]):
        bb.emit_func_output(bb.emit(relax.op.nn.conv1d(x, w, strides=2, padding=1)))
    model = tvm_ext.compile(bb.get())
    for size in (1, 4):
        g = Graph()
        g.Conv(g.input(g.normal(1, 2, 9)), g.input(g.normal(3, 2, size)), strides=[2], pads=[1, 1])
        assert_agrees(model.run(dict(zip("xw", g.feeds.values()))), g.expected())
    assert len(model._contents.programs) == 1
