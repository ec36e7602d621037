"""Which tensors a function holds at once, and when each of their sizes becomes known."""

import math
from collections import Counter
from typing import NamedTuple

import tvm_ffi
from tvm import relax, tirx

from tvm_ext.hardware.machine import item_bytes
from tvm_ext.ir.tensors import (
    Dim,
    Expr,
    Requirement,
    dims_of,
    dtype_of,
    has_shape,
    op_name,
    requirement,
)
from tvm_ext.passes.graph import inputs_of, node_names

ENTRY = -1  # the stage of the parameters; any other is the position of a binding
# On a GPU a buffer of a run-time size is rounded up to one of 2**3 steps between two powers of two.
GPU_CLASS_BITS = 3

Factors = tuple[int, ...]  # symbolic sizes, by their numbers in `Usage.sizes`
Total = dict[Factors, int]  # a sum of products, by their constant factors


class Size(NamedTuple):
    value: Expr
    stage: int
    node: str  # the first whose result has it


class Tensor(NamedTuple):
    factors: Factors
    static_elements: int
    item_bytes: int
    stage: int


class Usage:
    """A stage starts at each binding that defines a symbol, and a size belongs to its last one."""

    def __init__(self, func: relax.Function, is_gpu: bool = False) -> None:
        self.is_gpu = is_gpu
        self.bindings = [binding for block in func.body.blocks for binding in block.bindings]
        self.names = node_names(self.bindings)
        self.sizes: list[Size] = []
        self._numbers: dict[int, list[int]] = {}
        self._stages = dict.fromkeys((x for p in func.params for x in _symbols(p.ty)), ENTRY)
        self.requirements: dict[int, tuple[Requirement, int]] = {}  # with its stage, by position
        self.parameters = [self._tensor(param, "") for param in func.params if has_shape(param)]
        self.tensors: dict[int, Tensor] = {}  # by the position that allocates it
        self._last_use: dict[int, int] = {}
        owners: dict[relax.Var, int] = {}
        calls: dict[relax.Var, Expr] = {}
        for position, binding in enumerate(self.bindings):
            if found := requirement(binding):
                self.requirements[position] = found, max(map(self._stage_of, found.gaps))
                continue
            if isinstance(binding, relax.MatchCast):
                self._stages = dict.fromkeys(_symbols(binding.ty), position) | self._stages
            value = binding.value
            if op_name(value) == "call_tir":
                calls[binding.var] = value
            elif isinstance(value, relax.TupleGetItem):
                value = calls.get(value.tuple_value, value)  # one of a kernel's several results
            read = [owners[x] for x in inputs_of(value) if x in owners]
            self._last_use.update(dict.fromkeys(read, position))
            if op_name(value) == "call_tir" and has_shape(binding.var):
                self.tensors[position] = self._tensor(binding.var, self.names[binding.var])
                owners[binding.var] = position
            elif len(read) == 1 and has_shape(binding.var):
                owners[binding.var] = read[0]

    @property
    def stages(self) -> list[int]:
        return sorted({ENTRY, *self._stages.values()})

    def peaks(self, stage: int) -> list[Total]:
        """The bytes held at the moments that may need most, of those that `stage` tells more of."""
        live, peaks, fresh = Counter[Factors](), list[Total](), 0
        ending: dict[int, list[Tensor]] = {}
        for position in range(len(self.bindings)):
            tensor = self.tensors.get(position)
            if tensor and tensor.stage <= stage:
                live[tensor.factors] += tensor.static_elements * tensor.item_bytes
                fresh += tensor.stage == stage
                ending.setdefault(self._last_use.get(position, -1), []).append(tensor)
                if fresh and not any(_covers(peak, live) for peak in peaks):
                    peaks = [*(peak for peak in peaks if not _covers(live, peak)), dict(+live)]
            for tensor in ending.pop(position, ()):
                live[tensor.factors] -= tensor.static_elements * tensor.item_bytes
                fresh -= tensor.stage == stage
                if not live[tensor.factors]:
                    del live[tensor.factors]
        return peaks

    def largest(self, stage: int) -> Total:
        """For each product of symbolic sizes, the most static elements that multiply it."""
        found: Total = {}
        for tensor in (*self.parameters, *self.tensors.values()):
            if tensor.stage == stage:
                found[tensor.factors] = max(found.get(tensor.factors, 0), tensor.static_elements)
        return found

    def _stage_of(self, size: Expr) -> int:
        return max((self._stages[x] for x in tirx.analysis.undefined_vars(size)), default=ENTRY)

    def _number(self, size: Dim, node: str) -> int:
        alike = self._numbers.setdefault(tvm_ffi.structural_hash(size), [])
        for number in alike:
            if tvm_ffi.structural_equal(self.sizes[number].value, size):
                return number
        alike.append(len(self.sizes))
        self.sizes.append(Size(size, self._stage_of(size), node))
        return alike[-1]

    def _tensor(self, var: Expr, node: str) -> Tensor:
        dims = dims_of(var)
        factors = tuple(sorted(self._number(x, node) for x in dims if not isinstance(x, int)))
        stage = max((self.sizes[number].stage for number in factors), default=ENTRY)
        static = math.prod(size for size in dims if isinstance(size, int))
        return Tensor(factors, static, item_bytes(dtype_of(var)), stage)


def _covers(a: Total, b: Total) -> bool:
    return all(a.get(factors, 0) >= count for factors, count in b.items())


def _symbols(ty: Expr) -> list[tirx.Var]:
    shape = ty.shape if isinstance(ty, relax.TensorType) else ty
    return [size for size in getattr(shape, "values", None) or () if isinstance(size, tirx.Var)]
