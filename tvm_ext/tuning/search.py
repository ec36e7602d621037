"""Proposes a layer's next candidate.

MetaSchedule's features come from TIR blocks, which our kernels lack. So xgboost sees a candidate's
parameters, and its rank under the implementation's own estimate.
"""

import itertools
import math
from collections.abc import Sequence

import numpy as np
import xgboost

from tvm_ext.hardware.machine import Machine
from tvm_ext.options.records import Record
from tvm_ext.strategies import table
from tvm_ext.tuning.layers import Candidate, Layer

STRATEGIES = ("xgboost", "random")
_WARM_UP = 6  # trials before the first model
_EXPLORING = 0.1
_WORST = 4.0  # the ratio that stands for a failure, and past which slowness tells nothing more
_TREES = 40
_BOOSTING = {"max_depth": 4, "eta": 0.2, "min_child_weight": 0.1, "lambda": 0.5, "nthread": 1}
_BOOSTING |= {"subsample": 0.8, "colsample_bynode": 0.7, "verbosity": 0, "max_bin": 64}


class Search:
    def __init__(self, layer: Layer, machine: Machine, strategy: str, seed: Sequence[int]) -> None:
        spaces = [_candidates(entry, layer, machine) for entry in layer.implementations]
        self.candidates = list(itertools.chain(*spaces))
        self._index = {candidate.key: n for n, candidate in enumerate(self.candidates)}
        self._defaults = [self._index[space[0].key] for space in spaces if space]
        self._strategy, self._random = strategy, np.random.default_rng(seed)
        self._features = _features(self.candidates)
        # Trees correct this guess: the estimate's order is roughly right, and knobs rarely help.
        self._prior = np.array(
            [0.04 * math.log1p(x.rank) + 0.06 * x.knobs for x in self.candidates]
        )
        self._untried = np.ones(len(self.candidates), bool)
        self._scores: dict[int, float] = {}
        self.trials: list[Record] = []

    @property
    def is_exhausted(self) -> bool:
        return not self._untried.any()

    def find(self, record: Record) -> Candidate | None:
        n = self._index.get(record.candidate)
        return None if n is None else self.candidates[n]

    def learn(self, record: Record) -> None:
        if (n := self._index.get(record.candidate)) is not None:
            self.trials.append(record)
            self._untried[n] = False
            self._scores[n] = math.log(min(record.ratio, _WORST))

    def put_back(self, candidate: Candidate) -> None:
        self._untried[self._index[candidate.key]] = True

    def propose(self, needs_baseline: bool) -> Candidate | None:
        """Each implementation's default comes first. Only one of those can be the baseline."""
        defaults = [n for n in self._defaults if self._untried[n]]
        open_ones = np.flatnonzero(self._untried)
        if defaults and (needs_baseline or self._strategy != "random"):
            n = defaults[0]
        elif needs_baseline or not open_ones.size:
            self._untried[:] = False
            return None
        elif self._strategy == "random":
            n = self._random.choice(open_ones)
        elif len(self._scores) < _WARM_UP or self._random.random() < _EXPLORING:
            odds = np.exp(-35 * self._prior[open_ones])
            n = self._random.choice(open_ones, p=odds / odds.sum())
        else:
            n = open_ones[self._predict(open_ones).argmin()]
        self._untried[n] = False
        return self.candidates[n]

    def _predict(self, wanted: np.ndarray) -> np.ndarray:
        """Each fit sees another sample of the trials, so that proposals spread over the doubt."""
        known, scores = list(self._scores), np.array(list(self._scores.values()))
        # Telling the quick candidates apart matters most.
        weights = np.exp(scores.min() - scores) * self._random.exponential(size=len(known))
        data = xgboost.DMatrix(
            self._features[known], scores - self._prior[known], weight=weights, nthread=1
        )
        settings = _BOOSTING | {"seed": int(self._random.integers(1 << 30))}
        model = xgboost.train(settings, data, _TREES)
        predicted = model.inplace_predict(self._features[wanted]) + self._prior[wanted]
        return predicted + self._random.normal(0, 0.005, wanted.size)


def _candidates(entry: table.Implementation, layer: Layer, machine: Machine) -> list[Candidate]:
    try:
        listed = table.space(entry, layer.problem, machine)
    except Exception:
        # A user's implementation that cannot list its choices costs the one trial that says so.
        listed = [(0, {})]
    return [
        Candidate(entry.name, x, rank, len(x.keys() & entry.knobs.keys())) for rank, x in listed
    ]


def _features(candidates: Sequence[Candidate]) -> np.ndarray:
    """Tile sides act through their products, so each pair of parameters is a feature too."""
    names = sorted({name for candidate in candidates for name in candidate.choice})
    kinds = sorted({candidate.implementation for candidate in candidates})
    values = np.array([[x.choice.get(name, -1) for name in names] for x in candidates], np.float32)
    columns = [[x.rank for x in candidates], *values.T]
    columns += [[x.implementation == kind for x in candidates] for kind in kinds]
    columns += [a * b for a, b in itertools.combinations(np.maximum(values.T, 0), 2)]
    return np.array(columns, np.float32).T
