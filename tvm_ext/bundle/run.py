"""Checks every case of an unpacked bundle, times its workloads beside PyTorch, and sweeps tiles."""

import argparse
import functools
import importlib.util
import json
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx

import tvm_ext
from tvm_ext.bench import workloads
from tvm_ext.bundle import variants
from tvm_ext.frontend.onnx import onnx_file
from tvm_ext.options import records
from tvm_ext.runtime import gpus
from tvm_ext.support import tensor_files
from tvm_ext.support.text import milliseconds, table
from tvm_ext.verify.reference.compare import default_rtol
from tvm_ext.verify.reference.evaluator import evaluator
from tvm_ext.verify.reference.inputs import generate

_EXTENSIONS = {"float16": "cl_khr_fp16", "float64": "cl_khr_fp64"}
_ROUNDS, _ROUND_SECONDS = 5, 0.05
_SWEEP_DEADLINE = 420  # seconds into the run, after which no further workload is swept
_SECTOR = 32  # the fewest bytes that a GPU's memory delivers
_MARGIN = 0.97  # as in tuning
_LATER_KEYS = {"voices": [], "forms": ["float32"], "sweeps": {}}  # which the first bundles lack
_RECORDS = "gpu-records.jsonl"


def _in_turns(timers: Sequence[Callable[[], float]]) -> list[float]:
    return list(map(statistics.median, zip(*([t() for t in timers] for _ in range(_ROUNDS)))))


class _Run:
    def __init__(self, folder: Path, device: str, is_timed: bool) -> None:
        self._folder, self._device, self._is_timed = folder, device, is_timed
        self.results: list[bool] = []
        self.rows = [["", "form", "tvm-ext ms", "PyTorch ms", "speedup", "of bandwidth"]]
        self.ratios: dict[tuple[str, str], list[float]] = defaultdict(list)

    def checked(self, file: str, **options: Any) -> "tvm_ext.Model | None":
        """The model, if it is right."""
        try:
            model = tvm_ext.load(self._folder / file)
            report = tvm_ext.check(model, locate=False, **options)
            verdict = "" if report else str(report)
        except tvm_ext.Error as error:
            verdict = str(error)
        name = file.removesuffix(".tvmx")
        print(f"{name}: {verdict or 'passed'}", file=sys.stdout if verdict else sys.stderr)
        self.results.append(not verdict)
        return None if verdict else model

    def workload(self, workload: workloads.Workload, forms: Sequence[str]) -> None:
        """Every form is held against the one result in float64, within its own tolerance."""
        proto = workload.model()
        feeds = generate(onnx_file.signature(proto), proto, {})
        expected = evaluator(proto)(feeds)
        for form in forms:
            given, wanted = feeds, expected
            if form == "float16":
                given, wanted = dict(zip(feeds, _halved(feeds.values()))), _halved(expected)
            rtol = None if form == "float32" else default_rtol(["float16"])
            file = f"{workload.name}.{form}.tvmx"
            model = self.checked(file, inputs=given, expected=wanted, rtol=rtol)
            if model and self._is_timed:
                peer = self._peer(variants.in_form(proto, form), given, model.threads, form)
                is_bound = workload.family == "loss" and peer and self._device == "cuda"
                moved = _loss_bytes(proto.graph.node[0], given) if is_bound else 0
                self._time(workload.name, workload.family, form, model, given, peer, moved)

    def voice(self, name: str) -> None:
        """PyTorch cannot run a whole voice's file."""
        data = self._folder / name
        if (model := self.checked(f"{name}.tvmx", expected=data, rtol=1e-3)) and self._is_timed:
            feeds = tensor_files.read_any(data, [port.name for port in model.inputs], "input")
            self._time(name, "voice", "float32", model, feeds, [])

    def _peer(self, proto: onnx.ModelProto, feeds: Any, threads: int, form: str) -> list[Any]:
        if self._device == "opencl" or not importlib.util.find_spec("torch"):
            return []
        from tvm_ext.bench import pytorch

        return pytorch.timer(proto, feeds, self._device, threads, _ROUND_SECONDS, form == "tf32")

    def _time(
        self,
        name: str,
        family: str,
        form: str,
        model: "tvm_ext.Model",
        feeds: Any,
        peer: list[Any],
        moved: int = 0,
    ) -> None:
        """`moved` are the bytes of a workload that is bound by memory."""
        ours, *theirs = _in_turns([lambda: model.time(feeds, _ROUND_SECONDS), *peer])
        compared = [milliseconds(theirs[0]), f"{theirs[0] / ours:.2f}x"] if theirs else ["-", "-"]
        share = f"{moved / ours * 1e3 / _bandwidth():.0%}" if moved else "-"
        self.rows.append([name, form, milliseconds(ours), *compared, share])
        self.ratios[family, form].extend(ms / ours for ms in theirs)

    def sweep(self, workload: workloads.Workload, tiles: Sequence[Any], path: Path) -> list[str]:
        """Adds each tile's time to the tuning records at `path`, and gives a row for the best."""
        proto = variants.with_plain_weights(workload.model())
        feeds = generate(onnx_file.signature(proto), proto, {})
        expected = evaluator(proto)(feeds)
        models = [self.checked(tile["file"], inputs=feeds, expected=expected) for tile in tiles]
        if not all(models):
            return [workload.name, "-", "-", "a tile is wrong"]
        times = _in_turns([functools.partial(x.time, feeds, _ROUND_SECONDS) for x in models if x])
        for n, (tile, ms) in enumerate(zip(tiles, times)):
            status = "confirmed" if n == 0 or ms < _MARGIN * times[0] else "timed"
            records.append(
                path, records.Record(**tile["trial"], status=status, ms=ms, baseline_ms=times[0])
            )
        best = tiles[times.index(min(times))]["trial"]["choice"]
        return [workload.name, milliseconds(times[0]), milliseconds(min(times)), json.dumps(best)]


