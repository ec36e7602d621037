"""PyTorch's own database of operators and samples, through the backend."""

import re
import sys

import pytest
from processes import ROOT, execute

SHARES = 50


def compiled_among(*flags):
    done = execute(sys.executable, "-m", "operator_database", *flags, cwd=ROOT / "tests")
    return len(re.findall(": compiled", done.stdout))


def test_a_seeded_sample():
    assert compiled_among("--share", 0, 150, "--samples", 3) >= 4


def test_errors_that_tracing_drops_are_still_raised():
    flags = "--only", "^(complex|multinomial|uniform) errors"
    done = execute(sys.executable, "-m", "operator_database", *flags, cwd=ROOT / "tests")
    assert done.stdout.count(" errors: ") == 3 and "wrong" not in done.stdout


@pytest.mark.parametrize("share", range(SHARES))
def test_all(share):
    assert compiled_among("--share", share, SHARES)
