"""MXNet's predictor over a compiled model. Loading a saved one imports neither TVM nor ONNX."""

import copy
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np

from tvm_ext.compiler.loading import load
from tvm_ext.errors import Error, NeedsStaticSizes, cause
from tvm_ext.frontend.mxnet import checkpoint
from tvm_ext.frontend.mxnet.params import Bytes
from tvm_ext.ir.signature import Port, Shapes, Signature, describe, dtype_called
from tvm_ext.runtime.model import Model
from tvm_ext.support.files import PathLike

if TYPE_CHECKING:
    from tvm_ext.mxnet.monitor import Monitor

_TARGETS = {
    "cpu": "cpu",
    "cpu_pinned": "cpu",
    "gpu": "cuda",
    "cuda": "cuda",
    "opencl": "opencl",
    "adreno": "adreno",
}


class Predictor:
    """Runs an MXNet checkpoint. It keeps its last outputs, so give each thread its own."""

    def __init__(
        self,
        symbol_json: str | bytes | None = None,
        param_bytes: Bytes | None = None,
        input_shapes: Shapes | None = None,
        dev_type: str = "cpu",
        dev_id: int = 0,
        type_dict: Mapping[str, Any] | None = None,
        *,
        symbol_file: str | bytes | None = None,
        param_raw_bytes: Bytes | None = None,
    ) -> None:
        """Compiles the checkpoint.

        Args:
            symbol_json: The contents of the symbol file.
            param_bytes: The contents of the `.params` file.
            input_shapes: Input shapes by name.
            dev_type: "cpu" or "cpu_pinned", "gpu" or "cuda", "opencl" or "adreno".
            dev_id: Of a GPU, only 0 is supported.
            type_dict: Input types by name.
            symbol_file: MXNet's name for `symbol_json`.
            param_raw_bytes: MXNet's name for `param_bytes`.
        """
        symbol = _one_of(symbol_json=symbol_json, symbol_file=symbol_file)
        params = _one_of(param_bytes=param_bytes, param_raw_bytes=param_raw_bytes)
        shapes = _one_of(input_shapes=input_shapes)
        if not isinstance(dev_type, str) or dev_type not in _TARGETS:
            raise Error(f"dev_type must be one of {', '.join(_TARGETS)}, not {dev_type!r}")
        if _TARGETS[dev_type] != "cpu" and dev_id != 0:
            raise Error("only dev_id 0 is supported: choose a GPU with CUDA_VISIBLE_DEVICES")
        source = _Source(checkpoint.parse(symbol, params), _TARGETS[dev_type], type_dict)
        self._start(source.model(shapes), shapes, source)

    @classmethod
    def from_artifact(
        cls, path: PathLike, input_shapes: Shapes | None = None, *, threads: int | None = None
    ) -> "Predictor":
        """Opens a `.tvmx` file, which holds native code: load only what you trust.

        Sizes that `input_shapes` leaves symbolic may differ in each `forward`.
        """
        predictor = cls.__new__(cls)
        predictor._start(load(path, threads=threads), input_shapes or {}, None)
        return predictor

    def _start(self, model: Model, shapes: Shapes, source: "_Source | None") -> None:
        self._source = source
        self._binding = self._bound(model, shapes)
        self._outputs: list[np.ndarray] | None = None
        self._monitor: Callable[[Model], Monitor] | None = None

    def _bound(self, model: Model, shapes: Shapes) -> "_Binding":
        return _Binding(model, dict(shapes), _signature(model).pin(self._used(shapes)))

    def _used(self, given: Mapping[str, Any]) -> Mapping[str, Any]:
        """Without the labels, which scripts for MXNet often pass."""
        return given if self._source is None else self._source.without_labels(given)

    def forward(self, /, **inputs: Any) -> None:
        """Runs the model on arrays, which are converted to the inputs' types."""
        self._outputs = None
        self._binding.signature.check_names(self._used(inputs), complete=True)
        model, arrays = self._binding.model, self._binding.arrays(inputs)
        self._outputs = model.run(arrays)
        if self._monitor:
            self._monitor(model).report(arrays)

    def get_output(self, index: int) -> np.ndarray:
        """An output of the last `forward`, as an array of the caller's own."""
        count = len(self._binding.model.outputs)
        if not isinstance(index, Integral) or not 0 <= index < count:
            raise Error(f"there is no output {index!r}: the model has {count}, counted from 0")
        if self._outputs is None:
            raise Error("there is no output yet: call forward first")
        return self._outputs[index].copy()

    def reshape(self, input_shapes: Shapes) -> "Predictor":
        """Makes this predictor take other shapes.

        The result is a second predictor, for the same shapes, which shares the weights.
        """
        if not isinstance(input_shapes, Mapping):
            raise Error(f"shapes go in a dict from input name to shape, not {input_shapes!r}")
        old, shapes = self._binding, {**self._binding.shapes, **input_shapes}
        model = self._source.model(shapes) if self._source else old.model
        other = copy.copy(self)
        other._start(model, shapes, self._source)
        self._binding = other._binding
        return other

    def set_monitor_callback(
        self, callback: Callable[[str, np.ndarray], object] | None, monitor_all: bool = False
    ) -> None:
        """Each `forward` then calls `callback(name, array)` for every layer's outputs.

        `monitor_all` adds the layers' inputs and weights. None removes the callback.
        """
        if callback is None:
            self._monitor = None
        elif callable(callback):
            from tvm_ext.mxnet.monitor import Monitor

            monitor = functools.cache(lambda model: Monitor(model, callback, monitor_all))
            monitor(self._binding.model)  # which refuses a model that cannot be watched
            self._monitor = monitor
        else:
            raise Error(f"the callback must be a function, not {type(callback).__name__}")


