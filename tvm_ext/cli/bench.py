"""Time the built-in workloads, or a model, beside each installed peer."""

import argparse
import dataclasses
import importlib.metadata
import logging
import statistics
from collections.abc import Iterator
from typing import Any

from tvm_ext.bench.engines import (
    BACKEND,
    DEFAULT_PEERS,
    ENGINES,
    KEPT,
    OURS,
    TORCH_ENGINES,
    TORCH_PEERS,
)
from tvm_ext.cli import bench_stream, options
from tvm_ext.cli.output import Outcome
from tvm_ext.errors import Error, choices
from tvm_ext.support.text import milliseconds, table

_log = logging.getLogger(__name__)
_WHOLE_MODELS = ("models", "published", "packaged", "decoders")
_TORCH = ("torch", "training")
# The columns after the times: each one's key, its unit and its decimals.
_COSTS = {
    "compile s": ("compile_seconds", 1, 1),
    "load s": ("load_seconds", 1, 2),
    "peak MB": ("peak_bytes", 1e6, 0),
    "file MB": ("file_bytes", 1e6, 1),
}
Result = dict[str, Any]
Measured = tuple[str, str, Any, Any]  # a name, a family, the inputs, and the figures by engine


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", nargs="?", help="an ONNX file (default: the built-in workloads)")
    suite = parser.add_mutually_exclusive_group()
    suite.add_argument(
        "--suite",
        choices=[
            "standard",
            "varied",
            "random",
            "models",
            "published",
            "packaged",
            "decoders",
            *_TORCH,
        ],
        default="standard",
        help="random draws 30 shapes a family, from --seed; published downloads or exports; "
        "packaged fetches wheels with pip; decoders times one token; "
        "torch and training time torch.compile",
    )
    suite.add_argument(
        "--models", dest="suite", action="store_const", const="models", help="time whole models"
    )
    suite.add_argument(
        "--stream",
        action="store_true",
        help="time a stream beside the whole run, of the model or of two built-in decoders",
    )
    parser.add_argument(
        "--only",
        type=_names,
        default=[],
        metavar="NAME,...",
        help="workloads, or the families conv_transpose, loss and einsum",
    )
    parser.add_argument(
        "--peers",
        type=_names,
        metavar="NAME,...",
        help=f"default: those installed of {', '.join(DEFAULT_PEERS)}; 'tvm' is stock TVM",
    )
    parser.add_argument("--frames", type=options.positive, help="in each piece of --stream")
    parser.add_argument("--rounds", type=options.positive, default=7, help="default 7")
    parser.add_argument(
        "--callers", type=options.positive, default=1, help="threads that call one model at once"
    )
    options.add_running(parser)
    options.add_compiling(parser)


def _names(text: str) -> list[str]:
    return text.replace(",", " ").split()


def execute(args: argparse.Namespace) -> Outcome:
    from tvm_ext.bench import measure
    from tvm_ext.hardware import host

    if args.stream:
        return bench_stream.execute(args)
    if args.frames:
        raise Error("--frames needs --stream")
    if args.suite == "packaged" and (args.target or args.force or args.records or args.no_winograd):
        raise Error("--suite packaged times a session with its defaults: leave out the options")
    remote = options.remote(args)
    if remote and args.peers:
        raise Error("peers run only on this machine, so --peers cannot go with --device")
    if args.callers > 1 and (remote or "tvm" in (args.peers or ())):
        raise Error("a device and stock TVM take one caller at a time, so leave out --callers")
    versions = {} if remote else _peer_versions(args)
    threads = args.threads if remote else host.usable_threads(args.threads)
    settings = measure.Settings(
        list(versions),
        threads,
        args.rounds,
        args.target or "cpu",
        options.choosing(args),
        args.callers,
        as_session=args.suite == "packaged" and not args.model,
        keeps_state=args.suite == "decoders" and not args.model,
    )
    options.load_plugins(args)
    results: list[Result] = []
    measured = _torch_figures if args.suite in _TORCH else _figures
    for name, family, inputs, figures in measured(args, settings):
        results.append(
            {
                "name": name,
                "family": family,
                "shapes": {key: array.shape for key, array in inputs.items()},
                "speedup": measure.speedup(figures),
                "engines": {key: dataclasses.asdict(x) for key, x in figures.items()},
            }
        )
    data = {
        "machine": args.device or host.cpu_name(),
        "threads": threads,
        "callers": args.callers,
        "rounds": args.rounds,
        "peers": versions,
        "results": results,
        "geometric_means": {} if args.model else _geometric_means(results),
    }
    return Outcome(data, _report(data), not any(x["engines"][OURS]["fault"] for x in results))


def _figures(args: argparse.Namespace, settings: Any) -> Iterator[Measured]:
    from tvm_ext.bench import measure

    for name, family, model, prescribed in _models(args):
        inputs = options.completed_inputs(args, model, prescribed)
        if remote := options.remote(args):
            yield name, family, inputs, measure.on_device(model, inputs, settings, remote)
        else:
            yield name, family, inputs, measure.measure(model, inputs, settings)


