"""Run Python, or an installed command, with tvm-ext in place of ONNX Runtime."""

import argparse
import os
import re
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from tvm_ext.errors import Error

_STARTUP = Path(__file__).parents[1] / "session" / "startup"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--strict", action="store_true", help="raise where a model would be left to ONNX Runtime"
    )
    parser.add_argument("words", nargs="*", help="what `python` takes, or a command")


def own_count(words: Sequence[str]) -> int:
    """How many words of a command line are ours. The rest go to the program unread."""
    if [*words[:1]] != ["python"]:
        return len(words)
    return 1 + any(word in ("--strict", "--help", "-h") for word in words[1:2])


def execute(args: argparse.Namespace) -> NoReturn:
    """The program takes this process over, so its exit code and signals are its own."""
    command, first = [sys.executable, *args.words], next(iter(args.words), "-")
    if not first.startswith("-") and not os.path.exists(first):
        folders = os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()])
        if not (found := shutil.which(first, path=folders)):
            raise Error(f"{first}: no such script or command")
        command = [found, *args.words[1:]]
    for word in args.words:
        if re.match(r"-[bBdiOPqsuvx]*[EIS]", word):
            raise Error(f"under {word} Python would not apply the patch: call patch_onnxruntime()")
        if not re.fullmatch(r"-[bBdiOPqsuvx]+", word):
            break
    path = os.pathsep.join(filter(None, [str(_STARTUP), os.environ.get("PYTHONPATH")]))
    settings = {"PYTHONPATH": path, "TVM_EXT_STRICT": str(int(args.strict))}
    os.execve(command[0], command, os.environ | settings)
