"""Tuning records: one JSON object a line, described in docs/tuning.md. Nothing here needs TVM."""

import dataclasses
import functools
import json
import math
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tvm_ext.errors import Error, warn
from tvm_ext.support import files

if TYPE_CHECKING:
    from tvm_ext.problems import Problem

VERSION = 1
# A `timed` candidate was right. A `confirmed` one is the baseline, or beat it in a second timing.
# A `withdrawn` one did that too, and then slowed the whole model.
STATUSES = ("failed", "timed", "confirmed", "withdrawn")
_START = '{"tvm_ext_record":'
_MAX_LINE_BYTES = 1 << 20

Sources = files.PathLike | Sequence[files.PathLike]


def canonical(data: Any) -> str:
    return json.dumps(data, sort_keys=True)


def problem_key(problem: "Problem") -> str:
    return canonical({"operator": problem.operator, **_plain(problem)})


COSTS = canonical({"operator": "costs"})  # the problem of a device's measured table


def arrangement_key(graph: str) -> str:
    """The problem of a model's layouts and chains."""
    return canonical({"operator": "arrangement", "graph": graph})


def _plain(value: Any) -> Any:
    """Fields at their defaults are left out, so that a new field keeps old records' keys."""
    if dataclasses.is_dataclass(value):
        pairs = ((field, getattr(value, field.name)) for field in dataclasses.fields(value))
        return {f.name: _plain(x) for f, x in pairs if x != f.default and f.name != "node"}
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return [_plain(item) for item in value] if isinstance(value, tuple) else value


@dataclass(frozen=True)
class Record:
    """One trial. `problem` and `target` are canonical JSON; the times were taken in turns."""

    problem: str
    target: str
    implementation: str
    choice: dict[str, int]
    status: str
    ms: float | None = None
    baseline_ms: float | None = None
    error: str = ""
    threads: int | None = None  # None on a GPU, and in the records of earlier releases

    @property
    def candidate(self) -> tuple[str, str]:
        return self.implementation, canonical(self.choice)

    @property
    def ratio(self) -> float:
        """Unlike a time, it holds across the devices of a pool, and as their load changes."""
        return self.ms / self.baseline_ms if self.ms and self.baseline_ms else math.inf

    def line(self) -> str:
        fields = {key: value for key, value in vars(self).items() if value not in (None, "")}
        nested = {key: json.loads(fields[key]) for key in ("problem", "target")}
        return json.dumps({"tvm_ext_record": VERSION, **fields, **nested})


class Records:
    """The records of some files, by problem and target."""

    def __init__(self, sources: Sources | None = None) -> None:
        listed = [sources] if isinstance(sources, str | os.PathLike) else sources or []
        if not isinstance(listed, Sequence) or not all(
            isinstance(x, str | os.PathLike) for x in listed
        ):
            raise Error(f"records are a path or a list of paths, not {sources!r}")
        self._by_problem: dict[str, list[Record]] = defaultdict(list)
        self._all: list[Record] = []
        for source in listed:
            for record in _read(files.existing_file(source)):
                self.add(record)

    def add(self, record: Record) -> None:
        self._by_problem[record.problem].append(record)
        self._all.append(record)

    def __iter__(self) -> Iterator[Record]:
        return iter(self._all)

    def trials(self, problem: "Problem") -> list[Record]:
        return self.about(problem_key(problem))

    def about(self, key: str) -> list[Record]:
        return self._by_problem.get(key, [])

    @classmethod
    def of(cls, listed: Iterable[Record]) -> "Records":
        held = cls()
        for record in listed:
            held.add(record)
        return held

    def decisive(self) -> list[Record]:
        """Those that can change a choice: the confirmed ones, and what speaks against them."""
        confirmed = {(x.problem, x.candidate) for x in self if x.status == "confirmed"}
        return [x for x in self if x.status != "timed" and (x.problem, x.candidate) in confirmed]


def winners(trials: Sequence[Record]) -> list[Record]:
    """The confirmed candidates that no line speaks against, best first, in any order of lines."""
    barred = {x.candidate for x in trials if x.status in ("failed", "withdrawn")}
    confirmed = [x for x in trials if x.status == "confirmed" and x.candidate not in barred]
    return sorted(confirmed, key=lambda record: (record.ratio, record.candidate))


