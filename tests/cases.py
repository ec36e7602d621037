"""Seeded random cases of each operator, covering its attributes, types and symbolic sizes."""

import math
import os

import numpy as np
import pytest
from graphs import Graph

FLOATS = ["float32"] * 5 + ["float64", "float16", "bfloat16"]


def scaled(count):
    """TVM_EXT_CASES multiplies the number of cases; conftest.py sets its default."""
    return math.ceil(count * float(os.environ["TVM_EXT_CASES"]))


def seeds(count):
    """TVM_EXT_FIRST_SEED picks other cases."""
    first = int(os.environ.get("TVM_EXT_FIRST_SEED", 0))
    return pytest.mark.parametrize("seed", range(first, first + scaled(count)))


class Case(Graph):
    def __init__(self, seed):
        super().__init__(seed=seed)
        self.dtype = self.pick(FLOATS)
        self.symbolic = self.chance(0.35)

    def pick(self, options):
        return options[self.random.integers(len(options))]

    def chance(self, probability):
        return self.random.random() < probability

    def between(self, low, high, count=None):
        return self.random.integers(low, high + 1, count).tolist()

    def values(self, *shape):
        if "int" in self.dtype:
            return np.asarray(self.random.integers(-9, 10, shape)).astype(self.dtype)
        return self.normal(*shape, dtype=self.dtype)

    def operand(self, *shape):
        """A constant or an input."""
        return self.values(*shape) if self.chance(0.7) else self.input(self.values(*shape))

    def declared(self, sizes, names):
        """`sizes`, with some replaced by their names if the case is symbolic."""
        return [x if x and self.symbolic and self.chance(0.7) else n for n, x in zip(sizes, names)]

    def trailing_steps(self, result, shape):
        """Element-wise steps for the kernel to absorb. Half types would round between them."""
        for _ in range(self.between(0, 3) if self.dtype in ("float32", "float64") else 0):
            op = self.pick(["Add", "Mul", "Sub", "Relu", "LeakyRelu", "Sigmoid"])
            operands = [result]
            if op in ("Add", "Mul", "Sub"):
                sizes = [n if not self.symbolic and self.chance(0.6) else 1 for n in shape]
                operands.insert(self.between(0, 1), self.operand(*sizes[self.between(0, 1) :]))
            # The default slope is not exact in the float32 that attributes have.
            result = getattr(self, op)(*operands, alpha=0.25 if op == "LeakyRelu" else None)
        return result


def convolution(seed, op_type):
    case = Case(seed)
    rank = case.pick([1, 2, 2, 3])
    groups = case.pick([1, 1, 1, 2, 5])
    inputs, outputs = (case.pick([1, 1, 2, 3, 8, 17, 35][: 7 if groups == 1 else 5]) for _ in "io")
    kernel = case.between(1, [12, 5, 3][rank - 1], rank)
    strides = case.between(1, case.pick([2, 3, [20, 5, 3][rank - 1]]), rank)
    dilations = case.between(1, case.pick([1, 1, 3, 7]), rank)
    sizes = case.between(1, case.pick([4, [700, 50, 12][rank - 1]]), rank)
    spans = [(k - 1) * d + 1 for k, d in zip(kernel, dilations)]
    attributes = {"strides": strides, "dilations": dilations, "group": groups}
    if op_type == "Conv":
        pads = case.between(0, 3, 2 * rank)
        sizes = [
            n + max(0, span - pads[a] - pads[rank + a])
            for a, (n, span) in enumerate(zip(sizes, spans))
        ]
        attributes["pads"] = pads
        weights = (groups * outputs, inputs, *kernel)
    else:
        attributes |= _transposed_borders(case, sizes, spans, strides, dilations)
        weights = (groups * inputs, outputs, *kernel)
    shape = [case.pick([1, 1, 2, 5]), groups * inputs, *sizes]
    x = case.input(case.values(*shape), case.declared(shape, ["n", "", "d", "h", "w"]))
    if case.dtype == "float32" and case.chance(0.3):
        x = case.LeakyRelu(case.Add(x, np.float32(0.5)))
    bias = [case.operand(groups * outputs)] if case.chance(0.5) else []
    result = getattr(case, op_type)(x, case.operand(*weights), *bias, **attributes)
    case.trailing_steps(result, [1, groups * outputs, *[1] * rank])
    return case


