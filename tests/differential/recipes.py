"""How to draw a valid node of each operator."""

import functools
import math
import warnings

import numpy as np
import onnx
from onnx import helper, numpy_helper

from differential.drawing import LISTS, Unsuitable
from tvm_ext.ir.signature import DTYPES

FLOATS = ("float32", "float64", "float16")
RECIPES = {}
i64, f32 = np.int64, np.float32


def recipe(names, exact=None, special=True):
    """`exact` is True if the input must be exact, None if the result is where the input is."""

    def add(function):
        RECIPES.update(dict.fromkeys(names.split(), (function, exact, special)))
        return function

    return add


@recipe("Abs BitwiseNot Identity Neg Not Relu Shape Size")
@recipe("Ceil Floor IsNaN NonZero Round Sign", exact=True)
@recipe("Acos Acosh Asin Atanh Log Reciprocal Sqrt Tan", exact=False)
@recipe("Asinh Atan Cos Cosh Erf Exp Sigmoid Sin Sinh Softplus Tanh", exact=False)
@recipe("HardSwish Mish Softsign", exact=False, special=False)
def unary(d):
    # Near the end of its domain, or far along a wave, a function magnifies its input's rounding.
    is_bounded = d.op in ("Acos", "Acosh", "Asin", "Atanh", "Log", "Reciprocal", "Sqrt", "Tan")
    is_bounded |= d.op in ("Cos", "Sin")
    d.exact = is_bounded or d.exact
    x = d.data(least=d.op == "NonZero")
    d.exact = False if is_bounded else d.exact
    d.node(x, start=d.maybe(d.between(-3, 3)), end=d.maybe(d.between(-3, 3)))


@recipe("Celu Elu Gelu HardSigmoid LeakyRelu Selu Swish", exact=False, special=False)
@recipe("IsInf Shrink ThresholdedRelu", exact=True, special=False)
def activation(d):
    numbers = {x: d.maybe(d.pick([0.25, 1.5])) for x in ("alpha", "beta", "gamma", "bias", "lambd")}
    flags = {x: d.flag() for x in ("detect_negative", "detect_positive")}
    if d.op in ("Celu", "Elu", "HardSigmoid", "LeakyRelu", "ThresholdedRelu") and d.chance(0.3):
        numbers["alpha"] = -1.5
    d.node(d.data(dtypes=FLOATS), approximate=d.pick(["none", "tanh"]), **numbers, **flags)


@recipe("Add And BitwiseAnd BitwiseOr BitwiseXor Mul Or Sub Xor")
@recipe("Equal Greater GreaterOrEqual Less LessOrEqual", exact=True)
def binary(d):
    x = d.data()
    d.node(*[x, d.beside(x)][:: d.pick([1, -1])])


@recipe("Max Min Sum")
@recipe("Mean", exact=False)
def variadic(d):
    x = d.data()
    others = [d.beside(x) if d.sample.opset > 7 else x for _ in range(d.between(0, 2))]
    d.node(x, *others)


@recipe("Div Mod Pow BitShift", exact=True, special=False)
def dividing(d):
    x = d.data()
    other = np.abs(d.array(x.shape[d.between(0, x.rank) :], x.dtype)) % 3 + 1
    if x.dtype[0] != "u" and d.op in ("Div", "Mod"):
        other = other * d.pick([1, -1])
    if d.op == "Pow" and np.abs(x.array.astype(float)).max(initial=0) > 9:
        raise Unsuitable
    d.exact = d.op in ("Mod", "BitShift") and None
    fmod = 1 if x.dtype in FLOATS else d.flag()
    d.node(x, np.asarray(other, x.dtype), fmod=fmod, direction=d.pick(["LEFT", "RIGHT"]))


@recipe("Where")
def where(d):
    x = d.data(dtypes=["bool"])
    dtype = d.pick(d.dtypes(1))
    d.node(x, d.beside(x, dtype), d.beside(x, dtype))


