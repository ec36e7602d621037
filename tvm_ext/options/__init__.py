"""What a user may say about the choice of kernels. Nothing here needs TVM."""

import json
from collections.abc import Mapping
from typing import Any

from tvm_ext.errors import Error, choices
from tvm_ext.hardware import host
from tvm_ext.hardware.machine import PRECISIONS
from tvm_ext.options.records import Records, Sources, parsed


class Options:
    def __init__(
        self,
        force: Mapping[str, str] | None = None,
        records: Sources | Records | None = None,
        winograd: bool = True,
        precision: str = PRECISIONS[0],
        threads: int | None = None,
    ) -> None:
        """`threads` only says which tuning records apply."""
        self.threads = host.checked_threads(threads)
        if precision not in PRECISIONS:
            raise Error(
                f"no precision is called {precision!r}: {choices(str(precision), PRECISIONS)}"
            )
        self.precision = precision
        if force is not None and not isinstance(force, Mapping):
            raise Error(f"force is a dict such as {{'einsum': 'naive'}}, not {force!r}")
        self.force = dict(force or {})
        self.records = records if isinstance(records, Records) else Records(records)
        self.off = () if winograd else ("winograd",)

    def forced(self, node: str, operator: str) -> str | None:
        return self.force.get(node, self.force.get(operator))

    def key(self) -> str:
        """Equal for options that lead to the same kernels."""
        # The other records decide whether there is a warning.
        lines = sorted(x.line() for x in self.records if x.status != "timed")
        tuned = (lines, self.threads) if lines else ()
        return repr((sorted(map(repr, self.force.items())), self.off, self.precision, tuned))

    def stored(self) -> dict[str, Any]:
        """As a saved model holds them."""
        return {
            "force": self.force,
            "records": [json.loads(x.line()) for x in self.records.decisive()],
            "winograd": not self.off,
            "precision": self.precision,
            "threads": self.threads,
        }

    @classmethod
    def restored(cls, stored: Mapping[str, Any]) -> "Options":
        held = Records.of(map(parsed, stored.get("records", ())))
        plain = {x: stored[x] for x in ("force", "winograd", "precision", "threads") if x in stored}
        return cls(records=held, **plain)