def conv(seed):
    return convolution(seed, "Conv")


def conv_transpose(seed):
    return convolution(seed, "ConvTranspose")


def few_channels(seed):
    """Every phase has as many taps, so that phases can share a register tile once aligned."""
    case = Case(seed)
    rank, inputs, outputs = case.pick([1, 2]), case.between(3, 20), case.between(1, 3)
    strides = [2] * (rank - 1) + [case.pick([2, 2, 3, 4, 8, 32])]
    kernel = [stride * case.between(1, 3) for stride in strides]
    sizes = case.between(1, case.pick([5, [400, 40][rank - 1]]), rank)
    borders = _transposed_borders(case, sizes, kernel, strides, [1] * rank)
    shape = [case.pick([1, 2]), inputs, *sizes]
    x = case.input(case.values(*shape), case.declared(shape, ["n", "", "h", "w"]))
    weights, bias = case.operand(inputs, outputs, *kernel), case.operand(outputs)
    result = case.ConvTranspose(x, weights, bias, strides=strides, **borders)
    case.trailing_steps(result, np.shape(case.expected()[0]))
    return case


def _transposed_borders(case, sizes, spans, strides, dilations):
    extras = [case.between(0, max(pair) - 1) * case.chance(0.5) for pair in zip(strides, dilations)]
    full = [(n - 1) * s + span + extra for n, s, span, extra in zip(sizes, strides, spans, extras)]
    attributes = {"output_padding": list(map(int, extras))}
    form = case.pick(["pads"] * 4 + ["SAME_UPPER", "SAME_LOWER", "VALID", "shape"])
    if form == "pads":
        begins = [case.between(-2, min(n - 1, 6)) for n in full]
        ends = [case.between(-2, min(n - 1 - begin, 6)) for n, begin in zip(full, begins)]
        return attributes | {"pads": begins + ends}
    if form == "shape":
        wanted = [max(1, int(n) + case.between(-4, 2)) for n in full]
        return attributes | {
            "output_shape": wanted,
            "auto_pad": case.pick(["NOTSET", "SAME_UPPER"]),
        }
    return attributes | {"auto_pad": form}


def einsum(seed, operands=(1, 2, 2, 2, 3, 4)):
    case = Case(seed)
    case.dtype = case.pick([case.dtype] * 6 + ["int32", "int64", "uint8"])
    labels = list("aBcdE"[: case.between(1, 5)])
    sizes = {x: case.pick([1, 2, 3, 5, 8, 17, 33, 70]) for x in labels}
    while math.prod(sizes.values()) > 400_000:
        sizes[case.pick(labels)] = 2
    if case.chance(0.04):
        sizes[case.pick(labels)] = 0
    hidden = case.between(1, 3, case.between(1, 2)) if case.chance(0.2) else []
    names = dict(zip(labels, case.declared(sizes.values(), labels)))
    terms, arrays = [], []
    for n in range(case.pick(operands)):
        term = case.random.choice(labels, case.between(0, len(labels)), case.chance(0.15)).tolist()
        kept = [term.count(x) > 1 or not case.chance(0.05) for x in term]
        batch = [case.pick([size, size, 1]) for size in hidden[case.between(0, 1) :]]
        values = case.values(*batch, *(sizes[x] if keep else 1 for x, keep in zip(term, kept)))
        declared = [*batch, *(names[x] if keep else 1 for x, keep in zip(term, kept))]
        arrays.append(values if n and case.chance(0.3) else case.input(values, declared))
        terms.append("..." * bool(hidden) + "".join(term))
    equation = ",".join(terms)
    if case.chance(0.85):
        used = [x for x in case.random.permutation(labels) if x in equation and case.chance(0.7)]
        equation += "->" + "..." * (bool(hidden) and case.chance(0.8)) + "".join(used)
    result = case.Einsum(*arrays, equation=equation or " ")
    case.trailing_steps(result, np.shape(case.expected()[0]))
    return case


