"""The records that are not about one layer: a device's costs, and a model's layouts and chains."""

import json

import pytest
from graphs import Graph

import tvm_ext
from tvm_ext.hardware import costs
from tvm_ext.tuning import arrangement


def block():
    g = Graph()
    wide = g.Relu(g.Conv(g.input(g.normal(1, 16, 150, 150)), g.normal(96, 16, 1, 1)))
    wide = g.Conv(wide, g.normal(96, 1, 3, 3), group=96, pads=[1] * 4)
    g.Conv(wide, g.normal(16, 96, 1, 1))
    return g


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_a_measured_table_is_plausible_and_steers_every_model(tmp_path):
    path, g = tmp_path / "board.jsonl", block()
    assert "multiply adds" in str(tvm_ext.tune(records=path, device="local-cpu"))
    (line,) = lines(path)
    assert list(line["choice"]) == costs.MEASURED and min(line["choice"].values()) > 0

    def operators(**changes):
        changed = line | {"status": "confirmed", "choice": line["choice"] | changes}
        path.write_text(json.dumps(changed))
        return {note.operator for note in g.kernels(records=path)}

    assert "chain" in operators(byte_from_l3=500)
    assert "chain" not in operators(byte_from_l3=1)
    g.verify(records=path, rtol=1e-4)
    with pytest.warns(UserWarning, match="table of costs is passed over"):
        operators(loads=0)


def test_a_quicker_arrangement_is_recorded_and_used(tmp_path, monkeypatch):
    # Only the second that differs, which has no chains, is given the better time.
    times = iter([(2.0, 1.0), (0.5, 1.0)])
    monkeypatch.setattr(arrangement, "in_turns", lambda *pair: next(times, (2.0, 1.0)))
    path, g = tmp_path / "net.jsonl", block()
    assert "2.00x as fast" in str(tvm_ext.tune(g.model(), records=path, trials=1))
    found = [x for x in lines(path) if x["problem"]["operator"] == "arrangement"]
    assert [x["choice"] for x in found if x["status"] == "confirmed"] == [
        {"layouts": 100, "chains": 0}
    ]
    operators = {note.operator for note in g.kernels(records=path)}
    assert "conv_last" in operators and "chain" not in operators
    tvm_ext.tune(g.model(), records=path, trials=1)
    assert sum(x["problem"]["operator"] == "arrangement" for x in lines(path)) == len(found)
