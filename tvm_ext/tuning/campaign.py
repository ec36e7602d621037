"""Shares trials among layers and devices, and writes each result down."""

import dataclasses
import logging
import math
import time
from collections.abc import Sequence
from multiprocessing.connection import wait

from tvm_ext.errors import Error
from tvm_ext.options import records
from tvm_ext.options.records import Record, Records
from tvm_ext.passes.fuse.choosing import holds
from tvm_ext.support import files
from tvm_ext.support.text import milliseconds
from tvm_ext.tuning.layers import Layer
from tvm_ext.tuning.report import LayerResult
from tvm_ext.tuning.search import Search
from tvm_ext.tuning.trial import Request, Result
from tvm_ext.tuning.worker import LOST, Worker

_log = logging.getLogger(__name__)

_MAX_LOSSES = 2  # in a row, before a device is given up
_POLL_SECONDS = 0.2
_HEAD_START = 4


class Campaign:
    def __init__(
        self,
        layers: Sequence[Layer],
        searches: Sequence[Search],
        target: str,
        threads: int | None,
        held: Records,
        path: files.PathLike,
    ) -> None:
        self.layers, self._searches, self._target = layers, searches, target
        self._threads = threads
        self._path, self._lines = path, [list[Record]() for _ in layers]
        self._best: list[Record | None] = [None] * len(layers)
        self._baselines: list[Record | None] = [None] * len(layers)
        self.trials, self.history = 0, list[float]()
        numbers = {records.problem_key(layer.problem): n for n, layer in enumerate(layers)}
        for record in held:
            if holds(record, target, threads) and record.problem in numbers:
                self._learn(numbers[record.problem], record)

    def run(self, workers: list[Worker], trials: float, seconds: float) -> None:
        deadline, live = time.monotonic() + seconds, list(workers)
        while time.monotonic() < deadline:
            for worker in live:
                busy = [x.request for x in live if x.request]
                is_free = not worker.request and self.trials + len(busy) < trials
                if is_free and (request := self._next(busy)):
                    worker.start(request)
            working = [worker for worker in live if worker.request]
            if not working:
                return
            wait([worker.pipe for worker in working], _POLL_SECONDS)
            for worker in working:
                if worker.request and (result := worker.poll()):
                    request, worker.request = worker.request, None
                    worker.losses = worker.losses + 1 if result.status == LOST else 0
                    if result.status != LOST:
                        self._finish(request, result, trials)
                        continue
                    self._searches[request.layer].put_back(request.candidate)
                    if worker.losses >= _MAX_LOSSES:
                        live.remove(worker)
                        if not live:
                            raise Error(f"{result.error}; finished trials are in {self._path}")
                        _log.warning("going on with one device fewer: %s", result.error)

    def _next(self, busy: Sequence[Request]) -> Request | None:
        """A layer gets trials in proportion to its share of the model's time."""

        def claim(n: int) -> float:
            best, running = self._best[n], sum(request.layer == n for request in busy)
            if best is None:
                return 0 if running else math.inf
            taken = len(self._searches[n].trials) + running + _HEAD_START
            return self._ms(n) / taken

        for n in sorted(range(len(self.layers)), key=claim, reverse=True):
            search, best, baseline = self._searches[n], self._best[n], self._baselines[n]
            if claim(n) and not search.is_exhausted and (found := search.propose(not baseline)):
                usual = search.find(baseline) if baseline else None
                return Request(n, found, usual, best.ratio if best else 1)
        return None

    def _finish(self, request: Request, result: Result, trials: float) -> None:
        layer, candidate = self.layers[request.layer], request.candidate
        key, choice = records.problem_key(layer.problem), dict(candidate.choice)
        record = Record(
            key,
            self._target,
            candidate.implementation,
            choice,
            **vars(result),
            threads=self._threads,
        )
        self._write(request.layer, record)
        self.trials += 1
        outcome = f"failed: {result.error}" if result.error else f"{1 / record.ratio:.2f}x"
        if result.error and request.baseline is None:
            _log.warning("node %r: %s %s", layer.nodes[0], candidate.implementation, outcome)
        _log.info(
            "trial %d%s, %s: %s %s; best so far %s ms",
            self.trials,
            f" of {trials}" if trials < math.inf else "",
            layer.nodes[0],
            candidate.implementation,
            outcome,
            milliseconds(sum(map(self._ms, range(len(self.layers))))),
        )

    def _write(self, number: int, record: Record) -> None:
        records.append(self._path, record)
        self._learn(number, record)

    def _learn(self, number: int, record: Record) -> None:
        search = self._searches[number]
        if not search.find(record):
            return
        self._lines[number].append(record)
        winners = records.winners(self._lines[number])
        self._best[number] = next(iter(winners), None)
        self._baselines[number] = next((x for x in winners if x.ratio == 1), None)
        if record.status != "withdrawn":
            search.learn(record)
            is_known = all(best or x.is_exhausted for best, x in zip(self._best, self._searches))
            total = sum(map(self._ms, range(len(self.layers))))
            self.history.append(total if is_known else math.nan)

    def _ms(self, number: int) -> float:
        """The layer's best time, all its copies together, on the scale of its first timing."""
        best, baseline = self._best[number], self._baselines[number]
        ms = best.ratio * (baseline.ms or 0) if best and baseline else 0
        return ms * len(self.layers[number].nodes)

    @property
    def has_gains(self) -> bool:
        return any(best and best.ratio < 1 for best in self._best)

    @property
    def has_broken_default(self) -> bool:
        return any(
            record.status == "failed" and record.candidate == search.candidates[0].key
            for search in self._searches
            for record in search.trials
        )

    def withdraw_gains(self) -> None:
        for number in range(len(self.layers)):
            while (best := self._best[number]) and best.ratio < 1:
                self._write(number, dataclasses.replace(best, status="withdrawn"))

    def results(self) -> list[LayerResult]:
        return [
            LayerResult(
                layer.nodes,
                layer.problem.operator,
                len(search.candidates),
                len(search.trials),
                sum(record.status == "failed" for record in search.trials),
                best.baseline_ms if best else None,
                best.ms if best else None,
                best.implementation if best else "",
                best.choice if best else {},
            )
            for layer, search, best in zip(self.layers, self._searches, self._best)
        ]
