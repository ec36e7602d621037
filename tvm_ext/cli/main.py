"""Parses the command line, prints the outcome and maps errors to exit codes."""

import argparse
import contextlib
import json
import logging
import math
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

import tvm_ext
from tvm_ext.cli import (
    bench,
    bundle,
    check,
    compile,
    convert,
    devices,
    explain,
    export,
    python,
    run,
    serve,
    tune,
)
from tvm_ext.errors import Error, InternalError, cause
from tvm_ext.support import system
from tvm_ext.support.progress import Display

MISMATCH, BAD_INPUT, INTERNAL_ERROR, INTERRUPTED = 1, 2, 3, 130

_COMMANDS = {
    "compile": compile,
    "export": export,
    "convert": convert,
    "run": run,
    "python": python,
    "check": check,
    "explain": explain,
    "bench": bench,
    "tune": tune,
    "serve": serve,
    "devices": devices,
    "bundle": bundle,
}
_log = logging.getLogger("tvm_ext")


def main(argv: Sequence[str] | None = None) -> int:
    words = sys.argv[1:] if argv is None else argv
    try:
        system.require_linux()
        own = python.own_count(words)
        args = _parser().parse_args(words[:own])
        args.words = words[own:]
    except Error as error:
        return _fail(argparse.Namespace(json="--json" in words), str(error), BAD_INPUT)
    if not getattr(args, "plugin", None):
        # tvm_ffi imports PyTorch whenever it can, which takes seconds and 180 MB.
        sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    _show_progress(logging.WARNING if args.quiet else logging.INFO)
    try:
        with contextlib.ExitStack() as args.resources:
            outcome = _COMMANDS[args.command].execute(args)
        print(
            json.dumps(_finite(outcome.data), indent=1) if args.json else outcome.text, flush=True
        )
        return 0 if outcome.passed else MISMATCH
    except InternalError as error:
        if os.environ.get("TVM_EXT_TRACEBACK"):
            raise
        return _fail(args, f"{error} (TVM_EXT_TRACEBACK=1 shows more)", INTERNAL_ERROR)
    except Error as error:
        return _fail(args, str(error), BAD_INPUT)
    except MemoryError as error:
        return _fail(args, f"out of memory: {cause(error)}", BAD_INPUT)
    except KeyboardInterrupt:
        return _fail(args, "interrupted", INTERRUPTED)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return INTERRUPTED
    except Exception as error:
        if os.environ.get("TVM_EXT_TRACEBACK"):
            raise
        message = f"{type(error).__name__}: {cause(error)}"
        return _fail(
            args, f"internal fault (TVM_EXT_TRACEBACK=1 shows where): {message}", INTERNAL_ERROR
        )


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise Error(f"{message}; see `{self.prog} --help`")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser("tvm-ext", description=tvm_ext.__doc__, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=tvm_ext.__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in _COMMANDS.items():
        summary = module.__doc__
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        module.add_arguments(command)
        command.add_argument("--json", action="store_true", help="print the result as JSON")
        command.add_argument("-q", "--quiet", action="store_true", help="show no progress")
    return parser


def _show_progress(level: int) -> None:
    _log.handlers, _log.propagate = [Display(lines=True)], False
    _log.setLevel(level)
    warnings.showwarning = lambda message, *where, **options: _log.warning("%s", message)


def _fail(args: argparse.Namespace, message: str, code: int) -> int:
    print(f"tvm-ext: error: {message}", file=sys.stderr)
    if args.json:
        print(json.dumps({"error": message}))
    return code


def _finite(data: Any) -> Any:
    """JSON has no NaN or infinity."""
    if isinstance(data, dict):
        return {key: _finite(value) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return [_finite(value) for value in data]
    return None if isinstance(data, float) and not math.isfinite(data) else data
