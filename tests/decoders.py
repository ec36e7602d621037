"""Small decoders and voices, for the tests of streams and states in Python and in C."""

import numpy as np
from graphs import Graph

from tvm_ext.verify.reference.ort import onnx_runtime

CHANNELS = 4


def weights(g, *shape):
    return g.normal(*shape) / np.sqrt(np.prod(shape[1:]), dtype=np.float32)


def upsampled(g, x):
    """A transposed convolution and a residual block, as in HiFi-GAN."""
    x = g.ConvTranspose(x, weights(g, 4, 4, 8), g.normal(4), strides=[4], pads=[2, 2], name="up")
    y = g.Conv(g.LeakyRelu(x), weights(g, 4, 4, 3), g.normal(4), dilations=[3], pads=[3, 3])
    return g.Add(x, g.Conv(g.LeakyRelu(y), weights(g, 4, 4, 5), pads=[2, 2]))


def decoder(frames=23):
    g = Graph()
    x = g.input(Graph(seed=1).normal(2, frames, CHANNELS), ["batch", "frames", CHANNELS], "mel")
    x = g.Conv(g.Transpose(x, perm=[0, 2, 1]), weights(g, 4, 4, 5), pads=[2, 2])
    g.Squeeze(g.Tanh(g.Conv(upsampled(g, x), weights(g, 1, 4, 3), pads=[1, 1])), [1])
    return g


def voice():
    """Its front looks up tokens, attends, adds noise, and computes the number of frames."""
    g = Graph()
    tokens = g.input(g.random.integers(0, 9, (1, 11)), [1, "tokens"], "tokens")
    repeats = g.input(np.array([1, 1, 3]), name="repeats")
    x = g.Transpose(g.Gather(g.normal(9, CHANNELS), tokens, name="table"), perm=[0, 2, 1])
    x = g.Tile(g.Softmax(x, axis=2, name="attention"), repeats)
    upsampled(g, g.Add(x, g.RandomNormalLike(x, scale=0.1)))
    return g


def random_decoder(seed):
    """A chain of layers that stream, in any geometry, on [batch, channels, frames]."""
    g = Graph(opset=(13, 19, 22)[seed % 3], seed=seed)
    x = g.input(g.normal(2, CHANNELS, 60), ["batch", CHANNELS, "frames"])
    rate = 1

    def draw(low, high):
        return int(g.random.integers(low, high + 1))

    def convolution(x, stride=1):
        kernel, group = draw(1, 4), 2 ** draw(0, 2)
        borders = [{"pads": [draw(0, 5), draw(0, 5)]}, {"auto_pad": "SAME_LOWER"}, {}][draw(0, 2)]
        dilations = [1 if "auto_pad" in borders else draw(1, 2)]
        w = weights(g, 4, 4 // group, kernel)
        return g.Conv(
            x, w, g.normal(4), strides=[stride], dilations=dilations, group=group, **borders
        )

    def transposed(x):
        nonlocal rate
        stride = draw(1, 3)
        rate *= stride
        geometry = {"pads": [draw(0, 3), draw(0, 3)], "output_padding": [draw(0, stride - 1)]}
        w = weights(g, 4, 4, draw(1, 6))
        return g.ConvTranspose(
            x, w, g.normal(4), strides=[stride], dilations=[draw(1, 2)], **geometry
        )

    def strided(x):
        nonlocal rate
        stride = next(n for n in (3, 2, 1) if rate % n == 0)
        rate //= stride
        return convolution(x, stride)

    def repeated(x):
        nonlocal rate
        rate *= 2
        return g.Resize(x, "", np.array([1, 1, 2], np.float32))

    def padded(x):
        mode = ("constant", "reflect", "edge")[draw(0, 2)]
        fill = [np.float32(draw(0, 1))] * (mode == "constant")
        return g.Pad(x, [0, 0, draw(0, 4), 0, 0, draw(0, 4)], *fill, mode=mode)

    def cropped(x):
        computed = g.Sub(g.Gather(g.Shape(x), [2]), [draw(0, 3)])
        return g.Slice(x, [draw(0, 3)], [computed, [-2], [2**63 - 1]][draw(0, 2)], [2])

    def residual(x):
        before = draw(0, 4)
        return g.Add(g.Conv(g.Elu(x), weights(g, 4, 4, 5), pads=[before, 4 - before]), x)

    def branches(x):
        return g.Add(g.Add(residual(x), residual(residual(x))), g.Relu(residual(x)))

    def gated(x):
        first, second = g.Split(g.Concat(x, residual(x), axis=1), [4, 4], outputs=2, axis=1)
        return g.Mul(g.Mul(g.Tanh(first), g.Sigmoid(second)), g.normal(4, 1))

    def by_frame(x):
        shape = g.Shape(x)
        rows = g.Transpose(g.Reshape(x, [0, 2, 2, -1]), perm=[0, 3, 1, 2])
        rows = g.MatMul(g.Softmax(rows, axis=-1), g.normal(2, 2))
        return g.Reshape(g.Transpose(rows, perm=[0, 2, 3, 1]), shape)

    layers = [
        convolution,
        transposed,
        strided,
        repeated,
        padded,
        cropped,
        residual,
        branches,
        gated,
        by_frame,
    ]
    for n in (1, *g.random.permutation(len(layers))[:5]):
        x = layers[n](x)
    return g


def language_model(in_place=True):
    """A layer as exporters write it: four heads that share two, over a cache. Also its graph."""
    g = Graph()
    x = g.input(g.normal(2, 3, 32), ["batch", "new", 32], "x")

    def heads(count):
        rows = g.Reshape(g.MatMul(x, weights(g, 32, 8 * count)), [0, 0, count, 8])
        return g.Transpose(rows, perm=[0, 2, 1, 3])

    def cached(name):
        past = g.input(g.normal(2, 2, 0, 8), ["batch", 2, "old", 8], f"past_{name}")
        g.Concat(past if in_place else g.Identity(past), heads(2), axis=2)
        g.nodes[-1].output[0] = present = f"present_{name}"
        return g.Reshape(g.Expand(g.Unsqueeze(present, [2]), [1, 1, 2, 1, 1]), [0, 4, -1, 8])

    scores = g.MatMul(heads(4), g.Transpose(cached("key"), perm=[0, 1, 3, 2]))
    mixed = g.MatMul(g.Softmax(scores, axis=-1), cached("value"))
    return g, g.model(mixed, "present_key", "present_value")


def stepped_by_peer(model, steps):
    """The first output of each step, from ONNX Runtime with the cache passed in and out."""
    run, outputs = onnx_runtime(model.SerializeToString(), 1), []
    key = value = np.zeros((len(steps[0]), 2, 0, 8), np.float32)
    for x in steps:
        output, key, value = run({"x": x, "past_key": key, "past_value": value})
        outputs.append(output)
    return outputs
