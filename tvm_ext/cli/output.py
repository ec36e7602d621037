"""What a command hands back to be printed."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Outcome:
    """`data` is printed under --json, and `text` otherwise."""

    data: dict[str, Any]
    text: str
    passed: bool = True
