"""Implementations, their registry, and the choice among them."""

import dataclasses
import itertools
import traceback
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from tvm import tirx

from tvm_ext.errors import Error, cause, choices
from tvm_ext.hardware.machine import Machine
from tvm_ext.problems import Problem
from tvm_ext.schedules.dsl.kernel import Choice, Kernel

OPERATORS: tuple[str, ...] = ("conv", "conv_transpose", "einsum", "loss", "softmax")
# Each stands for several operators, which stay apart on a target that has no implementation.
OPERATORS += ("attention", "linear_loss", "normalisation")

USERS_PRIORITY = 100

# Knobs that `Builder` honours.
THREADING = {"threaded": (0, 1)}
UNROLLING = {"unroll": (2, 4)}
ROLLING = {"unroll": (1, 2)}  # for kernels that unroll by four unless told otherwise

# Gives None to accept a problem, or the reason not to.
Objection = Callable[[Any, Machine], str | None]
Estimates = Callable[[Any, Machine], Sequence[tuple[float, Choice]]]


@dataclass(frozen=True)
class Implementation:
    """One way to compute an operator on one kind of target.

    Attributes:
        operator: One of `OPERATORS`. "einsum" covers MatMul too.
        name: Unique within the operator and target kind.
        build: From problem, machine and choice to a `PrimFunc` of the problem's inputs and output.
            One not marked `tirx.is_scheduled` gets the default schedule.
        target_kind: TVM's name for the kind of target, "gpu" for CUDA and OpenCL, or "any".
        priority: The highest among those that apply wins. The built-in ones stay under 100.
        condition: Why the implementation cannot compute a problem, or None if it can.
        avoid: Why it should be passed over unless forced, or None.
        choices: The parameter sets that `build` accepts, the default first.
        fuses: Whether `build` honours the problem's prologue and epilogue. If not, it gets none.
        knobs: Further parameters and their values, which tuning may add to any choice. On a GPU,
            "threads" gives the implementation a machine with that block size.
    """

    operator: str
    name: str
    build: Callable[[Any, Machine, Choice], Kernel | tirx.PrimFunc]
    _: KW_ONLY
    target_kind: str = "llvm"
    priority: int = USERS_PRIORITY
    condition: Objection = lambda problem, machine: None
    avoid: Objection = lambda problem, machine: None
    choices: Callable[[Any, Machine], Sequence[Choice]] = lambda problem, machine: [{}]
    fuses: bool = False
    knobs: Mapping[str, Sequence[int]] = field(default_factory=dict, hash=False)


@dataclass(frozen=True)
class Selection:
    """The chosen implementation, why, and why not each of the others."""

    implementation: Implementation
    reason: str
    passed_over: dict[str, str]
    choice: Choice | None = None  # the default, unless a tuning record gives one


_TABLES: dict[str, list[Implementation]] = {operator: [] for operator in OPERATORS}


def declare(operator: str) -> None:
    """Starts the table of a primitive operator, unless it has one."""
    _TABLES.setdefault(operator, [])


def operators() -> list[str]:
    return list(_TABLES)


def register(implementation: Implementation) -> None:
    """Adds an implementation to its operator's table, for every later compile in this process."""
    operator, name = implementation.operator, implementation.name
    if operator not in _TABLES:
        hint = "a new primitive needs `table.declare` first"
        raise Error(f"no operator is called {operator!r}: {choices(operator, _TABLES)}; {hint}")
    kind = implementation.target_kind
    if any((known.name, known.target_kind) == (name, kind) for known in _TABLES[operator]):
        raise Error(f"{operator} already has an implementation called {name!r} for {kind}")
    _TABLES[operator].append(implementation)


def everything() -> list[Implementation]:
    return [entry for known in _TABLES.values() for entry in known]


def table(operator: str, machine: Machine) -> list[Implementation]:
    """An operator's implementations for a machine, the highest priority first."""
    kinds = ["any", machine.kind, *["gpu"] * machine.is_gpu]
    usable = [known for known in _TABLES.get(operator, []) if known.target_kind in kinds]
    return sorted(usable, key=lambda known: -known.priority)


def find(operator: str, name: str, machine: Machine) -> Implementation:
    known = {entry.name: entry for entry in table(operator, machine)}
    if name not in known:
        raise Error(f"{operator} has no implementation called {name!r}: {choices(name, known)}")
    return known[name]


