"""Decides which runs of a program become CUDA graphs, and keeps their memory within bounds."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass

from tvm_ext.runtime.capture import MAX_BYTES, Graph

_REPEATS = 3  # of one set of sizes, before it is captured
# A capture costs tens of runs, so sizes must come this often to displace a graph that is idle.
_REPEATS_TO_DISPLACE = 64
_MAX_GRAPHS, _MAX_TOTAL_BYTES, _MAX_COUNTED = 64, 1 << 30, 4096


@dataclass
class _Candidate:
    first_run: int
    count: int = 0
    is_refused: bool = False


class Graphs:
    """Use it only in its GPU's turn."""

    def __init__(self) -> None:
        self._graphs: dict[Hashable, Graph] = {}
        self._last_runs: dict[Hashable, int] = {}
        self._candidates: dict[Hashable, _Candidate] = {}
        self._run = 0

    def next_run(self) -> None:
        self._run += 1

    def find(self, key: Hashable, capture: Callable[[], Graph | None], now: bool) -> Graph | None:
        """The graph for `key`, once that has come often enough or `now`."""
        graph = self._graphs.get(key) or self._admit(key, capture, now)
        if graph:
            self._last_runs[key] = self._run
        return graph

    def _admit(self, key: Hashable, capture: Callable[[], Graph | None], now: bool) -> Graph | None:
        if len(self._candidates) >= _MAX_COUNTED:
            self._candidates.clear()
        candidate = self._candidates.setdefault(key, _Candidate(self._run))
        candidate.count += 1
        if candidate.is_refused or (candidate.count < _REPEATS and not now):
            return None
        if not self._has_room():
            if candidate.count < _REPEATS_TO_DISPLACE and not now:
                return None
            if not self._make_room(idle_since=self._run if now else candidate.first_run):
                del self._candidates[key]
                return None
        if graph := capture():
            self._graphs[key] = graph
            del self._candidates[key]
        candidate.is_refused = graph is None
        return graph

    def _has_room(self) -> bool:
        if len(self._graphs) >= _MAX_GRAPHS:
            return False
        return sum(graph.size for graph in self._graphs.values()) + MAX_BYTES <= _MAX_TOTAL_BYTES

    def _make_room(self, idle_since: int) -> bool:
        for key, last_run in sorted(self._last_runs.items(), key=lambda item: item[1]):
            if last_run >= idle_since:
                break
            del self._graphs[key], self._last_runs[key]
            if self._has_room():
                return True
        return False
