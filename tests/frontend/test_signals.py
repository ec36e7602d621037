"""Fourier transforms against NumPy's, and the other signal operators against ONNX Runtime."""

import numpy as np
import pytest
from graphs import Graph, assert_agrees
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import tvm_ext
from tvm_ext.runtime.model import is_built


def fourier(signal, length=None, axis=1, inverse=0, onesided=0):
    wide = signal.astype(np.float64)
    numbers = wide[..., 0] + 1j * wide[..., 1] if signal.shape[-1] == 2 else wide[..., 0]
    result = getattr(np.fft, "i" * inverse + "r" * onesided + "fft")(numbers, length, axis)
    parts = [result] if inverse and onesided else [result.real, result.imag]
    return [np.stack(parts, -1).astype(signal.dtype)]


# One product, two levels of them, three, and a convolution.
@pytest.mark.parametrize("length", [1, 20, 400, 1 << 17, 1031])
def test_each_way_to_transform(length, each_target):
    g = Graph()
    signal = g.normal(2, length, 2)
    g.DFT(g.input(signal, ["batch", length, 2]))
    assert_agrees(g.run(), fourier(signal))


def test_one_compile_transforms_any_length(each_target):
    g = Graph()
    g.DFT(g.input(g.normal(1, 4, 1), ["batch", "length", 1]), name="dft", onesided=1)
    compiled = g.compile()
    assert is_built(compiled)
    with pytest.raises(tvm_ext.Error, match=r"'dft'.*length of the transform must be positive"):
        compiled.run({"x0": g.normal(1, 0, 1)})
    # As a plain sum the last would take minutes.
    for batch, length in ((1, 1), (3, 2), (2, 37), (0, 5), (1, 300_007)):
        signal = g.normal(batch, length, 1)
        assert_agrees(compiled.run({"x0": signal}), fourier(signal, onesided=1))


def check_a_random_transform(data):
    g, (inverse, onesided) = Graph(), (data.draw(st.integers(0, 1)) for _ in range(2))
    shape = data.draw(st.lists(st.integers(1, 4), min_size=1, max_size=3))
    axis = data.draw(st.integers(0, len(shape) - 1))
    shape[axis] = data.draw(st.integers(2, 1200))
    parts = 1 + inverse if onesided else data.draw(st.integers(1, 2))
    length = data.draw(st.none() | st.integers(1, 1200))
    signal = g.normal(
        *shape, parts, dtype=data.draw(st.sampled_from(["float32", "float64", "float16"]))
    )
    size = "" if length is None else np.int64(length)
    if length and data.draw(st.booleans()):
        size = g.input(size)
    g.DFT(g.input(signal), size, np.int64(axis), inverse=inverse, onesided=onesided)
    assert_agrees(g.run(), fourier(signal, length, axis, inverse, onesided))


@settings(max_examples=8, phases=[Phase.generate])
@given(st.data())
def test_random_transforms(data):
    check_a_random_transform(data)


@settings(max_examples=50, phases=[Phase.generate])
@given(st.data())
def test_many_random_transforms(data):
    check_a_random_transform(data)


@pytest.mark.parametrize(("length", "step", "parts"), [(20, 5, 1), (512, 160, 1), (6, 7, 2)])
def test_stft(length, step, parts, each_target):
    g = Graph()
    window, signal = np.hanning(length).astype(np.float32), g.normal(2, 1500, parts)
    x = g.input(signal, ["batch", "samples", parts])
    g.STFT(x, np.int64(step), window, name="stft", onesided=2 - parts)
    compiled = g.compile()
    with pytest.raises(tvm_ext.Error, match=r"'stft'.*shorter than one frame by 2"):
        compiled.run({x: signal[:, : length - 2]})
    frames = np.stack([signal[:, n : n + length] for n in range(0, 1501 - length, step)], 1)
    expected = fourier(frames * window[:, None], axis=2, onesided=2 - parts)
    (spectra,) = compiled.run(g.feeds)
    assert_agrees([spectra], expected)
    real, imaginary = np.moveaxis(spectra[:, :, [0, -1]], -1, 0)
    assert parts == 2 or np.array_equal(np.sign(imaginary), real < 0)


