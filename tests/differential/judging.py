"""Draws a graph from a seed, judges what we make of it, and shrinks it if that is wrong."""

import contextlib
import copy
import dataclasses
import warnings

import numpy as np
import onnx

import tvm_ext
from differential import recipes
from differential.drawing import LISTS, Draw, Sample, Unsuitable, agrees
from tvm_ext.frontend.onnx import support

_MAX_NODES, _MAX_ATTEMPTS = 5, 60
_BIG = (10, 40)  # nodes
_OF_LISTS = (
    *("Add", "Sub", "Mul", "Mul", "Div", "Mod", "Neg", "Abs", "Min", "Max", "Cast", "Cast"),
    *("Equal", "Less", "Greater", "Not", "And", "Where", "ReduceSum", "ReduceMax", "Pow"),
    *("Concat", "Gather", "Slice", "Unsqueeze", "Reshape", "Tile", "Split"),
)
# Most nodes of a big graph are of these, which compile quickly and which passes rewrite.
_USUAL = (
    *("Shape", "Shape", "Shape", "Size", "NonZero", "Compress", "If", "Loop", "Cast", "Cast"),
    *("Add", "Add", "Sub", "Mul", "Mul", "Div", "Neg", "Relu", "Max", "Clip", "Tanh", "Floor"),
    *("Less", "Equal", "Where", "ReduceSum", "ReduceMax", "Softmax", "MatMul", "Identity"),
    *("Reshape", "Transpose", "Transpose", "Unsqueeze", "Squeeze", "Flatten", "Expand", "Tile"),
    *("Slice", "Concat", "Split", "Pad", "Gather", "Range", "ConstantOfShape"),
)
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


def _add_node(d, op, has_special):
    d.op = op
    recipe, d.exact, special = recipes.RECIPES.get(op, (recipes.from_example, False, False))
    d.allows_special = has_special and special
    with contextlib.suppress(Unsuitable):
        recipe(d)


def draw(seed, among=None, most=_MAX_NODES):
    d = Draw(seed)
    wanted, has_special = d.between(1, most), d.allows_special
    for _ in range(_MAX_ATTEMPTS):
        _add_node(d, d.pick(among or operators()), has_special)
        if len(d.sample.nodes) >= wanted:
            break
    return d.sample


def draw_big(seed, among=None):
    """10 to 40 nodes that mix constants, computed sizes, branches and types."""
    d, others = Draw(seed, mixes=True), sorted(recipes.RECIPES)
    # Small ones are likelier, since they compile sooner.
    wanted, has_special = min(d.between(*_BIG, 3)), d.allows_special
    while len(d.sample.nodes) < wanted:
        d.wants_list = d.chance(0.3)
        family = _OF_LISTS if d.wants_list else _USUAL if d.chance(0.9) else others
        _add_node(d, d.pick(among or family), has_special)
    return dataclasses.replace(d.sample, nodes=d.sample.nodes[: _BIG[1]])


def three_ways(seed, op):
    """One node, whose inputs are all constants, then formulas of a size, then tensors."""
    sample = next(x for n in range(20) if (x := draw([seed, n], [op], most=1)).nodes)
    given = {name: sample.values[name] for name in (*sample.feeds, *sample.constants)}
    yield dataclasses.replace(sample, constants=set(given))
    d = Draw(seed)
    opset = min(sample.opset, 21)  # for the formulas, since ONNX Runtime lacks the newest sets
    d.sample, d.exact = Sample(opset, values=dict(sample.values), constants=set(given)), None
    source = d.given(np.zeros(3, "float32"), constant=0)
    d.sample.shapes[source.name] = ["size"]
    node, names = copy.deepcopy(sample.nodes[0]), {}
    d.sample.nodes.append(node)  # so that the new results get other names than its own
    for name, x in given.items():
        if x.dtype in LISTS and 0 < x.array.size <= 64 and name in node.input:
            names[name] = d.from_sizes(x.array, source).name
    node.input[:] = [names.get(name, name) for name in node.input]
    if names:
        yield dataclasses.replace(d.sample, opset=sample.opset, nodes=[*d.sample.nodes[1:], node])
    yield dataclasses.replace(sample, constants=set())


def fault(sample, target="cpu"):
    """What is wrong, or an empty string."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            outputs = tvm_ext.compile(sample.model(), target, cache=False).run(sample.feeds)
    except tvm_ext.Error as error:
        return f"{type(error).__name__}: {error}"
    for name, got in zip(sample.outputs, outputs, strict=True):
        value = sample.values[name]
        answers = [x for x in (value.array, value.rival) if x is not None]
        verdicts = [agrees(got, x, value.dtypes, value.scale).fault for x in answers]
        if all(verdicts):
            return f"{name}: {verdicts[0]}"
    return ""


def shrunk(sample, target="cpu"):
    """The simplest graph that is still wrong. The results of a dropped node become inputs."""
    count = len(sample.nodes)
    while count := count // 2 if count > 1 else 0:
        for first in reversed(range(0, len(sample.nodes), count)):
            nodes = sample.nodes[:first] + sample.nodes[first + count :]
            if nodes and fault(simpler := dataclasses.replace(sample, nodes=nodes), target):
                sample = simpler
    for change in ({"shapes": {}}, {"constants": set()}):
        if fault(simpler := dataclasses.replace(sample, **change), target):
            sample = simpler
    return sample


def report(seed, folder, target="cpu", among=None, big=False, shrinks=True):
    """An empty string, or the fault and where its smallest graph was saved."""
    sample = (draw_big if big else draw)(seed, among)
    if not sample.nodes or not (found := fault(sample, target)):
        return ""
    if shrinks:
        found = fault(sample := shrunk(sample, target), target)
    path = folder / f"seed{seed}.onnx"
    onnx.save(sample.model(), path)
    np.savez(path.with_suffix(".npz"), **sample.feeds)
    kinds = " ".join(node.op_type for node in sample.nodes)
    return f"{path} ({kinds}, operator set {sample.opset}): {found}"
