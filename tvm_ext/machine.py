"""The few facts about a processor from which schedules derive their tiles."""

from dataclasses import dataclass

_ITEM_BYTES = {"bfloat16": 2, "bool": 1}


def item_bytes(dtype: str) -> int:
    """The size of one element."""
    return _ITEM_BYTES.get(dtype) or int("".join(filter(str.isdigit, dtype))) // 8


@dataclass(frozen=True)
class Machine:
    """A target as schedules see it. `kind` is TVM's target kind."""

    kind: str
    vector_bytes: int
    registers: int
    l2_bytes: int
    cores: int
    fast_gather: bool = False  # one instruction keeps a cache miss in flight for each lane

    def lanes(self, dtype: str) -> int:
        """Elements in one vector register. Narrow integers use only part of it."""
        return self.vector_bytes // max(item_bytes(dtype), 4)
