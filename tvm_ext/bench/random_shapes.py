"""Seeded workloads, drawn from the ranges that real models use."""

import itertools
import math
import random
from collections.abc import Callable, Iterator
from typing import Any

Entry = dict[str, Any]

_COUNT = 30
# Smaller work measures the call, and larger takes the run too long.
_MULTIPLICATIONS = (2e7, 3e9)
_SCORES = (5e5, 4e7)
_WIDTHS = (16, 24, 32, 48, 64, 96, 128, 192, 256, 320, 512)
_LENGTHS = (64, 77, 128, 197, 256, 384, 512, 577, 1024)
# Kernel, stride, pad and output padding, by the number of axes.
_LAYERS = {
    1: [(16, 8, 4, 0), (8, 4, 2, 0), (4, 2, 1, 0), (10, 5, 3, 1), (3, 2, 1, 1)],
    2: [
        (4, 2, 1, 0),
        (4, 2, 1, 0),
        (2, 2, 0, 0),
        (3, 2, 1, 1),
        (5, 2, 2, 1),
        (3, 1, 1, 0),
        (8, 4, 2, 0),
    ],
    3: [(2, 2, 0, 0), (3, 2, 1, 1), (4, 2, 1, 0)],
}
_SIDES = {1: (100, 8000), 2: (7, 128), 3: (6, 32)}
# Each label's sizes, or "w" for a model's widths and "l" for its lengths.
_EINSUMS: dict[str, dict[str, Any]] = {
    "bqhd,bkhd->bhqk": {
        "b": (1, 2, 4, 8),
        "q": "l",
        "k": "l",
        "h": (4, 8, 12, 16),
        "d": (32, 64, 128),
    },
    "bhqk,bkhd->bqhd": {
        "b": (1, 2, 4, 8),
        "q": "l",
        "k": "l",
        "h": (4, 8, 12, 16),
        "d": (32, 64, 128),
    },
    "bsw,whd->bshd": {
        "b": (1, 2, 4),
        "s": "l",
        "w": (256, 512, 768),
        "h": (4, 8, 12),
        "d": (32, 64),
    },
    "bqc,bchw->bqhw": {
        "b": (1, 2),
        "q": (20, 100, 150),
        "c": "w",
        "h": (48, 64, 120),
        "w": (48, 80, 160),
    },
    "bij,bjk->bik": {"b": (4, 16, 32, 64), "i": "w", "j": "w", "k": "w"},
    "nctv,vw->nctw": {"n": (2, 8, 16), "c": "w", "t": (32, 75, 150), "v": (18, 25), "w": (18, 25)},
    "bhld,lrd->bhlr": {"b": (1, 4, 8), "h": (8, 12), "l": "l", "r": (64, 128, 197), "d": (32, 64)},
    "ikc,jkc->ijc": {
        "i": (64, 96, 128),
        "j": (64, 96, 128),
        "k": (64, 96, 128),
        "c": (32, 64, 128),
    },
    "bi,oij,bj->bo": {"b": "l", "i": "w", "j": "w", "o": (8, 32, 64)},
    "bcn,bdn->bcd": {"b": (1, 4), "c": "w", "d": "w", "n": (784, 3136, 4096)},
}


def draw(seed: int) -> dict[str, list[Entry]]:
    families: dict[str, Callable[[random.Random], Iterator[Entry]]] = {
        "conv_transpose": _conv_transposes,
        "loss": _losses,
        "einsum": _einsums,
    }
    return {
        family: [
            {"name": f"{family}-{n}", **entry}
            for n, entry in enumerate(itertools.islice(make(random.Random(seed)), _COUNT), 1)
        ]
        for family, make in families.items()
    }


def _between(dice: random.Random, low: int, high: int) -> int:
    return round(math.exp(dice.uniform(math.log(low), math.log(high))))


def _conv_transposes(dice: random.Random) -> Iterator[Entry]:
    while True:
        rank, inputs = dice.choice([1, 2, 2, 2, 2, 3]), dice.choice(_WIDTHS)
        kernel, stride, pad, extra = dice.choice(_LAYERS[rank])
        outputs = dice.choice([inputs // 2, inputs // 2, inputs // 2, inputs, inputs, 3])
        groups = inputs if outputs == inputs and dice.random() < 0.3 else 1
        shape = [dice.choice([1, 1, 1, 2, 4, 8]), inputs, *[_between(dice, *_SIDES[rank])] * rank]
        work = math.prod(shape) * kernel**rank * outputs / groups
        if _MULTIPLICATIONS[0] < work < _MULTIPLICATIONS[1] and math.prod(shape) < 4e6:
            layer = {
                "kernel": [kernel] * rank,
                "stride": stride,
                "pad": pad,
                "output_padding": extra,
            }
            fused = {"bias": dice.random() < 0.7, "relu": dice.random() < 0.5}
            yield {"x": shape, "out_channels": outputs, "groups": groups, **layer, **fused}


def _losses(dice: random.Random) -> Iterator[Entry]:
    while True:
        if dice.random() < 0.5:
            sides = [_between(dice, 64, 512) for _ in range(2)]
            shape = [dice.choice([1, 2, 4, 8]), dice.choice([2, 4, 19, 21, 59, 150]), *sides]
        else:
            shape = [_between(dice, 64, 4096), dice.choice([100, 1000, 8000, 21843, 30522, 50257])]
        # On rows, a plain NLL reads one score a row, and only the call would be timed.
        is_plain = len(shape) > 2 and dice.random() < 0.5
        op = "NegativeLogLikelihoodLoss" if is_plain else "SoftmaxCrossEntropyLoss"
        if _SCORES[0] < math.prod(shape) < _SCORES[1]:
            options = {
                "reduction": dice.choice(["mean", "mean", "sum", "none"]),
                "ignore_index": -100,
            }
            yield {"op": op, "scores": shape, "weight": dice.random() < 0.3, **options}


def _einsums(dice: random.Random) -> Iterator[Entry]:
    for equation, ranges in itertools.cycle(_EINSUMS.items()):
        while True:
            named = {"w": _WIDTHS, "l": _LENGTHS}
            sizes = {label: dice.choice(named.get(x, x)) for label, x in ranges.items()}
            if _MULTIPLICATIONS[0] < math.prod(sizes.values()) < _MULTIPLICATIONS[1] / 3:
                yield {"equation": equation, "sizes": sizes}
                break
