"""The minimum cut that chooses layouts, against trying every labelling."""

import itertools

import numpy as np
import pytest

from tvm_ext.support.labelling import NO, YES, Labelling


@pytest.mark.parametrize("seed", range(30))
def test_it_finds_the_least_cost_with_the_most_yeses(seed):
    random, things, labelling = np.random.default_rng(seed), range(7), Labelling()
    gains, known = random.integers(-6, 7, 7).tolist(), [*things, YES, NO]
    ties = [({known[n] for n in random.integers(0, 9, 3)}, int(random.integers(9))) for _ in things]
    for thing, gain in enumerate(gains):
        labelling.prefer(thing, gain)
    for tie in ties:
        labelling.tie(*tie)

    def cost(chosen):
        split = sum(price for tied, price in ties if 0 < len(tied & {*chosen, YES}) < len(tied))
        return split - sum(gains[n] for n in chosen), -len(chosen)

    every = (x for n in range(8) for x in itertools.combinations(things, n))
    assert labelling.solve() & set(things) == set(min(every, key=cost))
