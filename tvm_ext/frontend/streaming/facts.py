"""Each tensor's shape, and each small value, as the importer's formulas of the inputs' sizes."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np
import onnx
import tvm
import tvm_ffi
from onnx import helper, numpy_helper
from tvm import relax, tirx

from tvm_ext.frontend.graphs import walking
from tvm_ext.frontend.onnx import importer, onnx_file, sizes
from tvm_ext.frontend.onnx.node import dtype_with_code
from tvm_ext.frontend.onnx.sizes import Sizes
from tvm_ext.ir.computed import simplified
from tvm_ext.ir.signature import dtype_called
from tvm_ext.ir.tensors import Dim, as_expr, constant, dims_of, dtype_of, is_number, value_of

_MAX_ELEMENTS = 256  # of an initializer whose values a rule may ask for
# A layer's sizes are those of a stream within these lengths, where nothing is clamped. Its rule
# answers for all others. Any other node's formulas hold at every length.
_LONG, _LONGEST = 1000, 2000


@dataclass(frozen=True)
class Fact:
    """`values` are numbers, or objects if some are formulas."""

    code: int
    shape: tuple[Dim, ...]
    values: np.ndarray | None = None

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def constant(self) -> np.ndarray | None:
        """The value, if it is known and no size affects it."""
        return None if self.values is None or self.values.dtype == object else self.values


def same(a: Dim, b: Dim) -> bool:
    return is_number(simplified(a - b), 0)


def ratio(a: Dim, b: Dim) -> Fraction | None:
    """If it is the same at all sizes."""
    above, below = (_substituted(x, dict.fromkeys(_symbols_in(x), _LONG)) for x in (a, b))
    return Fraction(above, below) if below and same(a * below, b * above) else None


def _symbols_in(size: Dim) -> list[tirx.Var]:
    return list(tirx.analysis.undefined_vars(size)) if isinstance(size, tvm_ffi.Object) else []


def _substituted(size: Dim, values: Mapping[tirx.Var, Dim]) -> Dim:
    if not _symbols_in(size):
        return int(size)
    return simplified(tvm_ffi.structural_map(size, (tirx.Var, lambda x: as_expr(values.get(x, x)))))


class Facts(dict[str, Fact]):
    """It lacks the tensors that the importer refuses, or whose shapes only a run can tell."""

    def __init__(self, model: onnx.ModelProto, time: str) -> None:
        self._model, self._used = model, walking.used_names(model.graph)
        self._initializers: dict[str, onnx.TensorProto] = {}
        self._seen: set[str] = set()
        ports = [x for x in onnx_file.signature(model).inputs if x.shape is not None]
        names = {x for port in ports for x in port.shape or () if isinstance(x, str)} | {time}
        symbols = {name: tirx.Var(name, "int64") for name in names}
        self._time, self._symbols = symbols[time], {*symbols.values()}
        for port in ports:
            shape = tuple(symbols[x] if isinstance(x, str) else x for x in port.shape or ())
            self[port.name] = Fact(_code(port.dtype), shape)

    def grows(self, size: Dim) -> bool:
        return any(map(self._time.same_as, _symbols_in(size)))

    def line(self, size: Dim) -> tuple[int, int] | None:
        """The rate and the extra positions of a size that is `rate * frames + extra`."""
        extra, first = (_substituted(size, {self._time: frames}) for frames in (0, 1))
        if _symbols_in(extra) or _symbols_in(first):
            return None
        return (first - extra, extra) if same(size, (first - extra) * self._time + extra) else None

    def add_initializer(self, tensor: onnx.TensorProto) -> None:
        values = numpy_helper.to_array(tensor) if math.prod(tensor.dims) <= _MAX_ELEMENTS else None
        self[tensor.name] = Fact(tensor.data_type, tuple(tensor.dims), values)
        self._initializers[tensor.name] = tensor

    def add_results(self, node: onnx.NodeProto, is_layer: bool) -> None:
        """`is_layer` if the node's first input is streamed."""
        reads = walking.reads(node) - {""}
        if self._seen.issuperset(node.output) or not reads <= self.keys():
            return
        self._seen.update(node.output)
        # The importer knows only that a symbol is not negative, so each stands for its excess.
        least = dict.fromkeys(self._symbols, 1) | {self._time: _LONG if is_layer else 1}
        raised = {symbol: symbol + size for symbol, size in least.items()}
        given = {x: _imported(self[x], raised) for x in reads - self._initializers.keys()}
        stored = [self._initializers[x] for x in reads & self._initializers.keys()]
        wanted = [x for n, x in enumerate(node.output) if x and (not n or x in self._used)]
        results = importer.survey(self._model, node, given, stored, wanted)
        analyzer = tvm.sym.Analyzer()
        if is_layer:
            analyzer.bind(self._time, tvm.ir.Range(as_expr(0), as_expr(_LONGEST - _LONG)))
        lowered = {symbol: symbol - size for symbol, size in least.items()}

        def restored(size: Dim) -> Dim:
            return _substituted(analyzer.simplify(as_expr(size)), lowered)

        for name, result in zip(wanted, results):
            if (fact := _fact(result, restored)) and self._symbols.issuperset(_symbols_of(fact)):
                self[name] = fact


def _code(dtype: str) -> int:
    return helper.np_dtype_to_tensor_dtype(dtype_called(dtype))


def _imported(fact: Fact, symbols: Mapping[tirx.Var, Dim]) -> Any:
    dtype = dtype_with_code(fact.code)
    if fact.values is None:
        dims = [_substituted(size, symbols) for size in fact.shape]
        return relax.Var("tensor", relax.TensorType(dims, dtype))
    if fact.constant is not None:
        return constant(fact.constant)
    formulas = sizes.objects([_substituted(x, symbols) for x in fact.values.flat])
    return Sizes(formulas.reshape(fact.shape), dtype)


def _fact(result: Any, restored: Callable[[Dim], Dim]) -> Fact | None:
    if isinstance(result, Sizes):
        formulas = sizes.objects([*map(restored, result.values.flat)]).reshape(result.values.shape)
        is_fixed = not any(map(_symbols_in, formulas.flat))
        values = formulas.astype(dtype_called(result.dtype)) if is_fixed else formulas
        return Fact(_code(result.dtype), values.shape, values)
    if not isinstance(getattr(result, "ty", None), relax.TensorType):
        return None
    return Fact(_code(dtype_of(result)), tuple(map(restored, dims_of(result))), value_of(result))


def _symbols_of(fact: Fact) -> list[tirx.Var]:
    formulas = fact.values.flat if fact.values is not None and fact.constant is None else ()
    return [symbol for size in (*fact.shape, *formulas) for symbol in _symbols_in(size)]