@recipe("PRelu", special=False)
def prelu(d):
    x = d.data()
    d.node(x, d.beside(x))


@recipe("Clip")
def clip(d):
    x = d.data()
    low, high = (d.maybe(np.array(d.between(0, 2), x.dtype)) for _ in range(2))
    d.node(x, min=low, max=high if d.sample.opset >= 11 or low is None else None)


@recipe("Cast CastLike", exact=True, special=False)
def cast(d):
    x, dtype = d.data(), d.pick(d.dtypes())
    wide = x.array.astype(float)
    dtype = d.pick(LISTS) if d.wants_list and d.chance(0.8) else dtype
    may_wrap = x.dtype in LISTS and dtype not in FLOATS
    fits = np.abs(wide).max(initial=0) <= 100 and (dtype[0] != "u" or wide.min(initial=0) >= 0)
    if not fits and not may_wrap:
        raise Unsuitable
    d.exact = dtype != "float16" and None
    code = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    d.node(x, to=code, target_type=np.zeros(1, dtype))


@recipe("ReduceL1 ReduceMax ReduceMin ReduceSum ReduceSumSquare")
@recipe("ReduceL2 ReduceLogSumExp ReduceMean ReduceProd", exact=False, special=False)
def reduction(d):
    is_plain = d.op in ("ReduceMax", "ReduceMin", "ReduceSum", "ReduceL1")
    x = d.data(
        dtypes=None if is_plain else FLOATS[:2], filled=d.op in ("ReduceMean", "ReduceLogSumExp")
    )
    d.exact = x.dtype != "float16" and d.exact
    axes = d.maybe(i64(d.axes(x.rank))) if x.rank else None
    d.node(x, axes=axes, keepdims=d.flag(), noop_with_empty_axes=d.flag())


@recipe("ArgMax ArgMin Hardmax", exact=True, special=False)
@recipe("LogSoftmax Softmax", exact=False, special=False)
@recipe("Flatten")
def along_an_axis(d):
    x = d.data(1, filled=True)
    options = {"keepdims": d.flag(), "select_last_index": d.flag()}
    d.node(x, axis=d.axis(x.rank), **options)


@recipe("LpNormalization", exact=True, special=False)
def lp_norm(d):
    x = d.data(1, filled=True)  # exact, since rounding noise would be scaled up to 1
    d.exact = False
    d.node(x, axis=d.axis(x.rank), p=d.between(1, 2))


@recipe("CumSum")
def running_sum(d):
    x = d.data(1, dtypes=["float32", "float64", "int32", "int64"])
    d.node(x, i64(d.axis(x.rank)), exclusive=d.flag(), reverse=d.flag())


@recipe("TopK", exact=True, special=False)
def top_k(d):
    x = d.data(1, filled=True)
    count = d.between(1, x.shape[axis := d.axis(x.rank)])
    d.node(x, k=count, K=i64([count]), axis=axis, largest=d.flag(), outputs=2)


@recipe("Unique", exact=True, special=False)
def unique(d):
    x = d.data(1, 3, filled=True)
    d.node(x, axis=d.maybe(d.axis(x.rank)), sorted=d.flag(), outputs=d.between(1, 4))


@recipe("Compress")
def compress(d):
    x = d.data(1)
    axis = d.maybe(d.axis(x.rank))
    length = x.array.size if axis is None else x.shape[axis]
    d.node(x, d.new([d.between(0, length)], "bool"), axis=axis)


@recipe("Reshape")
def reshape(d):
    x = d.data(filled=True)
    cut = d.between(0, x.rank)
    shape = [*(d.pick([0, n]) for n in x.shape[:cut]), *d.random.permutation([1, *x.shape[cut:]])]
    shape[d.between(0, len(shape) - 1)] = -1
    d.node(x, i64(shape))