def append(path: files.PathLike, record: Record) -> None:
    """On disk when it returns. Several tuners may share a file."""
    import fcntl  # which Windows lacks, and the command line has to start there to say so

    with files.writing(path), open(path, "ab+") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        file.seek(max(0, file.seek(0, os.SEEK_END) - 1))
        torn = file.read(1) not in (b"", b"\n")
        file.write(b"\n" * torn + record.line().encode() + b"\n")
        file.flush()
        os.fsync(file.fileno())


def is_utf8(path: files.PathLike) -> bool:
    """A shell on Windows may save merged files as UTF-16, which can be read but not added to."""
    return _encoding(Path(path)).startswith("utf-8")


def _encoding(path: Path) -> str:
    with path.open("rb") as file:
        return json.detect_encoding(file.read(4))


def _read(path: Path) -> Iterator[Record]:
    torn = []
    with path.open(encoding=_encoding(path), errors="replace") as file:
        for number, line in enumerate(iter(functools.partial(file.readline, _MAX_LINE_BYTES), "")):
            # A file that was joined to one with no final line end has two records on a line.
            first, *rest = line.split(_START)
            for piece in (first, *(_START + piece for piece in rest)):
                if not (text := piece.strip(" \t\r\n\0\x1a\ufeff")):
                    continue
                try:
                    yield parsed(json.loads(text))
                except (ValueError, RecursionError):
                    if not _START.startswith(text[: len(_START)]):
                        raise Error(f"{path}: line {number + 1} is not a tuning record") from None
                    torn.append(number + 1)
                except Error as error:
                    raise Error(f"{path}: line {number + 1} {error}") from None
    if torn:
        warn(f"{path}: line {torn[0]} is cut short, and is passed over")


def _migrated(problem: dict[str, Any]) -> dict[str, Any]:
    """A problem in today's words. Releases up to 0.1 wrapped a layer whose channels are last."""
    if isinstance(plain := problem.get("plain"), dict):
        renamed = {"levels": "quantisation", "dtype": "output_dtype"}
        own = {renamed.get(x, x): y for x, y in problem.items() if x != "plain" and y != "float32"}
        return plain | own | {"channels_last": True}
    epilogue = problem.get("epilogue")
    operands = epilogue.get("operands") if isinstance(epilogue, dict) else None
    for operand in operands if isinstance(operands, list) else ():
        if (
            isinstance(operand, dict)
            and "first" in operand
            and isinstance(operand.get("shape"), list)
        ):
            rank = len(operand["shape"])
            operand |= {"firsts": [*[0] * (rank - 1), operand.pop("first")], "steps": [1] * rank}
    return problem


def parsed(data: Any) -> Record:
    version = data.get("tvm_ext_record") if isinstance(data, dict) else None
    if type(version) is not int or version < 1:
        raise Error("is not a tuning record")
    if version > VERSION:
        raise Error(f"has version {version}, and this tvm-ext reads up to {VERSION}: upgrade it")
    kinds = {"problem": dict, "target": dict, "implementation": str, "choice": dict, "status": str}
    for key, kind in kinds.items():
        if not isinstance(data.get(key), kind):
            raise Error(f"has no valid {key!r}")
    if data["status"] not in STATUSES:
        raise Error(f"has the unknown status {data['status']!r}")
    if not all(type(value) is int for value in data["choice"].values()):
        raise Error("has a 'choice' that is not all whole numbers")
    for key in () if data["status"] == "failed" else ("ms", "baseline_ms"):
        if type(data.get(key)) not in (int, float) or not 0 < data[key] < 1e12:
            raise Error(f"has no valid {key!r}")
    if (threads := data.get("threads")) is not None and (type(threads) is not int or threads < 0):
        raise Error("has no valid 'threads'")
    ms, usual = (None, None) if data["status"] == "failed" else (data["ms"], data["baseline_ms"])
    problem, target = canonical(_migrated(data["problem"])), canonical(data["target"])
    candidate, error = (data["implementation"], data["choice"]), str(data.get("error", ""))
    return Record(problem, target, *candidate, data["status"], ms, usual, error, threads)
