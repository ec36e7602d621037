"""`bench --stream`: a stream beside the whole run."""

import argparse
import dataclasses
from collections.abc import Iterator
from typing import Any

from tvm_ext.cli import options
from tvm_ext.cli.output import Outcome
from tvm_ext.errors import Error, choices
from tvm_ext.runtime_rules.streams import LONGEST_PIECE, SHORTEST_PIECE
from tvm_ext.support.text import milliseconds, table

_HEADINGS = ["", "whole ms", "stream ms", "of whole", "first ms", "sooner", "growth MB"]


def execute(args: argparse.Namespace) -> Outcome:
    from tvm_ext.bench import streaming
    from tvm_ext.hardware import host

    if args.peers or args.callers > 1:
        raise Error("--stream compares with the whole run, so leave out --peers and --callers")
    results: list[dict[str, Any]] = []
    for name, source, inputs in _models(args):
        model = options.build(args, source, threads=args.threads)
        figures = streaming.measure(model, inputs, args.frames, args.rounds, args.seed)
        results.append({"name": name, **dataclasses.asdict(figures)})
    machine, threads = args.device or host.cpu_name(), model.threads
    data = {"machine": machine, "threads": threads, "frames": args.frames, "results": results}
    faults = [f"{x['name']}: {x['fault']}" for x in results if x["fault"]]
    frames = args.frames or f"{SHORTEST_PIECE} to {LONGEST_PIECE}"
    lines = [
        table([_HEADINGS, *(_row(x) for x in results if not x["fault"])]),
        "",
        *faults,
        "growth: of the memory, while a stream goes on to ten times the length",
        f"{machine}, {threads} threads, {frames} frames a piece, median of {args.rounds} rounds",
    ]
    return Outcome(data, "\n".join(lines), not faults)


def _models(args: argparse.Namespace) -> Iterator[tuple[str, Any, Any]]:
    from tvm_ext.bench.streaming import DECODERS
    from tvm_ext.frontend.onnx import onnx_file

    if args.model:
        model = onnx_file.read(args.model)
        yield args.model, model, options.completed_inputs(args, model)
        return
    for name in args.only or DECODERS:
        if name not in DECODERS:
            raise Error(f"no decoder is called {name!r}: {choices(name, DECODERS)}")
        yield name, *DECODERS[name]()


def _row(result: dict[str, Any]) -> list[str]:
    whole, stream, first = (result[f"{x}_ms"] for x in ("whole", "stream", "first"))
    growth = result["growth_bytes"]
    return [
        result["name"],
        milliseconds(whole),
        milliseconds(stream),
        f"{stream / whole:.2f}x",
        milliseconds(first),
        f"{whole / first:.1f}x",
        "-" if growth is None else f"{growth / 1e6:.1f}",
    ]
