"""The float64 reference, on which every other test leans, against PyTorch."""

import numpy as np
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from torch.nn import functional

from tvm_ext.verify.reference import operators

small = st.integers(1, 4)
randoms = st.integers(0, 2**32).map(np.random.default_rng)


@given(st.data(), st.integers(1, 3), small, small, small, randoms)
def test_conv_transpose(data, rank, groups, inputs, outputs, random):
    sizes, kernel, strides, dilations, pads, extras = (
        data.draw(st.lists(st.integers(least, 4), min_size=rank, max_size=rank))
        for least in (1, 1, 1, 1, 0, 0)
    )
    extras = [extra % max(pair) for extra, *pair in zip(extras, strides, dilations)]
    axes = zip(sizes, kernel, strides, dilations, pads)
    pads = [min(pad, ((n - 1) * s + (k - 1) * d) // 2) for n, k, s, d, pad in axes]
    shapes = (2, groups * inputs, *sizes), (groups * inputs, outputs, *kernel), groups * outputs
    arrays = [random.standard_normal(shape) for shape in shapes]
    expected = getattr(functional, f"conv_transpose{rank}d")(
        *map(torch.tensor, arrays), strides, pads, extras, groups, dilations
    )
    attributes = {"strides": strides, "dilations": dilations, "output_padding": extras}
    actual = operators.conv_transpose(*arrays, pads=pads * 2, group=groups, **attributes)
    np.testing.assert_allclose(actual, expected, atol=1e-12)


@given(
    st.lists(small, min_size=2, max_size=5),
    st.sampled_from(["none", "sum", "mean"]),
    st.sampled_from([-100, 0, 255]),
    st.booleans(),
    randoms,
)
def test_cross_entropy(shape, reduction, ignore_index, weighted, random):
    scores = random.standard_normal(shape) * 10
    targets = random.choice([*range(shape[1]), ignore_index], shape[:1] + shape[2:])
    rest = [targets, *([random.random(shape[1])] if weighted else [])]
    options = {"reduction": reduction, "ignore_index": ignore_index}
    expected = functional.cross_entropy(*map(torch.tensor, [scores, *rest]), **options)
    with np.errstate(invalid="ignore"):
        actual = operators.negative_log_likelihood(operators.log_softmax(scores), *rest, **options)
    np.testing.assert_allclose(actual, expected, atol=1e-12)


@given(st.lists(st.text("abCd", max_size=3), min_size=1, max_size=4), st.data(), randoms)
def test_einsum(terms, data, random):
    sizes = dict(zip("abCd", random.integers(1, 4, 4)))
    hidden = data.draw(st.lists(small, max_size=2))
    arrays = [
        random.standard_normal([*hidden[n % 2 :], *(sizes[x] for x in term)])
        for n, term in enumerate(terms)
    ]
    equation = ",".join("..." * bool(hidden) + term for term in terms)
    if data.draw(st.booleans()):
        result = data.draw(st.permutations(sorted(set("".join(terms)))))[1:]
        equation += "->" + data.draw(st.sampled_from(["", "..."])) + "".join(result)
    assume(equation)
    expected = torch.einsum(equation, *map(torch.tensor, arrays))
    np.testing.assert_allclose(operators.einsum(*arrays, equation=equation), expected, atol=1e-11)
