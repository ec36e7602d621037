"""The cheapest way to give each of many things one of two labels."""

import itertools
import math
from collections import defaultdict, deque
from collections.abc import Hashable, Iterable

YES, NO = "yes", "no"  # things whose labels are fixed


class Labelling:
    """Finds a minimum cut, by Dinic's algorithm. Costs are whole numbers."""

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {YES: 0, NO: 1}
        self._room: dict[int, dict[int, float]] = defaultdict(lambda: defaultdict(float))

    def _join(self, a: Hashable, b: Hashable, cost: float) -> None:
        """`cost` is paid if `a` is labelled yes and `b` no."""
        first, second = (self._numbers.setdefault(x, len(self._numbers)) for x in (a, b))
        self._room[first][second] += cost
        self._room[second][first] += 0

    def prefer(self, thing: Hashable, gain: int) -> None:
        """What is saved if it is labelled yes, or lost if that is negative."""
        self._join(YES, thing, max(gain, 0))
        self._join(thing, NO, max(-gain, 0))

    def tie(self, things: Iterable[Hashable], cost: int) -> None:
        """`cost` is paid once, unless they all get the same label."""
        some, every = object(), object()
        self._join(some, every, cost)
        for thing in things:
            self._join(thing, some, math.inf)
            self._join(every, thing, math.inf)

    def solve(self) -> set[Hashable]:
        """Those labelled yes: as many as the least cost allows."""
        while 0 in (distances := self._distances_to_no()):
            while self._push(distances):
                pass
        return {thing for thing, n in self._numbers.items() if n not in distances}

    def _distances_to_no(self) -> dict[int, int]:
        distances, queue = {1: 0}, deque([1])
        while queue:
            for other in self._room[here := queue.popleft()]:
                if other not in distances and self._room[other][here] > 0:
                    distances[other] = distances[here] + 1
                    queue.append(other)
        return distances

    def _push(self, distances: dict[int, int]) -> bool:
        """Fills one shortest path. Dead ends are taken out of `distances`."""
        path = [0]
        while path and (here := path[-1]) != 1:
            ways = (x for x, room in self._room[here].items() if room > 0)
            if (
                step := next((x for x in ways if distances.get(x) == distances[here] - 1), None)
            ) is None:
                del distances[path.pop()]
            else:
                path.append(step)
        edges = list(itertools.pairwise(path))
        flow = min((self._room[a][b] for a, b in edges), default=0)
        for a, b in edges:
            self._room[a][b] -= flow
            self._room[b][a] += flow
        return bool(path)
