"""Kernels' parts are generated apart, and shared between models through the cache."""

import numpy as np
import pytest
import tvm_ffi
from graphs import Graph

import tvm_ext
from tvm_ext.compiler import objects
from tvm_ext.problems import TensorSpec
from tvm_ext.schedules.dsl import parts
from tvm_ext.schedules.dsl.builder import Builder


def layers(channels, dilations):
    g = Graph()
    x = g.input(g.normal(1, channels, 300), [1, channels, "n"])
    for dilation in dilations:
        weights = g.normal(channels, channels, 3) / channels
        x = g.Relu(g.Conv(x, weights, dilations=[dilation], pads=[dilation] * 2))
    return g


def test_models_share_their_parts_unless_those_are_damaged(cache_folder, monkeypatch):
    generated, generate = [], objects.generate

    def counting(functions, *args, **options):
        names = [x.name_hint for x in getattr(functions, "functions", ())]
        generated.extend(filter(parts.is_part, names))
        return generate(functions, *args, **options)

    monkeypatch.setattr(objects, "generate", counting)
    force = {"conv": "winograd"}
    layers(64, [1]).verify(force=force)
    first = set(generated)
    generated.clear()
    layers(128, [1, 2, 3]).verify(force=force)
    assert first.isdisjoint(generated) and len(generated) < len(first)
    for entry in (cache_folder / "models").glob("*.o"):
        entry.write_bytes(entry.read_bytes()[:-9])
    layers(64, [1, 1]).verify(force=force)
    assert first <= set(generated)


def test_a_kernel_tests_its_sizes_and_nothing_else():
    k, spec = Builder(), TensorSpec(("n", 3), "float32")
    data, output = k.parameter("data", spec), k.parameter("output", spec)
    output[0] = data[0]
    module = objects.generate(k.finish().with_attr("global_symbol", "main"), tvm_ext.target())
    assert "Mismatched" not in module.inspect_source("ll")
    for shape in [(4, 3), (2, 2)]:
        with pytest.raises(ValueError, match="sizes do not fit"):
            module["main"](np.zeros((2, 3), "float32"), np.zeros(shape, "float32"))


def test_a_part_has_the_same_results_in_one_module_and_linked():
    """A part's last branch once vanished only where it was generated apart."""
    g = Graph()
    g.Transpose(g.input(g.normal(2, 96, 7)), perm=[0, 2, 1])
    for cache in (False, True):
        g.verify(cache=cache)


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
