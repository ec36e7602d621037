"""Chooses each problem's implementation: as forced, from a tuning record, or by priority."""

import dataclasses
import functools
import hashlib
import json

import tvm
from tvm.target import Target

from tvm_ext import problems
from tvm_ext.errors import Error, warn
from tvm_ext.hardware import costs, targets
from tvm_ext.ir.tensors import op_name
from tvm_ext.options import Options, records
from tvm_ext.passes.graph import bindings_of
from tvm_ext.problems import Problem
from tvm_ext.strategies import table


def target_key(target: Target) -> str:
    """The target as a record has it."""
    return records.canonical(json.loads(str(target)))


def holds(record: records.Record, target: str, threads: int | None) -> bool:
    """Whether a record was made for a machine that kernels cannot tell from this one."""
    return _facts(record.target) == _facts(target) and record.threads in (None, threads)


@functools.lru_cache(64)
def _facts(target: str) -> object:
    try:
        resolved = targets.target(target)
    except Error:
        return target
    machine = targets.machine(resolved)
    if not machine.is_gpu:
        return targets.architecture(resolved), machine.vector_bytes, machine.cores, machine.core
    return dataclasses.replace(machine, is_on_cpu=False)


def threads_key(target: Target, threads: int | None) -> int | None:
    """The thread count as a record has it: 0 for a device's default, if the target names none."""
    if target.kind.name != "llvm":
        return None
    return threads or int(target.attrs.get("num-cores", 0))


class Chooser:
    def __init__(self, target: Target, options: Options, reports_later: bool = False) -> None:
        self.options, machine = options, targets.machine(target)
        self._target, self._threads = target_key(target), threads_key(target, options.threads)
        is_usual = machine.is_gpu and options.precision == "int16"  # which only a CPU gains from
        self.machine = dataclasses.replace(
            machine,
            precision=machine.precision if is_usual else options.precision,
            reports_later=reports_later,
            core=self._core(machine.core),
        )
        # Factors of what channels-last layers and chains are estimated to save.
        self.layout_bias = self.chain_bias = 1.0
        self.graph_key = ""
        self._select = functools.cache(table.select)
        self._recorded = functools.cache(self._look_up)
        for operator in set(options.force) & set(table.operators()):
            table.find(operator, options.force[operator], self.machine)

    def _core(self, usual: costs.Core) -> costs.Core:
        """A table holds for any number of threads."""
        trials = self.options.records.about(records.COSTS)
        fitting = [x for x in trials if holds(x, self._target, x.threads)]
        if trials and not fitting:
            warn(f"a measured table of costs is passed over: {self._misfit(trials)}")
        for record in records.winners(fitting):
            if all(0 < record.choice.get(name, 0) < 1e9 for name in costs.MEASURED):
                return costs.measured(usual, record.choice)
            warn(f"a measured table of costs is passed over: it needs positive {costs.MEASURED}")
        return usual

    def meet(self, mod: tvm.IRModule) -> None:
        """Takes up the arrangement that tuning found for this graph, whatever its weights are."""
        operators = " ".join(op_name(binding.value) for binding in bindings_of(mod))
        self.graph_key = records.arrangement_key(
            hashlib.sha256(operators.encode()).hexdigest()[:16]
        )
        trials = self.options.records.about(self.graph_key)
        for record in records.winners([x for x in trials if holds(x, self._target, self._threads)])[
            :1
        ]:
            biases = (min(max(record.choice.get(x, 100), 0), 10_000) for x in ("layouts", "chains"))
            self.layout_bias, self.chain_bias = (x / 100 for x in biases)

    def covers(self, operator: str) -> bool:
        return bool(table.table(operator, self.machine))

    def names(self, operator: str) -> list[str]:
        return [entry.name for entry in table.table(operator, self.machine)]

    def recorded(self, node: str, problem: Problem) -> records.Record | None:
        """What tuning found to be quicker than the default."""
        found, _ = self._recorded(problem, self.allowed(node, problem))
        return found[1] if found and found[1].ratio < 1 else None

    def by_rule(self, node: str, problem: Problem) -> table.Selection:
        forced = self.options.forced(node, problem.operator)
        try:
            return self._select(problem, self.machine, forced, self.options.off)
        except Error as error:
            raise Error(f"node {node!r}: {error}") from None

    def allowed(self, node: str, problem: Problem) -> tuple[table.Implementation, ...]:
        """The implementations that may take a problem which has absorbed its neighbours."""
        return tuple(
            entry
            for entry in table.table(problem.operator, self.machine)
            if self.options.forced(node, problem.operator) == entry.name
            or not (self.options.forced(node, problem.operator) or entry.name in self.options.off)
            if entry.fuses or not problems.is_fused(problem)
        )

    def tuned(self, node: str, problem: Problem, usual: table.Selection) -> table.Selection:
        """`usual`, unless a record has a better choice."""
        found, notes = self._recorded(problem, self.allowed(node, problem))
        for note in notes:
            warn(f"node {node!r}: a tuning record is passed over: {note}")
        remarks = {"the tuning record": notes[0]} if notes else {}
        if found is None:
            return dataclasses.replace(usual, passed_over=usual.passed_over | remarks)
        entry, record = found
        reason = f"tuning record: {record.ms:.3g} ms, {1 / record.ratio:.2f}x its baseline's speed"
        return table.Selection(entry, reason, remarks, record.choice)

    def _look_up(
        self, problem: Problem, allowed: tuple[table.Implementation, ...]
    ) -> tuple[tuple[table.Implementation, records.Record] | None, list[str]]:
        trials, notes = self.options.records.trials(problem), []
        known = {entry.name: entry for entry in table.table(problem.operator, self.machine)}
        fitting = [x for x in trials if holds(x, self._target, self._threads)]
        if trials and not fitting:
            notes.append(self._misfit(trials))
        for record in records.winners(fitting):
            entry = known.get(record.implementation)
            if entry is None:
                notes.append(f"the implementation {record.implementation!r} no longer exists")
            elif entry in allowed:
                choice = table.offered(entry, problem, self.machine, record.choice)
                if choice is not None:
                    return (entry, dataclasses.replace(record, choice=dict(choice))), notes[:1]
                notes.append(f"{entry.name!r} does not offer its parameters {record.choice}")
        return None, notes[:1]

    def _misfit(self, trials: list[records.Record]) -> str:
        for other in (x for x in trials if holds(x, self._target, x.threads)):
            theirs, ours = (n or "the device's default" for n in (other.threads, self._threads))
            return f"its thread count is {theirs}, and this model's is {ours}"
        return f"it is for another target, {trials[0].target}"
