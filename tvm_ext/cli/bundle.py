"""Pack the correctness suite and the benchmark into one file, to run on a machine with a GPU."""

import argparse
import logging
import re
import sys
from pathlib import Path

from tvm_ext.cli.output import Outcome
from tvm_ext.errors import Error
from tvm_ext.support import files


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-o", "--output", type=Path, default="gpu-check.zip", help="default %(default)s"
    )
    parser.add_argument("--target", default="cuda", help="default %(default)s")
    parser.add_argument(
        "--python",
        default="{}.{}".format(*sys.version_info),
        help="the version on that machine (default %(default)s)",
    )
    parser.add_argument(
        "--only",
        default="",
        metavar="NAME,...",
        help="workloads, families, piper, or the starts of ONNX's test names, such as test_einsum",
    )


def execute(args: argparse.Namespace) -> Outcome:
    from tvm_ext.bundle.build import build

    if not re.fullmatch(r"3\.\d+", args.python):
        raise Error(f"--python must be like 3.12, not {args.python!r}")
    files.check_destination(args.output, [])
    for name in ("compiler", "hardware.nvcc"):
        logging.getLogger(f"tvm_ext.{name}").setLevel(logging.WARNING)
    listing = build(args.output, args.target, args.python, args.only.replace(",", " ").split())
    size = args.output.stat().st_size
    text = f"wrote {args.output} ({size / 2**20:.0f} MiB); run it with: python {args.output}"
    return Outcome(listing | {"output": str(args.output), "bytes": size}, text)
