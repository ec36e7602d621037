"""The search, on a made-up device whose times are a function of the parameters."""

import math

import numpy as np

import tvm_ext
from tvm_ext.hardware import targets
from tvm_ext.options.records import Record
from tvm_ext.problems import Softmax, TensorSpec
from tvm_ext.tuning.layers import Layer
from tvm_ext.tuning.search import Search

SPACE = [{"a": a, "b": b, "c": c} for a in range(12) for b in range(12) for c in range(12)]


def best_found(strategy, seed):
    order = np.random.default_rng(seed).permutation(SPACE).tolist()
    entry = tvm_ext.Implementation("softmax", "x", None, choices=lambda *_: order)
    layer = Layer(Softmax(TensorSpec((4,), "float32"), 0, False), {}, [entry])
    search = Search(layer, targets.machine(tvm_ext.target()), strategy, [seed])
    for n in range(40):
        choice = search.propose(needs_baseline=n == 0).choice
        ms = 0.3 + math.dist(choice.values(), (9, 2, 5)) / 4
        search.learn(Record("", "", "x", choice, "timed", ms, 1))
    assert len({record.candidate for record in search.trials}) == 40
    return min(record.ms for record in search.trials)


def test_xgboost_finds_better_parameters_than_chance():
    guided, blind = (np.mean([best_found(x, n) for n in range(6)]) for x in ("xgboost", "random"))
    assert guided < 0.9 * blind
