"""The options that several commands share."""

import argparse
import importlib
import re
import runpy
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import tvm_ext
from tvm_ext.errors import Error, cause
from tvm_ext.hardware.machine import PRECISIONS
from tvm_ext.support import tensor_files
from tvm_ext.support.files import existing_file


def add_compiling(parser: argparse.ArgumentParser, remote: bool = True) -> None:
    where = parser.add_mutually_exclusive_group()
    where.add_argument(
        "--target", help="cpu (the default), opencl, adreno, cuda, or a TVM target in JSON"
    )
    if remote:
        where.add_argument("--device", metavar="CONFIG", help="a device file's name or path")
    parser.add_argument(
        "--force",
        type=_forced,
        action="append",
        default=[],
        metavar="KEY=NAME",
        help="use the implementation NAME for the operator or node KEY",
    )
    parser.add_argument(
        "--records",
        action="append",
        default=[],
        metavar="FILE",
        help="tuning records, as `tune` writes them",
    )
    parser.add_argument(
        "--precision",
        choices=PRECISIONS,
        help="of float32 products: int16 on a CPU, the others on CUDA (default: split)",
    )
    parser.add_argument(
        "--no-winograd",
        action="store_true",
        help="never trade a little accuracy for fewer multiplications",
    )
    parser.add_argument(
        "--plugin",
        action="append",
        default=[],
        metavar="MODULE",
        help="first run this Python module or .py file, which may register implementations",
    )


def add_threads_of_records(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--threads", type=positive, help="the count that it will run with, which selects --records"
    )


def add_shapes(parser: argparse.ArgumentParser, purpose: str) -> None:
    parser.add_argument(
        "--shape", type=_shape, action="append", default=[], metavar="NAME=1,3,64,64", help=purpose
    )


def add_inputs(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-i",
        "--input",
        action="append",
        default=[],
        metavar="[NAME=]FILE",
        help="a .npy file for the input NAME, or a .npz file or test_data_set folder of inputs",
    )


def add_running(parser: argparse.ArgumentParser, seed: int | None = 0) -> None:
    add_inputs(parser)
    add_shapes(parser, "the shape of a generated input")
    parser.add_argument(
        "--seed", type=int, default=seed, help="of generated inputs and of random operators"
    )
    parser.add_argument("--threads", type=positive, help="default: one for each physical core")


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def load_plugins(args: argparse.Namespace) -> None:
    for name in args.plugin:
        try:
            if name.endswith(".py"):
                runpy.run_path(str(existing_file(name)))
            else:
                importlib.import_module(name)
        except Exception as error:
            raise Error(
                f"the plugin {name!r} failed: {type(error).__name__}: {cause(error)}"
            ) from None


def remote(args: argparse.Namespace) -> "tvm_ext.Remote | None":
    """The device, which is closed when the command ends."""
    if args.device and "remote" not in args:
        device = tvm_ext.device(args.device)
        args.remote = args.resources.enter_context(tvm_ext.connect(device))
    return getattr(args, "remote", None)


def choosing(args: argparse.Namespace) -> dict[str, Any]:
    """The keywords of `compile` that steer the choice of kernels."""
    return {
        "force": dict(args.force),
        "records": args.records,
        "winograd": not args.no_winograd,
        "precision": args.precision or PRECISIONS[0],
    }


def build(args: argparse.Namespace, source: Any, **options: Any) -> "tvm_ext.Model":
    """Compiles for the target or the device."""
    device = remote(args)
    load_plugins(args)
    if device:
        return device.compile(source, **choosing(args), **options)
    return tvm_ext.compile(source, args.target or "cpu", **choosing(args), **options)


def is_compiled(args: argparse.Namespace) -> bool:
    """Whether the model is a compiled file. Options for compiling are then refused."""
    path = existing_file(args.model)
    if path.suffix != ".tvmx" and not zipfile.is_zipfile(path):
        return False
    for name in ("target", "force", "plugin", "records", "no_winograd", "precision"):
        if getattr(args, name):
            raise Error(
                f"{path}: is compiled already, so --{name.replace('_', '-')} does not apply"
            )
    return True


def compiled_model(args: argparse.Namespace) -> "tvm_ext.Model | None":
    """The model loaded, if the file is a compiled one."""
    if not is_compiled(args):
        return None
    device = remote(args)
    return (device.load if device else tvm_ext.load)(args.model, threads=args.threads)


def given_inputs(args: argparse.Namespace, names: Sequence[str]) -> dict[str, np.ndarray]:
    """A lone `.npy` file needs no name if the model has one input."""
    inputs: dict[str, np.ndarray] = {}
    for entry in args.input:
        # Both a tensor's name and a path may hold "=".
        known = next((name for name in names if entry.startswith(f"{name}=")), None)
        if known is None and "=" in entry and not Path(entry).exists():
            known = entry.partition("=")[0]
        path = entry if known is None else entry[len(known) + 1 :]
        loaded = tensor_files.read_any(Path(path).expanduser(), names, "input")
        if isinstance(loaded, dict):
            if known is not None:
                raise Error(f"{path}: names its own arrays: leave out '{known}='")
        elif known is None and len(names) != 1:
            raise Error(
                f"{path}: say which input it is, as NAME={path}; the model has {list(names)}"
            )
        else:
            loaded = {names[0] if known is None else known: loaded}
        if twice := inputs.keys() & loaded.keys():
            raise Error(f"the input {twice.pop()!r} is given twice")
        inputs |= loaded
    return inputs


def completed_inputs(
    args: argparse.Namespace, model: Any, prescribed: dict[str, np.ndarray] | None = None
) -> Mapping[str, np.ndarray]:
    """Those that are prescribed or given for an ONNX model, and generated ones for the rest."""
    from tvm_ext.frontend.onnx import onnx_file
    from tvm_ext.verify.reference.inputs import generate

    signature = onnx_file.signature(model)
    given = prescribed or given_inputs(args, [port.name for port in signature.inputs])
    inputs = generate(signature, model, dict(args.shape), given, args.seed)
    signature.arrays(inputs)
    return inputs


def _forced(text: str) -> tuple[str, str]:
    key, _, name = text.rpartition("=")
    if not key or not name:
        raise argparse.ArgumentTypeError(f"{text!r} is not like conv_transpose=naive")
    return key, name


def _shape(text: str) -> tuple[str, tuple[int, ...]]:
    name, _, sizes = text.rpartition("=")
    parts = [part for part in re.split(r"[,x\s]+", sizes.strip(" []()")) if part]
    if not name or not all(part.isdecimal() for part in parts):
        raise argparse.ArgumentTypeError(f"{text!r} is not like x=1,3,64,64")
    return name, tuple(map(int, parts))
