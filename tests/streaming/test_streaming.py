"""Streams join to what ONNX Runtime gives for the whole input."""

import json

import cases
import decoders
import numpy as np
import onnx
import pytest
from decoders import weights
from graphs import Graph, assert_agrees, kernels
from processes import command_line

import tvm_ext
from tvm_ext.frontend.streaming.splitting import parts_of

pytestmark = pytest.mark.usefixtures("fenced")


def joined(pieces):
    return [np.concatenate(parts, axis=-1) for parts in zip(*pieces)]


def pushed(model, feeds, axis, cuts):
    stream, ((name, frames),) = model.stream(), feeds.items()
    return [*(stream.push({name: x}) for x in np.split(frames, cuts, axis)), stream.finish()]


@pytest.fixture(scope="module")
def decoder():
    return decoders.decoder().compile()


@pytest.mark.parametrize("length", [1, 2, 23])
def test_pieces_of_any_size_join_to_the_whole(decoder, length):
    g = decoders.decoder(length)
    expected = g.peer()
    for frames in (1, 5, 64):
        assert_agrees(joined(decoder.stream(g.feeds, frames=frames)), expected)
        assert_agrees(joined(pushed(decoder, g.feeds, 1, range(frames, length, frames))), expected)


def test_sound_comes_as_soon_as_its_context_has(decoder):
    # The context is 2 frames of 4 samples, and then 2 + 3 + 2 + 1 samples.
    pieces = pushed(decoder, decoders.decoder(8).feeds, 1, range(1, 8))
    assert [piece.shape[1] for (piece,) in pieces] == [0, 0, 0, 0, 4, 4, 4, 4, 16]


def test_streams_of_one_model_are_independent(decoder):
    g, first, second = decoders.decoder(), decoder.stream(), decoder.stream()
    pieces = []
    for frames in np.array_split(g.feeds["mel"], 3, axis=1):
        pieces.append(first.push({"mel": frames}))
        second.push({"mel": np.full_like(frames, np.nan)})
    assert_agrees(joined([*pieces, first.finish()]), g.peer())


def test_a_refused_push_changes_nothing(decoder):
    g, stream = decoders.decoder(), decoder.stream()
    mel = g.feeds["mel"]
    with pytest.raises(tvm_ext.Error, match="has 0 frames"):
        stream.finish()
    pieces = [stream.push({"mel": mel[:, :9]})]
    for wrong in ({"mell": mel}, {"mel": mel[:1]}, {"mel": mel[0]}, {"mel": mel.astype(float)}):
        with pytest.raises(tvm_ext.Error, match="'mel'"):
            stream.push(wrong)
    pieces += [stream.push({"mel": mel[:, 9:]}), stream.finish()]
    assert_agrees(joined(pieces), g.peer())
    with pytest.raises(tvm_ext.Error, match="is finished"):
        stream.push({"mel": mel})


@pytest.mark.parametrize("seed", range(cases.scaled(16)))
def test_random_decoders(seed):
    g = decoders.random_decoder(seed)
    model, expected = g.compile(), g.expected()
    cuts = np.unique(g.random.integers(1, 60, 12))
    assert_agrees(joined(pushed(model, g.feeds, 2, cuts)), expected, rtol=1e-4)
    assert_agrees(joined(model.stream(g.feeds, frames=1 + seed % 7)), expected, rtol=1e-4)


def stretched(mode, transform, factor=3, **more):
    form = {"mode": mode, "coordinate_transformation_mode": transform, **more}
    return lambda g, x: g.Resize(x, "", np.float32([1, 1, factor]), **form)


def recurrent(op_type, gates, starts):
    def head(g, x):
        first = [g.Expand(g.normal(1, 1, 5), [1, 2, 5]) for _ in range(starts)]
        given = weights(g, 1, 5 * gates, 4), g.normal(1, 5 * gates, 5) / 3, g.normal(1, 10 * gates)
        x = g.Transpose(x, perm=[2, 0, 1])
        y, _ = getattr(g, op_type)(x, *given, "", *first, hidden_size=5, outputs=2)
        return g.Transpose(g.Squeeze(y, [1]), perm=[1, 2, 0])

    return head


