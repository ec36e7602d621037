"""The pytest plugin, as a user's suite meets it."""

import sys

import pytest
import samples
from processes import ROOT, execute


def run_pytest(*arguments, **options):
    return execute(sys.executable, "-m", "pytest", "-p", "no:cacheprovider", *arguments, **options)


@pytest.mark.parametrize("operator", samples.OPERATORS)
def test_operator(tvm_check, operator):
    g = samples.OPERATORS[operator]()
    tvm_check(g.model(), g.feeds)


def test_memory_scopes_are_asserted(tvm_check):
    model = samples.conv_transpose().model()
    with pytest.raises(pytest.fail.Exception, match=r"the memory scopes are .*'global'"):
        tvm_check(model, scopes={"up": ["global.texture"]})


def test_the_example_suite_under_xdist():
    places = "--tvm-target=cpu", "--tvm-device=local-cpu"
    output = run_pytest(ROOT / "examples/suite", *places, "-n2", "-v").stdout
    assert "8 passed" in output and "[local-cpu-2]" in output and "[cpu-2]" in output


def test_a_mismatch_fails_the_test_and_other_suites_load_no_tvm(tmp_path):
    suite = (ROOT / "examples/suite/test_my_layers.py").read_text().replace("@ a.T", "@ a.T + 1")
    (tmp_path / "test_b.py").write_text(suite)
    (tmp_path / "test_a.py").write_text(
        "import sys\ndef test_own(): assert 'tvm' not in sys.modules"
    )
    output = run_pytest("-k", "own", cwd=tmp_path, status=1).stdout
    assert "1 failed, 1 passed" in output and "4 of 4 elements differ" in output


def test_an_unknown_device_stops_the_run(tmp_path):
    done = run_pytest("--tvm-device=local-cpus", cwd=tmp_path, status=4)
    assert "did you mean 'local-cpu'" in done.stderr
