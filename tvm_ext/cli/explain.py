"""Show the implementation chosen for each node, and why."""

import argparse
from typing import Any

from tvm_ext.cli import options
from tvm_ext.cli.output import Outcome
from tvm_ext.options import Options
from tvm_ext.support import files, traces
from tvm_ext.support.text import milliseconds, table

_COMMONEST = 5  # of a loop's instructions are named


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="an ONNX file or an MXNet checkpoint")
    parser.add_argument(
        "--profile", action="store_true", help="time each kernel against the machine's limit"
    )
    parser.add_argument("--trace", metavar="FILE", help="profile, and write a trace for Perfetto")
    options.add_running(parser)
    options.add_compiling(parser, remote=False)


def execute(args: argparse.Namespace) -> Outcome:
    from tvm_ext.frontend.onnx import onnx_file

    if args.trace:
        files.check_destination(args.trace, [args.model])
        args.profile = True
    proto = onnx_file.read(args.model, dict(args.shape))
    inputs = options.given_inputs(args, [port.name for port in onnx_file.signature(proto).inputs])
    options.load_plugins(args)
    from tvm_ext.explain.explaining import explain

    data = explain(
        proto,
        args.target or "cpu",
        options=Options(**options.choosing(args), threads=args.threads),
        inputs=inputs,
        shapes=dict(args.shape),
        seed=args.seed,
        threads=args.threads,
        profile=args.profile,
    )
    if args.trace:
        traces.write(args.trace, _events(data))
    parts = [f"target: {data['target']}", *map(_describe, data["kernels"])]
    return Outcome(data, "\n\n".join([*parts, *([_profile(data)] if args.profile else [])]))


def _describe(kernel: dict[str, Any]) -> str:
    node, *others = kernel["nodes"]
    parameters = ", ".join(f"{name}={value}" for name, value in kernel["parameters"].items())
    lines = [
        f"{node}: {kernel['operator']} -> {kernel['implementation']}"
        + (f" ({parameters})" if parameters else ""),
        f"  computes: {', '.join(kernel['fused'])}",
        *([f"  absorbs: {', '.join(others)}"] if others else []),
        *(
            [f"  memory: {', '.join(kernel['scopes'])}"]
            if set(kernel["scopes"]) != {"global"}
            else []
        ),
        f"  why: {kernel['reason']}",
        *(f"  not {name}: {reason}" for name, reason in kernel["passed_over"].items()),
        *map(_launch, kernel.get("launches", ())),
    ]
    return "\n".join(lines)


def _launch(launch: dict[str, Any]) -> str:
    from tvm_ext.explain.machine_code import tensor_share

    text = (
        "  launch on {architecture}: {threads} threads, {registers} registers, "
        "{spilled_bytes} bytes spilled, {shared_bytes:,} bytes shared, "
        "{resident} blocks a multiprocessor ({occupancy:.0%} occupancy)"
    ).format(**launch)
    if not (loop := launch["main_loop"]):
        return text
    commonest = ", ".join(f"{count} {name}" for name, count in [*loop.items()][:_COMMONEST])
    share = f"{tensor_share(loop):.0%} on tensor cores"
    return f"{text}\n    main loop: {sum(loop.values())} instructions, {share} ({commonest})"


def _title(kernel: dict[str, Any]) -> str:
    """A change of layout has the name of the node that it serves."""
    is_transpose = kernel["fused"] == ["permute_dims"]
    return f"transpose at {kernel['nodes'][0]}" if is_transpose else str(kernel["nodes"][0])


def _events(data: dict[str, Any]) -> list[traces.Event]:
    """One run, with each kernel's median time, end to end."""
    events, start = [], 0.0
    for kernel in (x for x in data["kernels"] if x["timing"]):
        facts = {key: kernel[key] for key in ("nodes", "implementation", "parameters")}
        duration = kernel["timing"]["ms"] * 1e3
        facts |= kernel["timing"]
        events.append(traces.event(kernel["operator"], _title(kernel), start, duration, **facts))
        start += duration
    return events


def _profile(data: dict[str, Any]) -> str:
    timed = [(kernel, kernel["timing"]) for kernel in data["kernels"] if kernel["timing"]]
    total = sum(timing["ms"] for _, timing in timed)
    rows = [["node", "implementation", "ms", "of total", "GFLOP/s", "GB/s", "of limit", "bound by"]]
    rows += [
        [
            _title(kernel),
            kernel["implementation"],
            milliseconds(timing["ms"]),
            f"{timing['ms'] / total:.0%}",
            f"{timing['gflops']:.0f}" if timing["gflops"] else "",
            f"{timing['gbps']:.0f}",
            f"{timing['share_of_limit']:.0%}" if timing["bound"] else "",
            timing["bound"] or "",
        ]
        for kernel, timing in timed
    ]
    rows.append(["all kernels", "", milliseconds(total), *[""] * 5])
    text, limits = f"{table(rows, left=(0, 1, 7))}\n\ninputs: {data['shapes']}\n", data["limits"]
    if limits is None:
        return f"{text}each time includes a wait for the GPU"
    return (
        f"{text}limits on {data['threads']} threads: {limits['gflops']:.0f} GFLOP/s in float32, "
        f"{limits['memory_gbps']:.0f} GB/s from memory"
    )
