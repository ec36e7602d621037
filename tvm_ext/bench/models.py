"""The whole models of `bench --models`, with seeded weights, as an exporter would write them."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from tvm_ext.bench.published import files

OPSET, IR_VERSION = 17, 8  # old enough for every peer
LATENT = "/Mul_7_output_0"  # the decoder's input: [batch, 192, frames]


class _Net:
    def __init__(self) -> None:
        self._random = np.random.default_rng(0)
        self._graph = helper.make_graph([], "model", [], [])

    def input(self, name: str, shape: Sequence[int], dtype: int = TensorProto.FLOAT) -> str:
        self._graph.input.append(helper.make_tensor_value_info(name, dtype, shape))
        return name

    def weights(self, *shape: int, terms: float = 100) -> np.ndarray:
        return self._random.standard_normal(shape, np.float32) / np.float32(math.sqrt(terms))

    def node(self, op: str, *inputs: Any, **attributes: Any) -> str:
        """Arrays become initializers."""
        name, names = f"{op}_{len(self._graph.node)}", []
        for n, value in enumerate(inputs):
            names.append(value if isinstance(value, str) else f"{name}.{n}")
            if not isinstance(value, str):
                self._graph.initializer.append(
                    numpy_helper.from_array(np.asarray(value), names[-1])
                )
        self._graph.node.append(helper.make_node(op, names, [name], name, **attributes))
        return name

    def model(self) -> onnx.ModelProto:
        output = helper.make_tensor_value_info(self._graph.node[-1].name, TensorProto.FLOAT, None)
        self._graph.output.append(output)
        opsets = [helper.make_opsetid("", OPSET)]
        return helper.make_model(self._graph, opset_imports=opsets, ir_version=IR_VERSION)


def decoder(frames: int) -> onnx.ModelProto:
    """The trained HiFi-GAN decoder of a piper voice."""
    voice = onnx.load(files.path("piper"))
    parts = onnx.utils.Extractor(onnx.shape_inference.infer_shapes(voice))
    model = parts.extract_model([LATENT], ["output"])
    for dim, size in zip(model.graph.input[0].type.tensor_type.shape.dim, (1, 192, frames)):
        dim.dim_value = size
    del model.graph.value_info[:]
    return model


def generator(batch: int) -> onnx.ModelProto:
    """DCGAN: from 100 numbers to a 64x64 image."""
    net = _Net()
    x = net.input("noise", [batch, 100, 1, 1])
    for n, (inputs, outputs) in enumerate(itertools.pairwise([100, 512, 256, 128, 64, 3])):
        weights = net.weights(inputs, outputs, 4, 4, terms=2 * inputs if n else inputs)
        x = net.node("ConvTranspose", x, weights, strides=[min(n + 1, 2)] * 2, pads=[min(n, 1)] * 4)
        if outputs > 3:
            scale, shift, mean, variance = net.weights(4, outputs)
            x = net.node(
                "Relu", net.node("BatchNormalization", x, scale + 1, shift, mean, variance**2 + 1)
            )
    net.node("Tanh", x)
    return net.model()


def unet(shape: Sequence[int], width: int, classes: int, loss: bool = False) -> onnx.ModelProto:
    """Three levels, in two or three dimensions, with BatchNorm folded as exporters do."""
    net, rank = _Net(), len(shape) - 2

    def block(x: str, inputs: int, outputs: int) -> str:
        for channels in (inputs, outputs):
            weights = net.weights(outputs, channels, *[3] * rank, terms=channels * 3**rank / 2)
            x = net.node(
                "Relu", net.node("Conv", x, weights, net.weights(outputs), pads=[1] * 2 * rank)
            )
        return x

    skips, halving = [block(net.input("image", shape), shape[1], width)], [2] * rank
    for channels in (width, 2 * width):
        pooled = net.node("MaxPool", skips[-1], kernel_shape=halving, strides=halving)
        skips.append(block(pooled, channels, 2 * channels))
    x = skips.pop()
    for channels in (2 * width, width):
        weights = net.weights(2 * channels, channels, *halving, terms=2 * channels)
        up = net.node("ConvTranspose", x, weights, net.weights(channels), strides=halving)
        x = block(net.node("Concat", skips.pop(), up, axis=1), 2 * channels, channels)
    x = net.node(
        "Conv", x, net.weights(classes, width, *[1] * rank, terms=width), net.weights(classes)
    )
    if loss:
        labels = net.input("labels", [shape[0], *shape[2:]], TensorProto.INT64)
        net.node("SoftmaxCrossEntropyLoss", x, labels, ignore_index=255)
    return net.model()


def transformer(batch: int, length: int, width: int, heads: int) -> onnx.ModelProto:
    """One encoder block, written with einsum."""
    net, depth = _Net(), width // heads

    def linear(x: str, equation: str, inputs: Sequence[int], outputs: Sequence[int]) -> str:
        weights = net.weights(*inputs, *outputs, terms=math.prod(inputs))
        return net.node(
            "Add", net.node("Einsum", x, weights, equation=equation), net.weights(*outputs)
        )

    def normalised(x: str, residual: str) -> str:
        scale, shift = net.weights(2, width)
        return net.node("LayerNormalization", net.node("Add", x, residual), scale + 1, shift)

    x = net.input("tokens", [batch, length, width])
    q, k, v = (linear(x, "bsw,whd->bshd", [width], [heads, depth]) for _ in range(3))
    scores = net.node("Einsum", q, k, equation="bqhd,bkhd->bhqk")
    shares = net.node("Softmax", net.node("Div", scores, np.float32(math.sqrt(depth))), axis=-1)
    mixed = net.node("Einsum", shares, v, equation="bhqk,bkhd->bqhd")
    x = normalised(linear(mixed, "bshd,hdw->bsw", [heads, depth], [width]), x)
    wide = linear(x, "bsw,wf->bsf", [width], [4 * width])
    gate = net.node(
        "Add", net.node("Erf", net.node("Div", wide, np.float32(math.sqrt(2)))), np.float32(1)
    )
    gelu = net.node("Mul", net.node("Mul", wide, gate), np.float32(0.5))
    normalised(linear(gelu, "bsf,fw->bsw", [4 * width], [width]), x)
    return net.model()


def language_head(batch: int, length: int, width: int, vocabulary: int) -> onnx.ModelProto:
    net = _Net()
    x, weights = (
        net.input("hidden", [batch, length, width]),
        net.weights(width, vocabulary, terms=width),
    )
    logits = net.node("Add", net.node("MatMul", x, weights), net.weights(vocabulary))
    rows = net.node("Reshape", logits, np.array([-1, vocabulary]))
    labels = net.node(
        "Reshape", net.input("labels", [batch, length], TensorProto.INT64), np.array([-1])
    )
    net.node("SoftmaxCrossEntropyLoss", rows, labels, ignore_index=-100)
    return net.model()


BUILDERS: dict[str, Callable[..., onnx.ModelProto]] = {
    builder.__name__: builder for builder in (decoder, generator, unet, transformer, language_head)
}
