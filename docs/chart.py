"""Draws docs/speedups.svg from the files that `tvm-ext bench --json` wrote."""

import json
import statistics
import sys
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

FAMILIES = {
    "conv_transpose": "Transposed\nconvolution",
    "einsum": "Einsum",
    "loss": "Losses",
    "model": "Whole models",
}
TICKS = (0.5, 1, 2, 4, 8, 16)


def main(paths: list[str]) -> None:
    results = [x for path in paths for x in json.loads(Path(path).read_text())["results"]]
    figure = Figure((7.5, 3), layout="constrained")
    axes = figure.subplots()
    for row, family in enumerate(FAMILIES):
        speedups = [x["speedup"] for x in results if x["family"] == family and x["speedup"]]
        heights = [row + (n % 7 - 3) * 0.06 for n in range(len(speedups))]
        mean = statistics.geometric_mean(speedups)
        axes.scatter(speedups, heights, s=14, alpha=0.6)
        axes.vlines(mean, row - 0.3, row + 0.3, "black")
    axes.axvline(1, color="grey", linestyle="dashed", linewidth=1)
    axes.set_xscale("log")
    axes.set_xticks(TICKS, [f"{tick}x" for tick in TICKS])
    axes.minorticks_off()
    axes.set_yticks(range(len(FAMILIES)), FAMILIES.values())
    axes.invert_yaxis()
    axes.set_xlabel("Speedup over the best peer: a dot for each workload, a bar at their mean")
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "tvm-ext"}):
        figure.savefig(Path(__file__).with_name("speedups.svg"), metadata={"Date": None})


if __name__ == "__main__":
    main(sys.argv[1:])
