"""A quick slice of the differential tester. `python -m differential` runs thousands of graphs."""

import dataclasses

import cases
import onnx
from tvm import relax

from differential import judging, recipes
from tvm_ext.frontend.onnx import registry


@cases.seeds(160)
def test_random_graph(seed, tmp_path):
    assert not judging.report(seed, tmp_path)


@cases.seeds(12)
def test_big_random_graph(seed, tmp_path):
    assert not judging.report(seed, tmp_path, big=True)


@cases.seeds(24)
def test_random_graph_on_opencl(seed, tmp_path):
    from graphs import skip_unless_usable

    skip_unless_usable("opencl", {x.dtype for x in judging.draw(1000 + seed).values.values()})
    assert not judging.report(1000 + seed, tmp_path, "opencl")


def test_every_operator_can_be_drawn():
    known = {*recipes.RECIPES, *recipes.examples()}
    assert [name for name in judging.operators() if name not in known and onnx.defs.has(name)] == []


def test_a_fault_in_a_converter_is_caught_and_shrunk(monkeypatch, tmp_path):
    swapped = dataclasses.replace(
        registry.find("", "Sub"), convert=lambda node: relax.op.subtract(*node.inputs[::-1])
    )
    monkeypatch.setitem(registry._OPERATORS, ("", "Sub"), swapped)
    reports = (judging.report(seed, tmp_path, among=["Add", "Sub", "Neg"]) for seed in range(20))
    assert "(Sub, operator set" in next(filter(None, reports))
    (saved,) = tmp_path.glob("*.onnx")
    assert [node.op_type for node in onnx.load(saved).graph.node] == ["Sub"]
