"""Kernels are generated one by one, and shared between models through the cache."""

import pytest
import tvm
import tvm_ffi
from graphs import Graph

from tvm_ext.compiler import objects


def layers(seed):
    g = Graph(seed=seed)
    x = g.input(g.normal(3, 2), ["rows", 2])
    for width in range(2, 16):
        x = g.MatMul(x, g.normal(width, width + 1) / width, name=f"layer{seed}_{width}")
    return g


def test_other_weights_reuse_the_kernels_unless_those_are_damaged(cache_folder, monkeypatch):
    layers(0).verify()
    generated, build = [], tvm.tirx.build

    def counting(func, *args, **options):
        generated.extend(x for x in [getattr(func, "attrs", None)] if "einsum" in str(x))
        return build(func, *args, **options)

    monkeypatch.setattr(tvm.tirx, "build", counting)
    layers(1).verify()
    assert not generated
    for entry in (cache_folder / "models").glob("*.o"):
        entry.write_bytes(entry.read_bytes()[:-9])
    layers(2).verify()
    assert len(generated) == 14


def test_layers_that_share_weights_share_the_packed_copy():
    g = Graph()
    x, weights = g.input(g.normal(8, 96), ["rows", 96]), g.Identity(g.normal(96, 96) / 9)
    for _ in range(3):
        x = g.Tanh(g.MatMul(x, weights))
    assert len(g.verify()._contents.programs[0].load()) == 1


@pytest.mark.parametrize("is_worst", [False, True], ids=["TVM's hash", "one hash for all"])
def test_kernels_with_equal_hashes_are_told_apart(is_worst, monkeypatch):
    """TVM gives the maps of these two shapes one hash. Names, packing and folding use it too."""
    monkeypatch.setattr(objects, "FEW_FUNCTIONS", 0)
    if is_worst:
        monkeypatch.setattr(tvm_ffi, "structural_hash", lambda *_: 0)
    for shape in [(1, 1, 6, 512), (1, 1, 16, 192)]:
        g = Graph()
        x = g.input(g.normal(*shape))
        products = [g.MatMul(x, g.normal(shape[-1], width)) for width in (48, 80)]
        g.verify(g.Relu(x), g.Abs(x), *products)