HEADS = {
    "sub-pixel": lambda g, x: g.Reshape(g.Transpose(x, perm=[0, 2, 1]), [2, 1, -1]),
    "split time": lambda g, x: g.ReduceSum(g.Reshape(x, [2, 4, -1, 4]), [3], keepdims=0),
    "DepthToSpace": lambda g, x: g.Squeeze(g.DepthToSpace(g.Unsqueeze(x, [2]), blocksize=2), [1]),
    "inverse FFT": lambda g, x: g.ReduceSum(
        g.DFT(g.Unsqueeze(x, [-1]), "", 1, inverse=1), [-1], keepdims=0
    ),
    "phase": lambda g, x: g.Sin(g.CumSum(x, 2)),
    "exclusive sum": lambda g, x: g.CumSum(x, -1, exclusive=1),
    "linear": stretched("linear", "half_pixel"),
    "linear from the left": stretched("linear", "asymmetric", 2),
    "cubic": stretched("cubic", "pytorch_half_pixel", 4),
    "nearest above": stretched("nearest", "asymmetric", 2, nearest_mode="ceil"),
    "to sizes": lambda g, x: g.Resize(x, "", "", g.Mul(g.Shape(x), [1, 1, 4]), mode="linear"),
    "each twice": lambda g, x: g.Reshape(
        g.Tile(g.Unsqueeze(x, [3]), [1, 1, 1, 2]),
        g.Concat(g.Slice(g.Shape(x), [0], [2]), [-1], axis=0),
    ),
    "LSTM": recurrent("LSTM", 4, starts=2),
    "GRU": recurrent("GRU", 3, starts=0),
    "RNN": recurrent("RNN", 1, starts=1),
}


@pytest.mark.parametrize("name", HEADS)
def test_heads_that_stream(name):
    g = Graph()
    x = g.input(g.normal(2, 4, 21), [2, 4, "frames"])
    x = g.Conv(decoders.upsampled(g, x), weights(g, 4, 4, 3), pads=[1, 1])
    y = HEADS[name](g, x)
    g.Pad(y, [0, 0, 1, 0, 0, 2])  # it reads what the head leaves beyond its ends
    model, expected = g.compile(), g.expected() if name == "cubic" else g.peer()
    for frames in (1, 8):
        assert_agrees(joined(pushed(model, g.feeds, 2, range(frames, 21, frames))), expected, 1e-4)


def test_on_a_gpu(each_target):
    g = decoders.decoder()
    assert_agrees(joined(g.compile().stream(g.feeds, frames=7)), g.peer())


def test_codes_a_speaker_and_two_outputs():
    g = Graph()
    codes = g.input(g.random.integers(100, 109, (1, 20)), [1, "frames"])
    x = g.Transpose(g.Gather(g.normal(9, 4), g.Sub(codes, 100)), perm=[0, 2, 1])
    x = g.Add(x, g.Tanh(g.input(g.normal(1, 4, 1))))
    image = g.Conv(g.Unsqueeze(x, [1]), weights(g, 2, 1, 3, 3), pads=[1, 1, 1, 1])
    outputs = decoders.upsampled(g, x), image
    assert_agrees(joined(g.compile(*outputs).stream(g.feeds, frames=6)), g.peer(*outputs))


def test_a_saved_voice_runs_its_front_once(tmp_path):
    g = decoders.voice()
    g.compile().save(tmp_path / "voice.tvmx")
    model = tvm_ext.load(tmp_path / "voice.tvmx")
    pieces = list(model.stream(g.feeds, frames=8, seed=3))
    assert len(pieces) == 5
    assert_agrees(joined(pieces), model.run(g.feeds, seed=3))
    with pytest.raises(tvm_ext.Error, match=r"node 'attention' .Softmax. normalises over time"):
        model.stream()
    model.save(tmp_path / "bare.tvmx", source=False)
    with pytest.raises(tvm_ext.Error, match="without its source"):
        tvm_ext.load(tmp_path / "bare.tvmx").stream(g.feeds)


@pytest.mark.parametrize("options", [{"winograd": False}, {"force": {"conv": "naive"}}], ids=str)
def test_a_saved_model_streams_with_its_options(options, tmp_path):
    """Without Winograd, sums of small whole numbers are exact."""
    g = Graph()
    x, w = (g.random.integers(-3, 4, size).astype("f") for size in [(1, 64, 600), (64, 64, 7)])
    g.Conv(g.input(x, [1, 64, "frames"]), w, pads=[3, 3])
    g.compile(**options).save(tmp_path / "first.tvmx")
    tvm_ext.load(tmp_path / "first.tvmx").save(tmp_path / "second.tvmx")
    pieces = tvm_ext.load(tmp_path / "second.tvmx").stream(g.feeds)
    np.testing.assert_array_equal(joined(pieces), g.expected())


def length_of(g, x):
    return g.Gather(g.Shape(x), [2])


def divided_by_size(g, x, other):
    return g.Div(x, g.Cast(g.Shape(other), to=1), name="bad")


