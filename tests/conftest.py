import os
import shutil

import cuda_stand_in
import hypothesis
import pytest
from long_cases import long_ones, seed

# NumPy's own threads would only compete with the other test processes.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="add the slow cases, and more seeds")
    parser.addoption("--fenced", action="store_true", help="give every test the fixture `fenced`")


def pytest_configure(config):
    cuda_stand_in.install()
    os.environ.setdefault("TVM_EXT_CASES", "1" if config.getoption("long") else "0.25")


def pytest_report_header(config):
    return None if config.getoption("long") else f"the sample of cases: TVM_EXT_SAMPLE={seed()}"


def pytest_collection_modifyitems(config, items):
    if not config.getoption("long"):
        left_out = long_ones([item.nodeid for item in items])
        config.hook.pytest_deselected(items=[item for item in items if item.nodeid in left_out])
        items[:] = [item for item in items if item.nodeid not in left_out]


@pytest.fixture(scope="session", autouse=True)
def cache_folder(tmp_path_factory):
    """The compile cache is on, so models run from their linked library, as they do for users."""
    folder = tmp_path_factory.mktemp("cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TVM_EXT_CACHE", str(folder))
        patch.delenv("TVM_EXT_CACHE_BYTES", raising=False)
        yield folder


@pytest.fixture(autouse=True)
def no_cached_models(cache_folder):
    """Each test has to reach the compiler, since some alter it."""
    shutil.rmtree(cache_folder / "models", ignore_errors=True)


@pytest.fixture(autouse=True)
def all_cpus():
    """TVM's own pool, which some tests use, pins its caller. Later tests would get one thread."""
    allowed = os.sched_getaffinity(0)
    yield
    os.sched_setaffinity(0, allowed)


@pytest.fixture(autouse=True)
def one_cuda_architecture(monkeypatch, request):
    """The stand-in reads only the newest one's PTX, and each other one takes nvcc as long."""
    if cuda_stand_in.install() and "cuda_compiler" not in request.fixturenames:
        from tvm_ext.hardware import nvcc

        assemble = nvcc.fatbin
        monkeypatch.setattr(nvcc, "fatbin", lambda source, names: assemble(source, names[-1:]))


@pytest.fixture
def fenced(monkeypatch):
    """A CPU kernel that touches memory outside its tensors ends the process."""
    import fences

    fences.install(monkeypatch)


@pytest.fixture(autouse=True)
def fenced_on_request(request):
    if request.config.getoption("fenced"):
        request.getfixturevalue("fenced")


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
