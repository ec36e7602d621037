"""What one step of an LSTM, a GRU or a plain RNN computes from its gates' sums."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from tvm import tirx

from tvm_ext.ir.recurrence import CARRIED, FACTOR
from tvm_ext.problems import Primitive
from tvm_ext.schedules.dsl import vector_math
from tvm_ext.schedules.dsl.builder import Builder, element_type, like
from tvm_ext.schedules.dsl.index import Expr, Index, is_const
from tvm_ext.schedules.dsl.vector_math import at_least, at_most


def _tanh(x: Expr) -> Expr:
    return vector_math.tanh(x) if element_type(x) == "float32" else tirx.tanh(x)


def _softplus(x: Expr) -> Expr:
    return at_least(x, like(x, 0)) + vector_math.log1p(vector_math.exp(like(x, 0) - tirx.abs(x)))


# Each takes the value, then those of ONNX's alpha and beta that it has.
ACTIVATIONS: dict[str, Callable[..., Expr]] = {
    "affine": lambda x, alpha, beta: x * alpha + beta,
    "elu": lambda x, alpha: tirx.Select(
        x < like(x, 0), alpha * (vector_math.exp(x) - like(x, 1)), x
    ),
    "hardsigmoid": lambda x, alpha, beta: at_most(
        at_least(x * alpha + beta, like(x, 0)), like(x, 1)
    ),
    "leakyrelu": lambda x, alpha: tirx.Select(x < like(x, 0), x * alpha, x),
    "relu": lambda x: at_least(x, like(x, 0)),
    "scaledtanh": lambda x, alpha, beta: alpha * _tanh(x * beta),
    "sigmoid": vector_math.sigmoid,
    "softplus": _softplus,
    "softsign": lambda x: x / (like(x, 1) + tirx.abs(x)),
    "tanh": _tanh,
    "thresholdedrelu": lambda x, alpha: tirx.Select(x <= alpha, like(x, 0), x),
}


class Units(Protocol):
    """A vector of hidden units of one sequence, at one step."""

    def projected(self, gate: int) -> Expr:
        """What the input and the biases add to a gate."""

    def weight(self, name: str, part: int) -> Expr:
        """From the input `name`, which has one or more parts for each direction."""

    def previous(self) -> Expr:
        """The hidden state before the step."""

    def load(self, row: int) -> Expr: ...

    def store(self, row: int, value: Expr) -> None: ...


@dataclass(frozen=True)
class Phase:
    """Multiplies a row of state with the weights of `gates`, then calls `finish` with the sums.

    The last phase's `finish` gives the new hidden state.
    """

    gates: range
    finish: Callable[["Cell", Units, Sequence[Expr]], Expr | None]
    reads_factor: bool = False


@dataclass(frozen=True)
class Cell:
    k: Builder
    problem: Primitive
    direction: Index

    def activated(self, number: int, x: Expr, clipped: bool = True) -> Expr:
        """`x` after the direction's activation of that number."""
        x, limit = self.k.let(x), self.problem["clip"]
        if clipped and limit is not None:
            x = self.k.let(at_most(self.k.let(at_least(x, like(x, -limit))), like(x, limit)))

        def apply(name: str, *parameters: Any) -> Expr:
            return self.k.let(ACTIVATIONS[name](x, *(like(x, value) for value in parameters)))

        first, last = (self.problem["activations"][n][number] for n in (0, -1))
        if first == last or is_const(self.direction, 0):
            return apply(*first)
        return self.k.let(tirx.Select(self.direction < 1, apply(*first), apply(*last)))


def _lstm(cell: Cell, units: Units, sums: Sequence[Expr]) -> Expr:
    """ONNX orders the gates input, output, forget, candidate, and the peepholes likewise."""

    def gate(number: int, memory: Expr) -> Expr:
        total = sums[number] + units.projected(number)
        if "peepholes" in cell.problem["names"]:
            total += units.weight("peepholes", number) * memory
        return cell.activated(0, total)

    old = units.load(CARRIED)
    admitted = gate(0, old)
    kept = like(old, 1) - admitted if cell.problem["coupled"] else gate(2, old)
    new = cell.k.let(kept * old + admitted * cell.activated(1, sums[3] + units.projected(3)))
    units.store(CARRIED, new)
    return gate(1, new) * cell.activated(2, new, clipped=False)


def _gru_gates(cell: Cell, units: Units, sums: Sequence[Expr]) -> list[Expr]:
    """The update gate and the reset gate."""
    return [cell.activated(0, sums[n] + units.projected(n)) for n in range(2)]


def _gru_blend(cell: Cell, units: Units, update: Expr, recurrent: Expr) -> Expr:
    candidate = cell.activated(1, recurrent + units.projected(2))
    return (like(update, 1) - update) * candidate + update * units.previous()


def _gru_reset_last(cell: Cell, units: Units, sums: Sequence[Expr]) -> Expr:
    update, reset = _gru_gates(cell, units, sums)
    has_bias = "inner_bias" in cell.problem["names"]
    linear = sums[2] + units.weight("inner_bias", 0) if has_bias else sums[2]
    return _gru_blend(cell, units, update, reset * linear)


def _gru_reset(cell: Cell, units: Units, sums: Sequence[Expr]) -> None:
    update, reset = _gru_gates(cell, units, sums)
    units.store(CARRIED, update)
    units.store(FACTOR, reset * units.previous())


def _gru_after_reset(cell: Cell, units: Units, sums: Sequence[Expr]) -> Expr:
    return _gru_blend(cell, units, units.load(CARRIED), sums[0])


def _rnn(cell: Cell, units: Units, sums: Sequence[Expr]) -> Expr:
    return cell.activated(0, sums[0] + units.projected(0))


# By the problem's parameter "cell". A phase needs all of the one before it.
PHASES: dict[str, list[Phase]] = {
    "lstm": [Phase(range(4), _lstm)],
    "quantised_lstm": [Phase(range(4), _lstm, reads_factor=True)],
    "gru": [Phase(range(2), _gru_reset), Phase(range(2, 3), _gru_after_reset, reads_factor=True)],
    "gru_reset_last": [Phase(range(3), _gru_reset_last)],
    "rnn": [Phase(range(1), _rnn)],
}
