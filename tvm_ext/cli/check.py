"""Run a model and compare it with a reference; exit with 1 on a mismatch."""

import argparse
import dataclasses

import tvm_ext
from tvm_ext.cli import options
from tvm_ext.cli.output import Outcome


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="an ONNX file, or a .tvmx file that holds its source")
    options.add_running(parser)
    options.add_compiling(parser)
    against = parser.add_mutually_exclusive_group()
    against.add_argument(
        "--expected", metavar="PATH", help="saved outputs: a .npz file or a test_data_set folder"
    )
    against.add_argument(
        "--reference",
        choices=["onnxruntime", "float64"],
        help="default: ONNX Runtime, and float64 if that refuses the model or disagrees",
    )
    parser.add_argument("--rtol", type=float, help="relative tolerance (default: by dtype)")
    parser.add_argument("--atol", type=float, help="absolute tolerance (default: by magnitude)")
    parser.add_argument(
        "--no-locate", action="store_true", help="do not look for the first wrong node"
    )
    parser.add_argument(
        "--failure-folder", metavar="FOLDER", help="where that node is saved (default: temporary)"
    )


def execute(args: argparse.Namespace) -> Outcome:
    from tvm_ext.frontend.onnx import onnx_file

    model = options.compiled_model(args) or onnx_file.read(args.model, dict(args.shape))
    ports = (model if isinstance(model, tvm_ext.Model) else onnx_file.signature(model)).inputs
    inputs = options.given_inputs(args, [port.name for port in ports])
    options.load_plugins(args)
    report = tvm_ext.check(
        model,
        args.target,
        device=options.remote(args),
        inputs=inputs or None,
        expected=args.expected,
        shapes=dict(args.shape),
        threads=args.threads,
        reference=args.reference,
        rtol=args.rtol,
        atol=args.atol,
        seed=args.seed,
        locate=not args.no_locate,
        failure_folder=args.failure_folder,
        **options.choosing(args),
    )
    if report.culprit:
        culprit = dataclasses.replace(report.culprit, options=_repeated(args, report.culprit.node))
        report = dataclasses.replace(report, culprit=culprit)
    data = {"passed": report.passed, **dataclasses.asdict(report)}
    return Outcome(data, str(report), report.passed)


def _repeated(args: argparse.Namespace, node: str) -> tuple[str, ...]:
    """The options that a check of the saved node needs too. Other nodes' names would be refused."""
    from tvm_ext.strategies.table import OPERATORS

    names = ("target", "device", "threads", "reference", "rtol", "atol")
    pairs = [(name, getattr(args, name)) for name in names] + [("plugin", x) for x in args.plugin]
    pairs += [("force", f"{key}={name}") for key, name in args.force if key in (*OPERATORS, node)]
    pairs += [("records", path) for path in args.records]
    flags = ["--no-winograd"] * args.no_winograd + ["--precision", args.precision] * bool(
        args.precision
    )
    return (*(f"--{name}={value}" for name, value in pairs if value is not None), *flags)
