"""Draws a graph from a seed, judges what we make of it, and shrinks it if that is wrong."""

import dataclasses
import warnings

import numpy as np
import onnx

import tvm_ext
from differential import recipes
from differential.drawing import Draw, Unsuitable, agrees
from tvm_ext.frontend.onnx import support

_MAX_NODES, _MAX_ATTEMPTS = 5, 60
# Their results are random or are no tensors, and they have tests of their own.
_UNDRAWN = (
    "ConcatFromSequence",
    "Bernoulli",
    "Dropout",
    "Multinomial",
    "Optional",
    "Random",
    "Sequence",
    "SplitToSeq",
)


def operators():
    return [
        x.name
        for x in support.operators_known()
        if not x.domain and not x.name.startswith(_UNDRAWN)
    ]


def draw(seed, among=None):
    d = Draw(seed)
    wanted, has_special = d.between(1, _MAX_NODES), d.allows_special
    for _ in range(_MAX_ATTEMPTS):
        d.op = d.pick(among or operators())
        recipe, d.exact, special = recipes.RECIPES.get(d.op, (recipes.from_example, False, False))
        d.allows_special = has_special and special
        try:
            recipe(d)
        except Unsuitable:
            continue
        if len(d.sample.nodes) >= wanted:
            break
    return d.sample


def fault(sample, target="cpu"):
    """What is wrong, or an empty string."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            outputs = tvm_ext.compile(sample.model(), target, cache=False).run(sample.feeds)
    except tvm_ext.Error as error:
        return f"{type(error).__name__}: {error}"
    dtypes = {value.dtype for value in sample.values.values()}
    for name, got in zip(sample.outputs, outputs, strict=True):
        value = sample.values[name]
        verdicts = [
            agrees(got, x, dtypes).fault for x in (value.array, value.rival) if x is not None
        ]
        if all(verdicts):
            return f"{name}: {verdicts[0]}"
    return ""


def shrunk(sample, target="cpu"):
    """The simplest graph that is still wrong. The results of a dropped node become inputs."""
    while True:
        nodes = sample.nodes
        simpler = [{"nodes": nodes[:n] + nodes[n + 1 :]} for n in range(len(nodes)) if nodes[1:]]
        simpler += [
            {key: type(x)()} for key in ("shapes", "constants") if (x := getattr(sample, key))
        ]
        candidates = (dataclasses.replace(sample, **change) for change in simpler)
        if (found := next((x for x in candidates if fault(x, target)), None)) is None:
            return sample
        sample = found


def report(seed, folder, target="cpu", among=None):
    """An empty string, or the fault and where its smallest graph was saved."""
    sample = draw(seed, among)
    if not sample.nodes or not fault(sample, target):
        return ""
    sample, path = shrunk(sample, target), folder / f"seed{seed}.onnx"
    onnx.save(sample.model(), path)
    np.savez(path.with_suffix(".npz"), **sample.feeds)
    kinds = " ".join(node.op_type for node in sample.nodes)
    return f"{path} ({kinds}, operator set {sample.opset}): {fault(sample, target)}"
