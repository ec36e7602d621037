"""Run a Python script, a module or a command, with tvm-ext in place of ONNX Runtime."""

import argparse
import os
import shutil
import sys
from pathlib import Path
from typing import Any, NoReturn

from tvm_ext.errors import Error

_STARTUP = Path(__file__).parents[1] / "session" / "startup"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--strict", action="store_true", help="raise where a model would be left to ONNX Runtime"
    )
    rest: dict[str, Any] = {"nargs": argparse.REMAINDER}
    parser.add_argument("-m", dest="module", help="a module, and its arguments", **rest)
    parser.add_argument("program", help="a script or a command, and its arguments", **rest)


def execute(args: argparse.Namespace) -> NoReturn:
    """The program takes this process over, so its exit code and signals are its own."""
    if args.module:
        command = [sys.executable, "-m", *args.module, *args.program]
    elif not args.program:
        raise Error("give a script, an installed command, or -m and a module")
    elif os.path.exists(args.program[0]):
        command = [sys.executable, *args.program]
    else:
        folders = os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()])
        if not (found := shutil.which(args.program[0], path=folders)):
            raise Error(f"{args.program[0]}: no such script or command")
        command = [found, *args.program[1:]]
    path = os.pathsep.join(filter(None, [str(_STARTUP), os.environ.get("PYTHONPATH")]))
    settings = {"PYTHONPATH": path, "TVM_EXT_STRICT": str(int(args.strict))}
    os.execve(command[0], command, os.environ | settings)