@recipe("Squeeze Unsqueeze Transpose")
def rearranging(d):
    x = d.data(d.op != "Unsqueeze")
    axes = [n for n, size in enumerate(x.shape) if size == 1]
    if d.op == "Squeeze" and not axes:
        raise Unsuitable
    axes = axes[: d.between(1, 4)] if d.op == "Squeeze" else d.axes(x.rank + 2, 2)[:2]
    axes = axes if d.op == "Squeeze" or d.chance(0.5) else [d.axis(x.rank + 1)]
    d.node(x, axes=i64(axes), perm=d.maybe(d.random.permutation(x.rank)))


@recipe("Expand Tile")
def repeating(d):
    x = d.data(most=3)
    shape = [d.size() if n == 1 else d.pick([1, n]) for n in [1, *x.shape]][d.between(0, x.rank) :]
    d.node(x, i64(shape if d.op == "Expand" else d.between(0, 3, x.rank)))


@recipe("Concat")
def concat(d):
    x = d.data(1)
    shape, axis = x.shape, d.axis(x.rank)
    shape[axis] = d.size()
    d.node(*[x, d.new(shape, x.dtype), x][: d.between(1, 3)], axis=axis)


@recipe("Split")
def split(d):
    x = d.data(1)
    first = d.between(0, length := x.shape[axis := d.axis(x.rank)])
    d.node(x, split=i64([first, length - first]), axis=axis, outputs=2)


@recipe("Slice")
def slice_(d):
    x = d.data(1)
    axes = d.axes(x.rank)
    bounds = [*range(-6, 7), 10**9, 2**63 - 1, -(2**63)]
    starts, ends = (i64([d.pick(bounds) for _ in axes]) for _ in "se")
    steps = d.maybe(i64([d.pick([1, 1, 2, 3, -1, -2]) for _ in axes]))
    d.node(x, starts=starts, ends=ends, axes=i64(axes), steps=steps)


