"""The integer layers first, and then the regions around them and around convolutions."""

import functools

import tvm
from tvm import relax

from tvm_ext.ir import blocks
from tvm_ext.ir.tensors import op_name
from tvm_ext.passes.arrange import integers, narrow_weights
from tvm_ext.passes.arrange.regions import Regions
from tvm_ext.passes.fuse.choosing import Chooser
from tvm_ext.passes.graph import (
    CONVOLUTIONS,
    Graph,
    Rewriter,
    bindings_of,
    canonical,
    rewrite_plainly,
)


def arranged(mod: tvm.IRModule, chooser: Chooser) -> tvm.IRModule:
    if not chooser.covers("conv_last"):
        return mod
    values = [binding.value for binding in bindings_of(mod)]
    if any(map(integers.is_cast_of_weights, values)):
        mod = rewrite_plainly(mod, lambda graph, bb: integers.recognise(graph, bb, chooser))
    if any(map(integers.is_cast_of_weights, values)) or any(
        blocks.parameters_of(mod, x) for x in values
    ):
        mod = rewrite_plainly(mod, functools.partial(narrow_weights.recognise, mod))
    if not any(op_name(value) in CONVOLUTIONS for value in values):
        return mod
    source = canonical(mod)

    def start(graph: Graph, bb: relax.BlockBuilder) -> Rewriter:
        return Regions(source, graph, chooser).rewriting(bb)

    return rewrite_plainly(source, start)
