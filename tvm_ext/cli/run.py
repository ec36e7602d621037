"""Run a compiled or ONNX model on given or generated inputs."""

import argparse
import logging
from typing import Any

import numpy as np

import tvm_ext
from tvm_ext.cli import options
from tvm_ext.cli.output import Outcome
from tvm_ext.errors import Error
from tvm_ext.support import files, tensor_files
from tvm_ext.support.text import milliseconds

_log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a .tvmx or ONNX file, or an MXNet checkpoint")
    parser.add_argument("-o", "--output", metavar="FILE", help="save the outputs as a .npz file")
    options.add_running(parser, seed=None)
    options.add_compiling(parser)


def execute(args: argparse.Namespace) -> Outcome:
    if args.input and args.shape:
        raise Error("--shape is for generated inputs, so it cannot go with --input")
    if args.output:
        if args.output.endswith(".npy"):
            raise Error(f"{args.output}: outputs are saved by name, so it must be a .npz file")
        if args.output.endswith((".params", "-symbol.json")):
            raise Error(f"{args.output}: is named like a part of a checkpoint: write to another")
        files.check_destination(args.output, [args.model, *args.input])
    model = options.compiled_model(args)
    if model is None:
        from tvm_ext.frontend.onnx import onnx_file

        proto = onnx_file.read(args.model, dict(args.shape))
        signature = onnx_file.signature(proto)
        inputs = options.given_inputs(args, [port.name for port in signature.inputs])
        if args.input:
            signature.arrays(inputs)
        model = options.build(args, proto, threads=args.threads)
    else:
        inputs = options.given_inputs(args, [port.name for port in model.inputs])
    if not args.input:
        inputs = _generated(model, args)
    outputs = dict(zip(model.outputs, model.run(inputs, seed=args.seed)))
    ms = model.time(inputs, seconds=0)
    if args.output:
        tensor_files.write(args.output, outputs)
    summaries = [_summary(name, array) for name, array in outputs.items()]
    lines = [
        "{name}: {dtype}{shape}, min {min:.6g}, mean {mean:.6g}, max {max:.6g}".format(**summary)
        for summary in summaries
    ]
    lines.append(
        f"a run takes {milliseconds(ms)} ms on {args.device or f'{model.threads} threads'}"
    )
    lines += [f"wrote {args.output}"] if args.output else []
    data = {"outputs": summaries, "ms": ms, "threads": model.threads, "output": args.output}
    return Outcome(data, "\n".join(lines))


def _generated(model: "tvm_ext.Model", args: argparse.Namespace) -> dict[str, np.ndarray]:
    from tvm_ext.compiler.protos import source_of
    from tvm_ext.ir.signature import Signature
    from tvm_ext.verify.reference import inputs

    _log.info("no --input was given: generating inputs")
    proto = source_of(model)
    signature = Signature(model.inputs, model.outputs)
    return inputs.generate(signature, proto, dict(args.shape), seed=args.seed or 0)


def _summary(name: str, array: np.ndarray) -> dict[str, Any]:
    values = array.astype(np.float64) if array.size else np.array(np.nan)
    with np.errstate(all="ignore"):
        figures = {key: float(getattr(values, key)()) for key in ("min", "mean", "max")}
    return {"name": name, "dtype": array.dtype.name, "shape": list(array.shape), **figures}
