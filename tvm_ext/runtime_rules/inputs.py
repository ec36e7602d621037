"""The checks on what a caller passes, before anything is allocated."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from tvm_ext.errors import Error, OverMemoryLimit, SizeError, amount, choices

Sizes = Sequence[int]

MISFIT = "would be given tensors whose sizes do not fit together"


def bracketed(words: Sequence[str]) -> str:
    return "[" + ", ".join(words) + "]"


class Declared(NamedTuple):
    """An input. A symbolic size is -1 among the `sizes`, and has its name among the `words`."""

    name: str
    dtype: str
    has_rank: bool
    sizes: Sizes
    words: Sequence[str]

    def text(self) -> str:
        return f"{self.name}: {self.dtype}{bracketed(self.words) if self.has_rank else '[...]'}"


class Bound(NamedTuple):
    """The symbolic sizes in order of appearance."""

    symbols: Sequence[str]
    values: Sizes

    def shape(self, port: Declared) -> list[int]:
        """A symbolic size that is not among these is 0."""
        return [size if size >= 0 else self._value(x) for size, x in zip(port.sizes, port.words)]

    def _value(self, symbol: str) -> int:
        return self.values[self.symbols.index(symbol)] if symbol in self.symbols else 0


class Footprint(NamedTuple):
    """What a program's library says of a run. `failed_check` is -1 if all sizes fit together."""

    least_extent: float
    needed_bytes: float
    failed_check: float
    most_elements: float


def listed(shape: Sizes) -> str:
    return bracketed([str(size) for size in shape])


def described(ports: Sequence[Declared], shapes: Sequence[Sizes]) -> str:
    texts = [f"{port.name}: {port.dtype}{listed(shape)}" for port, shape in zip(ports, shapes)]
    return ", ".join(texts) if texts else "no input"


def require_known(given: Collection[str], names: Collection[str]) -> None:
    for name in given:
        if name not in names:
            raise Error(f"the model has no input called {name!r}: {choices(str(name), names)}")


def require_all(given: Collection[str], ports: Sequence[Declared]) -> None:
    missing = [port.text() for port in ports if port.name not in given]
    if missing:
        raise Error(f"no value was given for the input {', '.join(missing)}")


def require_type(port: Declared, dtype: str) -> None:
    if dtype != port.dtype:
        raise Error(f"input {port.name!r} is {dtype}, but the model takes {port.dtype}")


def _misfit(port: Declared, shape: Sizes) -> str:
    wanted = bracketed(port.words)
    return f"input {port.name!r} has shape {listed(shape)}, but the model takes {wanted}"


def bind_sizes(ports: Sequence[Declared], shapes: Sequence[Sizes]) -> Bound:
    """The shapes may be those of the first inputs only."""
    symbols: list[str] = []
    values: list[int] = []
    origins: list[str] = []
    for port, shape in zip(ports, shapes):
        if port.has_rank and len(shape) != len(port.sizes):
            raise Error(_misfit(port, shape))
        for wanted, word, size in zip(port.sizes, port.words, shape):
            if wanted >= 0:
                if size != wanted:
                    raise Error(_misfit(port, shape))
            elif word not in symbols:
                symbols.append(word)
                values.append(int(size))
                origins.append(port.name)
            elif size != values[symbols.index(word)]:
                first = symbols.index(word)
                cause = f"{word} is {values[first]} in input {origins[first]!r}"
                raise Error(f"{_misfit(port, shape)}, and {cause}")
    return Bound(symbols, values)


def require_fit(footprint: Footprint, checked_nodes: Sequence[str]) -> None:
    if footprint.least_extent < 0:
        raise SizeError(
            "the inputs are too small: a tensor in the model would have a negative size"
        )
    if footprint.failed_check >= 0:
        raise SizeError(f"node {checked_nodes[int(footprint.failed_check)]!r} {MISFIT}")


def require_memory(
    footprint: Footprint, limit: float, ports: Sequence[Declared], shapes: Sequence[Sizes]
) -> None:
    if footprint.needed_bytes > limit:
        raise OverMemoryLimit(
            f"a run on {described(ports, shapes)} needs {amount(footprint.needed_bytes)}, "
            f"over the memory limit of {amount(limit)}"
        )
