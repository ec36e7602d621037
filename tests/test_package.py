"""The package as a whole: what it exposes, and that each kind of install works."""

import importlib.util
import os
import re
import shutil
import sys

import onnx
import pytest
from graphs import Graph
from processes import ROOT, execute, python

import tvm_ext


def test_only_the_public_modules_are_at_the_top():
    modules = {path.stem for path in (ROOT / "tvm_ext").glob("*.py")}
    assert modules == {"__init__", "__main__", "backend", "errors", "problems", "pytest_plugin"}


@pytest.mark.parametrize("folder", ["tests", "examples", "docs"])
def test_the_rest_of_the_checkout_is_no_part_of_the_package(folder):
    assert importlib.util.find_spec(f"tvm_ext.{folder}") is None


def test_importing_is_lazy():
    code = "import sys, tvm_ext; print({'tvm', 'onnx', 'numpy'} & set(sys.modules))"
    assert python(code) == "set()\n"


def test_every_public_name_exists_and_is_documented():
    manual = (ROOT / "docs/api.md").read_text()
    for name in tvm_ext.__all__:
        assert getattr(tvm_ext, name).__doc__
        assert f"tvm_ext.{name}" in manual


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """The working tree's packages, as a repository of their own."""
    clone = tmp_path_factory.mktemp("clone")
    listed = execute("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in listed.stdout.splitlines():
        if (ROOT / name).exists():
            (clone / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, clone / name, follow_symlinks=False)
    author = "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    for command in (["init"], ["add", "."], [*author, "commit", "-m", "Copy"]):
        execute("git", *command, cwd=clone)
    return clone


@pytest.mark.parametrize("source", ["zip", "git"])
def test_install_runs_outside_the_checkout(clone, source, tmp_path):
    pip, site, requirement = (sys.executable, "-m", "pip"), tmp_path / "site", f"git+file://{clone}"
    if source == "zip":  # in which the links become plain files
        execute("git", "archive", "--prefix=main/", "-o", tmp_path / "main.zip", "HEAD", cwd=clone)
        execute(*pip, "wheel", "--no-deps", "-w", tmp_path, tmp_path / "main.zip")
        (requirement,) = tmp_path.glob("*.whl")
    execute(*pip, "install", "--no-deps", "--target", site, requirement)
    assert {x.name for x in site.iterdir() if x.suffix != ".dist-info"} == {"bin", "tvm_ext"}
    sources = {
        x.name for x in clone.rglob("*") if x.suffix in (".py", ".json", ".toml", ".cc", ".h")
    }
    unshipped = ("docs", "examples", "tests")
    elsewhere = {x.name for folder in unshipped for x in (clone / folder).rglob("*")}
    assert sources - elsewhere - {"pyproject.toml", "setup.py"} <= {x.name for x in site.rglob("*")}
    g = Graph()
    g.Einsum(g.input(g.normal(3, 4)), g.normal(4, 5), equation="ij,jk")
    onnx.save(g.model(), tmp_path / "m.onnx")
    code = """
        import sys, tvm_ext, tvm_ext.schedules.cpu
        print(bool(tvm_ext.check(sys.argv[1])), tvm_ext.schedules.cpu.__file__)
    """
    # Python started in a checkout finds that one's package before the installed one.
    for folder, home in ((tmp_path, site), (clone, clone)):
        options = {"cwd": folder, "env": os.environ | {"PYTHONPATH": str(site)}}
        assert python(code, tmp_path / "m.onnx", **options).startswith(f"True {home}")


def test_the_lowest_declared_versions_work(tmp_path):
    declared = (ROOT / "pyproject.toml").read_text()
    bounds = re.findall(r'"(numpy|onnx|onnxruntime)>=([\d.]+)"', declared)
    pins = [f"{name}=={version}" for name, version in bounds]
    assert len(pins) == 3
    execute(sys.executable, "-m", "pip", "install", "--no-deps", "--target", tmp_path, *pins)
    tests = "runtime/test_running.py", "frontend/test_model_files.py", "test_released.py"
    options = {"cwd": ROOT / "tests", "env": os.environ | {"PYTHONPATH": f"{tmp_path}:{ROOT}"}}
    execute(sys.executable, "-m", "pytest", "-q", *tests, **options)


@pytest.mark.parametrize(("platform", "name"), [("win32", "Windows"), ("darwin", "macOS")])
def test_another_system_gets_one_sentence(platform, name):
    code = f"""
        import contextlib, os, random, subprocess, numpy, tvm_ext
        sys.modules["fcntl"] = sys.modules["resource"] = None
        del os.register_at_fork, os.sched_getaffinity
        from tvm_ext.cli.main import main
        sys.platform = {platform!r}
        with contextlib.redirect_stderr(sys.stdout):
            print(main(["compile", "net.onnx"]))
        try:
            tvm_ext.load
        except tvm_ext.Error as error:
            print(error)
    """
    sentence = f"tvm-ext needs Linux, and this is {name}: [^\n]*\n"
    assert re.fullmatch(f".*{sentence}2\n{sentence}", python(code))


@pytest.mark.parametrize(
    "name", ["dynamo.backend", "frontend.streaming.splitting", "passes.gradients"]
)
def test_a_module_that_others_load_by_name_can_be_the_first(name):
    done = execute(sys.executable, "-c", f"import tvm_ext.{name} as x; print(x.__name__)")
    assert name in done.stdout
