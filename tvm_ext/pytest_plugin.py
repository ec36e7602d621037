"""Fixtures that run a test on each `--tvm-target` and `--tvm-device`. docs/devices.md lists them.

pytest loads this module in every project, so it imports TVM only for a test that asks for it.
"""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import pytest

import tvm_ext

if TYPE_CHECKING:
    from tvm_ext.rpc.config import Device
    from tvm_ext.verify.checking import Report
    from tvm_ext.verify.remote import Remote

_OPTIONS = {
    "target": "a target to run tests on, in this process",
    "device": "a device file's name or path, to run tests on over RPC",
}


class _Place(NamedTuple):
    option: str
    name: str


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("tvm-ext")
    for option, purpose in _OPTIONS.items():
        group.addoption(f"--tvm-{option}", action="append", help=f"{purpose}; may be repeated")
        parser.addini(f"tvm_{option}s", f"each line is {purpose}", type="linelist")


def _places(config: pytest.Config) -> list[_Place]:
    given = [_Place(x, name) for x in _OPTIONS for name in config.getoption(f"tvm_{x}") or []]
    usual = [_Place(x, name) for x in _OPTIONS for name in config.getini(f"tvm_{x}s")]
    return list(dict.fromkeys(given or usual)) or [_Place("target", "cpu")]


def pytest_configure(config: pytest.Config) -> None:
    for place in _places(config):
        try:
            if place.option == "device":
                tvm_ext.device(place.name)
        except tvm_ext.Error as error:
            raise pytest.UsageError(str(error)) from None


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "_tvm_place" in metafunc.fixturenames:
        places = _places(metafunc.config)
        ids = [Path(x.name).stem if x.option == "device" else x.name for x in places]
        metafunc.parametrize("_tvm_place", places, ids=ids, indirect=True)


@pytest.fixture
def _tvm_place(request: pytest.FixtureRequest) -> _Place:
    return _Place(*request.param)


@pytest.fixture(scope="session")
def _tvm_remotes() -> Iterator[dict[_Place, "Remote"]]:
    """Kept for the session, so that a local server starts once."""
    remotes: dict[_Place, Remote] = {}
    yield remotes
    for remote in remotes.values():
        remote.close()


@pytest.fixture
def tvm_device(_tvm_place: _Place) -> "Device":
    """The device's description. For a `--tvm-target`, that of a local device with this target."""
    from tvm_ext.rpc.config import Device

    option, name = _tvm_place
    return tvm_ext.device(name) if option == "device" else Device(name, name)


@pytest.fixture
def tvm_target(tvm_device: "Device") -> Any:
    """The `tvm.target.Target`."""
    from tvm_ext.rpc.remote import device_target

    return device_target(tvm_device)


@pytest.fixture
def tvm_remote(
    _tvm_place: _Place, _tvm_remotes: dict[_Place, "Remote"], tvm_device: "Device"
) -> Iterator["Remote"]:
    """What `tvm_ext.connect` gives. The device is released after each test."""
    if _tvm_place not in _tvm_remotes:
        _tvm_remotes[_tvm_place] = tvm_ext.connect(tvm_device)
    yield _tvm_remotes[_tvm_place]
    _tvm_remotes[_tvm_place].release()


@pytest.fixture
def tvm_check(_tvm_place: _Place, tvm_remote: "Remote", tmp_path: Path) -> Callable[..., "Report"]:
    """Builds, runs and compares a model as `tvm_ext.check` does; fails the test on a mismatch."""

    def check(
        model: Any, inputs: Any = None, expected: Any = None, scopes: Any = None, **options: Any
    ) -> "Report":
        __tracebackhide__ = True
        if scopes:
            chosen = {name: options.get(name) for name in ("force", "records")}
            found = tvm_ext.memory_scopes(model, tvm_remote.target, **chosen)
            if any(found.get(node) != list(wanted) for node, wanted in scopes.items()):
                pytest.fail(f"the memory scopes are {found}, not {scopes}")
        options = {"inputs": inputs, "expected": expected, "failure_folder": tmp_path, **options}
        if _tvm_place.option == "device":
            report = tvm_remote.check(model, **options)
        else:
            report = tvm_ext.check(model, tvm_remote.target, **options)
        if not report:
            pytest.fail(str(report))
        return report

    return check
