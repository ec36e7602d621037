"""Compile an ONNX model to a file that runs without the compiler."""

import argparse
import time
from pathlib import Path

from tvm_ext import files
from tvm_ext.cli import options
from tvm_ext.cli.output import Outcome


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="an ONNX file")
    parser.add_argument("-o", "--output", help="default: the model's path, ending in .tvmx")
    options.add_shapes(parser, "pin the shape of an input")
    options.add_compiling(parser)
    parser.add_argument(
        "--no-source", action="store_true", help="leave the ONNX model out of the file"
    )


def execute(args: argparse.Namespace) -> Outcome:
    start, source = time.perf_counter(), files.existing_file(args.model)
    path = Path(args.output or source.with_suffix(".tvmx"))
    files.check_destination(path, [source])
    model = options.build(args, source, shapes=dict(args.shape))
    model.save(path, source=not args.no_source)
    seconds, size = time.perf_counter() - start, path.stat().st_size
    data = {
        "output": str(path),
        "bytes": size,
        "seconds": seconds,
        "inputs": [vars(port) for port in model.inputs],
        "outputs": model.outputs,
    }
    lines = [f"input {port}" for port in model.inputs] + [
        f"output {name}" for name in model.outputs
    ]
    return Outcome(
        data, "\n".join([*lines, f"wrote {path} ({size / 1e6:.1f} MB) in {seconds:.1f} s"])
    )
