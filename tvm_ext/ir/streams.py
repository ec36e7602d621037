"""Where a streamed tensor lies in time. docs/streaming.md explains the scheme."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

# A step's input after the model's own: the frames before this step, and the frames in all.
CLOCK = "tvm_ext.clock"
ENDLESS = 1 << 40  # the frames in all, while the end is not known
# By default a piece has as many frames as all before it, within these bounds. A short first one
# comes soon, and long ones take less time in all.
SHORTEST_PIECE, LONGEST_PIECE = 64, 256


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

    def real_part(self, before: int, count: int, total: int) -> slice:
        """The positions that exist, among those of a step of `count` frames."""
        first = self.rate * before - self.delay
        return slice(
            max(0, -first), max(0, min(self.rate * count, self.rate * total + self.extra - first))
        )


@dataclass(frozen=True)
class Plan:
    """How to call a step, which takes inputs, the clock and states, and gives outputs and states.

    Attributes:
        axes: Each input's axis of time, or None if it has none.
        outputs: The timing of each output.
        least: The fewest frames that a whole stream may have.
    """

    axes: tuple[int | None, ...]
    outputs: tuple[Timing, ...]
    least: int

    @classmethod
    def restored(cls, stored: Mapping[str, Any]) -> "Plan":
        """From its fields as JSON holds them."""
        outputs = tuple(Timing(**x) for x in stored["outputs"])
        return cls(tuple(stored["axes"]), outputs, stored["least"])

    @property
    def flush(self) -> int:
        """The frames that have to follow the last one, to bring out every output's end."""
        return max(-(-(x.delay + x.extra) // x.rate) for x in self.outputs)
