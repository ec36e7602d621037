"""Runs a random case with a random choice of parameters."""

import dataclasses

from graphs import RTOL, assert_agrees

import tvm_ext
from tvm_ext.strategies import table


def prefer(monkeypatch, random, name):
    """The implementation `name` wins wherever it can, and every one may take any of its choices."""

    def shuffled(entry):
        def choices(problem, machine):
            listed = [x for _, x in table.space(entry, problem, machine) if "threads" not in x]
            return listed[random.integers(len(listed)) if random.random() < 0.5 else 0 :]

        changes = {"priority": 99, "avoid": lambda *_: None} if entry.name == name else {}
        return dataclasses.replace(entry, choices=choices, **changes)

    tables = {op: [shuffled(entry) for entry in known] for op, known in table._TABLES.items()}
    monkeypatch.setattr(table, "_TABLES", tables)


def verify_case(case, rtol=None):
    """Winograd rounds more, so it takes part only where a tolerance is given."""
    model = case.compile(winograd=bool(rtol))
    outputs = model.run(case.feeds)
    try:
        assert_agrees(outputs, case.expected(), rtol)
    except AssertionError:
        # The terms of a sum of few outputs can cancel, which `check` allows for.
        assert outputs[0].size < 100 or case.dtype != "float32"
        options = {"reference": "float64", "rtol": RTOL.get(case.dtype, 0), "locate": False}
        report = tvm_ext.check(model, inputs=case.feeds, **options)
        assert report, report
