"""Raises an error from inside a host kernel, with run-time numbers in its message."""

from collections.abc import Sequence

from tvm import tirx

from tvm_ext.schedules.dsl.builder import Builder, Memory, Variable, cast, like
from tvm_ext.schedules.dsl.index import Expr, Index, as_expr

NUMBER_BYTES = 20  # a sign and the digits of any int64
TEXT_BYTES = 200  # keeps the message on the stack: an early return frees nothing


def bad_target(node: str, target: Index, position: Index, classes: Index) -> list[str | Index]:
    where = [" at flat index ", position, " is outside the classes 0 to ", classes - 1]
    return [node, ": target ", target, *where, " and is not ignored"]


def bad_index(node: str | Memory, index: Index, size: Index) -> list[str | Index]:
    return [node, ": index ", index, " is outside an axis of size ", size]


def fail(k: Builder, parts: Sequence[str | Index]) -> None:
    """Leaves the kernel with a ValueError whose message is `parts` joined.

    The first part may be a `Memory` that holds a text of at most `TEXT_BYTES`, and then a zero.
    """
    texts = {n: shorten(part) for n, part in enumerate(parts) if isinstance(part, str)}
    room = sum(len(text.encode()) for text in texts.values()) + NUMBER_BYTES * len(parts) + 1
    room += TEXT_BYTES * sum(isinstance(part, Memory) for part in parts)
    message, end = k.scratch(room, "uint8"), k.variable(0)
    for n, part in enumerate(parts):
        if n in texts:
            append_text(k, message, end, texts[n])
        elif isinstance(part, Memory):
            for _ in k.while_(part[end.value] > 0):
                message[end.value] = part[end.value]
                end.add(1)
        else:
            append_number(k, message, end, part)
    raise_message(k, message, end)


def append_text(k: Builder, message: Memory, end: Variable, text: str) -> None:
    k.emit(tirx.Evaluate(tirx.call_extern("handle", "strcpy", message.address(end.value), text)))
    end.add(len(text.encode()))


def append_number(k: Builder, message: Memory, end: Variable, value: Index) -> None:
    """The loops have no static length, or LLVM would spend its time unrolling them."""
    rest = k.variable(cast(as_expr(value), "int64"))
    ten = like(rest.value, 10)
    for _ in k.when(rest.value < 0):
        message[end.value] = tirx.const(ord("-"), "uint8")
        end.add(1)
    power = k.variable(like(ten, 1))
    for _ in k.while_(tirx.NE(tirx.truncdiv(tirx.truncdiv(rest.value, ten), power.value), ten * 0)):
        power.set(power.value * ten)
    for _ in k.while_(power.value > 0):
        digit = tirx.truncmod(tirx.truncdiv(rest.value, power.value), ten)
        message[end.value] = cast(tirx.abs(digit) + ord("0"), "uint8")
        end.add(1)
        power.set(tirx.truncdiv(power.value, ten))


def raise_message(k: Builder, message: Memory, end: Variable) -> None:
    message[end.value] = tirx.const(0, "uint8")
    k.emit(raising(message.address(0)))


def raising(text: str | Expr) -> tirx.Stmt:
    raised = tirx.call_extern("void", "TVMFFIErrorSetRaisedFromCStr", "ValueError", text)
    return tirx.SeqStmt([tirx.Evaluate(raised), tirx.Evaluate(tirx.tvm_throw_last_error())])


def shorten(text: str) -> str:
    return text.replace("\0", " ").encode()[:TEXT_BYTES].decode(errors="ignore")
