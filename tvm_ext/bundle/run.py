"""Checks every case of an unpacked bundle, then times its workloads beside PyTorch."""

import argparse
import importlib.util
import json
import statistics
import sys
from pathlib import Path
from typing import Any

import tvm_ext
from tvm_ext.bench import workloads
from tvm_ext.frontend.onnx import onnx_file
from tvm_ext.runtime import gpus
from tvm_ext.support.text import milliseconds, table
from tvm_ext.verify.reference.evaluator import evaluator
from tvm_ext.verify.reference.inputs import generate

_EXTENSIONS = {"float16": "cl_khr_fp16", "float64": "cl_khr_fp64"}
_ROUNDS, _ROUND_SECONDS = 5, 0.1


def _passes(name: str, model: "tvm_ext.Model", **options: Any) -> bool:
    try:
        report = tvm_ext.check(model, locate=False, **options)
        verdict = "" if report else str(report)
    except tvm_ext.Error as error:
        verdict = str(error)
    print(f"{name}: {verdict or 'passed'}", file=sys.stderr if not verdict else sys.stdout)
    return not verdict


def _times(
    workload: workloads.Workload, model: "tvm_ext.Model", feeds: Any, device: str
) -> list[float]:
    """Ours and, if it has this device, PyTorch's, in turns and with the inputs in place."""
    timers = [lambda: model.time(feeds, _ROUND_SECONDS)]
    if device != "opencl" and importlib.util.find_spec("torch"):
        from tvm_ext.bench import pytorch

        timers += pytorch.timer(workload.model(), feeds, device, model.threads, _ROUND_SECONDS)
    return list(map(statistics.median, zip(*([t() for t in timers] for _ in range(_ROUNDS)))))


def main() -> int:
    parser = argparse.ArgumentParser("python BUNDLE", description=__doc__)
    parser.add_argument("folder", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--no-bench", action="store_true", help="only check the results")
    args = parser.parse_args()
    listing = json.loads((args.folder / "bundle.json").read_text())
    device = listing["device"]
    found = {"name": "the CPU"} if device == "cpu" else gpus.describe(device)
    lacking = {x for x, name in _EXTENSIONS.items() if name not in found.get("extensions", name)}
    cases = [case["name"] for case in listing["cases"] if not lacking & set(case["dtypes"])]
    results = [
        _passes(x, tvm_ext.load(args.folder / f"{x}.tvmx"), expected=args.folder / x) for x in cases
    ]
    rows, ratios = [["", "tvm-ext ms", "PyTorch ms", "speedup"]], dict[str, list[float]]()
    for workload in (
        workloads.select("standard", listing["workloads"]) if listing["workloads"] else []
    ):
        proto, model = workload.model(), tvm_ext.load(args.folder / f"{workload.name}.tvmx")
        feeds = generate(onnx_file.signature(proto), proto, {})
        results.append(
            _passes(workload.name, model, inputs=feeds, expected=evaluator(proto)(feeds))
        )
        if results[-1] and not args.no_bench:
            ours, *peer = _times(workload, model, feeds, device)
            compared = [milliseconds(peer[0]), f"{peer[0] / ours:.2f}x"] if peer else ["-", "-"]
            rows.append([workload.name, milliseconds(ours), *compared])
            ratios.setdefault(workload.family, []).extend(ms / ours for ms in peer)
    print(table(rows) if rows[1:] else "nothing was timed")
    for family, values in ratios.items():
        if values:
            print(f"{family}: geometric mean {statistics.geometric_mean(values):.2f}x")
    skipped = len(listing["cases"]) - len(cases)
    print(
        f"{sum(results)} of {len(results)} passed on {found['name']}; {skipped} need types it lacks"
    )
    return 0 if results and all(results) else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except tvm_ext.Error as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
