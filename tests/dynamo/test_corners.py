"""Where tracing or ONNX means something else than PyTorch's eager kernels do."""

import pytest
import torch
from eager import agree, normal
from torch.autograd import forward_ad
from torch.nn import functional as F

import tvm_ext

may_be_left = pytest.mark.filterwarnings("ignore:tvm-ext leaves")


def same(function, *arguments):
    with torch.no_grad():
        results = [f(*arguments) for f in (torch.compile(function, backend="tvm_ext"), function)]
    torch.testing.assert_close(*results)


def loss(x):
    scores = torch.einsum("ij,kj->ik", x, F.interpolate(x[None, :, :2], None, 2, "linear")[0])
    return F.cross_entropy(scores, torch.arange(3))


def tangent(x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(loss(forward_ad.make_dual(x, x))).tangent


@may_be_left
@pytest.mark.parametrize(
    ("function", "shape"),
    [(torch.func.grad(loss), (3, 4)), (torch.vmap(loss), (2, 3, 4)), (tangent, (3, 4))],
    ids=["grad", "vmap", "dual"],
)
def test_function_transforms(function, shape):
    same(function, normal(*shape))


@may_be_left
def test_tangents_that_come_after_the_compile():
    ours, x = agree(torch.sin, [normal(3)]), normal(3)
    with torch.no_grad(), forward_ad.dual_level():
        result = forward_ad.unpack_dual(ours(forward_ad.make_dual(x, x)))
    torch.testing.assert_close(result.tangent, x * x.cos())


@may_be_left
@pytest.mark.parametrize("equation", ["ii->i", "ij->ji", "ji"])
def test_a_write_through_an_einsum(equation):
    def function(x):
        y = x * 2
        torch.einsum(equation, y)[0] = 7
        return y

    same(function, normal(3, 3))


def test_autocast():
    def function(x):
        with torch.autocast("cpu"):
            return loss(x), torch.einsum("ij,ij", x, x)

    agree(function, [normal(3, 4)], tolerance=2e-2)
    with torch.autocast("cpu"), pytest.warns(UserWarning, match="inexact factor"):
        same(lambda x: F.interpolate(x, None, 1.2, "linear"), normal(1, 2, 4))


@pytest.mark.parametrize("dtype", [torch.int8, torch.int64], ids=str)
def test_the_ends_of_the_integers(dtype):
    low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    x = torch.tensor([low, low + 1, -1, 0, 5, high], dtype=dtype)[:, None]
    y = torch.tensor([low, -2, 1, 3, high], dtype=dtype)
    agree(lambda x, y: (x // y, x % y, x + 1 > x, x * 2 // 2), [x, y])


@pytest.mark.parametrize("mode", ["reflect", "replicate"])
def test_padding_repeats_what_the_other_end_crops(mode):
    def function(x):
        return F.pad(x, (3, -3), mode), F.pad(x, (-4, x.shape[2] - 2), mode)

    agree(function, [normal(1, 2, 5)])
    agree(function, [normal(1, 2, 5)], [normal(1, 2, 7)], dynamic=True)


def test_indexing_a_scalar_or_with_nothing():
    def function(x, index):
        one, first = x[0], index[0]
        scalars = one.gather(0, first), one.index_select(0, first), one.scatter_add(0, first, one)
        return *scalars, x.gather(0, first), x.scatter(0, first, 2.0), x.gather(0, index[:0])

    agree(function, [normal(3), torch.tensor([0])])


def test_logarithms_of_powers_are_exact():
    def function(twos, tens):
        logs = twos.log2(), twos.double().log2(), tens.log10(), tens.double().log10()
        return [(x.floor(), x.ceil()) for x in logs]

    agree(function, [2.0 ** torch.arange(-100, 100), 10.0 ** torch.arange(11)])


@may_be_left
def test_integers_are_spaced_as_eager_does():
    same(lambda x: torch.linspace(x[0], x[1], 50, dtype=torch.int64), torch.tensor([-2.5, 4.3]))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_decisions_see_rounded_halves(dtype):
    def function(x):
        h = x.to(dtype)
        guarded = torch.where(h.isinf(), 0.0, h).to(torch.int32)
        return guarded, (h * h).isinf(), h + 1 > h, h == 0.1, (h + 4096).argmax()

    agree(function, [torch.tensor([0.1, 1, 300, 2049, 1e5])], [torch.tensor([0.1, 1, 0.5, 0, 0])])


@pytest.mark.parametrize("count", [20, 45])
def test_floats_wrap_into_narrow_integers(count):
    same(lambda x: (x.short(), x.char(), x.byte()), torch.linspace(32760, 40000, count))


def test_a_long_running_sum_does_not_drift():
    agree(lambda x: x.cumsum(0), [torch.full((240_000,), 220 / 24_000)], tolerance=2e-7)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_uniform_noise_stays_below_one(dtype):
    drawn = torch.compile(torch.rand_like, backend="tvm_ext")(torch.zeros(10**5, dtype=dtype))
    assert drawn.min() == 0 and 0.99 < drawn.max() < 1 and abs(drawn.float().mean() - 0.5) < 0.01


BYTES, FLOATS = torch.tensor([-1, 0], dtype=torch.int8), torch.tensor([0.5, 2])
REFUSED = {
    "division": (lambda x: x // x, BYTES),
    "remainder": (lambda x: x % x, BYTES),
    "power": (lambda x: x**-1, BYTES),
    "bound": (lambda x: x.clamp(-300, 300), BYTES),
    "mask": (lambda x: x.masked_fill(x > 1, -1e9), FLOATS.half()),
    "index": (lambda x: x[x.long() + 2], BYTES),
    "negative index": (lambda x: x.index_add(0, x.long(), x), BYTES),
    "slices": (lambda x: x.outer(x).index_add(0, x.long() * 0, x[:, None]), FLOATS),
    "out": (lambda x: torch.aminmax(x, out=(x[0].double(), x[1].double())), FLOATS),
    "probability": (lambda x: F.binary_cross_entropy(x, x), FLOATS),
}


@may_be_left
@pytest.mark.parametrize("name", REFUSED)
def test_what_eager_refuses_raises_as_it_does(name):
    function, x = REFUSED[name]
    with pytest.raises((IndexError, RuntimeError)) as eager:
        function(x)
    with pytest.raises(eager.type) as ours:
        torch.compile(function, backend="tvm_ext")(x)
    assert ours.type is eager.type or isinstance(ours.value, tvm_ext.Error)
