"""A graph that is drawn node by node. The references give each node's results as it is added."""

import warnings
from dataclasses import dataclass, field

import numpy as np
import onnx
from graphs import RTOL
from onnx import helper, numpy_helper

from tvm_ext.ir.signature import DTYPES
from tvm_ext.verify.reference.compare import compare
from tvm_ext.verify.reference.evaluator import evaluator
from tvm_ext.verify.reference.ort import onnx_runtime

OPSETS = range(7, 25)
SPECIAL = [np.nan, np.inf, -np.inf, 0.0, -0.0]
_TYPE_NAMES = {"float": "float32", "double": "float64"}
_MAX_ELEMENTS = 20_000
_MAX_OPERAND = 1000  # a larger float would drown the others in its rounding error
_HUGE = {"int32": [50_000, 2**31 - 10], "int64": [2654435761, 2**41, 6364136223846793005]}
_WRAPPING = ("Add", "Sub", "Mul", "Min", "Max", "Less", "Equal", "Where", "BitwiseXor")
_OF_HUGE = (*_WRAPPING, "Cast", "Concat", "Div", "Gather", "Greater", "Mod", "Neg", "Slice")
LISTS = ("int64", "int32", "bool")  # the types that sizes are computed in
# ONNX Runtime drops a NaN or an infinity in these, or has another result for nothing.
SPECIFICATION_DECIDES = ("Arg", "Clip", "Max", "Min", "Reduce", "Relu", "Sign")


class Unsuitable(Exception):
    """The recipe does not fit the graph so far, or the references cannot run its node."""


@dataclass
class Value:
    """`is_exact` is false once rounding may differ, which a step function would magnify."""

    name: str
    array: np.ndarray
    is_exact: bool = True
    rival: np.ndarray | None = None  # the other reference's answer, where the two differ
    dtypes: frozenset = frozenset()  # of the values that it was computed from
    scale: float = 1  # the largest of those that were rounded, which bounds its error

    @property
    def shape(self):
        return list(self.array.shape)

    @property
    def rank(self):
        return self.array.ndim

    @property
    def dtype(self):
        return self.array.dtype.name


