"""A stream as Python's callers see it. `runtime_rules/streams.py` runs it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tvm_ext.ir.signature import Signature
from tvm_ext.runtime_rules.streams import Plan, Stepper


class Stream:
    """What `Model.stream` returns without inputs. One thread at a time may use it."""

    def __init__(
        self, plan: Plan, step: Signature, run: Callable[[Mapping[str, Any]], list[np.ndarray]]
    ) -> None:
        """Not public: use `Model.stream`."""

        def run_in_order(values: Sequence[np.ndarray]) -> list[np.ndarray]:
            return run({port.name: value for port, value in zip(step.inputs, values)})

        self._inputs = Signature(step.inputs[: len(plan.axes)], ())
        self._stepper = Stepper(plan, [port.declared for port in step.inputs], run_in_order)

    def push(self, inputs: Mapping[str, Any]) -> list[np.ndarray]:
        """The next piece of each output, from the next frames. The first pieces may be empty.

        An input without an axis of time is given with each push. A refused push changes nothing.
        """
        return list(self._stepper.push(self._inputs.arrays(inputs)))

    def finish(self) -> list[np.ndarray]:
        """The last piece of each output, which the layers' context held back."""
        return list(self._stepper.finish())


def pieces(stream: Stream, inputs: Mapping[str, Any], frames: int) -> Iterator[list[np.ndarray]]:
    """The pieces for whole inputs, but for empty ones. Bad inputs are refused at once."""
    stream._stepper.start(stream._inputs.arrays(inputs), frames)
    return map(list, iter(stream._stepper.next_piece, []))