OBSTACLES = {
    "normalises over time": lambda g, x: g.InstanceNormalization(
        x, g.normal(4), g.normal(4), name="bad"
    ),
    "reduces over": lambda g, x: g.Sub(x, g.ReduceMean(x, [-1], name="bad")),
    "whole length": lambda g, x: g.Div(x, g.Cast(length_of(g, x), to=1), name="bad"),
    "cut a fixed length": lambda g, x: g.Slice(x, [0], [10**6], [2], name="bad"),
    "along time than to cut": lambda g, x: g.Slice(x, [-1], [-(2**63)], [2], [-1], name="bad"),
    "merges time": lambda g, x: g.Reshape(x, [1, 1, -1], name="bad"),
    "stride 3": lambda g, x: g.Conv(x, g.normal(4, 4, 3), strides=[3], name="bad"),
    "random": lambda g, x: g.Add(x, g.RandomNormalLike(x, name="bad")),
    "whole number": lambda g, x: g.Resize(x, "", np.float32([1, 1, 1.5]), name="bad"),
    "backwards": lambda g, x: g.CumSum(x, 2, reverse=1, name="bad"),
    "transforms all": lambda g, x: g.DFT(g.Unsqueeze(x, [-1]), name="bad"),
    "not among": lambda g, x: g.Hardmax(x, name="bad"),
    # Each of these sizes stands still around a length of 1000.
    "reads.*whole": lambda g, x: divided_by_size(
        g, x, g.Slice(g.normal(512), [0], length_of(g, x))
    ),
    "reads .*whole": lambda g, x: divided_by_size(
        g, x, g.Range(0, g.Squeeze(length_of(g, x)), 700)
    ),
    "reads '.*whole": lambda g, x: divided_by_size(
        g, x, g.Slice(g.ConstantOfShape(length_of(g, x)), [-512], [2**62])
    ),
    "to cut a fixed": lambda g, x: g.Slice(
        x, [0], g.Sub([10**6], length_of(g, x)), [2], name="bad"
    ),
    # To a multiple of 4000, which any two short probes would take for a constant difference.
    "depends on the whole": lambda g, x: g.Pad(
        x, g.Concat([0] * 5, g.Mod(g.Neg(length_of(g, x)), [4000]), axis=0), name="bad"
    ),
}


@pytest.mark.parametrize("reason", OBSTACLES)
def test_what_cannot_stream_is_refused_by_its_node(reason):
    g = Graph()
    OBSTACLES[reason](g, decoders.upsampled(g, g.input(g.normal(1, 4, 9), [1, 4, "frames"])))
    for allows_front in (False, True):
        with pytest.raises(tvm_ext.Error, match=f"cannot stream exactly: node 'bad' .*{reason}"):
            parts_of(g.model(), allows_front)


def test_a_norm_and_a_repeat_that_expand_to_the_whole_length():
    g = Graph()
    x = decoders.upsampled(g, g.input(g.normal(1, 4, 9), [1, 4, "frames"]))
    x = g.Div(x, g.Expand(g.ReduceL2(x, [1]), g.Shape(x)))
    repeated = g.Expand(g.Unsqueeze(x, [-1]), g.Concat(g.Shape(x), [3], axis=0))
    g.Reshape(repeated, [0, 0, -1])
    assert_agrees(joined(g.compile().stream(g.feeds, frames=2)), g.peer())


def test_branches_that_upsample_side_by_side_both_belong_to_the_decoder():
    g = Graph()
    x = g.Softmax(g.input(g.normal(1, 4, 9), [1, 4, "frames"]), axis=2)
    short, long = g.Resize(x, "", np.float32([1, 1, 4])), decoders.upsampled(g, g.Neg(x))
    g.Add(short, long)
    assert_agrees(joined(g.compile().stream(g.feeds, frames=2)), g.peer())
    g.Add(short, g.Sub(long, g.ReduceMean(long, [2], name="bad")))
    with pytest.raises(tvm_ext.Error, match=r"'bad' .* reduces over all of time"):
        parts_of(g.model(), allows_front=True)


def test_residual_branches_copy_each_tensor_once():
    g = Graph()
    x = g.input(g.normal(1, 8, 50), [1, 8, "frames"])

    def residual(x, taps):
        return g.Add(g.Conv(g.LeakyRelu(x), weights(g, 8, 8, taps), pads=[taps // 2] * 2), x)

    first, second, third = (residual(residual(x, taps), taps) for taps in (3, 5, 7))
    g.Add(g.Add(first, second), third)
    used = [note.operator for note in kernels(parts_of(g.model(), False).step)]
    # Each of the four tensors has a kernel for its window and one for its state.
    assert sorted(used) == ["conv"] * 6 + ["window"] * 8
    assert_agrees(joined(g.compile().stream(g.feeds, frames=17)), g.peer())


def test_by_default_the_pieces_grow(decoder):
    g = decoders.decoder(900)
    pieces = [x for (x,) in decoder.stream(g.feeds)]
    assert [x.shape[1] // 4 for x in pieces[1:5]] == [64, 128, 256, 256]
    assert_agrees([np.concatenate(pieces, 1)], g.expected())


def test_bench_times_a_stream(tmp_path):
    onnx.save(decoders.decoder().model(), tmp_path / "m.onnx")
    words = "bench m.onnx --stream --frames 8 --rounds 1 --shape mel=1,400,4 --json"
    (result,) = json.loads(command_line(*words.split(), cwd=tmp_path).stdout)["results"]
    assert not result["fault"] and result["first_ms"] > 0 and result["growth_bytes"] is not None