@dataclass
class Sample:
    """Nodes, and the values of everything that they read or give."""

    opset: int
    nodes: list = field(default_factory=list)
    values: dict = field(default_factory=dict)
    constants: set = field(default_factory=set)
    shapes: dict = field(default_factory=dict)  # of inputs, with the symbolic sizes
    shown: set = field(default_factory=set)  # outputs that other nodes read too

    def _read(self):
        return list(dict.fromkeys(name for node in self.nodes for name in reads_of(node) if name))

    @property
    def feeds(self):
        made = {name for node in self.nodes for name in node.output} | self.constants
        return {name: self.values[name].array for name in self._read() if name not in made}

    @property
    def outputs(self):
        hidden = set(self._read()) - self.shown
        return [x for node in self.nodes for x in node.output if x and x not in hidden]

    def model(self):
        inputs = [
            helper.make_tensor_value_info(
                name, helper.np_dtype_to_tensor_dtype(x.dtype), self.shapes.get(name, x.shape)
            )
            for name, x in self.feeds.items()
        ]
        constants = [x for x in self._read() if x in self.constants]
        weights = [numpy_helper.from_array(self.values[x].array, x) for x in constants]
        outputs = map(helper.make_empty_tensor_value_info, self.outputs)
        graph = helper.make_graph(self.nodes, "drawn", inputs, outputs, weights)
        opsets = [helper.make_opsetid("", self.opset)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def reads_of(node):
    from tvm_ext.frontend.graphs.walking import captured_names

    return [*node.input, *captured_names(node)]


def agrees(got, wanted, dtypes, scale=1):
    """Within the rounding of the narrowest type that took part."""
    rtol = 10 * max(RTOL.get(x, 0) for x in (*dtypes, "float32"))  # attributes are float32
    return compare("output", got, wanted, rtol, rtol * max(scale, _largest(wanted)) / 4)


def _largest(array):
    wide = np.abs(array.astype(float))
    return wide[np.isfinite(wide)].max(initial=0)


def _has_few_digits(array):
    """Whether a sum or a product of such values is exact, in any order and however it is fused."""
    step, most = (4, 8) if array.dtype == np.float16 else (64, 64)
    steps = array[np.isfinite(array)].astype(float) * step
    return _largest(array) < most and (steps == np.round(steps)).all()


class Draw:
    """With `mixes`, operands are also earlier results, formulas of sizes and huge integers."""

    def __init__(self, seed, mixes=False):
        self.mixes, self.wants_list = mixes, False
        self.random = np.random.default_rng(seed)
        self.sample = Sample(int(self.random.choice(OPSETS)))
        self._pool, self.op, self.exact = [], "", False
        self.allows_special = self.chance(0.25)
        self._symbolic, self._allows_empty = self.pick([0, 0.5, 1]), self.chance(0.15)

    def pick(self, options):
        options = list(options)
        if not options:
            raise Unsuitable
        return options[self.random.integers(len(options))]

    def chance(self, probability):
        return bool(self.random.random() < probability)

    def maybe(self, value):
        return value if self.chance(0.6) else None

    def between(self, low, high, count=None):
        found = self.random.integers(low, high + 1, count)
        return int(found) if count is None else [int(x) for x in found]

    def flag(self):
        return self.maybe(self.between(0, 1))

    def axis(self, rank):
        if rank < 1:
            raise Unsuitable
        return self.between(-rank if self.sample.opset >= 11 else 0, rank - 1)

    def axes(self, rank, least=1):
        chosen = self.random.permutation(rank)[: self.between(least, max(rank, least))]
        return [int(n) - rank * (self.sample.opset >= 11 and self.chance(0.3)) for n in chosen]

    def size(self):
        return 0 if self._allows_empty and self.chance(0.2) else self.pick([1, 2, 3, 4, 5, 7, 19])

    @property
    def schema(self):
        if not onnx.defs.has(self.op, self.sample.opset):
            raise Unsuitable
        schema = onnx.defs.get_schema(self.op, self.sample.opset)
        if schema.deprecated:
            raise Unsuitable
        return schema

    def dtypes(self, position=0):
        names = (x.removeprefix("tensor(")[:-1] for x in self.schema.inputs[position].types)
        # Neither reference computes bfloat16 dependably.
        return sorted({_TYPE_NAMES.get(x, x) for x in names} & set(DTYPES) - {"bfloat16"})

    def array(self, shape, dtype):
        """Multiples of a quarter, so that sums and products are exact."""
        if dtype == "bool":
            return np.asarray(self.random.random(shape) < 0.5)
        whole = np.asarray(self.random.integers(0 if dtype[0] == "u" else -9, 10, shape))
        if dtype in _HUGE and self.mixes and self.op in _WRAPPING and self.chance(0.25):
            whole = whole + self.pick(_HUGE[dtype]) * self.pick([1, -1])
        if "float" not in dtype:
            return whole.astype(dtype)
        array = np.asarray(whole / 4, dtype)
        if self.allows_special and array.size:
            array.flat[self.between(0, array.size - 1, 2)] = [self.pick(SPECIAL) for _ in range(2)]
        return array

    def given(self, array, constant=0.5):
        """A new initializer or input."""
        value = Value(f"v{len(self.sample.values)}", np.asarray(array))
        self.sample.values[value.name] = value
        if self.chance(constant):
            self.sample.constants.add(value.name)
        return value

    def new(self, shape, dtype, constant=0.5, symbolic=True):
        value = self.given(self.array(shape, dtype), constant)
        self.sample.shapes[value.name] = [
            f"n{size}" if symbolic and size != 1 and self.chance(self._symbolic) else size
            for size in shape
        ]
        return value

    def _suited(self):
        return [
            x
            for x in self._pool
            if x.rival is None and (x.is_exact or not self.exact)
            if self.allows_special or np.isfinite(x.array.astype(float)).all()
            if _largest(x.array) <= _MAX_OPERAND or (x.dtype in LISTS and self.op in _OF_HUGE)
        ]

    def data(self, least=0, most=4, dtypes=None, filled=False):
        """The main input: an earlier result if one suits."""
        dtypes = [x for x in self.dtypes() if dtypes is None or x in dtypes]
        suited = [
            x
            for x in self._suited()
            if least <= x.rank <= most and x.dtype in dtypes and (x.array.size or not filled)
            if not self.wants_list or (x.dtype in LISTS and x.array.size <= 8)
        ]
        if self.wants_list and not suited:
            raise Unsuitable
        if suited and (self.wants_list or self.chance(0.9)):
            return suited[-1] if self.chance(0.7) else self.pick(suited)
        shape = [self.size() or int(filled) for _ in range(self.between(least, most))]
        shape = [min(size, 5) for size in shape[:-2]] + shape[-2:]
        dtype = "float32" if "float32" in dtypes and self.chance(0.6) else self.pick(dtypes)
        return self.new(shape, dtype, constant=0.1)

    def beside(self, x, dtype=None):
        """A tensor that broadcasts to `x`."""
        if dtype is None and self.chance(0.15):
            return x
        fitting = [
            y
            for y in (self._suited() if self.mixes else ())
            if y is not x and y.dtype == (dtype or x.dtype) and y.rank <= x.rank
            if all(n in (1, m) for n, m in zip(y.shape[::-1], x.shape[::-1]))
        ]
        if fitting and self.chance(0.7):
            return self.pick(fitting)
        shape = [1 if self.chance(0.3) else n for n in x.shape[self.between(0, x.rank) :]]
        return self.new(shape, dtype or x.dtype, 0.9 if self.wants_list else 0.5)

    def step(self, op, *inputs, **attributes):
        """Adds a node of another operator than the one being drawn. Arrays are constants."""
        names = [(x if isinstance(x, Value) else self.given(x, 1)).name for x in inputs]
        result = f"r{len(self.sample.nodes)}_0"
        self.add(helper.make_node(op, names, [result], **attributes))
        return self.sample.values[result]

    def from_sizes(self, array, source):
        """The integers or booleans of `array`, computed from the sizes of the value `source`."""
        axes = np.asarray(self.random.integers(source.rank, size=array.shape))
        picked = self.step("Gather", self.step("Shape", source), axes)
        if array.dtype == np.int32 or (self.chance(0.2) and _largest(array) < 2**30):
            picked = self.step("Cast", picked, to=onnx.TensorProto.INT32)
        result = self.step("Add", picked, array.astype(picked.dtype) - picked.array)
        code = helper.np_dtype_to_tensor_dtype(array.dtype)
        return result if result.dtype == array.dtype else self.step("Cast", result, to=code)

    def _setting(self, array):
        array, sources = np.asarray(array), [x for x in self._pool if x.rank and x.rival is None]
        is_list = array.dtype.name in LISTS and 0 < array.size <= 8
        if self.mixes and is_list and sources and self.chance(0.3):
            return self.from_sizes(array, self.pick(sources))
        return self.given(array, 0.85 if self.mixes else 0.7)

    def node(self, *inputs, outputs=1, **settings):
        """A setting becomes an input or an attribute, as the operator set has it, or is dropped."""
        schema, inputs, attributes = self.schema, list(inputs), {}
        positions = {x.name: n for n, x in enumerate(schema.inputs)}
        for name, value in settings.items():
            if value is not None and name in positions:
                inputs += [None] * (positions[name] + 1 - len(inputs))
                inputs[positions[name]] = value
            elif value is not None and name in schema.attributes:
                attributes[name] = value.tolist() if isinstance(value, np.ndarray) else value
        values = [x if x is None or isinstance(x, Value) else self._setting(x) for x in inputs]
        names = [f"r{len(self.sample.nodes)}_{n}" for n in range(min(outputs, schema.max_output))]
        attributes = {name: value for name, value in attributes.items() if value != []}
        self.add(
            helper.make_node(self.op, [x.name if x else "" for x in values], names, **attributes)
        )

    def add(self, node, known=()):
        """`known` has the node's results, for when neither reference can run it."""
        sample = self.sample
        answers = _answers(Sample(sample.opset, [node], sample.values))
        answers = answers or [[np.asarray(x) for x in known]] * bool(known)
        if not answers or any(x.size > _MAX_ELEMENTS for x in answers[0]):
            raise Unsuitable
        inputs = [sample.values[name] for name in reads_of(node) if name]
        dtypes = [x.dtype for x in inputs]
        is_exact = self.exact is not False and all(x.is_exact for x in inputs)
        for name, *found in zip(filter(None, node.output), *answers):
            differ = bool(agrees(found[0], found[-1], [*dtypes, found[0].dtype.name]).fault)
            is_decided = (
                node.op_type.startswith(SPECIFICATION_DECIDES) and node.op_type != "MaxPool"
            )
            is_decided &= found[0].dtype == found[-1].dtype and found[0].shape == found[-1].shape
            value = Value(name, found[-1 if is_decided else 0])
            if value.array.dtype.kind == "f":
                value.is_exact = is_exact and _has_few_digits(value.array)
                value.dtypes = frozenset([value.dtype, *dtypes]).union(*(x.dtypes for x in inputs))
                rounded = [max(x.scale, _largest(x.array)) for x in inputs if not x.is_exact]
                value.scale = max([1, *rounded])
            value.rival = found[-1] if differ and not is_decided else None
            sample.values[name] = value
            self._pool.append(value)
            if self.chance(0.15):
                sample.shown.add(name)
        sample.nodes.append(node)


def _answers(sample):
    """Those of ONNX Runtime and of the evaluator, as far as each can run the node."""
    model, answers = sample.model(), []
    for runner in (
        lambda: onnx_runtime(model.SerializeToString(), 1, True),
        lambda: evaluator(model),
    ):
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                answers.append([np.asarray(x) for x in runner()(sample.feeds)])
        except Exception:
            if not answers and not _is_only_missing(model, sample):
                return []
    return answers


def _is_only_missing(model, sample):
    """Whether ONNX Runtime lacks a kernel for the type. Otherwise the node is invalid."""
    try:
        onnx_runtime(model.SerializeToString(), 1)
    except Exception as error:
        return "NOT_IMPLEMENTED" in str(error) and sample.opset >= 18
    return False