def loss(seed):
    case = Case(seed)
    classes = case.pick([1, 2, 3, 8, 21, 67, 1003])
    batch, *rest = case.between(1, case.pick([3, 40]), case.pick([1, 1, 2, 3]))
    batch = case.pick([batch, batch, batch * 20 if not rest else 1])
    while batch * classes * math.prod(rest) > 1_000_000:
        batch, rest = (batch + 1) // 2, [(n + 1) // 2 for n in rest]
    ignore_index = case.pick([None, -100, 255, 0, classes - 1])
    targets = case.random.integers(0, classes, [batch, *rest])
    if ignore_index is not None:
        targets[case.random.random(targets.shape) < case.pick([0.1, 0.6])] = ignore_index
    scores = (case.normal(batch, classes, *rest) * case.pick([0.1, 3, 30])).astype(case.dtype)
    declared = case.declared(scores.shape, ["n", "c", "h", "w"])
    inputs = [
        case.input(scores, declared),
        case.input(targets.astype(case.pick(["int32", "int64"])), declared[:1] + declared[2:]),
    ]
    if case.chance(0.5):
        weights = case.random.uniform(0.1, 2, classes).astype(case.dtype)
        inputs.append(case.pick([lambda: weights, lambda: case.input(weights)])())
    attributes = {"reduction": case.pick(["none", "sum", "mean"]), "ignore_index": ignore_index}
    if case.chance(0.4):
        # Log-probabilities are negative, and so their sum does not cancel.
        case.feeds[inputs[0]] = -np.abs(scores)
        case.NegativeLogLikelihoodLoss(*inputs, **attributes)
    else:
        case.SoftmaxCrossEntropyLoss(*inputs, outputs=case.pick([1, 1, 2]), **attributes)
    return case


def softmax(seed):
    case = Case(seed)
    shape = [case.pick([1, 2, 7, 16, 45, 131]) for _ in range(case.between(1, 3))]
    scores = (case.normal(*shape) * case.pick([1, 10])).astype(case.dtype)
    x = case.input(scores, case.declared(shape, "abc"))
    getattr(case, case.pick(["Softmax", "LogSoftmax"]))(
        x, axis=case.between(-len(shape), len(shape) - 1)
    )
    return case


def _product(case, equation, sizes, may_be_symbolic):
    terms, result = equation.split("->")
    names = dict(
        zip(may_be_symbolic, case.declared(map(sizes.get, may_be_symbolic), may_be_symbolic))
    )
    operands = [
        case.input(case.values(*map(sizes.get, term)), [names.get(x, sizes[x]) for x in term])
        for term in terms.split(",")
    ]
    case.trailing_steps(case.Einsum(*operands, equation=equation), [sizes[x] for x in result])
    return case


def batch_last_product(seed):
    case = Case(seed)
    sizes = {x: case.pick([2, 3, 7, 16, 37][: 5 if x in "ijkc" else 2]) for x in "bhijklc"}
    equation = case.pick(["ikc,jkc->ijc", "kic,kjc->jic", "bhikc,kjbc->hbijc", "ilkc,kjlc->ijc"])
    return _product(case, equation, sizes, "bhijc")


def few_rows_product(seed):
    """The columns lie in whole vectors, so that they can be read in place."""
    case = Case(seed)
    sizes = dict(zip("bikl", map(case.between, (1, 2, 1, 1), (3, 20, 80, 2))))
    sizes["j"] = 16 * case.between(1, 9)
    equation = case.pick(["bik,bkj->bij", "bki,kbj->bij", "ikl,lbkj->bij", "bik,bkj->bji"])
    return _product(case, equation, sizes, "bk")