@recipe("Pad")
def pad(d):
    x, mode = d.data(1, filled=True), d.pick(["constant", "reflect", "edge", "wrap"])
    if mode == "wrap" and d.sample.opset < 19:
        raise Unsuitable
    pads = [
        d.between(-(n // 2), 3) if mode == "constant" else d.between(0, n - 1) for n in x.shape * 2
    ]
    fill = d.maybe(np.array(d.between(0, 2), x.dtype))
    d.node(x, pads=i64(pads), mode=mode, constant_value=fill, value=1.5)


@recipe("Trilu")
def trilu(d):
    d.node(d.data(2), k=d.maybe(i64(d.between(-3, 3))), upper=d.flag())


@recipe("DepthToSpace SpaceToDepth")
def blocks(d):
    x = d.new([d.size(), 4 * d.between(1, 2), 2 * d.between(1, 3), 4], "float32", 0.1)
    d.node(x, blocksize=2, mode=d.pick(["DCR", "CRD"]))


def _indices(d, shape, size):
    low = -size if d.sample.opset >= 11 else 0
    return d.given(d.random.integers(low, size, shape))


@recipe("Gather GatherElements")
def gather(d):
    x = d.data(1, filled=True)
    axis = d.axis(x.rank)
    shape = (
        d.between(0, 3, d.between(0, 2)) if d.op == "Gather" else [d.between(1, n) for n in x.shape]
    )
    d.node(x, _indices(d, shape, x.shape[axis]), axis=axis)


@recipe("GatherND ScatterND", special=False)
def by_coordinates(d):
    x = d.data(1, filled=True)
    depth = d.between(1, x.rank)
    places = d.random.permutation(math.prod(x.shape[:depth]))[: d.between(0, 4)]
    indices = np.stack(np.unravel_index(places, x.shape[:depth]), -1) - i64(
        x.shape[:depth]
    ) * d.between(0, 1)
    updates = d.new([len(places), *x.shape[depth:]], x.dtype) if d.op == "ScatterND" else None
    d.node(x, indices, updates=updates, reduction=d.pick(["none", "add", "mul", "max", "min"]))


@recipe("Scatter ScatterElements", special=False)
def scatter(d):
    x = d.data(1, filled=True)
    shape, axis = [d.between(1, n) for n in x.shape], d.axis(x.rank)
    reduction = d.pick(["none", "add", "max"]) if d.sample.opset >= 18 else "none"
    shape[axis] = 1 if reduction == "none" else 3
    d.node(
        x, _indices(d, shape, x.shape[axis]), d.new(shape, x.dtype), axis=axis, reduction=reduction
    )


@recipe("OneHot", special=False)
def one_hot(d):
    x = d.data(1, 3, dtypes=["int64"])
    if d.sample.opset < 11 and x.array.min(initial=0) < 0:
        raise Unsuitable
    depth, values = i64(d.between(1, 6)), d.array([2], d.pick(["float32", "int64"]))
    d.node(x, depth.reshape(d.pick([(), (1,)])), values, axis=d.maybe(d.axis(x.rank + 1)))


@recipe("Range")
def arange(d):
    dtype = d.pick(["float32", "int32", "int64", "float64"])
    d.node(
        *(np.array(x, dtype) for x in (d.between(-5, 5), d.between(-5, 9), d.pick([1, 2, -1, -3])))
    )


@recipe("ConstantOfShape")
def constant_of_shape(d):
    value = numpy_helper.from_array(d.array([1], d.pick(["float32", "int64", "bool"])))
    d.node(i64([d.size() for _ in range(d.between(0, 3))]), value=d.maybe(value))


@recipe("MatMul", exact=False, special=False)
def matmul(d):
    x = d.data(1)
    batch = [d.pick([1, n]) for n in x.shape[:-2]][d.between(0, 2) :]
    d.node(x, d.new(d.pick([[*batch, x.shape[-1], d.size()], x.shape[-1:]]), x.dtype))


@recipe("Gemm", exact=False, special=False)
def gemm(d):
    x, flips = d.data(2, 2, FLOATS, filled=True), d.between(0, 1, 2)
    rows, depth = x.shape[:: -1 if flips[0] else 1]
    b = d.new([depth, columns := d.between(1, 20)][:: -1 if flips[1] else 1], x.dtype)
    c = d.new(d.pick([[], [columns], [rows, 1], [rows, columns]]), x.dtype)
    d.node(x, b, c, transA=flips[0], transB=flips[1], alpha=d.maybe(0.5), beta=d.maybe(-2.0))


def _window(d, x):
    rank = x.rank - 2
    kernel = [d.between(1, min(3, n)) for n in x.shape[2:]]
    settings = {"kernel_shape": kernel, "strides": d.maybe(d.between(1, 3, rank))}
    if d.chance(0.3):
        return settings | {"auto_pad": d.pick(["SAME_UPPER", "SAME_LOWER", "VALID"])}
    dilations = [d.between(1, 2) if 2 * k - 1 <= n else 1 for k, n in zip(kernel, x.shape[2:])]
    pads = [d.between(0, k - 1) for k in kernel * 2]
    return settings | {"pads": pads, "dilations": dilations, "ceil_mode": d.flag()}


@recipe("AveragePool LpPool", exact=False, special=False)
@recipe("MaxPool", exact=True, special=False)
def pool(d):
    x = d.data(3, 5, filled=True)
    options = {"count_include_pad": d.flag(), "storage_order": d.flag(), "p": d.between(1, 3)}
    d.node(x, **_window(d, x), **options, outputs=d.between(1, 2))


@recipe("GlobalAveragePool GlobalLpPool GlobalMaxPool LRN", exact=False, special=False)
def over_an_image(d):
    d.node(d.data(4, 4, filled=True), size=d.pick([1, 3, 5]), alpha=0.5, p=d.between(1, 3))


@recipe("Conv ConvTranspose", exact=False, special=False)
def convolution(d):
    x = d.data(3, 5, FLOATS[:1], filled=True)
    window, groups = _window(d, x), d.pick([1, x.shape[1]])
    if d.op == "ConvTranspose":
        window.pop("auto_pad", None)  # the references differ there, and other tests decide
    outputs = groups * d.between(1, 3)
    channels = (
        [outputs, x.shape[1] // groups] if d.op == "Conv" else [x.shape[1], outputs // groups]
    )
    weights = d.new([*channels, *window["kernel_shape"]], x.dtype, 0.7, symbolic=False)
    d.node(x, weights, d.maybe(d.new([outputs], x.dtype)), group=groups, **window)


@recipe("BatchNormalization InstanceNormalization", exact=False, special=False)
def per_channel(d):
    x = d.data(3, 4, FLOATS[:2], filled=True)
    vectors = [d.array(x.shape[1:2], x.dtype) for _ in range(4 if d.op[0] == "B" else 2)]
    d.node(x, *vectors[:-1], np.abs(vectors[-1]), epsilon=0.25)


@recipe("LayerNormalization RMSNormalization", exact=False, special=False)
def layer_norm(d):
    x = d.data(1, dtypes=FLOATS[:1], filled=True)
    shape = x.shape[(axis := d.axis(x.rank)) :]
    bias = d.maybe(d.new(shape, x.dtype))
    d.node(x, d.new(shape, x.dtype), B=bias, axis=axis, epsilon=0.25, outputs=d.between(1, 3))


@recipe("Resize Upsample", exact=False, special=False)
def resize(d):
    x = d.data(4, 4, FLOATS[:1], filled=True)
    mode = d.pick(["nearest", "linear", "cubic"][: 3 if d.sample.opset >= 11 else 2])
    scales = f32([1, 1, *(d.pick([0.5, 0.75, 1, 1.25, 2, 3]) for _ in range(2))])
    if not (scales * x.shape >= 1).all():
        raise Unsuitable
    if (
        d.sample.opset < 11
        and (np.floor(scales * x.shape) == x.shape).all()
        and (scales != 1).any()
    ):
        raise Unsuitable  # ONNX Runtime then copies, and the evaluator cannot settle it
    by_size = d.sample.opset >= 13 and d.chance(0.5)
    d.node(
        x,
        roi=f32([]) if 11 <= d.sample.opset < 13 else None,
        scales=None if by_size else scales,
        sizes=i64([*x.shape[:2], *d.between(1, 9, 2)]) if by_size else None,
        mode=mode,
        coordinate_transformation_mode=d.pick(
            ["half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel"]
        ),
        nearest_mode=d.pick(["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"]),
        antialias=int(mode != "nearest" and d.chance(0.3)),
        exclude_outside=int(mode == "cubic" and d.chance(0.5)),
    )


@recipe("GridSample", exact=False, special=False)
def grid_sample(d):
    x = d.data(4, 4, FLOATS[:1], filled=True)
    grid = d.random.uniform(-1.6, 1.6, [x.shape[0], *d.between(1, 3, 2), 2]).astype(f32)
    mode = d.pick(["linear", "nearest", "cubic"])
    mode = f"bi{mode}" if d.sample.opset < 20 and mode != "nearest" else mode
    outside = d.pick(["zeros", "border", "reflection"])
    d.node(x, grid, mode=mode, padding_mode=outside, align_corners=d.flag())


@recipe("RoiAlign MaxRoiPool", exact=False, special=False)
def regions(d):
    x, count = d.data(4, 4, FLOATS[:1], filled=True), d.between(1, 3)
    corners = np.sort(d.random.uniform(0, 6, [count, 2, 2]), 1).reshape(count, 4).astype(f32)
    images, bins = i64(d.between(0, x.shape[0] - 1, count)), d.between(1, 3, 2)
    if d.op == "MaxRoiPool":
        return d.node(x, f32(np.c_[images, corners]), pooled_shape=bins, spatial_scale=d.maybe(0.5))
    options = {"output_height": bins[0], "output_width": bins[1], "mode": d.pick(["avg", "max"])}
    shift = d.pick(["half_pixel", "output_half_pixel"])
    options |= {"sampling_ratio": d.between(0, 2), "coordinate_transformation_mode": shift}
    d.node(x, corners, images, spatial_scale=d.maybe(0.5), **options)


@recipe("NonMaxSuppression", special=False)
def suppression(d):
    images, count = d.between(1, 2), d.between(1, 9)
    boxes = d.given(d.random.uniform(0, 4, [images, count, 4]).astype(f32))
    scores = d.given(d.random.standard_normal([images, d.between(1, 3), count], f32))
    limits = i64([d.between(0, 9)]), f32([d.pick([0, 0.2, 0.6])]), d.maybe(f32([-0.3]))
    d.node(boxes, scores, *limits, center_point_box=d.flag())


def _body(nodes, inputs, outputs):
    def infos(pairs):
        return [helper.make_tensor_value_info(name, code, None) for name, code in pairs]

    nodes = [helper.make_node(op, reads.split(), [name], **more) for op, reads, name, more in nodes]
    return helper.make_graph(nodes, "body", infos(inputs), infos(outputs))


@recipe("If Loop", special=False)
def control(d):
    op, d.op = d.op, "Add"
    x, d.op, tag = d.data(1, 3, ["float32", "int64"]), op, f"b{len(d.sample.nodes)}"
    code, new = helper.np_dtype_to_tensor_dtype(x.array.dtype), f"{tag}new"
    steps = [("Add", {}), ("Sub", {}), ("Concat", {"axis": 0})]
    if op == "If":
        branches = [
            _body([(y, f"{x.name} {x.name}", new, z)], [], [(new, code)])
            for y, z in (d.pick(steps), d.pick(steps))
        ]
        return d.node(d.array([], "bool"), then_branch=branches[0], else_branch=branches[1])
    step, more = d.pick(steps)
    nodes = [(step, f"{tag}old {x.name}", new, more), ("Identity", f"{tag}on", f"{tag}go", {})]
    # The iteration's number, or a hash of it that wraps round.
    factor = numpy_helper.from_array(i64(d.pick([1, 2654435761])))
    nodes.append(("Constant", "", f"{tag}factor", {"value": factor}))
    nodes.append(("Mul", f"{tag}n {tag}factor", f"{tag}wide", {}))
    nodes.append(("Cast", f"{tag}wide", f"{tag}narrow", {"to": 6}))
    nodes.append(("Cast", f"{tag}narrow", f"{tag}seen", {"to": 7}))
    inputs = [(f"{tag}n", 7), (f"{tag}on", 9), (f"{tag}old", code)]
    body = _body(nodes, inputs, [(f"{tag}go", 9), (new, code), (f"{tag}seen", 7)])
    for info in body.input[:2]:
        info.type.tensor_type.shape.SetInParent()
    d.node(i64(d.between(1, 5)), np.array(True), x, body=body, outputs=2)


@functools.cache
def examples():
    """By operator, those of ONNX's tests that have one node and only tensors that we support."""
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = collect_testcases(None)
    found = {}
    for case in cases:
        arrays = [x for side in case.data_sets[0] for x in side] if case.data_sets else [None]
        is_plain = all(
            getattr(x, "dtype", None) is not None and x.dtype.name in DTYPES for x in arrays
        )
        if is_plain and len(case.model.graph.node) == 1 and not case.model.graph.node[0].domain:
            found.setdefault(case.model.graph.node[0].op_type, []).append(case)
    return found


def from_example(d):
    """For the other operators: one of ONNX's tests, with other inputs constant or symbolic."""
    case = d.pick(examples().get(d.op, ()))
    if d.sample.nodes:
        raise Unsuitable
    d.sample.opset, node = case.model.opset_import[0].version, onnx.NodeProto()
    node.CopyFrom(case.model.graph.node[0])
    names = {}
    for info, array in zip(case.model.graph.input, case.data_sets[0][0]):
        value = d.new(list(array.shape), array.dtype.name, 0.4, symbolic=not names)
        value.array, names[info.name] = np.asarray(array), value.name
    node.input[:] = [names.get(name, "") for name in node.input]
    d.add(node, case.data_sets[0][1])
