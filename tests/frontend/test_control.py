"""If, Loop, Scan and sequences, against ONNX Runtime."""

import itertools

import cases
import numpy as np
import pytest
from graphs import Graph, assert_agrees
from onnx import TensorProto, helper

import tvm_ext

f32, i64 = np.float32, np.int64
FLOAT, INT64, BOOL = TensorProto.FLOAT, TensorProto.INT64, TensorProto.BOOL

BODIES = itertools.count()


def body(g, build, *inputs):
    """A nested graph, whose nodes `build` adds to `g`. A type in a list is that of a sequence."""
    first, tag = len(g.nodes), f"in{next(BODIES)}_"
    infos = [
        helper.make_tensor_sequence_value_info(f"{tag}{n}", kind[0], None)
        if isinstance(kind, list)
        else helper.make_tensor_value_info(f"{tag}{n}", kind, [] if kind != FLOAT else None)
        for n, kind in enumerate(inputs)
    ]
    outputs = build(*(info.name for info in infos))
    nodes = g.nodes[first:]
    # Names come from the count of nodes, so something has to stay in their place.
    g.nodes[first:] = [
        helper.make_node("Constant", [], [f"{tag}_{n}"], value_int=0) for n in range(len(nodes))
    ]
    return helper.make_graph(nodes, tag, infos, map(helper.make_empty_tensor_value_info, outputs))


def agrees_for(g, name, values, **options):
    model = g.compile(**options)
    for value in values:
        g.feeds[name] = np.asarray(value)
        assert_agrees(model.run(g.feeds), g.peer())
    assert len(model._contents.programs) == 1
    return model


@pytest.mark.usefixtures("each_target")
def test_branches_of_unlike_sizes_with_large_weights(tmp_path):
    g = Graph()
    x, weights = g.input(g.normal(1, 48, 5), [1, 48, "length"]), g.normal(48, 48, 3)
    branches = {
        "then_branch": body(g, lambda: [g.Relu(g.ConvTranspose(x, weights, strides=[2]))]),
        "else_branch": body(g, lambda: [g.Conv(x, weights)]),
    }
    g.Neg(g.If(g.input(True, name="flag"), **branches))
    agrees_for(g, "flag", [True, False]).save(tmp_path / "m.tvmx")
    assert_agrees(tvm_ext.load(tmp_path / "m.tvmx").run(g.feeds), g.peer())


@pytest.mark.usefixtures("each_target")
def test_a_loop_with_a_growing_state_that_stops_itself():
    g = Graph()
    x, limit = g.input(g.normal(2), ["width"]), g.input(i64(3), name="limit")

    def step(number, going, cache):
        row = g.Mul(x, g.Cast(number, to=FLOAT))
        return [g.Less(number, limit), g.Concat(cache, row, axis=0), row]

    g.Loop("", np.array(True), x, body=body(g, step, INT64, BOOL, FLOAT), outputs=2)
    agrees_for(g, "limit", map(i64, [0, 1, 6, 300]))


def test_a_count_known_at_run_time_and_a_nested_loop():
    g = Graph()
    x, count = g.input(g.normal(3)), g.input(i64(2), name="count")

    def inner(number, going, total):
        return [g.Identity(going), g.Add(total, x)]

    def outer(number, going, total):
        more = g.Loop(number, np.array(True), total, body=body(g, inner, INT64, BOOL, FLOAT))
        return [g.Identity(going), g.Tanh(more)]

    g.Loop(count, np.array(True), x, body=body(g, outer, INT64, BOOL, FLOAT))
    agrees_for(g, "count", map(i64, [0, 1, 5]))


@cases.seeds(8)
def test_scan(seed):
    g = cases.Case(seed)
    axis, weights = g.between(0, 1), g.normal(4, 4) / 2
    shape = ["time", 4][:: -1 if axis else 1]
    x = g.input(g.normal(*[5, 4][:: -1 if axis else 1]), shape, "x")

    def step(state, row):
        new = g.Tanh(g.Add(g.MatMul(state, weights), row))
        return [new, g.Neg(new)]

    options = {f"scan_{x}_directions": [g.between(0, 1)] for x in ("input", "output")}
    options |= {"scan_input_axes": [axis], "scan_output_axes": [g.between(-1, 1)]}
    g.Scan(
        g.normal(4), x, body=body(g, step, FLOAT, FLOAT), num_scan_inputs=1, outputs=2, **options
    )
    agrees_for(g, "x", [g.normal(*[n, 4][:: -1 if axis else 1]) for n in (1, 7)])