@functools.cache
def _bandwidth() -> float:
    from tvm_ext.bench import pytorch

    found = pytorch.bandwidth(_ROUND_SECONDS)
    print(f"a copy on the device moves {found / 1e9:,.0f} GB/s")
    return found


def _loss_bytes(node: onnx.NodeProto, feeds: Any) -> int:
    """The least that memory must move. A gathered score brings the whole sector that it is in."""
    scores, targets = (feeds[name] for name in node.input[:2])
    has_each = any(x.name == "reduction" and x.s == b"none" for x in node.attribute)
    others = targets.nbytes + targets.size * scores.itemsize * has_each
    if node.op_type == "SoftmaxCrossEntropyLoss":
        return scores.nbytes + others
    batch, *rest = place = np.nonzero((targets >= 0) & (targets < scores.shape[1]))
    read = np.ravel_multi_index([batch, targets[place], *rest], scores.shape) * scores.itemsize
    return np.unique(read // _SECTOR).size * _SECTOR + others


def _halved(arrays: Any) -> list[np.ndarray]:
    return [x.astype(np.float16) if x.dtype == np.float32 else x for x in arrays]


def main() -> int:
    parser = argparse.ArgumentParser("python BUNDLE", description=__doc__)
    parser.add_argument("folder", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("started_in", type=Path, nargs="?", default=Path(), help=argparse.SUPPRESS)
    parser.add_argument("--no-bench", action="store_true", help="only check the results")
    args, start = parser.parse_args(), time.monotonic()
    listing = _LATER_KEYS | json.loads((args.folder / "bundle.json").read_text())
    device = listing["device"]
    found = {"name": "the CPU"} if device == "cpu" else gpus.describe(device)
    lacking = {x for x, name in _EXTENSIONS.items() if name not in found.get("extensions", name)}
    cases = [case["name"] for case in listing["cases"] if not lacking & set(case["dtypes"])]
    run = _Run(args.folder, device, not args.no_bench)
    for name in cases:
        run.checked(f"{name}.tvmx", expected=args.folder / name)
    selected = workloads.select("standard", listing["workloads"]) if listing["workloads"] else []
    for workload in selected:
        run.workload(workload, listing["forms"])
    for name in listing["voices"]:
        run.voice(name)
    print(table(run.rows, left=(0, 1)) if run.rows[1:] else "nothing was timed")
    for (family, form), ratios in run.ratios.items():
        if ratios:
            print(f"{family}, {form}: geometric mean {statistics.geometric_mean(ratios):.2f}x")
    rows, path = [["", "default ms", "best ms", "with the tile"]], args.started_in / _RECORDS
    for workload in () if args.no_bench else selected:
        if tiles := listing["sweeps"].get(workload.name):
            is_late = time.monotonic() - start > _SWEEP_DEADLINE
            rows.append(
                [workload.name, "-", "-", "out of time"]
                if is_late
                else run.sweep(workload, tiles, path)
            )
    if rows[1:]:
        print(f"{table(rows, left=(0, 3))}\nthe sweep's tuning records are in {path}")
    skipped, results = len(listing["cases"]) - len(cases), run.results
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
