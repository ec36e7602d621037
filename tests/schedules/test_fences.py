"""No CPU kernel touches memory outside its tensors, which may lie beside unreadable pages."""

import re
import signal
from pathlib import Path

import numpy as np
import pytest
from graphs import Graph
from processes import python

from tvm_ext.strategies import table

pytestmark = pytest.mark.usefixtures("fenced")

INTS = np.array


def image(g, *shape):
    return g.input(g.normal(*shape), ["n", shape[1], "h", "w"])


def boxes(g):
    corners = np.sort(g.normal(1, 9, 2, 2), 2).reshape(1, 9, 4)
    return g.NonMaxSuppression(g.input(corners), g.input(g.normal(1, 2, 9)), INTS([5]))


def rows(g):
    return g.input(g.normal(5, 37), ["rows", "columns"])


# Each has lines that end in a partial vector.
MODELS = {
    "softmax.blocked": lambda g: g.Softmax(image(g, 1, 1, 4, 1001)),
    "einsum.gemm": lambda g: g.MatMul(g.normal(64, 64), image(g, 1, 1, 64, 50)),
    "conv.gemm": lambda g: g.Conv(image(g, 1, 64, 14, 14), g.normal(64, 64, 1, 1)),
    "conv_transpose.gemm": lambda g: g.ConvTranspose(image(g, 1, 16, 7, 7), g.normal(16, 9, 1, 1)),
    "conv_transpose.spatial_lanes": lambda g: g.ConvTranspose(
        image(g, 1, 16, 7, 7), g.normal(16, 32, 3, 3), strides=[2, 2], pads=[1] * 4
    ),
    "einsum.transpose": lambda g: g.Einsum(rows(g), equation="ij->ji"),
    "extremes.portable spread.portable": lambda g: g.DynamicQuantizeLinear(rows(g), outputs=3),
    "bits.portable": lambda g: g.BitCast(rows(g), to=6),
    "compact.portable": lambda g: g.NonZero(g.Relu(rows(g))),
    "determinant.portable": lambda g: g.Det(g.input(g.normal(3, 5, 5))),
    "noise.portable": lambda g: g.Floor(g.RandomUniformLike(rows(g))),
    "pad.portable": lambda g: g.Pad(rows(g), INTS([0, 3, 0, 9]), mode="reflect"),
    "scatter.portable bounds.serial": lambda g: g.ScatterND(
        rows(g), g.input(INTS([[4], [0]])), g.input(g.normal(2, 37), [2, "columns"])
    ),
    "suppress.portable": boxes,
    "fold.serial": lambda g: g.ReduceMax(rows(g), INTS([1])),
    "locate.serial": lambda g: g.ArgMax(rows(g), axis=1),
    "scan.serial": lambda g: g.CumSum(rows(g), INTS(1)),
    "sort.serial": lambda g: g.TopK(rows(g), INTS([20]), outputs=2),
    "fft.stockham": lambda g: g.DFT(g.input(g.normal(3, 37, 1), [3, "length", 1])),
    "recurrence.panels": lambda g: g.GRU(
        g.input(g.normal(4, 3, 5)), g.normal(1, 21, 5), g.normal(1, 21, 7), hidden_size=7
    ),
}
# The tests that fence the other implementations.
ELSEWHERE = {
    "test_random_cases.py": r"conv(_transpose)?\.|einsum\.|(linear_)?loss\.|attention\.|normal",
    "test_channels_last.py": r"conv_last\.|integer_product\.",
    "../dynamo/test_training.py": r"filter_gradient\.|head_gradients\.",
    "../passes/test_patterns.py": r"symbolic_conv\.",
    "../streaming/test_streaming.py": r"(cut|window)\.",
}


@pytest.mark.parametrize("names", MODELS)
def test_lines_that_end_in_a_partial_vector(names):
    g = Graph(opset=26 if "bits" in names else 21)
    MODELS[names](g)
    force = dict(name.split(".") for name in names.split())
    used = {f"{x.operator}.{x.implementation}" for x in g.kernels(force=force)}
    assert used >= set(names.split())
    g.verify_with_peer(force=force, rtol=1e-4)


def test_every_implementation_is_fenced():
    known = (x for entries in table._TABLES.values() for x in entries)
    names = {f"{x.operator}.{x.name}" for x in known if x.target_kind in ("cpu", "any")}
    names -= set(" ".join(MODELS).split())
    assert not {x for x in names if not re.match("|".join(ELSEWHERE.values()), x)}
    assert all("fenced" in (Path(__file__).parent / x).read_text() for x in ELSEWHERE)


@pytest.mark.parametrize("shift", [-1, 1])
def test_a_stray_load_is_caught(shift):
    program = f"""
        import fences, graphs, pytest
        from tvm_ext.schedules.dsl.builder import Memory
        fences.install(pytest.MonkeyPatch())
        load = Memory.load
        Memory.load = lambda self, offset, *rest: load(self, offset + {shift}, *rest)
        g = graphs.Graph()
        g.Abs(g.input(g.normal(32)))
        g.run(cache=False)
    """
    python(program, status=-signal.SIGSEGV, cwd=Path(__file__).parents[1])
