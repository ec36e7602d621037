import os

import hypothesis
import pytest
from long_cases import is_long

# Idle pools would spin on the cores that other test processes need.
os.environ.setdefault("TVM_THREAD_POOL_SPIN_COUNT", "0")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# Each test has to reach the compiler, whose tables some of them change.
os.environ["TVM_EXT_CACHE_BYTES"] = "0"


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="add the slow cases, and more seeds")


def pytest_configure(config):
    os.environ.setdefault("TVM_EXT_CASES", "1" if config.getoption("long") else "0.5")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("long"):
        config.hook.pytest_deselected(items=[item for item in items if is_long(item)])
        items[:] = [item for item in items if not is_long(item)]


@pytest.fixture
def own_tables(monkeypatch):
    """What the test registers is gone after it."""
    from tvm_ext.strategies import table

    monkeypatch.setattr(table, "_TABLES", {op: list(x) for op, x in table._TABLES.items()})


hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(params=["cpu", "opencl", "cuda"])
def each_target(request, monkeypatch):
    """Graphs compile for each kind of target in turn. One that this machine lacks is skipped."""
    import graphs

    graphs.skip_unless_usable(request.param)
    monkeypatch.setattr(graphs.Graph, "target", request.param)
    return request.param


@pytest.fixture
def cuda_compiler():
    import tvm_ext
    from tvm_ext.hardware import nvcc

    try:
        nvcc.find()
    except tvm_ext.Error as error:
        pytest.skip(str(error))
