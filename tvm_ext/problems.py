"""Frozen descriptions of what one kernel computes: all that strategies and schedules see."""

from dataclasses import dataclass
from typing import Any, Literal

# A string names a size known only at run time. Equal names mean equal sizes.
Size = int | str
Shape = tuple[Size, ...]


def nominal(size: Size, assumed: int) -> int:
    """The size to plan for."""
    return size if isinstance(size, int) else assumed


def accumulator_dtype(dtype: str) -> str:
    """The type in which sums of `dtype` are formed."""
    return "float32" if dtype in ("float16", "bfloat16") else dtype


@dataclass(frozen=True)
class TensorSpec:
    """The shape and element type of a kernel argument."""

    shape: Shape
    dtype: str


@dataclass(frozen=True)
class View(TensorSpec):
    """A tensor of which a kernel reads, along each axis, every `steps` from `firsts` on."""

    firsts: tuple[int, ...]
    steps: tuple[int, ...]  # 0 where the tensor broadcasts


# Value 0 is the program's input and value i the result of step i - 1.
Reference = tuple[Literal["value", "operand", "constant"], float]


@dataclass(frozen=True)
class Step:
    """One element-wise operation. Without a `dtype`, its result is a float like the input."""

    op: str
    args: tuple[Reference, ...]
    dtype: str = ""


@dataclass(frozen=True)
class Elementwise:
    """A prologue, an epilogue or a map. Operands have the result's rank, and may be views."""

    steps: tuple[Step, ...] = ()
    operands: tuple[TensorSpec, ...] = ()


@dataclass(frozen=True)
class Quantisation:
    """The types of quantised operands, and what is known of the weights once they are int8."""

    data: str
    weights: str
    small_weights: bool  # none is beyond 64 either way
    weights_offset: bool  # some zero point is not 0


# Tables by output channel are this much too long, so that a panel can be loaded whole.
SPARE_CHANNELS = 128


@dataclass(frozen=True)
class Convolution:
    """A convolution or a transposed one, with weights laid out as in ONNX.

    Along each axis, kernel tap `k` joins position `p` of the smaller side to position
    `p * stride + k * dilation - pad` of the larger one. `pads` are the signed leading pads;
    the trailing ones follow from `out_size`.

    With `quantisation`, it sums the products of integers less their zero points, and adds a bias.
    The epilogue then works in float32. Each form that `operator` tells apart has its own table.
    """

    transposed: bool
    batch: Size
    in_channels: int
    out_channels: int
    groups: int
    in_size: Shape
    out_size: Shape
    kernel: tuple[Any, ...]  # of sizes, which only "symbolic_conv" has as names
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pads: tuple[int, ...]
    dtype: str
    prologue: Elementwise = Elementwise()
    epilogue: Elementwise = Elementwise()
    constant_weights: bool = True
    exact: bool = False  # its sums are truncated to integers, so whole ones must come out whole
    decides_sizes: bool = False  # through later layers, so it is never multiplied in 16 bits
    weights_dtype: str = ""  # if they are narrower than `dtype`
    output_dtype: str = ""  # if the epilogue's result is cast
    channels_last: bool = False  # in the data and in the output
    quantisation: Quantisation | None = None

    @property
    def constant(self) -> tuple[bool, ...]:
        return (False, self.constant_weights, False, True, False, True)[: len(self.inputs)]

    @property
    def operator(self) -> str:
        if not all(isinstance(size, int) for size in self.kernel):
            return "symbolic_conv"
        if self.channels_last:
            return "integer_product" if self.quantisation else "conv_last"
        return "conv_transpose" if self.transposed else "conv"

    @property
    def is_pointwise(self) -> bool:
        is_dense = {*self.kernel, *self.strides} <= {1} and not any(self.pads)
        return is_dense and self.in_size == self.out_size

    @property
    def group_inputs(self) -> int:
        return self.in_channels // self.groups

    @property
    def group_outputs(self) -> int:
        return self.out_channels // self.groups

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        """The data and the weights. For integers: both zero points, the bias, the weights again."""
        channels = (
            (self.in_channels, self.group_outputs)
            if self.transposed
            else (self.out_channels, self.group_inputs)
        )
        shapes = self._shape(self.in_channels, self.in_size), (*channels, *self.kernel)
        if (given := self.quantisation) is None:
            return tuple(map(TensorSpec, shapes, (self.dtype, self.weights_dtype or self.dtype)))
        data, weights = map(TensorSpec, shapes, (given.data, given.weights))
        table = TensorSpec((self.out_channels + SPARE_CHANNELS,), "int32")
        return data, weights, TensorSpec((), given.data), table, table, weights

    @property
    def output(self) -> TensorSpec:
        shape = self._shape(self.out_channels, self.out_size)
        return TensorSpec(shape, self.output_dtype or self.dtype)

    def _shape(self, channels: int, size: Shape) -> Shape:
        return (
            (self.batch, *size, channels) if self.channels_last else (self.batch, channels, *size)
        )

    @property
    def work(self) -> Shape:
        """Factors of the number of floating-point operations."""
        positions = self.in_size if self.transposed else self.out_size
        return (2 * self.in_channels * self.group_outputs, *self.kernel, self.batch, *positions)