@dataclass(frozen=True)
class _Binding:
    """A model at the shapes that a predictor was given."""

    model: Model
    shapes: Shapes
    signature: Signature

    def arrays(self, inputs: Mapping[str, Any]) -> dict[str, np.ndarray]:
        arrays = {port.name: _conformed(port, inputs[port.name]) for port in self.signature.inputs}
        self.signature.bind({name: array.shape for name, array in arrays.items()})
        return arrays


class _Source:
    """A checkpoint and the models compiled from it, which reshaped predictors share."""

    def __init__(
        self, loaded: checkpoint.Checkpoint, target: str, dtypes: Mapping[str, Any] | None
    ) -> None:
        self._checkpoint, self._target, self._dtypes = loaded, target, dtypes or {}
        self._labels = loaded.symbol.labels
        self._models: list[Model] = []

    def without_labels(self, given: Mapping[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in given.items() if name not in self._labels}

    def model(self, shapes: Shapes) -> Model:
        """One that runs at `shapes`, and at as many other sizes as the graph allows."""
        from tvm_ext.compiler.entry import compile
        from tvm_ext.frontend.mxnet.convert import Conversion

        # At the very sizes, so that what does not fit is refused now and by its layer's name.
        conversion = Conversion(self._checkpoint, shapes, self._dtypes)
        for model in self._models:
            if _takes(model, self.without_labels(shapes)):
                return model
        for fixed in (slice(1, 2), slice(1, None)):  # the channels, or all but the batch
            general = {
                name: [n if axis in range(len(x))[fixed] else None for axis, n in enumerate(x)]
                for name, x in shapes.items()
            }
            try:
                conversion = Conversion(self._checkpoint, general, self._dtypes)
                break
            except NeedsStaticSizes:
                continue
        self._models.append(compile(conversion.model(), self._target))
        return self._models[-1]


def _one_of(**spellings: Any) -> Any:
    given = [value for value in spellings.values() if value is not None]
    if len(given) != 1:
        raise Error(f"a Predictor needs {' or '.join(spellings)}{', not both' if given else ''}")
    return given[0]


def _signature(model: Model) -> Signature:
    return Signature(model.inputs, model.outputs)


def _takes(model: Model, shapes: Shapes) -> bool:
    try:
        _signature(model).bind(shapes)
    except Error:
        return False
    return True


def _conformed(port: Port, value: Any) -> np.ndarray:
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise Error(f"input {port.name!r} is not an array: {cause(error)}") from None
    if array.dtype.kind not in "biuf" and array.dtype.name != port.dtype:
        raise Error(f"input {port.name!r} holds {array.dtype}, not real numbers")
    # MXNet takes any array of the right size. Only one that cannot be in another order is taken.
    sizes = [size for size in port.shape or () if isinstance(size, int)]
    if port.shape and len(sizes) == len(port.shape):
        is_flat = array.shape == (np.prod(sizes),)
        if not is_flat and array.squeeze().shape != tuple(size for size in sizes if size != 1):
            raise Error(
                f"input {port.name!r} has shape {describe(array.shape)}, but the predictor takes "
                f"{describe(port.shape)}: call `reshape` for other sizes"
            )
        array = array.reshape(sizes)
    return array.astype(dtype_called(port.dtype), copy=False)
