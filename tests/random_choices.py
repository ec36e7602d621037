"""Runs a random case with a random choice of parameters, and proves which kernel computed it."""

import dataclasses

import numpy as np
from graphs import RTOL, assert_agrees

import tvm_ext
from tvm_ext.strategies import table
from tvm_ext.verify.reference.compare import typical_magnitude
from tvm_ext.verify.reference.evaluator import evaluator

_WINOGRAD_RTOL = 6e-5
_FEW_OUTPUTS = 100
# A kernel may refuse a case, as `gemm` does one with a single operand. Then another is drawn.
_MAX_DRAWS, _SEED_STEP = 12, 1_000_003


class Trial:
    """Makes the implementation `kernel`, such as "einsum.gemm", win wherever it can."""

    def __init__(self, monkeypatch, random, folder, kernel):
        self.random, self.folder, self.kernel, self.built = random, folder, kernel, set()
        tables = {op: list(map(self._altered, known)) for op, known in table._TABLES.items()}
        monkeypatch.setattr(table, "_TABLES", tables)

    def _altered(self, entry):
        name = f"{entry.operator}.{entry.name}"

        def choices(problem, machine):
            listed = [x for _, x in table.space(entry, problem, machine) if "threads" not in x]
            return listed[self.random.integers(len(listed)) if self.random.random() < 0.5 else 0 :]

        def build(*arguments):
            self.built.add(name)
            return entry.build(*arguments)

        changes = {"priority": 99, "avoid": lambda *_: None} if name == self.kernel else {}
        return dataclasses.replace(entry, choices=choices, build=build, **changes)

    def verify(self, make_case, seed):
        """Checks the cases of `seed` up to the first that the kernel takes."""
        for draw in range(_MAX_DRAWS):
            self._verify_case(make_case(seed + draw * _SEED_STEP))
            if self.kernel in self.built or self.kernel is None:
                return
        raise AssertionError(f"{self.kernel} took none of the cases, which ran on {self.built}")

    def _verify_case(self, case):
        self.built.clear()
        # A loaded model runs the linked library, and has no compiler to fall back on.
        case.compile().save(self.folder / "case.tvmx", source=False)
        outputs = tvm_ext.load(self.folder / "case.tvmx").run(case.feeds)
        expected = case.expected()
        assert len(outputs) == len(expected)
        for n, (got, wanted) in enumerate(zip(outputs, expected)):
            rtol = RTOL.get(wanted.dtype.name, 0)
            if any(name.endswith(".winograd") for name in self.built):
                rtol = max(rtol, _WINOGRAD_RTOL)
            is_few = rtol and wanted.size < _FEW_OUTPUTS
            atol = rtol * _size_without_luck(case, n, wanted) if is_few else None
            assert_agrees([got], [wanted], rtol, atol)


def _size_without_luck(case, output, wanted):
    """The typical size of an output over other signs of the inputs.

    Rounding follows the size of a sum's terms. Many outputs show that size, but a few may all
    have cancelled by chance.
    """
    random, evaluate, sizes = np.random.default_rng(0), evaluator(case.model()), []
    for _ in range(4):
        feeds = {
            name: np.where(random.random(x.shape) < 0.5, x, -x) if "float" in x.dtype.name else x
            for name, x in case.feeds.items()
        }
        sizes.append(typical_magnitude(evaluate(feeds)[output]))
    return max(typical_magnitude(wanted), np.median(sizes))
