"""Runs a model's step again and again. docs/streaming.md explains the scheme."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tvm_ext.errors import Error, OutOfOrder
from tvm_ext.runtime_rules.basic_tensors import (
    Tensor,
    Tensors,
    copy_of,
    cut,
    shape_of,
    shapes_of,
    vector,
    zeros,
)
from tvm_ext.runtime_rules.inputs import Declared, Sizes, bind_sizes, listed

# A step's input after the model's own: the frames before this step, and the frames in all.
CLOCK = "tvm_ext.clock"
ENDLESS = 0x100_0000_0000  # the frames in all, while the end is not known
# By default a piece has as many frames as all before it, within these bounds. A short first one
# comes soon, and long ones take less time in all.
SHORTEST_PIECE = 64
LONGEST_PIECE = 256


@dataclass(frozen=True)
class Timing:
    """A tensor that has `rate * frames + extra` positions along `axis` in a whole run.

    A step computes `rate` positions for each of its frames, and they come `delay` positions late.
    Those before the tensor's start or after its end hold any value.
    """

    axis: int
    rate: int
    extra: int
    delay: int

    def real_part(self, result: Tensor, before: int, count: int, total: int) -> Tensor:
        """The positions that exist, among those of a step of `count` frames."""
        first = self.rate * before - self.delay
        start = max(0, -first)
        stop = min(self.rate * count, self.rate * total + self.extra - first)
        return cut(result, self.axis, start, max(0, stop - start))


@dataclass(frozen=True)
class Plan:
    """How to call a step, which takes inputs, the clock and states, and gives outputs and states.

    Attributes:
        axes: Each input's axis of time, or -1 if it has none.
        outputs: The timing of each output.
        least: The fewest frames that a whole stream may have.
    """

    axes: Sizes
    outputs: Sequence[Timing]
    least: int

    def flush(self) -> int:
        """The frames that have to follow the last one, to bring out every output's end."""
        return max([-(-(x.delay + x.extra) // x.rate) for x in self.outputs])

    def frames_in(self, inputs: Tensors) -> int:
        return [shape_of(x)[axis] for x, axis in zip(inputs, self.axes) if axis >= 0][0]

    def frames_of(self, inputs: Tensors, first: int, count: int) -> list[Tensor]:
        """Copies. Those past the end repeat the last, which is valid data."""
        pairs = list(zip(inputs, self.axes))
        return [copy_of(x) if axis < 0 else cut(x, axis, first, count) for x, axis in pairs]


@dataclass
class Stepper:
    """One stream. Either its frames are pushed, or it starts with them all and gives pieces.

    `ports` are the step's inputs, and `run` runs it.
    """

    plan: Plan
    ports: Sequence[Declared]
    run: Callable[[Tensors], Tensors]
    _whole: Tensors = ()
    _piece: int = 0
    _states: Tensors = ()
    _last: Tensors = ()  # the last frame that was pushed
    _frames: int = 0
    _has_ended: bool = False

    def start(self, whole: Tensors, piece: int) -> None:
        """With a `piece` of 0 frames the pieces grow."""
        bind_sizes(self.ports, shapes_of(whole))
        self._require_length(self.plan.frames_in(whole))
        self._whole = whole
        self._piece = piece

    def next_piece(self) -> Tensors:
        """The next that is not empty, or no tensors after the last."""
        if not self._whole:
            raise OutOfOrder("the stream was not started with its whole inputs: push its frames")
        total = self.plan.frames_in(self._whole)
        end = total + self.plan.flush()
        while self._frames < end:
            grown = min(max(self._frames, SHORTEST_PIECE), LONGEST_PIECE)
            count = min(self._piece if self._piece else grown, end - self._frames)
            pieces = self._step(self.plan.frames_of(self._whole, self._frames, count), total)
            for shape in shapes_of(pieces):
                if 0 not in shape:
                    return pieces
        return []

    def push(self, inputs: Tensors) -> Tensors:
        """A refused push changes nothing."""
        self._require_pushable()
        bind_sizes(self.ports, shapes_of(inputs))
        count = self.plan.frames_in(inputs)
        if not count:
            raise Error("a push needs at least one frame")
        last = self.plan.frames_of(inputs, count - 1, 1)
        for port, given, frame, earlier in zip(self.ports, inputs, last, self._last):
            if shape_of(frame) != shape_of(earlier):
                raise Error(
                    f"input {port.name!r} has shape {listed(shape_of(given))}, "
                    "but only its number of frames may change within a stream"
                )
        pieces = self._step(inputs, ENDLESS)
        self._last = last
        return pieces

    def finish(self) -> Tensors:
        self._require_pushable()
        self._require_length(self._frames)
        padding = self.plan.frames_of(self._last, 0, max(1, self.plan.flush()))
        pieces = self._step(padding, self._frames)
        self._states = []
        self._last = []
        self._has_ended = True
        return pieces

    def _require_pushable(self) -> None:
        if self._whole:
            raise OutOfOrder("the stream has its whole inputs: ask for its next piece")
        if self._has_ended:
            raise OutOfOrder("the stream is finished: open another")

    def _require_length(self, frames: int) -> None:
        if frames < self.plan.least:
            raise Error(f"the stream has {frames} frames, and the model needs {self.plan.least}")

    def _step(self, inputs: Tensors, total: int) -> Tensors:
        before = self._frames
        count = self.plan.frames_in(inputs)
        states = self._states if before else self._first_states(inputs)
        results = self.run(list(inputs) + [vector([before, total])] + list(states))
        self._states = results[len(self.plan.outputs) :]
        self._frames += count
        return [x.real_part(y, before, count, total) for x, y in zip(self.plan.outputs, results)]

    def _first_states(self, inputs: Tensors) -> Tensors:
        bound = bind_sizes(self.ports, shapes_of(inputs))
        return [zeros(bound.shape(port), port.dtype) for port in self.ports[len(inputs) + 1 :]]
