"""Random operators have the right distributions, and repeat under a seed."""

import hashlib
import math

import numpy as np
import pytest
from graphs import Graph

import tvm_ext

COUNT = 200_000
f32 = np.float32


def philox(counter, key):
    """Philox 4x32-10 on Python's integers."""
    for _ in range(10):
        (high0, low0), (high1, low1) = (
            divmod(word * factor, 2**32)
            for word, factor in zip(counter[::2], (0xD2511F53, 0xCD9E8D57))
        )
        counter = [high1 ^ counter[1] ^ key[0], low1, high0 ^ counter[3] ^ key[1], low0]
        key = [(x + step) % 2**32 for x, step in zip(key, (0x9E3779B9, 0xBB67AE85))]
    return counter


@pytest.mark.usefixtures("each_target")
def test_the_generator_is_philox_on_every_target():
    assert philox([0] * 4, [0, 0])[0] == 0x6627E8D5  # the known answer that its authors publish
    g, seed = Graph(), 2**63 + 2**32 + 5
    name = g.RandomUniform(shape=[3, 700])
    stream = np.frombuffer(hashlib.sha256(f"{name}\n".encode()).digest()[:8], "<u4").tolist()
    wanted = [philox([n, 0, *stream], [seed % 2**32, seed >> 32])[0] >> 8 for n in range(2100)]
    assert (g.compile().run({}, seed=seed)[0].ravel() * 2**24).tolist() == wanted


@pytest.mark.usefixtures("each_target")
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_normal_numbers(dtype):
    g = Graph()
    g.RandomNormalLike(g.input(np.zeros(COUNT, dtype), ["count"]), mean=3.0, scale=2.0)
    (drawn,) = g.compile().run(g.feeds, seed=0)
    shares = [(1 + math.erf((x - 3) / 2 / math.sqrt(2))) / 2 for x in np.sort(drawn)]
    # Kolmogorov's distance exceeds this once in a thousand samples.
    assert np.abs(shares - np.arange(COUNT) / COUNT).max() < 1.95 / math.sqrt(COUNT)
    assert drawn.dtype == dtype and abs(np.corrcoef(drawn[1:], drawn[:-1])[0, 1]) < 0.01


def test_draws_of_classes_flags_and_dropout():
    g = Graph()
    with np.errstate(divide="ignore"):
        classes = g.Multinomial(g.input(np.log(f32([[2, 0, 6, 0]]))), sample_size=COUNT)
    flags = g.Bernoulli(g.input(np.tile(f32([0, 0.3, 1]), (COUNT, 1))))
    kept = g.Dropout(g.input(np.ones(COUNT, f32)), f32(0.75), g.input(True))
    classes, flags, kept = g.compile(classes, flags, kept).run(g.feeds, seed=0)
    assert set(classes.ravel()) == {0, 2} and set(kept) == {0, 4}
    shares = [(classes == 0).mean(), *flags.mean(0, float), (kept == 0).mean()]
    np.testing.assert_allclose(shares, [0.25, 0, 0.3, 1, 0.75], atol=0.005)


def test_a_seed_repeats_a_run_on_any_number_of_threads(tmp_path):
    g = Graph()
    outputs = [g.RandomNormal(shape=[COUNT], seed=1.0) for _ in range(2)]
    g.compile(*outputs).save(tmp_path / "m.tvmx")
    one, two = (tvm_ext.load(tmp_path / "m.tvmx", threads=n) for n in (1, 2))
    first, second = one.run({}, seed=7)
    assert (two.run({}, seed=7)[0] == first).all()
    for other in (second, one.run({}, seed=8)[0], one.run({})[0]):
        assert (other != first).mean() > 0.99
    assert (one.run({})[0] != one.run({})[0]).any()
    with pytest.raises(tvm_ext.Error, match="seed must be an integer"):
        one.run({}, seed=1.5)
