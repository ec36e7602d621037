"""Write an MXNet checkpoint as an ONNX file."""

import argparse
from pathlib import Path

import tvm_ext
from tvm_ext.cli import options
from tvm_ext.cli.output import Outcome
from tvm_ext.support import files


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", help="its -symbol.json or its .params file")
    parser.add_argument("--params", metavar="FILE", help="default: the one beside the symbol file")
    parser.add_argument("-o", "--output", help="default: the checkpoint's prefix, ending in .onnx")
    options.add_shapes(parser, "the shape of an input, where 0 leaves a size symbolic")
    parser.add_argument(
        "--dtype",
        type=_typed,
        action="append",
        default=[],
        metavar="NAME=uint8",
        help="the type of an input (default: that of the weights which it meets)",
    )


def execute(args: argparse.Namespace) -> Outcome:
    from tvm_ext.frontend.mxnet import checkpoint
    from tvm_ext.frontend.onnx import onnx_file

    symbol, params = checkpoint.locate(args.checkpoint, args.params)
    path = Path(args.output or symbol.with_name(f"{checkpoint.prefix(symbol)}.onnx"))
    files.check_destination(path, [symbol, params])
    shapes = {name: [size or None for size in shape] for name, shape in args.shape}
    model = tvm_ext.from_mxnet(symbol, params, shapes=shapes, dtypes=dict(args.dtype))
    with files.atomic(path) as temporary:
        size = temporary.write_bytes(model.SerializeToString())
    signature = onnx_file.signature(model)
    data = {
        "output": str(path),
        "bytes": size,
        "params": str(params),
        "inputs": [vars(port) for port in signature.inputs],
        "outputs": signature.outputs,
    }
    lines = [f"input {port}" for port in signature.inputs]
    lines += [f"output {name}" for name in signature.outputs]
    return Outcome(data, "\n".join([*lines, f"wrote {path} ({size / 1e6:.1f} MB) from {params}"]))


def _typed(text: str) -> tuple[str, str]:
    name, _, dtype = text.rpartition("=")
    if not name or not dtype:
        raise argparse.ArgumentTypeError(f"{text!r} is not like data=uint8")
    return name, dtype