@dataclass(frozen=True)
class Contraction:
    """An einsum of one or two operands: one character a label, no ellipsis, no broadcasting.

    A label that only the result has is an axis of size 1.
    """

    terms: tuple[str, ...]
    result: str
    inputs: tuple[TensorSpec, ...]
    constant: tuple[bool, ...]
    dtype: str
    epilogue: Elementwise = Elementwise()

    operator = "einsum"

    @property
    def sizes(self) -> dict[str, Size]:
        return dict.fromkeys(self.result, 1) | {
            label: size
            for term, spec in zip(self.terms, self.inputs)
            for label, size in zip(term, spec.shape)
        }

    @property
    def output(self) -> TensorSpec:
        return TensorSpec(tuple(self.sizes[label] for label in self.result), self.dtype)

    @property
    def work(self) -> Shape:
        return (len(self.terms), *self.sizes.values())


@dataclass(frozen=True)
class Loss:
    """Negative log-likelihood over axis 1 of `scores`, after a log-softmax if `from_logits`.

    `node` is the name that the error for a target out of range starts with.
    """

    scores: TensorSpec
    target_dtype: str
    weighted: bool
    from_logits: bool
    reduction: str
    ignore_index: int | None
    node: str

    operator = "loss"

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        batch, classes, *rest = self.scores.shape
        weights = (TensorSpec((classes,), self.scores.dtype),) if self.weighted else ()
        return (self.scores, TensorSpec((batch, *rest), self.target_dtype), *weights)

    @property
    def output(self) -> TensorSpec:
        shape = self.inputs[1].shape if self.reduction == "none" else ()
        return TensorSpec(shape, self.scores.dtype)

    @property
    def work(self) -> Shape:
        return (4, *self.scores.shape) if self.from_logits else (2, *self.inputs[1].shape)


@dataclass(frozen=True)
class Softmax:
    """Softmax, or its logarithm, along one axis."""

    output: TensorSpec
    axis: int
    log: bool

    operator = "softmax"

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        return (self.output,)

    @property
    def work(self) -> Shape:
        return (5, *self.output.shape)


@dataclass(frozen=True)
class Normalisation:
    """Gives the elements of the axes from `axis` on a mean of 0 and a variance of 1."""

    output: TensorSpec
    axis: int
    epsilon: float
    epilogue: Elementwise = Elementwise()

    operator = "normalisation"

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        return (self.output,)

    @property
    def work(self) -> Shape:
        return (6, *self.output.shape)


@dataclass(frozen=True)
class RootMeanSquare(Normalisation):
    """The same without taking off the mean."""

    operator = "root_mean_square"


@dataclass(frozen=True)
class ColumnNormalisation(Normalisation):
    """Over the static axes from `axis` to just before `end`. Others follow them.

    If `further` has steps, they make a second output from the first.
    """

    end: int = 0
    further: Elementwise = Elementwise()

    operator = "column_normalisation"

    @property
    def further_outputs(self) -> tuple[TensorSpec, ...]:
        return (self.output,) if self.further.steps else ()


