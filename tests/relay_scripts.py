"""What the tests of `tvm_ext.relay` share."""

import json

import numpy as np

from tvm_ext import relay
from tvm_ext.relay import graph_executor, tvm


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def started(mod, params=None, target="cpu"):
    library = relay.build(mod, target, params=params)
    return graph_executor.GraphModule(library["default"](tvm.device(target)))


def evaluate(mod, params=None, **inputs):
    return relay.create_executor("graph", mod, target="cpu", params=params).evaluate()(**inputs)


def kernel_names(library):
    nodes = json.loads(library.get_graph_json())["nodes"]
    return [x["name"].rstrip("0123456789") for x in nodes if x["op"] == "tvm_op"]


def upsampler(size=(1, 3, 4, 5)):
    """A small layer with a shapeless weight, and its parameters."""
    y = relay.nn.conv2d_transpose(
        relay.var("data", shape=size), relay.var("weight"), (2, 2), channels=2, kernel_size=(3, 3)
    )
    return tvm.IRModule.from_expr(y), {"weight": normal(3, 2, 3, 3)}