@pytest.mark.parametrize(("axis", "is_stack"), [(0, 0), (1, 0), (1, 1)])
def test_a_list_that_a_loop_fills(axis, is_stack):
    g = Graph()
    x = g.input(g.normal(3, 4), ["rows", 4], "x")
    rows = g.SplitToSequence(x, axis=0)

    def step(number, going, found):
        repeats = [i64([1]), i64([1])]
        repeats[axis] = repeats[axis] if is_stack else g.Add(number, i64([1]))
        item = g.Tile(
            g.Concat(*[g.SequenceAt(rows, number)] * 2, axis=0), g.Concat(*repeats, axis=0)
        )
        return [g.Identity(going), g.SequenceInsert(found, item, i64(0))]

    graph = body(g, step, INT64, BOOL, [FLOAT])
    found = g.Loop(g.SequenceLength(rows), np.array(True), g.SequenceEmpty(), body=graph)
    g.ConcatFromSequence(found, axis=axis, new_axis=is_stack)
    agrees_for(g, "x", [g.normal(n, 4) for n in (1, 5)])


def test_uneven_parts_at_positions_known_at_run_time():
    g = Graph()
    x, position = g.input(g.normal(2, 10), [2, "length"]), g.input(i64(0), name="position")
    parts = g.SequenceErase(g.SplitToSequence(x, i64(3), axis=1), i64(1))
    g.SequenceAt(parts, position, name="pick")
    model = agrees_for(g, "position", map(i64, [0, 2, -1, -3]))
    with pytest.raises(tvm_ext.Error, match="node 'pick': its position lies outside"):
        model.run(g.feeds | {"position": i64(3)})


def test_scan_outputs_whose_shapes_disagree():
    g = Graph()

    def step(number, going):
        return [g.Identity(going), g.Range(i64(0), g.Add(number, i64(1)), i64(1))]

    g.Loop(
        g.input(i64(1), name="count"), np.array(True), body=body(g, step, INT64, BOOL), name="op"
    )
    model = g.compile()
    with pytest.raises(tvm_ext.Error, match="node 'op': the sizes of its tensors disagree"):
        model.run({"count": i64(2)})
    assert model.run({"count": i64(1)})[0].tolist() == [[0]]


def test_a_state_that_changes_its_rank_is_refused():
    g = Graph()
    graph = body(g, lambda n, going, x: [going, g.Unsqueeze(x, i64([0]))], INT64, BOOL, FLOAT)
    g.Loop(g.input(i64(1)), "", g.normal(2), body=graph, name="op")
    with pytest.raises(tvm_ext.Error, match=r"node 'op' \(Loop\): state 0.* one rank, not 2 and 3"):
        g.compile()


def test_a_branch_that_does_not_suit_the_sizes_fails_only_if_taken():
    g = Graph()
    x = g.input(g.normal(4))
    valid, invalid = (body(g, lambda n=n: [g.Add(x, g.normal(n), name=f"add{n}")]) for n in (4, 3))
    g.If(g.input(True, name="flag"), then_branch=valid, else_branch=invalid, name="op")
    with pytest.warns(UserWarning, match="one branch cannot run: node 'add3'"):
        model = g.compile()
    assert model.run(g.feeds)[0].shape == (4,)
    with pytest.raises(tvm_ext.Error, match="node 'op': the branch that it takes cannot run"):
        model.run(g.feeds | {"flag": np.array(False)})


def test_each_iteration_draws_new_numbers():
    g = Graph()
    graph = body(g, lambda number, going: [going, g.RandomUniform(shape=[4])], INT64, BOOL)
    g.Loop(i64(5), "", body=graph)
    model = g.compile()
    (drawn,) = model.run({}, seed=1)
    assert len(np.unique(drawn)) == 20 and (model.run({}, seed=1)[0] == drawn).all()
