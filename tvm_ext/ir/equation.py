"""Parses and checks einsum equations, and makes them explicit."""

import itertools
import string
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tvm_ext.errors import Error
from tvm_ext.problems import Shape, Size

ELLIPSIS = "..."


@dataclass(frozen=True)
class Equation:
    """One character an axis and no ellipsis. An axis that broadcasts has a label of its own."""

    terms: tuple[str, ...]
    result: str
    sizes: dict[str, Size]


def spare_labels(taken: str = "") -> Iterator[str]:
    """Letters, then further characters, that are not in `taken`."""
    beyond = map(chr, itertools.count(0x4E00))
    return (x for x in itertools.chain(string.ascii_letters, beyond) if x not in taken)


def parse(text: str, shapes: Sequence[Shape]) -> Equation:
    """Raises `Error` unless the equation is well formed and fits operands of these shapes."""
    try:
        return _parse("".join(text.split()), shapes)
    except Error as error:
        raise Error(f"equation {text!r}: {error}") from None


def _parse(text: str, shapes: Sequence[Shape]) -> Equation:
    left, arrow, right = text.partition("->")
    written = left.split(",")
    for term in (*written, right):
        for character in term.replace(ELLIPSIS, "", 1):
            if character not in string.ascii_letters:
                raise Error(
                    f"{character!r} cannot stand in {term!r}: "
                    "labels are letters, with at most one '...'"
                )
    if len(written) != len(shapes):
        raise Error(f"it has {len(written)} input terms but there are {len(shapes)} operands")
    hidden = [len(shape) - len(term.replace(ELLIPSIS, "")) for term, shape in zip(written, shapes)]
    for term, shape, count in zip(written, shapes, hidden):
        if count < 0 or (count > 0 and ELLIPSIS not in term):
            raise Error(f"the term {term!r} does not fit an operand of rank {len(shape)}")
    spare = spare_labels(text)
    batch = "".join(itertools.islice(spare, max(hidden)))
    terms = [t.replace(ELLIPSIS, batch[len(batch) - count :]) for t, count in zip(written, hidden)]
    counts = Counter(left)
    if arrow:
        result = right.replace(ELLIPSIS, batch)
    else:
        result = batch + "".join(sorted(x for x in counts if x.isalpha() and counts[x] == 1))
    for label in right.replace(ELLIPSIS, ""):
        if right.count(label) > 1:
            raise Error(f"the output repeats the label {label!r}")
        if label not in counts:
            raise Error(f"the output's label {label!r} is in no input")
    sizes = _label_sizes(terms, shapes, batch)
    explicit = tuple(
        "".join(next(spare) if size == 1 != sizes[x] else x for x, size in zip(term, shape))
        for term, shape in zip(terms, shapes)
    )
    return Equation(explicit, result, dict.fromkeys("".join(explicit), 1) | sizes)


def _label_sizes(terms: Sequence[str], shapes: Sequence[Shape], batch: str) -> dict[str, Size]:
    """A symbolic size is taken to equal the others of its label, unless those are 1."""
    sizes: dict[str, Size] = {}
    for term, shape in zip(terms, shapes):
        own: dict[str, Size] = {}
        for label, size in zip(term, shape):
            if _differ(own.setdefault(label, size), size):
                raise Error(f"the label {label!r} repeats on axes of sizes {own[label]} and {size}")
            known = sizes.setdefault(label, size)
            if 1 not in (known, size) and _differ(known, size):
                name = "an axis under '...'" if label in batch else f"the label {label!r}"
                raise Error(f"{name} has size {known} in one operand and {size} in another")
            if known == 1 or (isinstance(size, int) and size != 1):
                sizes[label] = size
    return sizes


def _differ(a: Size, b: Size) -> bool:
    return isinstance(a, int) and isinstance(b, int) and a != b
