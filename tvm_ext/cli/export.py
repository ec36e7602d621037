"""Write a model as a library for C and C++ programs, which needs no Python."""

import argparse
import shlex
import time
from pathlib import Path

import tvm_ext
from tvm_ext.cli import options
from tvm_ext.cli.output import Outcome
from tvm_ext.errors import Error


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="an ONNX or .tvmx file")
    parser.add_argument("-o", "--output", required=True, type=Path, metavar="DIR")
    parser.add_argument("--stream", action="store_true", help="also compile it for streaming")
    parser.add_argument("--state", action="store_true", help="also compile it for a state")
    parser.add_argument(
        "--tie",
        action="append",
        default=[],
        type=_tie,
        metavar="OUTPUT=INPUT",
        help="one of the state's ties (default: each present to its past)",
    )
    options.add_shapes(parser, "pin the shape of an input")
    options.add_compiling(parser)
    options.add_threads_of_records(parser)
    parser.add_argument(
        "--compiler",
        type=shlex.split,
        default=[],
        metavar="COMMAND",
        help="the C++ compiler for the target (default: the device's, or g++ for its architecture)",
    )
    parser.add_argument(
        "--runtime",
        type=Path,
        metavar="FOLDER",
        help="TVM's runtime libraries for the target (default: those of its pip packages)",
    )


def _tie(text: str) -> tuple[str, str]:
    output, equals, name = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not a tie like hidden_out=hidden_in")
    return output, name


def execute(args: argparse.Namespace) -> Outcome:
    from tvm_ext.export import exporting
    from tvm_ext.runtime.model import contents_of
    from tvm_ext.runtime.state import ties_of

    start = time.perf_counter()
    exporting.check_destination(args.output)
    if args.runtime and not args.runtime.is_dir():
        raise Error(f"{args.runtime}: no such folder")
    model, compiler = _saved(args) if options.is_compiled(args) else _compiled(args)
    signature = contents_of(model).signature
    ties = ties_of(signature, dict(args.tie) or None) if args.state or args.tie else None
    glibc = exporting.write(args.output, model, args.stream, ties, compiler, args.runtime)
    seconds, platform = time.perf_counter() - start, contents_of(model).platform
    data = {
        "output": str(args.output),
        "seconds": seconds,
        "architecture": platform.architecture,
        "glibc": glibc,
        "inputs": [vars(port) for port in model.inputs],
        "outputs": model.outputs,
    }
    lines = [
        *(f"input {port}" for port in model.inputs),
        *(f"output {name}" for name in model.outputs),
        *([f"it needs glibc {glibc} or newer"] if glibc else []),
        f"wrote {args.output} for {platform.architecture} in {seconds:.1f} s",
    ]
    return Outcome(data, "\n".join(lines))


def _compiled(args: argparse.Namespace) -> tuple["tvm_ext.Model", tuple[str, ...]]:
    """A device file only describes the target: nothing connects to it."""
    from tvm_ext.compiler.driver import platform_of
    from tvm_ext.compiler.entry import CompileRequest
    from tvm_ext.options import Options
    from tvm_ext.runtime.building import cross_compiler
    from tvm_ext.runtime.executor import InProcess

    device = tvm_ext.device(args.device) if args.device else None
    target = device.target if device else args.target or "cpu"
    platform = platform_of(tvm_ext.target(target))
    _require_cpu(platform.device)
    chosen = args.compiler or (device.cross_compiler if device else ())
    compiler = tuple(chosen) or cross_compiler(platform.architecture)
    options.load_plugins(args)
    threads = args.threads or (device.threads if device else None)
    choices = Options(**options.choosing(args), threads=threads)
    order = CompileRequest(
        args.model, dict(args.shape), target, choices, None, compiler, cache=True
    )
    return order.model(None, InProcess()), compiler


def _saved(args: argparse.Namespace) -> tuple["tvm_ext.Model", tuple[str, ...]]:
    from tvm_ext.compiler import loading
    from tvm_ext.runtime import artifact
    from tvm_ext.runtime.building import cross_compiler
    from tvm_ext.runtime.executor import InProcess

    if args.shape or args.device:
        raise Error(f"{args.model}: is compiled already, so --shape and --device do not apply")
    contents = artifact.read(args.model, lambda platform: _require_cpu(platform.device))
    compiler = tuple(args.compiler) or cross_compiler(contents.platform.architecture)
    return loading.model_of(contents, args.model, InProcess(), linker=compiler), compiler


def _require_cpu(device: str) -> None:
    if device != "cpu":
        raise Error(f"the C library runs models on a CPU, and this one is for {device}")
