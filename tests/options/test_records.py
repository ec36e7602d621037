"""The records' file, and what compiling makes of it."""

import json

import numpy as np
import pytest
from graphs import Graph
from hypothesis import given
from hypothesis import strategies as st

import tvm_ext
from tvm_ext.options import Options, records
from tvm_ext.strategies import table

TARGET = {"kind": "llvm", "mtriple": "x86_64-linux-gnu", "num-cores": 2}
# As version 1 stores it. Later releases must keep finding the layer by this.
PROBLEM = {
    "operator": "einsum",
    "terms": ["ik", "kj"],
    "result": "ij",
    "inputs": [{"dtype": "float32", "shape": ["n0", 4]}, {"dtype": "float32", "shape": [4, 5]}],
    "constant": [False, True],
    "dtype": "float32",
    "epilogue": {"steps": [{"op": "relu", "args": [["value", 0]]}]},
}
CHOICE = {"along_sum": 0, "threaded": 1}


def line(**changes):
    fields = {"problem": PROBLEM, "target": json.loads(str(tvm_ext.target(TARGET)))}
    fields |= {"implementation": "stream", "choice": CHOICE, "status": "confirmed"}
    return json.dumps({"tvm_ext_record": 1, **fields, "ms": 1, "baseline_ms": 2, **changes}) + "\n"


@pytest.fixture
def chosen(tmp_path):
    g, path = Graph(), tmp_path / "records.jsonl"
    g.Relu(g.Einsum(g.input(g.normal(3, 4), ["n", 4]), g.normal(4, 5), equation="ik,kj->ij"))

    def chosen(text, encoding="utf-8", **options):
        path.write_bytes(text.encode(encoding))
        return g.kernels(target=TARGET, records=path, **options)[0]

    return chosen


def test_relays_build_takes_records(chosen, tmp_path, monkeypatch):
    g, made, kernel = Graph(), [], table.kernel
    g.Relu(g.Einsum(g.input(g.normal(3, 4), ["n", 4]), g.normal(4, 5), equation="ik,kj->ij"))
    chosen(line())
    monkeypatch.setattr(table, "kernel", lambda *x: made.append(x[-1]) or kernel(*x))
    mod, params = tvm_ext.relay.frontend.from_onnx(g.model(), freeze_params=True)
    tvm_ext.relay.build(mod, TARGET, params=params, records=tmp_path / "records.jsonl")
    assert CHOICE in made


def test_a_record_beats_the_rule_and_force_beats_a_record(chosen):
    kernel = chosen(line())
    assert kernel.parameters == CHOICE and "tuning record: 1 ms, 2.00x" in kernel.reason
    assert chosen(line(), force={"einsum": "naive"}).reason == "forced"


def test_only_a_confirmed_record_that_nothing_speaks_against_is_used(chosen):
    for text in (
        line(status="timed"),
        line(status="failed") + line(),
        line() + line(status="withdrawn"),
    ):
        assert "record" not in chosen(text).reason


def test_each_thread_count_has_its_own_records(chosen):
    text = line(threads=2) + line(threads=1, choice={"along_sum": 0}, ms=1.5)
    assert chosen(text).parameters == chosen(text, threads=2).parameters == CHOICE
    assert chosen(text, threads=1).parameters == {"along_sum": 0}
    assert chosen(line(), threads=1).parameters == CHOICE


def test_a_record_holds_wherever_kernels_see_the_same_machine(chosen):
    assert chosen(line(target=TARGET | {"mattr": ["+sha"], "opt-level": 3})).parameters == CHOICE
    with pytest.warns(UserWarning, match="another target"):
        assert chosen(line(target=TARGET | {"mcpu": "haswell"})).parameters != CHOICE


@pytest.mark.filterwarnings("error:.*tuning record")
def test_a_released_record_of_a_layer_with_its_channels_last_is_migrated(tmp_path):
    g = Graph()
    g.MatMulInteger(g.input(np.ones((9, 64), np.uint8)), np.full((64, 64), 100, np.int8))
    plain = {"transposed": True, "batch": 9, "in_channels": 64, "out_channels": 64, "groups": 1}
    plain |= {x: [] for x in ("in_size", "out_size", "kernel", "strides", "dilations", "pads")}
    levels = {"data": "uint8", "weights": "int8", "small_weights": False, "weights_offset": False}
    problem = {"operator": "integer_product", "plain": plain | {"dtype": "float32"}}
    choice = {"positions": 2, "vectors": 1, "window": 24, "fetch": 0}
    problem |= {"dtype": "int32", "levels": levels}
    (tmp_path / "r.jsonl").write_text(line(problem=problem, implementation="panels", choice=choice))
    assert g.kernels(target=TARGET, records=tmp_path / "r.jsonl")[0].parameters == choice


def test_stored_options_keep_the_records_that_decide(tmp_path):
    lines = [line(threads=1), line(threads=1, status="withdrawn"), line(status="timed")]
    (tmp_path / "records.jsonl").write_text("".join(lines))
    given = Options({"conv": "naive"}, tmp_path / "records.jsonl", False, "plain", 1)
    restored = Options.restored(json.loads(json.dumps(given.stored())))
    assert restored.key() == given.key() and list(restored.records) == list(given.records)[:2]


def test_files_merge_in_any_order_and_as_any_editor_saves_them(chosen):
    lines = [line(), line(choice={"along_sum": 0}, ms=1.5)]
    for first, second in (lines, lines[::-1]):
        assert chosen(first.strip() + second).parameters == CHOICE
    windows = "\ufeff" + "\r\n\ufeff".join(lines[::-1])
    for encoding in ("utf-8", "utf-16-le"):
        assert chosen(windows, encoding).parameters == CHOICE


@pytest.mark.parametrize(
    ("changes", "note"),
    [
        ({"target": {"kind": "cuda"}}, "for another target"),
        ({"threads": 1}, "its thread count is 1, and this model's is 2"),
        ({"implementation": "gone"}, "'gone' no longer exists"),
        ({"choice": {"along_sum": 0, "unroll": -5}}, "does not offer its parameters"),
    ],
)
def test_a_record_that_does_not_fit_is_passed_over_with_a_note(chosen, changes, note):
    with pytest.warns(UserWarning, match=note):
        kernel = chosen(line(**changes))
    assert note in kernel.passed_over["the tuning record"] and "priority" in kernel.reason


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("name,ms\n", "line 1 is not a tuning record"),
        ("[" * 100_000, "line 1 is not a tuning record"),
        (line() + line(tvm_ext_record=2), "line 2 has version 2.*upgrade"),
        (line(ms=0), "no valid 'ms'"),
        (line(choice={"rows": "4"}), "whole numbers"),
    ],
    ids=["csv", "nested", "newer", "time", "choice"],
)
def test_another_kind_of_file_is_refused(chosen, text, cause):
    with pytest.raises(tvm_ext.Error, match=f"records.jsonl: .*{cause}"):
        chosen(text)


@given(st.integers(1, len(line()) - 2))
def test_a_line_torn_anywhere_loses_only_itself(tmp_path_factory, cut):
    path = tmp_path_factory.mktemp("torn") / "records.jsonl"
    path.write_text(line())
    (record,) = records.Records(path)
    path.write_text(line() + line()[:cut])
    records.append(path, record)
    with pytest.warns(UserWarning, match="line 2 is cut short"):
        assert list(records.Records(path)) == [record] * 2