@dataclass(frozen=True)
class Attention:
    """`scores` of queries and keys, a softmax over the label `key`, then `mixing` with values.

    The two share their labels, and the first term of `mixing` is the result of `scores`. With
    `zeroes_nan`, a softmax that is NaN counts as zero, as for a query whose keys are all masked.

    With `room`, the keys and values lie in buffers of that length, and a token of each follows.
    """

    scores: Contraction
    key: str
    mixing: Contraction
    zeroes_nan: bool = False
    room: Size = 0

    operator = "attention"

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        keys, values = (
            TensorSpec(
                tuple(
                    self.room or n if x == self.key else n
                    for x, n in zip(y.terms[1], y.inputs[1].shape)
                ),
                y.inputs[1].dtype,
            )
            for y in (self.scores, self.mixing)
        )
        tokens = [TensorSpec((self.scores.sizes[self.key],), "uint8")] * 2 * bool(self.room)
        return (self.scores.inputs[0], keys, *self.scores.epilogue.operands, values, *tokens)

    @property
    def epilogue(self) -> Elementwise:
        return self.mixing.epilogue

    @property
    def output(self) -> TensorSpec:
        return self.mixing.output

    @property
    def work(self) -> Shape:
        sizes = self.scores.sizes | self.mixing.sizes
        depths = (
            nominal(size, 0) for label, size in sizes.items() if label not in self.scores.result
        )
        return (2 * sum(depths), *self.scores.output.shape)


@dataclass(frozen=True)
class LinearLoss:
    """The cross-entropy of `logits`, which is "rd,cd->rc" or "rd,dc->rc"."""

    logits: Contraction
    loss: Loss

    operator = "linear_loss"

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        return (*self.logits.inputs, *self.logits.epilogue.operands, *self.loss.inputs[1:])

    @property
    def constant(self) -> tuple[bool, ...]:
        return (False, self.logits.constant[1], *[False] * (len(self.inputs) - 2))

    @property
    def output(self) -> TensorSpec:
        return self.loss.output

    @property
    def work(self) -> Shape:
        return self.logits.work


@dataclass(frozen=True)
class Map:
    """Steps of any types that no other kernel absorbs. Its operands are views, and all it reads."""

    program: Elementwise
    output: TensorSpec

    @property
    def views(self) -> list[View]:
        return [x for x in self.program.operands if isinstance(x, View)]


@dataclass(frozen=True)
class Primitive:
    """An operator that Relax lacks. `problem["name"]` is a parameter that its converter gave."""

    operator: str
    parameters: tuple[tuple[str, Any], ...]
    inputs: tuple[TensorSpec, ...]
    constant: tuple[bool, ...]
    output: TensorSpec
    further_outputs: tuple[TensorSpec, ...] = ()

    def __getitem__(self, name: str) -> Any:
        return dict(self.parameters)[name]

    @property
    def work(self) -> Shape:
        return self.output.shape


Layer = Convolution | Contraction | Normalisation | Primitive | Map  # what a chain may hold


@dataclass(frozen=True)
class Stage:
    """`sources` number its tensors: first the chain's inputs, then the result of each stage.

    The problem has names of its own for sizes, and `output` has the chain's.
    """

    problem: Layer
    implementation: str
    sources: tuple[int, ...]
    output: TensorSpec
    tuned: tuple[tuple[str, int], ...] = ()  # the parameters that were found for it alone


@dataclass(frozen=True)
class Chain:
    """Layers that are computed together, a few rows along `axis` at a time.

    Its outputs are those of the stages `results`.
    """

    inputs: tuple[TensorSpec, ...]
    stages: tuple[Stage, ...]
    results: tuple[int, ...]
    axis: int

    operator = "chain"

    @property
    def output(self) -> TensorSpec:
        return self.stages[self.results[0]].output

    @property
    def further_outputs(self) -> tuple[TensorSpec, ...]:
        return tuple(self.stages[n].output for n in self.results[1:])

    @property
    def work(self) -> Shape:
        """The elements of its output. Its kernel says how many operations each takes."""
        return self.output.shape


Problem = (
    Convolution
    | Contraction
    | Loss
    | Softmax
    | Normalisation
    | Attention
    | LinearLoss
    | Primitive
    | Chain
)


def operands(problem: Problem) -> tuple[TensorSpec, ...]:
    """What a kernel takes after the problem's inputs: the tensors that its last steps read."""
    programs = (getattr(problem, name, Elementwise()) for name in ("epilogue", "further"))
    return tuple(spec for program in programs for spec in program.operands)


def tensors(problem: Problem | Map) -> tuple[TensorSpec, ...]:
    """All that a kernel reads, but for its tables."""
    if isinstance(problem, Map):
        return problem.program.operands
    return (*problem.inputs, *operands(problem))


def outputs(problem: Problem | Map) -> tuple[TensorSpec, ...]:
    """A kernel's last parameters."""
    return (problem.output, *getattr(problem, "further_outputs", ()))


def is_fused(problem: Problem) -> bool:
    return any(getattr(problem, side, Elementwise()).steps for side in ("prologue", "epilogue"))