def test_a_constant_frame_has_a_phase_and_silence_stays_zero(each_target):
    g = Graph()
    signal = np.repeat(np.float32([[0.25], [0]]), 12, 1)[..., None]
    g.STFT(g.input(signal), np.int64(4), np.ones(4, np.float32))
    (spectra,) = g.run()
    assert np.isfinite(spectra[0, ..., 1] / spectra[0, ..., 0]).all() and not spectra[1].any()
    np.testing.assert_allclose(spectra[0, :, :, 0], [[1, 0, 0]] * 3, atol=1e-9)


def test_a_negative_real_bin_has_the_phase_that_pytorch_gives(each_target):
    g = Graph()
    signal = np.float32([-3, -1, -2, -1]).reshape(1, 4, 1)
    g.STFT(g.input(signal), np.int64(4), np.ones(4, np.float32))
    real, imaginary = g.run()[0][0, 0].T
    exported = np.arctan(imaginary / real) + np.where(imaginary > 0, np.pi, -np.pi)
    np.testing.assert_allclose([real, exported], [[-7, -1, -3], [np.pi] * 3], rtol=1e-6)


@pytest.mark.parametrize("periodic", [0, 1])
def test_windows_of_a_size_that_an_input_gives(periodic, each_target):
    g = Graph()
    size = g.input(np.int64(33))
    names = ("HannWindow", "HammingWindow", "BlackmanWindow")
    g.verify_with_peer(*(getattr(g, x)(size, periodic=periodic) for x in names), atol=1e-6)


@pytest.mark.parametrize("sizes", [(80, 400, 16000), (10, 1024, 22050)])
def test_mel_weights(sizes):
    g = Graph()
    g.MelWeightMatrix(*map(np.int64, sizes), np.float32(20), g.input(np.float32(7600)))
    g.verify_with_peer()


@settings(max_examples=8, phases=[Phase.generate])
@given(st.lists(st.tuples(*[st.integers(1, 4)] * 6), min_size=1, max_size=3))
def test_random_overlap_add(axes):
    g, (block, strides, dilations, before, after, room) = Graph(), np.array(axes).T
    image = (block - 1) * dilations + 2 * room
    counts = (2 * room - 1 + before + after - 2) // strides + 1
    columns = g.input(g.normal(2, 2 * block.prod(), counts.prod()))
    attributes = {"strides": strides, "dilations": dilations, "pads": [*before - 1, *after - 1]}
    g.Col2Im(columns, image, block, **attributes)
    g.verify()


def test_overlap_add_to_a_computed_length(each_target):
    g = Graph()
    x, size = g.input(g.normal(1, 8, 5), [1, 8, "frames"]), g.input(np.array([1, 16]))
    g.Col2Im(x, size, [1, 8], name="fold", strides=[1, 2])
    compiled = g.verify_with_peer()
    with pytest.raises(tvm_ext.Error, match="fold"):
        compiled.run(g.feeds | {size: np.array([1, 30])})


@pytest.mark.parametrize(
    ("op_type", "shape", "inputs", "attributes", "message"),
    [
        ("DFT", (1, 8, 3), [], {}, "must end in a length and then 1 or 2"),
        ("DFT", (1, 8, 2), [], {"onesided": 1}, "takes real numbers"),
        ("DFT", (1, 8, 1), [np.int64(-4)], {}, "must be positive"),
        ("DFT", (1, 8, 1), ["", np.int64(2)], {}, "one of those before the last"),
        ("STFT", (1, 8, 1), [np.int64(0)], {}, "frame_step must be positive"),
        ("STFT", (1, 8, 1), [np.int64(1), np.ones(4, "f"), np.int64(5)], {}, "differs from"),
        ("Col2Im", (1, 4, 5), [[4, 4], [2, 2]], {}, r"is \[1, 4, 5\], not \[1, 4, 9\]"),
    ],
)
def test_refusals(op_type, shape, inputs, attributes, message):
    g = Graph()
    getattr(g, op_type)(g.input(g.normal(*shape)), *inputs, name="bad", **attributes)
    with pytest.raises(tvm_ext.Error, match=f"'bad'.*{message}"):
        g.compile()
