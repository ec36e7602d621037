"""`tvm_ext.pipeline` as one pass among others, built and run by TVM's own calls."""

import re

import cases
import numpy as np
import pytest
import tvm
from graphs import Graph, assert_agrees
from tvm import relax

import tvm_ext
from tvm_ext.runtime.arrays import to_array, to_tensor


def test_composes_with_stock_passes():
    g = Graph()
    x = g.input(g.normal(2, 4, 6, 6), ["n", 4, "h", "w"])
    g.MaxPool(g.ConvTranspose(x, g.normal(4, 3, 4, 4), strides=[2, 2]), kernel_shape=[2, 2])
    passes = [relax.transform.FoldConstant(), tvm_ext.pipeline(), relax.transform.Normalize()]
    mod = tvm.transform.Sequential(passes)(tvm_ext.from_onnx(g.model()))
    machine = relax.VirtualMachine(tvm.compile(mod, tvm_ext.target()), tvm.cpu())
    assert_agrees([machine["main"](tvm.runtime.tensor(g.feeds[x])).numpy()], g.expected())


KINDS = "conv", "conv_transpose", "einsum", "loss", "attention", "channels_last", "linear_loss"


@cases.seeds(14)
def test_kernels_of_every_kind_survive_tvms_own_passes(seed):
    g = getattr(cases, KINDS[seed % len(KINDS)])(seed)
    shapes = {name: x.shape for name, x in g.feeds.items()}
    mod = tvm_ext.pipeline()(tvm_ext.from_onnx(g.model(), shapes=shapes))
    machine = relax.VirtualMachine(tvm.compile(mod, tvm_ext.target()), tvm.cpu())
    results = machine["main"](*map(to_tensor, g.feeds.values()))
    results = [results] if hasattr(results, "dtype") else results
    rtol = 1e-4 if g.dtype == "float32" else None
    assert_agrees([*map(to_array, results)], g.expected(), rtol)


def test_compiles_hand_written_relax():
    bb, rows = relax.BlockBuilder(), tvm.tirx.Var("rows", "int64")
    x = relax.Var("x", relax.TensorType([rows, 5], "float32"))
    with bb.function("main", [x]):
        bb.emit_func_output(relax.op.nn.relu(relax.op.einsum([x, x], "ik,jk->ij")))
    array = Graph().normal(7, 5)
    for shapes in (None, {"x": (7, 5)}):
        (y,) = tvm_ext.compile(bb.get(), shapes=shapes).run({"x": array})
        np.testing.assert_allclose(y, np.maximum(array @ array.T, 0), atol=1e-5)


@pytest.mark.parametrize(
    ("target", "instruction"),
    [
        ({"mtriple": "x86_64-linux-gnu", "mcpu": "haswell"}, r"vfmadd\d+ps.*%ymm"),
        ({"mtriple": "x86_64-linux-gnu", "mcpu": "znver4"}, r"vfmadd\d+ps.*%zmm(2\d|3\d)"),
        ({"mtriple": "aarch64-linux-gnu", "mattr": ["+neon"]}, r"fmla\s+v2\d\.4s"),
    ],
    ids=["avx2", "avx512", "neon"],
)
def test_vector_width_and_registers_come_from_the_target(target, instruction):
    g, target = Graph(), tvm_ext.target({"kind": "llvm", **target})
    g.ConvTranspose(g.input(g.normal(1, 64, 32, 32)), g.normal(64, 64, 4, 4), strides=[2, 2])
    mod = tvm_ext.pipeline(target)(tvm_ext.from_onnx(g.model()))
    (kernels,) = tvm.compile(mod, target).mod.imports
    assert re.search(instruction, kernels.inspect_source("asm"))


@pytest.mark.parametrize(
    ("target", "cause"),
    [
        ("cpuu", "did you mean 'cpu'"),
        ({"kind": "llvm", "mcpu": "pentium99"}, "no CPU called 'pentium99'"),
        ({"kind": "metal"}, "metal"),
    ],
)
def test_unknown_target(target, cause):
    with pytest.raises(tvm_ext.Error, match=cause):
        tvm_ext.pipeline(target)
