"""Runs a model's step again and again, and keeps the states between the steps."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from tvm_ext.errors import Error
from tvm_ext.ir.signature import Signature, describe, dtype_called
from tvm_ext.ir.streams import ENDLESS, LONGEST_PIECE, SHORTEST_PIECE, Plan


class Stepper(NamedTuple):
    """A compiled step. `run` takes every input of `signature`."""

    plan: Plan
    signature: Signature
    run: Callable[[Mapping[str, Any]], list[np.ndarray]]


class Stream:
    """What `Model.stream` returns without inputs. One thread at a time may use it."""

    def __init__(self, stepper: Stepper) -> None:
        """Not public: use `Model.stream`."""
        self._stepper, self._plan = stepper, stepper.plan
        self._inputs = Signature(stepper.signature.inputs[: len(self._plan.axes)], ())
        self._states: list[np.ndarray] = []
        self._last: list[np.ndarray] = []  # the inputs' last frame
        self._frames, self._has_ended = 0, False

    def push(self, inputs: Mapping[str, Any]) -> list[np.ndarray]:
        """The next piece of each output, from the next frames. The first pieces may be empty.

        An input without an axis of time is given with each push. A refused push changes nothing.
        """
        arrays = self._checked(inputs)
        count = self._count(arrays)
        if not count:
            raise Error("a push needs at least one frame")
        pieces = self._step(arrays, ENDLESS)
        self._last = self._cut(arrays, count - 1, 1)
        return pieces

    def finish(self) -> list[np.ndarray]:
        """The last piece of each output, which the layers' context held back."""
        self._require_open()
        self._require_length(self._frames)
        pieces = self._step(self._cut(self._last, 0, max(1, self._plan.flush)), self._frames)
        self._states, self._last, self._has_ended = [], [], True
        return pieces

    def _require_open(self) -> None:
        if self._has_ended:
            raise Error("the stream is finished: start another")

    def _require_length(self, frames: int) -> None:
        if frames < self._plan.least:
            raise Error(f"the stream has {frames} frames, and the model needs {self._plan.least}")

    def _checked(self, inputs: Mapping[str, Any]) -> list[np.ndarray]:
        self._require_open()
        arrays, ports = self._inputs.arrays(inputs), self._inputs.inputs
        self._inputs.bind({port.name: array.shape for port, array in zip(ports, arrays)})
        for port, axis, array, last in zip(ports, self._plan.axes, arrays, self._last):
            if any(a != b and n != axis for n, (a, b) in enumerate(zip(array.shape, last.shape))):
                raise Error(
                    f"input {port.name!r} has shape {describe(array.shape)}, "
                    "but only its number of frames may change within a stream"
                )
        return arrays

    def _count(self, arrays: list[np.ndarray]) -> int:
        return next(x.shape[axis] for x, axis in zip(arrays, self._plan.axes) if axis is not None)

    def _cut(self, arrays: list[np.ndarray], first: int, count: int) -> list[np.ndarray]:
        """Copies of some frames. Those past the end repeat the last, which is valid data."""
        frames = np.arange(first, first + count)
        return [
            array.copy() if axis is None else array.take(frames, axis, mode="clip")
            for array, axis in zip(arrays, self._plan.axes)
        ]

    def _step(self, arrays: list[np.ndarray], total: int) -> list[np.ndarray]:
        ports, timings = self._stepper.signature.inputs, self._plan.outputs
        clock = np.array([self._frames, total], np.int64)
        values = [*arrays, clock, *(self._states or self._zeros(arrays))]
        results = self._stepper.run({port.name: value for port, value in zip(ports, values)})
        before, count = self._frames, self._count(arrays)
        self._states, self._frames = results[len(timings) :], before + count
        return [
            result[(*[slice(None)] * x.axis, x.real_part(before, count, total))].copy()
            for x, result in zip(timings, results)
        ]

    def _zeros(self, arrays: list[np.ndarray]) -> list[np.ndarray]:
        sizes = self._inputs.bind({x.name: y.shape for x, y in zip(self._inputs.inputs, arrays)})
        return [
            np.zeros(
                [sizes[x] if isinstance(x, str) else x for x in port.shape or ()],
                dtype_called(port.dtype),
            )
            for port in self._stepper.signature.inputs[len(arrays) + 1 :]
        ]


def pieces(
    stepper: Stepper, inputs: Mapping[str, Any], frames: int | None
) -> Iterator[list[np.ndarray]]:
    """The pieces for whole inputs, but for empty ones. Bad inputs are refused at once."""
    stream = Stream(stepper)
    arrays = stream._checked(inputs)
    total = stream._count(arrays)
    stream._require_length(total)
    end = total + stepper.plan.flush

    def steps() -> Iterator[list[np.ndarray]]:
        while (first := stream._frames) < end:
            count = frames or min(max(first, SHORTEST_PIECE), LONGEST_PIECE)
            yield stream._step(stream._cut(arrays, first, min(count, end - first)), total)

    return (outputs for outputs in steps() if any(x.size for x in outputs))
