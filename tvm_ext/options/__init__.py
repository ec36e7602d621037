"""What a user may say about the choice of kernels. Nothing here needs TVM."""

from collections.abc import Mapping

from tvm_ext.errors import Error, choices
from tvm_ext.hardware.machine import PRECISIONS
from tvm_ext.options.records import Records, Sources


class Options:
    def __init__(
        self,
        force: Mapping[str, str] | None = None,
        records: Sources | Records | None = None,
        winograd: bool = True,
        precision: str = PRECISIONS[0],
    ) -> None:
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
        decisive = sorted(x.line() for x in self.records if x.status != "timed")
        return repr((sorted(map(repr, self.force.items())), self.off, self.precision, decisive))
