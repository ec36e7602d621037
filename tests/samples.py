"""One small model for each of our operators, with symbolic sizes."""

from graphs import Graph


def conv_transpose():
    g = Graph(opset=17)
    x = g.input(g.normal(2, 20, 9, 21), ["n", 20, "h", "w"])
    y = g.ConvTranspose(x, g.normal(20, 19, 4, 3), g.normal(19), strides=[2, 3], name="up")
    g.Relu(y)
    return g


def loss():
    g = Graph(opset=17)
    scores = g.input(g.normal(3, 21, 500), ["n", 21, "w"])
    targets = g.input(g.random.choice([*range(21), 255], (3, 500)), ["n", "w"])
    g.SoftmaxCrossEntropyLoss(scores, targets, ignore_index=255, outputs=2, name="loss")
    return g


def einsum():
    g = Graph(opset=17)
    q, k = (g.input(g.normal(2, 45, 3, 16), [2, "length", 3, 16]) for _ in "qk")
    g.Einsum(q, k, equation="bqhd,bkhd->bhqk")
    return g


OPERATORS = {"conv_transpose": conv_transpose, "loss": loss, "einsum": einsum}
