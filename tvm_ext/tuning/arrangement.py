"""Tries a whole model with more or fewer layers channels last, and with more or fewer chains."""

import functools
import logging
import math
import time
from collections.abc import Callable

import tvm
from tvm import relax

from tvm_ext.compiler.driver import Job
from tvm_ext.compiler.faults import owning_faults
from tvm_ext.errors import Error
from tvm_ext.options import records
from tvm_ext.options.records import Record, Records
from tvm_ext.passes import pipeline
from tvm_ext.passes.fuse import joining
from tvm_ext.passes.fuse.choosing import Chooser, holds, target_key
from tvm_ext.passes.graph import Graph, Rewriter, rewrite
from tvm_ext.passes.lower import chaining
from tvm_ext.rpc.remote import RemoteDevice
from tvm_ext.support import files
from tvm_ext.tuning.trial import MARGIN, in_turns

_log = logging.getLogger(__name__)

# In hundredths of the savings that the table of costs gives.
_USUAL = {"layouts": 100, "chains": 100}
_OTHERS = (0, 400)
_TURNS = 9


class Arrangements:
    """`job_with` gives the model's job under some records, and `mod` is its module."""

    def __init__(
        self,
        remote: RemoteDevice,
        job_with: Callable[..., Job],
        mod: tvm.IRModule,
        threads: int | None,
    ) -> None:
        self._remote, self._job_with, self._mod, self._threads = remote, job_with, mod, threads
        self._target, self.key = target_key(remote.target), ""
        self._seen, self._best = [self._kernels()], self._record(_USUAL, "confirmed", 1, 1)

    def _record(self, choice: dict[str, int], status: str, ms: float, usual: float) -> Record:
        return Record(
            self.key, self._target, "biased", choice, status, ms, usual, threads=self._threads
        )

    @property
    def unchained(self) -> Record:
        return self._record(self._best.choice | {"chains": 0}, "confirmed", 1, 1)

    def _kernels(self, *chosen: Record) -> list[tuple[str, str]]:
        """What tells arrangements apart, so that only those which differ are built."""
        job, found = self._job_with(*chosen), list[tuple[str, str]]()
        chooser = Chooser(job.target, job.options)

        def start(graph: Graph, bb: relax.BlockBuilder) -> Rewriter:
            groups = chaining.chained(graph, joining.joined(graph, chooser), chooser)
            found.extend((x.node, x.match.stages[-1][0].operator) for x in groups.values())
            return lambda var: None

        with owning_faults(), job.target:
            rewrite(pipeline.prepared(self._mod, job.target, chooser), start)
        self.key = chooser.graph_key
        return sorted(found)

    def search(
        self,
        held: Records,
        path: files.PathLike,
        timer: Callable[[Records], Callable[[], float]],
        deadline: float,
    ) -> list[str]:
        """Tries each knob from the best so far, adds the trials to `held`, and gives notes."""
        baseline = functools.cache(lambda: timer(self._job_with().options.records))
        known = [x for x in held.about(self.key) if holds(x, self._target, self._threads)]
        try:
            for choice in (self._best.choice | {x: value} for x in _USUAL for value in _OTHERS):
                trial = next((x for x in known if x.choice == choice), None)
                if trial is None and time.monotonic() < deadline:
                    trial = self._tried(choice, timer, baseline)
                    if trial:
                        records.append(path, trial)
                        held.add(trial)
                if trial and trial.status == "confirmed" and trial.ratio < self._best.ratio:
                    self._best = trial
        except Error as error:
            return [f"other layouts and chains could not be timed: {error}"]
        finally:
            self._remote.release()
        changed = " and ".join(x for x, value in self._best.choice.items() if value != _USUAL[x])
        note = f"other {changed} make the whole model {1 / self._best.ratio:.2f}x as fast"
        return [f"{note}, and were recorded"] * (self._best.ratio < 1)

    def _tried(
        self,
        choice: dict[str, int],
        timer: Callable[[Records], Callable[[], float]],
        baseline: Callable[[], Callable[[], float]],
    ) -> Record | None:
        candidate = self._record(choice, "confirmed", 1, 1)
        if (kernels := self._kernels(candidate)) in self._seen:
            return None
        self._seen.append(kernels)
        _log.info("timing the whole model with %s", choice)
        own = timer(self._job_with(candidate).options.records)
        ms, usual = in_turns(own, baseline(), _TURNS, math.inf)
        is_best = ms < usual * self._best.ratio * MARGIN
        return self._record(choice, "confirmed" if is_best else "timed", ms, usual)
