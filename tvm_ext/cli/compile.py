"""Compile an ONNX model or an MXNet checkpoint to a file that runs without the compiler."""

import argparse
import time
from pathlib import Path

from tvm_ext.cli import options
from tvm_ext.cli.output import Outcome
from tvm_ext.support import files


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="an ONNX file, or either file of an MXNet checkpoint")
    parser.add_argument("-o", "--output", help="default: the model's path, ending in .tvmx")
    options.add_shapes(parser, "pin the shape of an input")
    options.add_compiling(parser)
    options.add_threads_of_records(parser)
    parser.add_argument(
        "--no-source", action="store_true", help="leave the ONNX model out of the file"
    )


def execute(args: argparse.Namespace) -> Outcome:
    from tvm_ext.frontend.mxnet import checkpoint
    from tvm_ext.frontend.onnx import onnx_file

    start, source = time.perf_counter(), files.existing_file(args.model)
    sources, stem, shapes = [source], source.stem, dict(args.shape)
    if checkpoint.is_checkpoint(source):
        sources, stem = list(checkpoint.locate(source)), checkpoint.prefix(source)
    path = Path(args.output or source.with_name(f"{stem}.tvmx"))
    files.check_destination(path, sources)
    model = options.build(args, onnx_file.read(source, shapes), shapes=shapes, threads=args.threads)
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
