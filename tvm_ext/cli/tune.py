"""Search for each layer's quickest kernel on a device, and record every trial."""

import argparse
import dataclasses
import logging
import re
from pathlib import Path

import numpy as np

import tvm_ext
from tvm_ext.cli import options
from tvm_ext.cli.output import Outcome
from tvm_ext.errors import Error
from tvm_ext.support import files

_UNITS = {"": 1, "s": 1, "m": 60, "min": 60, "h": 3600}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model",
        nargs="?",
        help="an ONNX file or an MXNet checkpoint; without one, the device's costs are measured",
    )
    parser.add_argument("--trials", type=options.positive, help="new ones (default: 64 a layer)")
    parser.add_argument("--time", type=_duration, help="of the search: 90, 10m or 2h")
    options.add_inputs(parser)
    options.add_shapes(parser, "the input shape at which to time layers with symbolic sizes")
    parser.add_argument(
        "--pin", action="store_true", help="tune for `compile` with the same --shape"
    )
    options.add_compiling(parser)
    parser.add_argument("--threads", type=options.positive, help="default: the device's")
    parser.add_argument("--search", choices=["xgboost", "random"], default="xgboost")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--timeout", type=_duration, default=60, help="for a candidate that hangs (default 60 s)"
    )
    parser.add_argument("--plot", metavar="FILE", help="default: the records' path, ending in .svg")


def _duration(text: str) -> float:
    found = re.fullmatch(r"(\d+\.?\d*|\.\d+) ?([a-z]*)", text.strip())
    if not found or found[2] not in _UNITS or not float(found[1]):
        raise argparse.ArgumentTypeError(f"{text!r} is not a time like 90, 10m or 2h")
    return float(found[1]) * _UNITS[found[2]]


def execute(args: argparse.Namespace) -> Outcome:
    from tvm_ext.tuning.report import plot_format

    if len(args.records) != 1:
        raise Error("name one file for the trials, with --records FILE")
    (records,) = args.records
    models = [args.model] * (args.model is not None)
    for path, others in ((records, models), (args.plot, [*models, records])):
        if path is not None:
            files.check_destination(path, others)
    plot = args.plot or f"{Path(records).with_suffix('')}{'.plot' * records.endswith('.svg')}.svg"
    plot_format(plot)
    for model in models:
        files.existing_file(model)
    options.load_plugins(args)
    logging.getLogger("tvm_ext.compiler").setLevel(logging.WARNING)
    result = tvm_ext.tune(
        args.model,
        args.target,
        device=options.remote(args),
        trials=args.trials,
        seconds=args.time,
        shapes=dict(args.shape),
        pin=args.pin,
        threads=args.threads,
        search=args.search,
        seed=args.seed,
        timeout=args.timeout,
        inputs=_inputs(args) if args.input and models else None,
        **options.choosing(args) | {"records": records},
    )
    if not models:
        return Outcome(
            dataclasses.asdict(result) | {"records": records}, f"{result}\nwrote {records}"
        )
    result.plot(plot)
    data = dataclasses.asdict(result) | {"records": records, "plot": plot}
    return Outcome(data, f"{result}\nwrote {records} and {plot}")


def _inputs(args: argparse.Namespace) -> dict[str, np.ndarray]:
    from tvm_ext.frontend.onnx import onnx_file

    ports = onnx_file.signature(onnx_file.read(args.model, dict(args.shape))).inputs
    return options.given_inputs(args, [port.name for port in ports])
