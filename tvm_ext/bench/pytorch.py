"""PyTorch reads no ONNX, so this peer makes the calls that a workload's nodes stand for."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import onnx
import torch
from torch.nn import functional

from tvm_ext.runtime import timing
from tvm_ext.verify.reference import Inputs, Runner

Call = Callable[..., Any]

_COPIED_BYTES = 512 << 20


def runner(path: Path, threads: int) -> Runner:
    forward = _forward(onnx.load(path), "cpu", threads)
    return lambda inputs: [
        x.numpy() for x in forward({k: torch.from_numpy(v) for k, v in inputs.items()})
    ]


def timer(
    model: onnx.ModelProto,
    inputs: Inputs,
    device: str,
    threads: int,
    seconds: float,
    tf32: bool = False,
) -> list[Callable[[], float]]:
    """A function that gives a run's median milliseconds on the device, if PyTorch has that."""
    if device == "cuda" and not torch.cuda.is_available():
        return []
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = tf32
    forward = _forward(model, device, threads)
    tensors = {name: torch.from_numpy(array).to(device) for name, array in inputs.items()}
    if device != "cuda":
        forward(tensors)
        return [lambda: timing.median_ms(lambda: forward(tensors), seconds)]
    # As for ours, the device times a replayed graph, so Python costs neither side anything.
    return [_Replay(lambda: [x.contiguous() for x in forward(tensors)], seconds)]


def bandwidth(seconds: float) -> float:
    """The bytes that the GPU reads and writes in a second, in a copy far larger than its cache."""
    source, target = torch.randn(2, _COPIED_BYTES // 4, device="cuda")
    return 2 * _COPIED_BYTES / _Replay(lambda: target.copy_(source), seconds)() * 1e3


class _Replay:
    """Called, it gives the median milliseconds of `run`, captured as a CUDA graph."""

    def __init__(self, run: Call, seconds: float) -> None:
        # The graph reads the tensors that `run` keeps alive.
        self._run, self._seconds, self._graph = run, seconds, torch.cuda.CUDAGraph()
        stream = torch.cuda.Stream()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            run()  # cuDNN chooses its kernels
        with torch.cuda.graph(self._graph, stream=stream):
            run()

    def __call__(self) -> float:
        return timing.device_median_ms(self._graph.replay, self._seconds)


def _forward(model: onnx.ModelProto, device: str, threads: int) -> Call:
    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    graph = model.graph
    constants = {
        x.name: torch.tensor(onnx.numpy_helper.to_array(x), device=device)
        for x in graph.initializer
    }
    steps = [(_call(node), list(node.input), node.output[0]) for node in graph.node]
    outputs = [info.name for info in graph.output]

    def forward(inputs: dict[str, Any]) -> list[Any]:
        values = constants | inputs
        for call, arguments, result in steps:
            values[result] = call(*[values[name] for name in arguments])
        return [values[name] for name in outputs]

    return forward


def _call(node: onnx.NodeProto) -> Call:
    values = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
    attributes: dict[str, Any] = {
        k: v.decode() if isinstance(v, bytes) else v for k, v in values.items()
    }
    match node.op_type:
        case "ConvTranspose":
            return _conv_transpose(attributes)
        case "Conv":
            return _conv(attributes)
        case "LeakyRelu":
            return functools.partial(
                functional.leaky_relu, negative_slope=attributes.get("alpha", 0.01)
            )
        case "Add" | "Div" | "Mul" | "Tanh":
            return getattr(torch, node.op_type.lower())
        case "Einsum":
            return functools.partial(torch.einsum, attributes["equation"])
        case "NegativeLogLikelihoodLoss":
            return functools.partial(functional.nll_loss, **attributes)
        case "SoftmaxCrossEntropyLoss":
            return functools.partial(functional.cross_entropy, **attributes)
        case "Relu":
            return torch.relu_
    raise ValueError(
        f"PyTorch is timed only on the built-in workloads, which have no {node.op_type}"
    )


def _conv(attributes: dict[str, Any]) -> Call:
    def call(x: Any, weights: Any, bias: Any = None) -> Any:
        rank = x.ndim - 2
        strides, dilations = attributes.get("strides", 1), attributes.get("dilations", 1)
        pads, groups = attributes.get("pads", [0] * rank)[:rank], attributes.get("group", 1)
        return getattr(functional, f"conv{rank}d")(
            x, weights, bias, strides, pads, dilations, groups
        )

    return call


def _conv_transpose(attributes: dict[str, Any]) -> Call:
    options = {
        "stride": attributes.get("strides", 1),
        "dilation": attributes.get("dilations", 1),
        "output_padding": attributes.get("output_padding", 0),
        "groups": attributes.get("group", 1),
    }

    def call(x: Any, *parameters: Any) -> Any:
        rank = x.ndim - 2
        pads = attributes.get("pads", [0] * rank)[:rank]
        return getattr(functional, f"conv_transpose{rank}d")(
            x, *parameters, padding=pads, **options
        )

    return call
