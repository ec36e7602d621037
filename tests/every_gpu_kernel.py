"""Runs a small case of every OpenCL kernel, for a checker of memory accesses and races."""

import dataclasses
import sys

sys.modules["torch"] = None

import numpy as np  # noqa: E402
from graphs import Graph  # noqa: E402

from tvm_ext.runtime import gpus  # noqa: E402
from tvm_ext.strategies import table  # noqa: E402


def verify(g, operator, name, target="opencl", **choice):
    entry = next(x for x in table._TABLES[operator] if x.name == name and x.target_kind != "llvm")
    changed = dataclasses.replace(entry, choices=lambda *_: [choice], avoid=lambda *_: None)
    known, table._TABLES[operator] = table._TABLES[operator], [changed]
    g.verify(target=target)
    table._TABLES[operator] = known


def convolution():
    g = Graph()
    x = g.LeakyRelu(g.input(g.normal(1, 5, 3, 4)))
    g.Relu(g.ConvTranspose(x, g.normal(5, 3, 3, 2), g.normal(3), strides=[2, 1], pads=[1, 0, 0, 0]))
    return g


def product():
    g = Graph()
    g.Einsum(g.input(g.normal(3, 37), ["n", 37]), g.input(g.normal(37, 2)), equation="ik,kj")
    return g


def loss():
    g = Graph()
    scores = g.Gather(g.Softmax(g.input(g.normal(5, 40))), g.input([4, -1, 0]))
    g.SoftmaxCrossEntropyLoss(scores, g.input([3, 99, 39]), g.normal(40), ignore_index=99)
    return g


def speech():
    g = Graph()
    weights = g.normal(2, 9, 2), g.normal(2, 9, 3)
    steps = g.GRU(g.input(g.normal(3, 2, 2)), *weights, hidden_size=3, direction="bidirectional")
    g.DFT(g.Reshape(steps, [2, 9, 2]), g.input(np.int64(5)))
    return g


for splits in (1, 2):
    tile = {"rows": 1, "columns": 4, "slice": 4, "splits": splits}
    verify(convolution(), "conv_transpose", "tiled", **tile)
    verify(product(), "einsum", "tiled", **tile)
    verify(product(), "einsum", "stream", group=[32, 1][splits - 1], pieces=splits)
    verify(loss(), "loss", "one_pass", group=[32, 1][splits - 1])
verify(convolution(), "conv_transpose", "direct", channels=3)
verify(convolution(), "conv_transpose", "texture", "adreno", columns=4)
speech().verify(target="opencl")
print(gpus.describe("opencl")["name"])
