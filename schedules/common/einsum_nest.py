"""A contraction as a loop nest: which labels can run as one loop, and with what strides."""

from collections.abc import Iterable, Sequence

from tvm_ext.problems import Contraction, accumulator_dtype, nominal
from tvm_ext.schedules.common.elementwise import Epilogue
from tvm_ext.schedules.dsl.builder import Builder, Lanes
from tvm_ext.schedules.dsl.index import Expr, Index, dot, product, row_major_strides

# Labels that run as one loop, outermost first. The empty string is a loop of one turn.
Loop = str

_ASSUMED_SIZE = 256


class Nest:
    """Tensors are numbered: the inputs, the epilogue's operands, then the output."""

    def __init__(self, problem: Contraction) -> None:
        self.problem = problem
        self.sizes = problem.sizes
        self.dtype = accumulator_dtype(problem.dtype)
        extras = [
            "".join(label for label, size in zip(problem.result, spec.shape) if size != 1)
            for spec in problem.epilogue.operands
        ]
        self.terms = [
            "".join(label for label in term if self.sizes[label] != 1)
            for term in (*problem.terms, *extras, problem.result)
        ]
        self.inputs = self.terms[: len(problem.terms)]
        self.result = self.terms[-1]
        self.summed = "".join(
            dict.fromkeys(label for label in "".join(self.inputs) if label not in self.result)
        )

    def loops(self, labels: Iterable[str], within: Sequence[str] | None = None) -> list[Loop]:
        """Joins neighbours that are adjacent, or both absent, in every term of `within`."""
        terms = self.terms if within is None else within
        found: list[Loop] = []
        for label in labels:
            if found and all(_joinable(found[-1][-1], label, term) for term in terms):
                found[-1] += label
            else:
                found.append(label)
        return found

    def is_contiguous(self, tensor: int, loop: Loop) -> bool:
        term = self.terms[tensor]
        return bool(loop) and term.endswith(loop[-1]) and term.count(loop[-1]) == 1

    def is_vector(self, tensor: int, loop: Loop) -> bool:
        """Whether lanes along `loop` take one load: contiguous, or broadcast."""
        return not loop or loop[-1] not in self.terms[tensor] or self.is_contiguous(tensor, loop)

    def nominal(self, labels: Iterable[str]) -> int:
        return int(product(nominal(self.sizes[label], _ASSUMED_SIZE) for label in labels))

    def is_static(self, labels: Iterable[str]) -> bool:
        return all(isinstance(self.sizes[label], int) for label in labels)


def _joinable(outer: str, inner: str, term: str) -> bool:
    counts = (term.count(outer), term.count(inner))
    return counts == (0, 0) or (counts == (1, 1) and outer + inner in term)


class Operands:
    """Declares a contraction kernel's parameters, and addresses them by loop coordinates."""

    def __init__(self, k: Builder, nest: Nest, problem: Contraction | None = None) -> None:
        """`problem`, if given, has the parameters' shapes after packing."""
        self.k, self.nest = k, nest
        problem = problem or nest.problem
        self.inputs = [k.parameter("input", spec) for spec in problem.inputs]
        self.epilogue = Epilogue(k, problem.epilogue)
        self.output = k.parameter("output", nest.problem.output)

    def extent(self, loop: Loop) -> Index:
        return self.k.let(product(self.k.size(self.nest.sizes[label]) for label in loop))

    def extents(self, loops: Iterable[Loop]) -> list[Index]:
        return [self.extent(loop) for loop in loops]

    def stride(self, tensor: int, loop: Loop) -> Index:
        """Zero if the tensor lacks the loop; the sum of its axes' strides on a diagonal."""
        term = self.nest.terms[tensor]
        strides = row_major_strides([self.k.size(self.nest.sizes[label]) for label in term])
        return sum(stride for label, stride in zip(term, strides) if label == loop[-1:])

    def offset(self, tensor: int, loops: Sequence[Loop], coordinates: Sequence[Index]) -> Index:
        return dot(coordinates, [self.stride(tensor, loop) for loop in loops])

    def locate(self, loops: Sequence[Loop], coordinates: Sequence[Index]) -> list[Index]:
        """Offsets of one result element in the epilogue's operands and the output."""
        return [self.k.let(self.offset(n, loops, coordinates)) for n in self._result_tensors()]

    def write(
        self, place: Sequence[Index], loop: Loop, at: Index, value: Expr, lanes: Lanes
    ) -> None:
        """Applies the epilogue and stores lanes that start `at` steps along `loop` from `place`."""
        stride = self.stride(len(self.nest.terms) - 1, loop)
        value = self.finished(place, loop, at, value, lanes)
        self.output.store(place[-1] + at * stride, value, lanes, stride)

    def finished(
        self, place: Sequence[Index], loop: Loop, at: Index, value: Expr, lanes: Lanes
    ) -> Expr:
        """What `write` would store."""
        strides = [self.stride(tensor, loop) for tensor in self._result_tensors()[:-1]]
        offsets = [offset + at * stride for offset, stride in zip(place, strides)]
        return self.epilogue.apply(value, lanes, offsets, strides)

    def _result_tensors(self) -> range:
        return range(len(self.inputs), len(self.nest.terms))
