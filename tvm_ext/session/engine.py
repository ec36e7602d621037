"""Runs a session's model on all that ONNX Runtime accepts, with a variant where that needs one."""

import dataclasses
import threading
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

import tvm_ext
from tvm_ext.compiler.entry import CompileRequest
from tvm_ext.compiler.origin import Origin
from tvm_ext.errors import Error, cause, choices
from tvm_ext.ir.signature import Port, Signature
from tvm_ext.options import Options
from tvm_ext.runtime.executor import InProcess
from tvm_ext.runtime.model import Model, contents_of, state_of
from tvm_ext.runtime.state import State, Ties
from tvm_ext.session import values
from tvm_ext.session.errors import BadArgument
from tvm_ext.session.opening import Opened

_CHOOSING = ("force", "records", "winograd", "precision", "threads")


class WrongInput(Error):
    """An input that the model's declarations rule out, under ONNX Runtime as well."""


class _Variant(NamedTuple):
    """How a call departs from what the model declares."""

    overridden: frozenset[str] = frozenset()  # initializers that are given
    ranks: tuple[tuple[str, tuple[bool, ...]], ...] = ()  # scalars with axes, and which are 1
    untied: bool = False  # sizes of one name may differ

    def loosened(self, signature: Signature) -> Signature:
        ranks = dict(self.ranks)

        def widened(port: Port) -> Port:
            ones = enumerate(ranks[port.name])
            shape = tuple(1 if is_one else f"{port.name}[{n}]" for n, is_one in ones)
            return dataclasses.replace(port, shape=shape)

        inputs = tuple(widened(x) if x.name in ranks else x for x in signature.inputs)
        signature = dataclasses.replace(signature, inputs=inputs)
        return signature.untied() if self.untied else signature

    def reason(self) -> str:
        if self.overridden:
            return f"{min(self.overridden)!r} is given"
        return f"{self.ranks[0][0]!r} is no scalar" if self.ranks else "sizes of one name differ"


class Engine:
    """`compiling` has keywords of `tvm_ext.compile`."""

    def __init__(self, opened: Opened, compiling: Mapping[str, Any]) -> None:
        self._origin, self._described, loaded = opened
        self._compiling, self._lock = dict(compiling), threading.Lock()
        declared = (*self._described.inputs, *self._described.overridable)
        self._types = {port.name: port.type for port in declared}
        self._scalars: set[str] = set()
        # A merged decoder's branches give one name to sizes that are empty in its first step.
        self._first = _Variant(untied=self._described.is_merged and not loaded)
        if loaded:
            self._compiling["target"] = contents_of(loaded).platform.device
        if self._described.has_containers and self._origin:
            self.model: Any = tvm_ext.backend.prepare(self._origin.proto(), **self._compiling)
        else:
            self.model = loaded or self._compiled(self._first)
            self._scalars = {port.name for port in self.model.inputs if port.shape == ()}
        self._variants = {self._first: self.model}
        self._usual = None if self._described.has_containers else self.model

    @property
    def target(self) -> str:
        return str(self._compiling["target"])

    def run(self, feeds: Mapping[str, Any]) -> list[Any]:
        """All the outputs. Calls are mostly alike, so the last one's variant is tried first."""
        usual, refusal = self._usual, None
        if usual and type(feeds) is dict:
            for value in feeds.values():
                if type(value) is not np.ndarray:
                    break
            else:
                try:
                    return usual.run(feeds)
                except Error as error:
                    refusal = error
        feeds = self._converted(feeds)
        if usual is None:
            optional = [name for name, ty in self._types.items() if ty.startswith("optional")]
            return list(self.model.run(dict.fromkeys(optional) | feeds))
        model = self._model_for(feeds)
        if refusal and model is usual:
            raise refusal
        outputs, self._usual = model.run(feeds), model
        return outputs

    def state(self, ties: Ties | None, length: int) -> State:
        if self._described.has_containers:
            raise Error("a model with sequences or optional values cannot keep a state")
        declared = self._origin if self._origin and self._first.untied else contents_of(self.model)
        return state_of(self.model, declared.signature, ties, length)

    def _converted(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        if not isinstance(feeds, Mapping):
            raise BadArgument(f"inputs go in a dict by name, not a {type(feeds).__name__}")
        for name in (x for x in feeds if x not in self._types):
            known = choices(str(name), self._types)
            raise WrongInput(f"the model has no input called {name!r}: {known}")
        for port in self._described.inputs:
            if port.name not in feeds and not port.type.startswith("optional"):
                raise BadArgument(f"no value was given for the input {port.name}: {port.type}")
        return {name: self._array(name, value) for name, value in feeds.items()}

    def _array(self, name: str, value: Any) -> Any:
        """As in ONNX Runtime, a list takes the input's type, and an array must have it."""
        if values.is_ort_value(value):
            return values.Memory.of(value, self._compiling["gpu"]).read()
        dtype = values.dtype_in(self._types[name])
        if dtype is None or not isinstance(value, list | tuple):
            return value
        try:
            return np.array(value, dtype)
        except (ValueError, TypeError, OverflowError) as error:
            raise WrongInput(f"input {name!r} is not an array: {cause(error)}") from None

    def _model_for(self, feeds: Mapping[str, Any]) -> Model:
        """ONNX Runtime checks no scalar's rank, and lets sizes of one name differ."""
        overridden = frozenset(x.name for x in self._described.overridable if x.name in feeds)
        given = {name: x for name, x in feeds.items() if name not in overridden}
        declared = contents_of(self.model).signature
        try:
            shapes = {x.name: y.shape for x, y in zip(declared.inputs, declared.arrays(given))}
            widened = sorted(name for name in self._scalars if shapes[name])
            ranks = tuple((x, tuple(n == 1 for n in shapes[x])) for x in widened)
            variant = _Variant(overridden, ranks, self._first.untied)
            variant._replace(untied=True).loosened(declared).bind(shapes)
        except Error as error:
            raise WrongInput(*error.args) from None
        try:
            variant.loosened(declared).bind(shapes)
        except Error:
            variant = variant._replace(untied=True)
            if variant not in self._variants and not self._may_fit(shapes):
                raise
        with self._lock:
            if variant not in self._variants:
                if self._origin is None:
                    raise Error(f"{variant.reason()}, and the model was saved without its source")
                message = f"the model is compiled once more, since {variant.reason()}"
                warnings.warn(message, stacklevel=5)
                self._variants[variant] = self._compiled(variant)
        return self._variants[variant]

    def _may_fit(self, shapes: Mapping[str, tuple[int, ...]]) -> bool:
        """Sizes that really must agree are refused without a compile."""
        from tvm_ext.frontend.onnx import interface

        return not self._origin or interface.may_fit(self._origin.outline(), shapes)

    def _compiled(self, variant: _Variant) -> Model:
        origin, given = self._origin, self._compiling
        assert origin
        if variant.overridden:
            from tvm_ext.frontend.onnx import interface

            origin = Origin(interface.without_defaults(origin.proto(), variant.overridden))
        options = Options(**{name: given[name] for name in _CHOOSING if name in given})
        limit, cache = given.get("memory_limit"), given.get("cache", True)
        order = CompileRequest(
            origin, given.get("shapes"), self.target, options, limit, (), cache, variant.loosened
        )
        return order.model(given["threads"], InProcess(given["gpu"]))
