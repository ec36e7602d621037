"""States give what ONNX Runtime gives when their tensors are passed in and out."""

import decoders
import numpy as np
import pytest
from graphs import Graph, assert_agrees

import tvm_ext
from tvm_ext.compiler.driver import Job
from tvm_ext.passes import notes
from tvm_ext.runtime.model import contents_of, stepping_of

pytestmark = pytest.mark.usefixtures("fenced")


def stepped(state, steps):
    return [state.run({"x": x})[0] for x in steps]


@pytest.fixture(params=[True, False], ids=["in place", "copied"])
def decoder(request):
    g, model = decoders.language_model(request.param)
    return g, model, tvm_ext.compile(model)


def test_a_prompt_and_steps(decoder):
    g, model, compiled = decoder
    steps = [g.normal(2, count, 32) for count in (70, 1, 1, 30, 1)]
    state, other = compiled.state(), compiled.state()
    for _ in range(2):
        outputs = []
        for x in steps:
            outputs += stepped(state, [x])
            stepped(other, [np.full((1, 2, 32), np.nan, np.float32)])
        assert_agrees(outputs, decoders.stepped_by_peer(model, steps))
        assert (state.length, state.values()["past_key"].shape) == (103, (2, 2, 103, 8))
        state.reset()


def test_a_refused_step_changes_nothing(decoder):
    g, model, compiled = decoder
    state, steps = compiled.state(length=5), [g.normal(2, count, 32) for count in (3, 2)]
    outputs = stepped(state, steps[:1])
    with pytest.raises(tvm_ext.Error, match="a length of 6, and was made for 5"):
        stepped(state, steps[:1])
    for wrong in ({"x": g.normal(1, 1, 32)}, {"x": g.normal(2, 1, 31)}, {"y": steps[0]}, {}):
        with pytest.raises(tvm_ext.Error, match="x"):
            state.run(wrong)
    assert_agrees(outputs + stepped(state, steps[1:]), decoders.stepped_by_peer(model, steps))


def test_only_a_cache_that_grew_in_place_can_be_cut():
    g, model = decoders.language_model(in_place=False)
    state = tvm_ext.compile(model).state()
    stepped(state, [g.feeds["x"]])
    with pytest.raises(tvm_ext.Error, match="'past_key' does not grow in place"):
        state.truncate(1)
    with pytest.raises(tvm_ext.Error, match=r"'past_key' as \[2, 2, 3, 8\].*reset"):
        stepped(state, [g.normal(1, 1, 32)])
    state.truncate(0)
    assert state.values() == {}


def test_wrong_guesses_are_cut_off():
    g, model = decoders.language_model()
    state, steps = tvm_ext.compile(model).state(), [g.normal(2, count, 32) for count in (3, 2)]
    outputs = stepped(state, [steps[0], np.full((2, 4, 32), np.nan, np.float32)])[:1]
    with pytest.raises(tvm_ext.Error, match="length 7 cannot be cut to 8"):
        state.truncate(8)
    state.truncate(3)
    assert_agrees(outputs + stepped(state, steps[1:]), decoders.stepped_by_peer(model, steps))


def test_a_state_goes_on_from_the_values_of_another(decoder, tmp_path):
    g, model, compiled = decoder
    state, steps = compiled.state(), [g.normal(2, count, 32) for count in (4, 1, 1)]
    outputs = stepped(state, steps[:1])
    compiled.save(tmp_path / "saved.tvmx")
    fork = tvm_ext.load(tmp_path / "saved.tvmx").state()
    outputs += fork.run({"x": steps[1], **state.values()}) + stepped(fork, steps[2:])
    assert_agrees(outputs, decoders.stepped_by_peer(model, steps))


def test_attention_reads_shared_heads_from_the_cache_itself():
    _, model = decoders.language_model()
    compiled = tvm_ext.compile(model)
    step = stepping_of(compiled, compiled.state().ties)
    used = {x.operator for x in notes.listed(Job(model, "cpu").lower(contents_of(step).signature))}
    assert {"attention", "store"} <= used and not used & {"held", "concat"}


def test_a_recurrent_state_starts_from_zeros(each_target):
    g = Graph()
    x, hidden = g.input(g.normal(3, 4), ["n", 4], "x"), g.input(g.normal(3, 4), ["n", 4], "h")
    new = g.Add(hidden, x)
    state = g.compile(g.Neg(new), new).state({new: "h"})
    steps = g.normal(5, 3, 4)
    assert_agrees(stepped(state, steps), list(-np.cumsum(steps, 0)))


@pytest.mark.parametrize(
    ("ties", "message"),
    [
        ({"presents": "past_key"}, "no output called 'presents'"),
        ({"present_key": "pass"}, "no input called 'pass'"),
        ({"present_key": "past_key", "present_value": "past_key"}, "two outputs"),
        ({}, "needs a dict"),
    ],
)
def test_wrong_ties(decoder, ties, message):
    with pytest.raises(tvm_ext.Error, match=message):
        decoder[2].state(ties)


def test_through_a_binding():
    g, model = decoders.language_model()
    session = tvm_ext.InferenceSession(model.SerializeToString())
    binding, outputs = session.io_binding(), []
    state, steps = binding.bind_state(length=9), [g.normal(2, count, 32) for count in (4, 1, 2)]
    for name in (model.graph.output[0].name, "present_key"):
        binding.bind_output(name)
    for x in steps:
        binding.bind_cpu_input("x", x)
        session.run_with_iobinding(binding)
        output, keys = binding.copy_outputs_to_cpu()
        outputs.append(output)
    assert_agrees(outputs, decoders.stepped_by_peer(model, steps))
    assert keys.shape[2] == state.length == 7