def few_vectors_product(seed):
    """A few vectors against one matrix, with a sum long enough to be cut among the threads."""
    case = Case(seed)
    sizes = dict(zip("bhvd", map(case.between, (2, 1, 2, 2), (7, 2, 70, case.pick([40, 3000])))))
    equation = case.pick(["bd,vd->bv", "bhd,hvd->bhv", "hvd,hbd->hbv"])
    return _product(case, equation, sizes, "vd")


def winograd(seed, op_type):
    case = Case(seed)
    case.dtype = case.pick(["float32"] * 6 + ["float16", "bfloat16"])
    rank = case.pick([1, 2, 2, 3])
    inputs, outputs = (case.pick([8, 16, 19, 40, 70]) for _ in "io")
    strides = [case.pick([1, 2, 2, 3][: 1 if op_type == "Conv" else 4]) for _ in range(rank)]
    dilations = [case.pick([1, 1, 2, 5]) if stride == 1 else 1 for stride in strides]
    kernel = [stride * case.pick([2, 3]) - case.chance(0.2 * (stride > 1)) for stride in strides]
    kernel[0] += case.pick([0, 0, 2, 8][: 4 if rank == 1 else 3]) * (strides[0] == 1)
    spans = [(k - 1) * d + 1 for k, d in zip(kernel, dilations)]
    sizes = case.between(1, case.pick([4, [900, 45, 9][rank - 1]]), rank)
    attributes = {"strides": strides, "dilations": dilations}
    if op_type == "Conv":
        attributes["pads"] = pads = case.between(0, 3, 2 * rank)
        sizes = [
            n + max(0, x - pads[a] - pads[rank + a]) for a, (n, x) in enumerate(zip(sizes, spans))
        ]
    else:
        attributes |= _transposed_borders(case, sizes, spans, strides, dilations)
    shape = [case.pick([1, 1, 2, 5]), inputs, *sizes]
    x = case.input(case.values(*shape), case.declared(shape, ["n", "", "d", "h", "w"]))
    if case.dtype == "float32" and case.chance(0.3):
        x = case.LeakyRelu(case.Add(x, np.float32(0.5)))
    weights = case.values(*[outputs, inputs][:: 1 if op_type == "Conv" else -1], *kernel)
    if case.dtype == "float32":
        weights /= np.float32(math.sqrt(weights.size / outputs))  # a sigmoid may follow
    result = getattr(case, op_type)(x, weights, case.operand(outputs), **attributes)
    case.trailing_steps(result, [1, outputs, *[1] * rank])
    return case


