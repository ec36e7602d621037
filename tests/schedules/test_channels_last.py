"""The channels-last kernels, in floats and with each instruction that multiplies bytes."""

import cases
import numpy as np
import pytest
from graphs import Graph, assert_agrees

import tvm_ext
from tvm_ext.hardware import host, targets

pytestmark = pytest.mark.usefixtures("fenced")

FORCED = {"conv_last": "panels", "integer_product": "panels"}
# Older instruction sets, which any x86-64 machine that runs the tests has too.
TARGETS = ["cpu"]
if "avx2" in host.features():
    TARGETS += [{"kind": "llvm", "mcpu": x} for x in ("x86-64-v3", "x86-64-v2", "x86-64")]


def implementation_of(g, **options):
    (note,) = (x for x in g.kernels(**options) if x.operator in FORCED)
    return note.implementation


def forcing(g, seed):
    """The depthwise kernel where it applies, most of the time."""
    (layer,) = (node for node in g.nodes if node.name == "layer")
    groups = next((x.i for x in layer.attribute if x.name == "group"), 1)
    return dict.fromkeys(FORCED, "depthwise") if groups > 2 and seed % 4 else FORCED


@cases.seeds(80)
def test_random_float_layers(seed):
    g = cases.channels_last(seed)
    assert implementation_of(g, force=forcing(g, seed)) == forcing(g, seed)["conv_last"]
    g.verify(force=forcing(g, seed))


@cases.seeds(120)
def test_random_quantised_layers_are_exact(seed):
    g = cases.quantised_layer(seed)
    options = {"force": forcing(g, seed), "target": TARGETS[seed % len(TARGETS)]}
    assert implementation_of(g, **options) == forcing(g, seed)["integer_product"]
    np.testing.assert_array_equal(g.run(**options)[0], g.expected()[0])


@pytest.mark.parametrize("weight", [64, -64, 65, 127, -128])
def test_the_largest_products_do_not_saturate(weight):
    g = Graph()
    g.MatMulInteger(
        g.input(np.full((5, 4096), 255, np.uint8)), np.full((4096, 32), weight, np.int8)
    )
    assert implementation_of(g) == "panels"
    compiled = g.compile()
    assert_agrees(compiled.run(g.feeds), [np.full((5, 32), 255 * 4096 * weight, np.int32)])
    held = compiled._contents.programs[0].load()
    assert {str(x.dtype) for x in held if np.prod(x.shape) > 4096} == {"int8"}


@pytest.mark.parametrize(
    ("target", "instruction"),
    [
        ({"mcpu": "cascadelake"}, "vpdpbusd"),
        ({"mcpu": "alderlake"}, "vpdpbusd"),
        ({"mcpu": "skylake-avx512"}, "vpmaddwd"),
        ({"mcpu": "cortex-a76", "mtriple": "aarch64-linux-gnu"}, "sdot"),
    ],
)
def test_each_target_gets_its_instruction(target, instruction):
    import tvm

    from tvm_ext.compiler import objects
    from tvm_ext.compiler.driver import Job
    from tvm_ext.schedules.dsl import parts

    g = Graph()
    g.MatMulInteger(g.input(np.ones((9, 64), np.uint8)), np.full((64, 64), 100, np.int8))
    job = Job(g.model(), {"kind": "llvm", "mtriple": "x86_64-linux-gnu"} | target)
    (func,) = (
        x for name, x in job.lower(job.signature).functions_items() if "integer" in str(name)
    )
    built = objects.generate(
        parts.included(tvm.IRModule({"main": func.with_attr("global_symbol", "main")})), job.target
    )
    assert instruction in built.inspect_source("asm")


def test_only_a_quantised_model_needs_the_hosts_dot_products(monkeypatch):
    from tvm_ext.compiler.driver import Job
    from tvm_ext.options.records import Record
    from tvm_ext.passes.fuse.choosing import holds, target_key

    plain = target_key(targets.for_floats(tvm_ext.target()))
    features = host.features() | {"dotprod" if host.architecture() == "aarch64" else "avxvnni"}
    monkeypatch.setattr(host, "features", lambda: features)
    jobs = [Job(make(0).model(), "cpu") for make in (cases.channels_last, cases.quantised_layer)]
    needs = [bool({"avxvnni", "avx512vnni", "dotprod"} & {*x.platform.features}) for x in jobs]
    assert needs == [False, True]
    record = Record("{}", plain, "panels", {}, "failed")
    assert all(holds(record, target_key(job.target), 2) for job in jobs)


@cases.seeds(60)
def test_random_winograd_layers(seed):
    g = cases.winograd(seed, ["Conv", "ConvTranspose"][seed % 2])
    g.verify(force={"conv_last": "winograd"}, rtol=1e-4 if g.dtype == "float32" else None)


@pytest.mark.parametrize("taps", [7, 11])
def test_a_long_filter_is_nested_and_keeps_infinities_and_zeros(taps):
    g = Graph()
    x = g.normal(1, 32, 700)
    x[0, 3, 100], x[0, :, 300:340], x[0, :, 400] = np.inf, 0, -1e9
    g.Conv(g.input(x, [1, 32, "t"]), g.normal(48, 32, taps), dilations=[3], pads=[4, 9])
    for force in ({}, {"conv_last": "winograd"}):
        assert any("nested" in note.parameters for note in g.kernels(force=force))
        (result,), (expected,) = g.run(force=force), g.expected()
        assert_agrees([result], [expected], rtol=1e-4)
        np.testing.assert_array_equal(result == 0, expected == 0)
