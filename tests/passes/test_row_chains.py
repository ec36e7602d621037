"""Layers that are computed tile by tile give what they give apart, at every length."""

import cases
import numpy as np
import pytest
from graphs import Graph, assert_agrees

from tvm_ext.passes.arrange import regions
from tvm_ext.strategies import chain

pytestmark = pytest.mark.usefixtures("fenced")


@pytest.fixture
def eager(monkeypatch):
    """Chains all that can be chained, in tiles of a few rows."""
    saving, build = chain.saving, chain.chain.build
    monkeypatch.setattr(regions, "saving", lambda *layer: 100)
    monkeypatch.setattr(
        chain, "saving", lambda x, y: len(x.stages) ** 2 + min(saving(x, y) + 1e18, 0)
    )
    monkeypatch.setattr(chain.chain, "build", lambda x, y, z: build(x, y, {"kilobytes": 6}))


def chains(g, *outputs, **options):
    return [note for note in g.kernels(*outputs, **options) if note.operator == "chain"]


def layer(g, x, sources, targets, kernel, op="Conv", group=1, **attributes):
    shape = (targets, sources // group) if op == "Conv" else (sources, targets // group)
    weights = g.normal(*shape, *kernel) / np.float32(np.sqrt(np.prod(kernel) * sources // group))
    return getattr(g, op)(x, weights, g.normal(targets), group=group, **attributes)


def residual_blocks(g, x, channels, kernel, dilations):
    for dilation in dilations:
        inner = x
        for step in (dilation, 1):
            pads, inner = [kernel // 2 * step] * 2, g.LeakyRelu(inner, alpha=0.25)
            inner = layer(g, inner, channels, channels, [kernel], dilations=[step], pads=pads)
        x = g.Add(x, inner)
    return x


def vocoder():
    g = Graph()
    x = g.input(g.normal(1, 32, 5), ["n", 32, "t"])
    x = layer(g, x, 32, 32, [8], "ConvTranspose", strides=[4], pads=[2, 2])
    g.Add(residual_blocks(g, x, 32, 3, [1]), residual_blocks(g, x, 32, 11, [3]))
    return g


def test_a_vocoder_is_chained_by_default_and_right_at_every_length():
    g = vocoder()
    assert sum(len(note.nodes) for note in chains(g)) >= 8
    compiled = g.compile()
    for batch, length in [*((1, n) for n in range(1, 40)), (3, 77), (1, 1500)]:
        g.feeds["x0"] = g.normal(batch, 32, length)
        assert_agrees(compiled.run(g.feeds), g.peer(), rtol=1e-4)


def test_any_number_of_threads_gives_the_same_bits():
    g = vocoder()
    g.feeds["x0"], compiled, outputs = g.normal(2, 32, 701), g.compile(), []
    for compiled.threads in (1, 2, 3, 7):
        outputs += compiled.run(g.feeds)
    assert len({x.tobytes() for x in outputs}) == 1


def test_an_inverted_residual_is_chained_only_while_it_outgrows_the_cache():
    def block(side):
        g = Graph()
        x = g.input(g.normal(1, 16, side, side))
        wide = g.Relu(layer(g, x, 16, 96, [1, 1]))
        wide = g.Relu(layer(g, wide, 96, 96, [3, 3], group=96, pads=[1] * 4))
        g.Add(x, layer(g, wide, 96, 16, [1, 1]))
        return g

    assert not chains(block(8))
    (note,) = chains(large := block(150))
    assert note.reason.endswith("panels, depthwise, panels")
    large.verify_with_peer(rtol=1e-4)


@pytest.mark.parametrize(("width", "is_chained"), [(48, True), (768, False)])
def test_two_products_are_chained_if_their_weights_stay_in_cache(width, is_chained):
    g = Graph()
    x = g.input(g.normal(2, 37, width), ["n", "t", width])
    hidden = g.Gelu(g.MatMul(x, g.normal(width, 4 * width) / width))
    result = g.Add(x, g.MatMul(hidden, g.normal(4 * width, width) / width))
    g.LayerNormalization(result, g.normal(width))
    assert any(note.fused.count("matmul") == 2 for note in chains(g)) == is_chained
    g.verify(rtol=1e-4)


def test_a_forced_layer_stays_a_kernel_of_its_own():
    g = vocoder()
    name = next(node.name for node in g.nodes[::-1] if node.op_type == "Conv")
    (note,) = (x for x in g.kernels(force={name: "panels"}) if name in x.nodes)
    assert (note.operator, note.implementation) == ("conv_last", "panels")


def drawn(seed):
    """Layers of any geometry, with residuals, normalisations and outputs from the middle."""
    g = cases.Case(seed)
    rank, channels = g.pick([1, 1, 2]), g.pick([8, 16, 24, 32])
    shape = [g.pick([1, 2, 3]), channels, g.between(1, [300, 40][rank - 1]), *[9] * (rank - 1)]
    names = ["n", channels, "t", "w"][: 2 + rank] if g.chance(0.6) else None
    x, outputs, length = g.input(g.normal(*shape), names), [], shape[2]
    for _ in range(g.between(2, 5)):
        taps, dilation, kind = g.pick([1, 2, 3, 5, 7, 11]), g.pick([1, 1, 3]), g.between(0, 5)
        kernel, rest, reach = [taps, *[3] * (rank - 1)], [1] * (rank - 1), (taps - 1) * dilation
        source = g.pick([g.Relu, g.Identity, g.Sigmoid])(x)
        before, stride = g.between(0, reach), g.between(2, 3)
        borders = {"dilations": [dilation, *rest], "pads": [before, *rest, reach - before, *rest]}
        if kind < 2:
            x = g.Add(
                x, layer(g, source, channels, channels, kernel, group=channels**kind, **borders)
            )
        elif kind == 2:
            x = layer(g, source, channels, channels, kernel, strides=[stride, *rest], **borders)
            length = -(-length // stride)
        elif kind == 3:
            crop = g.between(0, taps - 1)
            given = {"strides": [stride, *rest], "pads": [crop, *rest, 0, *rest]}
            x = layer(g, source, channels, channels, kernel, "ConvTranspose", **given)
        else:
            x = layer(g, source, channels, channels, [1] * rank)
            if kind == 4 and length > 4:
                x = g.InstanceNormalization(x, *g.normal(2, channels))
        outputs += [x] * g.chance(0.25)
    return g, list(dict.fromkeys([*outputs, x]))


@cases.seeds(60)
def test_random_chains(seed, eager):
    g, outputs = drawn(seed)
    compiled = g.compile(*outputs, cache=False)
    for compiled.threads in (1, 5):
        assert_agrees(compiled.run(g.feeds), g.peer(*outputs), rtol=2e-4)


def test_most_random_cases_have_a_chain(eager):
    assert sum(bool(chains(g, *outputs)) for g, outputs in map(drawn, range(10))) >= 5


def grouped(g, x, groups):
    """As PyTorch's older exporter writes a GroupNorm."""
    flat = g.InstanceNormalization(g.Reshape(x, [0, groups, -1]), *g.normal(2, groups))
    return g.Mul(g.Reshape(flat, g.Shape(x)), g.normal(32, 1))


NORMS = {
    "instance": lambda g, x: g.InstanceNormalization(x, *g.normal(2, 32)),
    "groups": lambda g, x: g.GroupNormalization(x, *g.normal(2, 32), num_groups=4),
    "exported": lambda g, x: grouped(g, x, 8),
    "global": lambda g, x: grouped(g, x, 1),
}


@pytest.mark.parametrize("norm", NORMS)
def test_a_normalisation_lies_inside_its_neighbours(norm):
    g = Graph()
    x = g.input(g.normal(2, 32, 9), ["n", 32, "t"])
    x = layer(g, x, 32, 32, [3], group=32, pads=[1, 1])
    # Far from zero, a variance from the mean of the squares would be lost.
    x = NORMS[norm](g, g.Add(layer(g, x, 32, 32, [1]), np.float32(100)))
    layer(g, layer(g, x, 32, 32, [3], group=32, pads=[1, 1]), 32, 32, [1])
    notes = [x for x in g.kernels() if "permute_dims" not in x.fused and x.operator != "other"]
    assert [x.operator for x in notes] == ["chain", "statistics", "chain"]
    compiled = g.compile()
    for length in (2, 63, 64, 65, 5000):
        g.feeds["x0"] = g.normal(2, 32, length)
        assert_agrees(compiled.run(g.feeds), g.expected(), rtol=5e-4)


def test_a_map_of_an_empty_tensor_beside_a_product():
    g = Graph()
    rows = g.MatMul(g.input(g.normal(5, 4)), g.normal(4, 3))
    g.verify(rows, g.Neg(g.Add(g.input(g.normal(0, 3)), g.input(g.normal(2, 1, 3)))))
