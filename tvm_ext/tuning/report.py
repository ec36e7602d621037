"""What tuning found, as a table and as a plot."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tvm_ext.errors import Error
from tvm_ext.support import files
from tvm_ext.support.text import milliseconds, table

_PLOT_FORMATS = ("svg", "png", "pdf")


@dataclass(frozen=True)
class LayerResult:
    """`trials` counts earlier runs' too. A layer with no working candidate has no times."""

    nodes: list[str]
    operator: str
    candidates: int
    trials: int
    failed: int
    default_ms: float | None
    tuned_ms: float | None
    implementation: str
    parameters: dict[str, int]


@dataclass(frozen=True)
class Tuning:
    """The result of `tune`. `history` has the layers' best total time after each trial."""

    trials: int
    seconds: float
    layers: list[LayerResult]
    history: list[float]
    default_ms: float | None = None
    tuned_ms: float | None = None
    notes: Sequence[str] = ()

    def __str__(self) -> str:
        rows = [["layer", "operator", "trials", "failed", "default ms", "tuned ms", "gain", "uses"]]
        for x in self.layers:
            times = ["-"] * 3
            if x.default_ms and x.tuned_ms:
                gain = f"{x.default_ms / x.tuned_ms:.2f}x"
                times = [milliseconds(x.default_ms), milliseconds(x.tuned_ms), gain]
            name = x.nodes[0] + (f" and {len(x.nodes) - 1} more" if x.nodes[1:] else "")
            uses = " ".join([x.implementation, *(f"{k}={v}" for k, v in x.parameters.items())])
            counts = [f"{x.trials} of {x.candidates}", str(x.failed)]
            rows.append([name, x.operator, *counts, *times, uses])
        lines = [*[table(rows, left=(0, 1, 7)), ""] * bool(self.layers), *self.notes]
        if self.default_ms and self.tuned_ms:
            lines.append(
                f"the whole model: {milliseconds(self.default_ms)} ms by default, "
                f"{milliseconds(self.tuned_ms)} ms tuned, "
                f"a gain of {self.default_ms / self.tuned_ms:.2f}x"
            )
        return "\n".join([*lines, f"{self.trials} new trials in {self.seconds:.0f} s"])

    __repr__ = __str__

    def plot(self, path: files.PathLike) -> None:
        """Draws the best time against trials, as SVG, PNG or PDF."""
        from matplotlib.figure import Figure
        from matplotlib.ticker import MaxNLocator

        figure, kind = Figure((6.4, 3.6), layout="constrained"), plot_format(path)
        axes = figure.subplots()
        axes.step(range(1, len(self.history) + 1), self.history, where="post", label="best so far")
        if first := next((ms for ms in self.history if not math.isnan(ms)), None):
            axes.axhline(first, color="grey", linestyle=":", label="default")
        axes.set(xlabel="trials", ylabel="all tuned layers (ms)")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.legend()
        with files.atomic(path) as partial:
            figure.savefig(partial, format=kind)


def plot_format(path: files.PathLike) -> str:
    kind = Path(path).suffix.lower().removeprefix(".")
    if kind not in _PLOT_FORMATS:
        raise Error(f"{path}: a plot's name must end in .{', .'.join(_PLOT_FORMATS)}")
    return kind