def attention(seed, dtype=None, multiple=1, queries=(16, 90)):
    """Any order of axes, keys shared among heads, and masks that hide some keys or whole rows."""
    case = Case(seed)
    drawn = case.pick(["float32"] * 4 + ["float64"])
    case.dtype = dtype or drawn
    ranges = {"b": (1, 3), "h": (2, 3), "q": queries, "k": (2, 220), "d": (2, 40), "e": (2, 40)}
    sizes = {label: case.between(*bounds) for label, bounds in ranges.items()}
    sizes |= {label: -(-sizes[label] // multiple) * multiple for label in "qkde"}
    declared = dict(zip(sizes, case.declared(sizes.values(), ["b", "", "q", "k", "", ""])))
    heads = case.pick(["h", "h", ""])
    terms = ["bqhd", f"bk{heads}d", f"bk{heads}e", "bhqk", "bqhe"]
    *terms, both, result = (
        "".join(case.random.permutation([*x])) if case.chance(0.3) else x for x in terms
    )
    if sizes["q"] < 16:  # few queries need the values along their last axis
        terms[1:] = (
            case.pick([f"bk{heads}d", f"b{heads}dk"]),
            case.pick([f"bk{heads}e", f"b{heads}ke"]),
        )

    def tensor(term, values, labels="bhqkde"):
        shape = [sizes[x] if x in labels else 1 for x in term]
        return case.input(values(*shape), [declared[x] if x in labels else 1 for x in term])

    def mask(*shape):
        return np.where(case.random.random(shape) < 0.4, -np.inf, case.values(*shape)).astype(
            case.dtype
        )

    q, k, v = (tensor(term, case.values) for term in terms)
    scores = case.Einsum(k, q, equation=f"{terms[1]},{terms[0]}->{both}")
    scores = case.Mul(scores, np.array(0.25, case.dtype))
    if case.chance(0.7):
        scores = case.Add(scores, tensor(both, mask, case.pick(["bk", "qk", "bhqk", "q"])))
    shares = case.Softmax(scores, axis=both.index("k"))
    mixed = case.Einsum(shares, v, equation=f"{both},{terms[2]}->{result}")
    if case.dtype != "float16":  # whose shares are rounded, which a later step could magnify
        case.trailing_steps(mixed, [sizes[label] for label in result])
    return case


def linear_loss(seed):
    case = Case(seed)
    case.dtype = case.pick(["float32"] * 4 + ["float64"])
    batch, length, depth, classes = map(case.between, (2, 24, 2, 256), (4, 150, 70, 600))
    form = case.pick(["reshape", "transpose", "einsum", "gemm"])
    rows = [batch * length] if form == "gemm" else [batch, length]
    declared = case.declared(rows, ["n", "t"])
    x, bias = case.input(case.values(*rows, depth), [*declared, depth]), case.operand(classes)
    if form == "gemm":
        logits = case.Gemm(x, case.operand(classes, depth), bias, transB=1)
    elif form == "einsum":
        logits = case.Einsum(case.operand(classes, depth), x, equation="vd,btd->bvt")
    else:
        logits = case.Add(case.MatMul(x, case.operand(depth, classes)), bias)
    ignored = case.random.random(rows) < case.pick([0, 0.1, 0.85, 0.85, 1])
    targets = np.where(ignored, -100, case.random.integers(0, classes, rows))
    targets = case.input(targets.astype(case.pick(["int32", "int64"])), declared)
    if form == "reshape":
        logits = case.Reshape(logits, np.int64([-1, classes]))
        targets = case.Reshape(targets, np.int64([-1]))
    elif form == "transpose":
        logits = case.Transpose(logits, perm=[0, 2, 1])
    weights = [np.abs(case.values(classes))] if case.chance(0.4) else []
    reduction = case.pick(["mean", "sum", "none"])
    case.SoftmaxCrossEntropyLoss(logits, targets, *weights, ignore_index=-100, reduction=reduction)
    return case


def normalisation(seed):
    case = Case(seed)
    # ONNX defines the other two in float32, whatever their type.
    case.dtype = case.pick(["float32", "float64"]) if seed % 3 == 1 else "float32"
    shape = [case.between(1, 3), 6, case.between(1, 9), case.between(8, case.pick([20, 500]))]
    x, declared = case.values(*shape) + 3, case.declared(shape, ["n", "", "h", "w"])
    kind = ["LayerNormalization", "InstanceNormalization", "GroupNormalization"][seed % 3]
    if kind == "LayerNormalization":
        axis = case.pick([2, 3])
        x, sizes = case.input(x, [*declared[:axis], *shape[axis:]]), shape[axis:]
        result = case.LayerNormalization(
            x, case.operand(*sizes), case.operand(*sizes), axis=axis, epsilon=2**-16
        )
    else:
        groups = 3 if kind == "GroupNormalization" else None
        arguments = case.input(x, declared), case.operand(6), case.operand(6)
        result = getattr(case, kind)(*arguments, num_groups=groups, epsilon=2**-16)
    case.trailing_steps(result, [1, 6, 1, 1])
    return case


def _geometry(g, transposed):
    """A layer's attributes, the shapes of its data and its weights, and its output channels."""
    rank, is_depthwise = g.pick([1, 2, 2, 2, 3]), not transposed and g.chance(0.35)
    groups = g.pick([5, 8, 19, 32]) if is_depthwise else g.pick([1, 1, 2])
    sources, targets = (1, 1) if is_depthwise else (g.between(1, 37), g.between(1, 50))
    is_pointwise = not is_depthwise and g.chance(0.3)
    kernel, strides, dilations = (g.between(1, 1 if is_pointwise else x, rank) for x in (4, 3, 2))
    if rank == 1 and not is_pointwise and g.chance(0.4):
        kernel = [g.between(7, 17)]
    spans = [(k - 1) * d + 1 for k, d in zip(kernel, dilations)]
    pads = [g.between(0, (span - 1) // 2 if transposed else span - 1) for span in spans * 2]
    sizes = [span + g.between(0, {1: 600, 2: 22, 3: 5}[rank]) for span in spans]
    channels = (groups * sources, targets) if transposed else (groups * targets, sources)
    attributes = {"group": groups, "strides": strides, "dilations": dilations, "pads": pads}
    shape = [g.between(1, 2), groups * sources, *sizes]
    return attributes, shape, [*channels, *kernel], groups * targets


def _image(g, array):
    return g.input(array, g.declared(array.shape, ["n", None, "d", "h", "w"]))


def channels_last(seed):
    """A float layer called "layer", for the channels-last kernels."""
    g = Case(seed)
    g.dtype, op_type = "float32", g.pick(["Conv", "Conv", "ConvTranspose"])
    attributes, shape, weights, channels = _geometry(g, op_type == "ConvTranspose")
    operands = [_image(g, g.values(*shape)), g.values(*weights), g.values(channels)]
    result = getattr(g, op_type)(*operands, name="layer", **attributes)
    g.trailing_steps(result, g.expected()[0].shape)
    return g


def quantised_layer(seed):
    """A QDQ layer. Its scales are powers of two, so the result is exact, rounding and all."""
    g = Case(seed)
    op_type = g.pick(["Conv", "Conv", "ConvTranspose", "MatMul"])
    attributes, shape, weights, channels = _geometry(g, op_type == "ConvTranspose")
    if op_type == "MatMul":
        attributes, shape = {}, [*g.between(1, 9, g.between(1, 3)), g.between(1, 200)]
        weights = [shape[-1], channels]

    def levels(dtype, reach, *shape):
        middle = 128 if dtype == "uint8" else 0
        return np.asarray(g.random.integers(middle - reach, middle + reach, shape)).astype(dtype)

    kinds, axis = [g.pick(["int8", "uint8"]) for _ in range(3)], int(op_type != "Conv")
    data = levels(kinds[0], 128, *shape)
    data = g.input(data, ["rows", *shape[1:]]) if op_type == "MatMul" else _image(g, data)
    each = [weights[axis]] if g.chance(0.6) else []
    scale = np.asarray(2.0 ** -g.random.integers(5, 8, each), np.float32)
    zeros = levels(kinds[1], 20, *each)
    zeros = zeros if g.chance(0.5) else np.full_like(zeros, 128 if kinds[1] == "uint8" else 0)
    filters = levels(kinds[1], g.pick([64, 128]), *weights)
    operands = [
        g.DequantizeLinear(data, np.float32(0.25), levels(kinds[0], 40)),
        g.DequantizeLinear(filters, scale, zeros, axis=axis),
    ]
    result = getattr(g, op_type)(*operands, name="layer", **attributes)
    if g.chance(0.5):
        g.QuantizeLinear(g.Relu(result), np.float32(2), levels(kinds[2], 60))
    return g


def transpose(seed):
    g = Case(seed)
    shape = [g.pick([8, 9, 32, 40, 67]) for _ in range(2)]
    shape[g.between(0, 1) : 0] = g.between(1, 3, g.between(0, 2))
    order = [len(shape) - 1, *g.random.permutation(len(shape) - 1).tolist()]
    result = g.Transpose(g.input(g.values(*shape), g.declared(shape, "abcd")), perm=order)
    g.trailing_steps(result, [shape[axis] for axis in order])
    return g
