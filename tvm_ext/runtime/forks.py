"""Makes a fork wait for the runs of other threads, whose locks a child would never see released."""

import os
import threading
import weakref


class _Section:
    """One thread's. A lock of its own keeps threads from waiting for one another."""

    def __init__(self) -> None:
        self.lock, self._depth = threading.RLock(), 0

    def __enter__(self) -> None:
        if not self._depth and _FORKING.locked():
            with _FORKING:  # else a busy thread could take its lock again before the fork does
                pass
        self.lock.acquire()
        self._depth += 1

    def __exit__(self, *exception: object) -> None:
        self._depth -= 1
        self.lock.release()


class _Thread(threading.local):
    def __init__(self) -> None:
        self.section = _Section()
        with _FORKING:
            _SECTIONS.add(self.section)


_FORKING = threading.Lock()
_SECTIONS = weakref.WeakSet[_Section]()
_HELD: list[_Section] = []
_THREAD = _Thread()


def postponed() -> _Section:
    """A block in which no other thread forks."""
    return _THREAD.section


def _before() -> None:
    _FORKING.acquire()
    for section in list(_SECTIONS):
        section.lock.acquire()
        _HELD.append(section)


def _after() -> None:
    while _HELD:
        _HELD.pop().lock.release()
    _FORKING.release()


os.register_at_fork(before=_before, after_in_parent=_after, after_in_child=_after)
