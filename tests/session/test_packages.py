"""Real packages, unmodified, with nothing left to ONNX Runtime, beside their own results."""

import functools
import sys
import sysconfig
import venv
from pathlib import Path

import numpy as np
import pytest
from processes import execute

pytestmark = pytest.mark.timeout(1500)

PROGRAMS = Path(__file__).with_name("package_programs.py")
# Each list is one call to pip. rapidocr asks for a build of OpenCV that needs a screen's libraries.
REQUIREMENTS = {
    "packages": [
        "faster-whisper==1.2.1 magika==1.0.3 openwakeword==0.4.0 silero-vad==6.3",
        "speechmos==0.0.1.1 librosa pandas requests opencv-python-headless pyclipper shapely",
        "--no-deps rapidocr-onnxruntime==1.4.4",
    ],
    "optimum": ["optimum-onnx==0.1.0 transformers==4.57.6"],
}


@pytest.fixture(scope="module")
def python_of(request):
    """Environments that add to this one. They stay in pytest's cache."""

    @functools.cache
    def python(name):
        folder = request.config.cache.mkdir(name)
        if not (folder / "ready").exists():
            venv.create(folder, symlinks=True)
            (site,) = folder.glob("lib/*/site-packages")
            (site / "base.pth").write_text(
                f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})"
            )
            for words in REQUIREMENTS[name]:
                execute(folder / "bin/python", "-m", "pip", "install", *words.split(), timeout=900)
            (folder / "ready").touch()
        return folder / "bin/python"

    return python


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("packages")
    results(sys.executable, "speak", folder)
    return folder


def results(python, name, folder, *before):
    done = execute(python, *before, PROGRAMS, name, folder, folder / "result.npz", timeout=900)
    assert "compiled again" not in done.stderr
    return list(np.load(folder / "result.npz").values())


def both(python, name, folder, cache_folder):
    ours = results(python, name, folder, "-m", "tvm_ext", "python", "--strict")
    assert list(cache_folder.glob("models/*.tvmx")), "nothing was compiled"
    return ours, results(python, name, folder)


@pytest.mark.parametrize(
    "name", ["piper", "rapidocr", "silero", "faster_whisper", "openwakeword", "magika", "speechmos"]
)
def test_a_package_gives_its_own_results(name, python_of, folder, cache_folder):
    for ours, theirs in zip(*both(python_of("packages"), name, folder, cache_folder), strict=True):
        assert theirs.size and ours.shape == theirs.shape
        if theirs.dtype.kind == "f":
            np.testing.assert_allclose(ours, theirs, rtol=1e-3, atol=1e-3)
        else:
            np.testing.assert_array_equal(ours, theirs)


def test_kokoro_is_as_loud_at_each_moment(folder, cache_folder):
    pytest.importorskip("kokoro_onnx", reason="it needs Python 3.13 or older")
    (ours,), (theirs,) = both(sys.executable, "kokoro", folder, cache_folder)
    assert ours.shape == theirs.shape and np.corrcoef(ours, theirs)[0, 1] > 0.95


def test_optimum_transcribes_with_whisper(python_of, folder, cache_folder):
    results(python := python_of("optimum"), "export_whisper", folder)
    ours, theirs = both(python, "optimum", folder, cache_folder)
    assert [x.item() for x in ours] == [x.item() for x in theirs]
    assert "quick brown fox" in ours[0].item()
