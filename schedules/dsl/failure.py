"""Raises an error from inside a host kernel, with run-time numbers in its message."""

from collections.abc import Sequence

from tvm import tirx

from tvm_ext.schedules.dsl.builder import Builder, cast, like
from tvm_ext.schedules.dsl.index import Index, as_expr

_NUMBER_BYTES = 20  # a sign and the digits of any int64
_TEXT_BYTES = 200  # keeps the message on the stack: an early return frees nothing


def bad_target(node: str, target: Index, position: Index, classes: Index) -> list[str | Index]:
    where = [" at flat index ", position, " is outside the classes 0 to ", classes - 1]
    return [node, ": target ", target, *where, " and is not ignored"]


def bad_index(node: str, index: Index, size: Index) -> list[str | Index]:
    return [node, ": index ", index, " is outside an axis of size ", size]


def fail(k: Builder, parts: Sequence[str | Index]) -> None:
    """Leaves the kernel with a ValueError whose message is `parts` joined."""
    texts = {n: _shorten(part) for n, part in enumerate(parts) if isinstance(part, str)}
    room = sum(len(text.encode()) for text in texts.values()) + _NUMBER_BYTES * len(parts) + 1
    message, end = k.scratch(room, "uint8"), k.variable(0)
    for n, part in enumerate(parts):
        if n in texts:
            k.emit(
                tirx.Evaluate(
                    tirx.call_extern("handle", "strcpy", message.address(end.value), texts[n])
                )
            )
            end.add(len(texts[n].encode()))
            continue
        number = k.let(k.variable(as_expr(part)).value)
        for _ in k.when(number < 0):
            message[end.value] = tirx.const(ord("-"), "uint8")
            end.add(1)
        for place in k.loop(19):
            shifted = k.variable(number)
            for _ in k.loop(18 - place):
                shifted.set(tirx.truncdiv(shifted.value, like(number, 10)))
            for _ in k.when((shifted.value != 0) | (place == 18)):
                digit = tirx.abs(tirx.truncmod(shifted.value, like(number, 10)))
                message[end.value] = cast(digit + ord("0"), "uint8")
                end.add(1)
    message[end.value] = tirx.const(0, "uint8")
    raised = tirx.call_extern(
        "void", "TVMFFIErrorSetRaisedFromCStr", "ValueError", message.address(0)
    )
    k.emit(tirx.Evaluate(raised))
    k.emit(tirx.Evaluate(tirx.tvm_throw_last_error()))


def _shorten(text: str) -> str:
    return text.replace("\0", " ").encode()[:_TEXT_BYTES].decode(errors="ignore")