def select(
    problem: Problem, machine: Machine, forced: str | None = None, off: Collection[str] = ()
) -> Selection:
    """`off` names implementations that the user turned off."""
    if forced is not None:
        entry = find(problem.operator, forced, machine)
        if objection := entry.condition(problem, machine):
            raise Error(f"the implementation {forced!r} cannot be used: {objection}")
        return Selection(entry, "forced", {})
    chosen, passed_over = None, {}
    for entry in table(problem.operator, machine):
        objection = "turned off" if entry.name in off else entry.condition(problem, machine)
        if chosen is not None:
            passed_over[entry.name] = objection or f"lower priority ({entry.priority})"
        elif objection := objection or entry.avoid(problem, machine):
            passed_over[entry.name] = objection
        else:
            chosen = entry
    if chosen is None and not passed_over:
        raise Error(f"no implementation of {problem.operator} is registered for {machine.kind}")
    if chosen is None:
        raise Error(f"no implementation of {problem.operator} applies: {passed_over}")
    return Selection(chosen, f"highest priority ({chosen.priority}) that suits", passed_over)


def offered(
    entry: Implementation, problem: Problem, machine: Machine, recorded: Choice
) -> Choice | None:
    """The choice that a record stands for. Only one of our own ever reaches a kernel.

    A record from before the implementation gained parameters gets the choice most like its own.
    """
    choices = [choice for _, choice in space(entry, problem, machine)]
    if recorded in choices:
        return recorded
    if not choices or not all(recorded.keys() < choice.keys() for choice in choices):
        return None
    return max(choices, key=lambda choice: len(choice.items() & recorded.items()))


def space(entry: Implementation, problem: Problem, machine: Machine) -> list[tuple[int, Choice]]:
    """All that tuning may try, the default first, each with the rank of the choice it extends."""
    found: dict[frozenset[tuple[str, int]], tuple[int, Choice]] = {}
    listed: dict[Machine, Sequence[Choice]] = {}
    for values in itertools.product(*((None, *values) for values in entry.knobs.values())):
        added = {name: value for name, value in zip(entry.knobs, values) if value is not None}
        variant = _variant(machine, added)
        if machine.is_gpu and added.get("threads", 0) >= machine.threads:
            continue
        if variant not in listed:
            applies = not entry.condition(problem, variant)
            listed[variant] = entry.choices(problem, variant) if applies else []
        for rank, choice in enumerate(listed[variant]):
            whole = {**choice, **added}
            found.setdefault(frozenset(whole.items()), (rank, whole))
    return list(found.values())


def _variant(machine: Machine, choice: Choice) -> Machine:
    is_set = machine.is_gpu and "threads" in choice
    return dataclasses.replace(machine, threads=choice["threads"]) if is_set else machine


def kernel(
    entry: Implementation, problem: Problem, machine: Machine, choice: Choice | None = None
) -> tuple[Kernel, Choice]:
    """The kernel for `choice` or for the default, and that choice."""
    try:
        choice = entry.choices(problem, machine)[0] if choice is None else choice
        built = entry.build(problem, _variant(machine, choice), choice)
        if not isinstance(built, Kernel | tirx.PrimFunc):
            raise TypeError(f"it must return a Kernel or a PrimFunc, not {type(built).__name__}")
    except Exception as error:
        # It may be a user's, so the place is named.
        frames = traceback.extract_tb(error.__traceback__)
        place = frames[min(1, len(frames) - 1)]
        raise Error(
            f"the {problem.operator} implementation {entry.name!r} failed at "
            f"{place.filename}:{place.lineno}: {type(error).__name__}: {cause(error)}"
        ) from error
    return (Kernel(built) if isinstance(built, tirx.PrimFunc) else built), choice


def ranked(estimates: Estimates) -> Callable[[Any, Machine], list[Choice]]:
    """Choices in the order of their estimated time."""
    return lambda problem, machine: [choice for _, choice in estimates(problem, machine)]


def slower_than(own: Estimates, rival: Estimates, name: str) -> Objection:
    """Objects when the rival's best estimate is lower."""

    def objection(problem: Any, machine: Machine) -> str | None:
        mine, theirs = (estimates(problem, machine)[0][0] for estimates in (own, rival))
        return (
            f"estimated {mine / max(theirs, 1):.2f}x the time of {name}" if theirs < mine else None
        )

    return objection
