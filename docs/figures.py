"""Measures the manual's figures with `tvm-ext bench`, and writes them into its pages.

A page has each table between `<!-- NAME -->` and `<!-- end -->`. Names as arguments pick some.
"""

import functools
import json
import re
import statistics
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from tvm_ext.support import files
from tvm_ext.support.text import milliseconds

FOLDER = Path(__file__).parent
PAGES = (FOLDER / "benchmarks.md", FOLDER.parent / "README.md")
OURS, VOICES = "tvm-ext", "piper,kokoro,mimi,hifigan"
TITLES = {"onnxruntime": "ONNX Runtime", "openvino": "OpenVINO", "pytorch": "PyTorch"}
TITLES |= {"inductor": "Inductor", "eager": "Eager", "state kept": "With a state"}
FAMILIES = {"conv_transpose": "Transposed convolution", "einsum": "Einsum", "loss": "Losses"}

Result = dict[str, Any]


@functools.cache
def measured(words: str) -> list[Result]:
    command = [sys.executable, "-m", "tvm_ext", "bench", "--json", "--threads=2", "--rounds=5"]
    done = subprocess.run([*command, *words.split()], stdout=subprocess.PIPE, check=True)
    return list(json.loads(done.stdout)["results"])


def table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [headings, ["---", *["--:"] * (len(headings) - 1)], *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def summary(results: Sequence[Result]) -> str:
    speedups = [x["speedup"] for x in results]
    return f"**{statistics.geometric_mean(speedups):.2f}x** ({min(speedups):.2f}x)"


def best_peer(result: Result) -> Result:
    ours = result["engines"][OURS]["ms"]
    timed = (x for x in result["engines"].values() if x["ms"])
    return min(timed, key=lambda x: abs(x["ms"] - ours * result["speedup"]))


def costs(result: Result) -> list[str]:
    ours, peer = result["engines"][OURS], best_peer(result)
    memory = f"{ours['peak_bytes'] / 1e6:.0f} ({peer['peak_bytes'] / 1e6:.0f})"
    return [f"{result['speedup']:.2f}x", f"{ours['compile_seconds']:.0f}", memory]


def times(words: str) -> str:
    results = measured(words)
    engines = list(dict.fromkeys(name for x in results for name in x["engines"]))
    headings = ["", *(TITLES.get(x, x) for x in engines), "Speedup", "Compile, s", "Peak MB"]
    rows = []
    for result in results:
        each = (result["engines"].get(name, {}).get("ms") for name in engines)
        rows.append([result["name"], *(milliseconds(x) if x else "" for x in each), *costs(result)])
    return f"{table(headings, rows)}\n\nThe mean is {summary(results)}."


def headline() -> str:
    results = measured("--suite published")
    headings = ["Model", "Speedup", "First compile, s", "Peak MB (the peer's)"]
    mean = ["Geometric mean (worst)", summary(results), "", ""]
    return table(headings, [*([x["name"], *costs(x)] for x in results), mean])


def operators() -> str:
    suites = [measured(f"--suite {name} --rounds 3") for name in ("standard", "varied")]
    rows = [
        [title, *(summary([x for x in results if x["family"] == family]) for results in suites)]
        for family, title in FAMILIES.items()
    ]
    behind = [
        f"`{x['name']}` ({x['speedup']:.2f}x)" for y in suites for x in y if x["speedup"] < 1.1
    ]
    rest = f"These are under 1.1x: {', '.join(behind) or 'none'}."
    return f"{table(['', 'Standard workloads', 'Other shapes'], rows)}\n\n{rest}"


def sixteen_bits() -> str:
    results = measured(f"--suite published --only {VOICES} --precision int16 --peers onnxruntime")
    rows = [[x["name"], milliseconds(x["engines"][OURS]["ms"]), *costs(x)[:1]] for x in results]
    return table(["", "In 16 bits", "Speedup over ONNX Runtime"], rows)


def streams() -> str:
    kinds = ("whole", "stream", "first")
    rows = [[x["name"], *(milliseconds(x[f"{y}_ms"]) for y in kinds)] for x in measured("--stream")]
    return table(["", "Whole run", "Stream", "First piece"], rows)


TABLES: dict[str, Callable[[], str]] = {
    "published": lambda: times("--suite published"),
    "headline": headline,
    "packaged": lambda: times("--suite packaged --only packaged --peers onnxruntime"),
    "small": lambda: times(
        "--suite packaged --only small --threads 1 --rounds 15 --peers onnxruntime"
    ),
    "decoders": lambda: times("--suite decoders --peers onnxruntime"),
    "torch": lambda: times("--suite torch"),
    "training": lambda: times("--suite training"),
    "int16": sixteen_bits,
    "streams": streams,
    "operators": operators,
}


def main(names: Sequence[str]) -> None:
    for name in names or TABLES:
        block = f"<!-- {name} -->\n{TABLES[name]()}\n<!-- end -->"
        for page in PAGES:
            text = re.sub(
                f"<!-- {name} -->.*?<!-- end -->", block, page.read_text(), flags=re.DOTALL
            )
            with files.atomic(page) as partial:
                partial.write_text(text)


if __name__ == "__main__":
    main(sys.argv[1:])