def _torch_figures(args: argparse.Namespace, settings: Any) -> Iterator[Measured]:
    from tvm_ext.bench.torch_backend import SUITES, figures_of

    workloads = SUITES[args.suite]
    if args.model or args.device or args.target:
        raise Error(
            f"--suite {args.suite} times its own modules on this CPU: leave out the model or target"
        )
    for name in args.only or workloads:
        if name not in workloads:
            raise Error(f"no workload of this suite is called {name!r}: {choices(name, workloads)}")
        _log.info("%s", name)
        yield name, args.suite, workloads[name].inputs(), figures_of(workloads[name], settings)


def _models(args: argparse.Namespace) -> Iterator[tuple[str, str, Any, dict[str, Any]]]:
    """The name, family, model and prescribed inputs of each."""
    from tvm_ext.bench import workloads
    from tvm_ext.frontend.onnx import onnx_file

    if args.model:
        if args.only:
            raise Error("--only picks built-in workloads, so it cannot go with a model")
        yield args.model, "file", onnx_file.read(args.model, dict(args.shape)), {}
        return
    if args.input or args.shape:
        raise Error("--input and --shape need a model")
    selected = workloads.select(args.suite, args.only, args.seed)
    stages = [logging.getLogger(f"tvm_ext.{name}") for name in ("compiler", "verify")]
    for logger in stages:
        logger.setLevel(logging.WARNING)
    for n, workload in enumerate(selected, 1):
        _log.info("%s (%d of %d)", workload.name, n, len(selected))
        try:
            model = workload.model()
        except Error as error:
            if len(selected) == 1:
                raise
            _log.warning("%s is left out: %s", workload.name, error)
            continue
        yield workload.name, workload.family, model, workload.inputs()


def _peer_versions(args: argparse.Namespace) -> dict[str, str]:
    engines = TORCH_ENGINES if args.suite in _TORCH else ENGINES
    versions, known = {}, [name for name in engines if name not in (OURS, KEPT, BACKEND)]
    # PyTorch reads no ONNX, and so has no whole model.
    usual = [x for x in DEFAULT_PEERS if x != "pytorch" or args.suite not in _WHOLE_MODELS]
    usual = list(TORCH_PEERS) if args.suite in _TORCH else usual
    for name in usual if args.peers is None else args.peers:
        if name not in known:
            raise Error(f"no peer is called {name!r}: {choices(name, known)}")
        distributions = importlib.metadata.packages_distributions().get(engines[name].module)
        if distributions:
            versions[name] = importlib.metadata.version(distributions[0])
        elif args.peers:
            raise Error(f"the peer {name} is not installed: pip install {engines[name].module}")
    return versions


def _geometric_means(results: list[Result]) -> dict[str, float]:
    ratios: dict[str, list[float]] = {}
    for result in results:
        if result["speedup"]:
            ratios.setdefault(result["family"], []).append(result["speedup"])
    return {family: statistics.geometric_mean(values) for family, values in ratios.items()}


def _cost(ours: Result, best: Result | None, key: str, unit: float, decimals: int) -> str:
    figures = [f"{x[key] / unit:.{decimals}f}" for x in (ours, best) if x]
    return " (".join(figures) + ")" * bool(best) if ours[key] else "-"


def _report(data: dict[str, Any]) -> str:
    names = list(dict.fromkeys([OURS, *(x for y in data["results"] for x in y["engines"])]))
    rows = [["", *(f"{name} ms" for name in names), "speedup", *_COSTS]]
    faults = []
    for result in data["results"]:
        engines, ours = result["engines"], result["engines"][OURS]
        timed = [engines[name] for name in data["peers"] if engines[name]["ms"]]
        best = min(timed, key=lambda x: x["ms"], default=None)
        rows.append(
            [
                result["name"],
                *(milliseconds(ms) if (ms := engines.get(x, {}).get("ms")) else "-" for x in names),
                f"{result['speedup']:.2f}x" if result["speedup"] else "-",
                *(_cost(ours, best, *column) for column in _COSTS.values()),
            ]
        )
        faults += [f"{result['name']}: {k}: {x['fault']}" for k, x in engines.items() if x["fault"]]
        if result["family"] == "file":
            faults.append(f"inputs: {result['shapes']}")
    compared = [x for x in data["results"] if x["speedup"]]
    remarks = ["in brackets: the best peer's"] if compared else []
    if len(compared) > 1:
        worst = min(compared, key=lambda x: x["speedup"])
        remarks.append(f"the worst: {worst['name']}, {worst['speedup']:.2f}x")
    means = ", ".join(f"{family} {mean:.2f}x" for family, mean in data["geometric_means"].items())
    peers = "".join(f"; {name} {version}" for name, version in data["peers"].items())
    threads = f", {data['threads']} threads" if data["threads"] else ""
    if data["callers"] > 1:
        threads += f", {data['callers']} callers (ms between answers)"
    return "\n".join(
        [
            table(rows),
            "",
            *faults,
            *remarks,
            *([f"geometric mean against the best peer: {means}"] if means else []),
            f"{data['machine']}{threads}, median of {data['rounds']} rounds{peers}",
        ]
    )
