"""The pages on sessions, PyTorch, C and streaming run as written, most with a published voice."""

import os
import shutil
import sys
import wave
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from graphs import Graph, assert_agrees
from processes import BLOCK, ROOT, execute

import tvm_ext
from tvm_ext.bench.published import files
from tvm_ext.hardware import host

pytestmark = pytest.mark.timeout(1200)


def published(name):
    try:
        return files.path(name)
    except tvm_ext.Error as error:
        pytest.skip(str(error))


def blocks(page, language):
    text = (ROOT / f"docs/{page}.md").read_text()
    return [code for kind, code in BLOCK.findall(text) if kind == language]


def run_page(page):
    (code,) = blocks(page, "python")
    names = {}
    exec(code, names)
    return names


def test_pytorch(recwarn):
    run_page("pytorch")
    assert [x for x in recwarn if "tvm-ext" in str(x.message)] == []


def test_piper_speaks_through_our_session_as_through_onnx_runtime(tmp_path, monkeypatch):
    from piper import PiperVoice, SynthesisConfig

    published("piper")
    monkeypatch.chdir(tmp_path)
    names = run_page("onnx-runtime")
    with wave.open("speech.wav") as file:
        assert 1 < file.getnframes() / file.getframerate() < 4
    quiet = SynthesisConfig(noise_scale=0, noise_w_scale=0)
    ours, theirs = (
        np.concatenate([x.audio_float_array for x in voice.synthesize("Hello. It is me!", quiet)])
        for voice in (names["voice"], PiperVoice.load(names["model"], names["config"]))
    )
    np.testing.assert_allclose(ours, theirs, atol=1e-3)


def test_kokoro_speaks_through_our_session(tmp_path):
    kokoro_onnx = pytest.importorskip("kokoro_onnx", reason="it needs Python 3.13 or older")
    model = published("kokoro")
    style = np.random.default_rng(0).standard_normal((510, 1, 256), np.float32) / 10
    np.savez(tmp_path / "voices.npz", af=style)
    ours, theirs = (
        kokoro_onnx.Kokoro.from_session(kind(str(model)), str(tmp_path / "voices.npz"))
        .create("Only one line has changed.", "af", trim=False)[0]
        .ravel()
        for kind in (tvm_ext.InferenceSession, onnxruntime.InferenceSession)
    )
    # With a random style it is chaotic, so that no two engines agree on more than when it speaks.
    assert ours.shape == theirs.shape and np.isfinite(ours).all()
    speaks, expected = (x.reshape(-1, 600).std(1) > 0.01 for x in (ours, theirs))
    assert 0.2 < expected.mean() < 0.9 and (speaks == expected).mean() > 0.9


def test_streaming():
    published("piper")
    assert len(run_page("streaming")["pieces"]) > 2


def shell(code, folder):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    execute("sh", "-ec", code, cwd=folder, env=os.environ | {"PATH": path}, timeout=900)


APP = """
import os, sys, numpy, onnxruntime
from tvm_ext.hardware import host
if "OTHER_MACHINE" in os.environ:
    host.cpu_name, host.l2_bytes = lambda: "another", lambda: 1 << 18
session = onnxruntime.InferenceSession("m.onnx", onnxruntime.SessionOptions())
numpy.save("y.npy", session.run(None, {"x0": numpy.load("x.npy")})[0])
open("compiled.txt", "w").write(str("tvm" in sys.modules))
"""


@pytest.mark.skipif("avx2" not in host.features(), reason="the page's level is x86-64-v3")
def test_a_cache_ships_in_an_image(tmp_path):
    settings, fill, run = blocks("deployment", "sh")
    g, first, second = Graph(), tmp_path / "built", tmp_path / "running"
    g.Relu(g.Conv(g.input(g.normal(1, 32, 9, 9), ["n", 32, "h", "w"]), g.normal(32, 32, 3, 3)))
    first.mkdir()
    onnx.save(g.model(), first / "m.onnx")
    np.save(first / "x.npy", g.feeds["x0"])
    (first / "app.py").write_text(APP)
    shell(settings + fill, first)
    assert (first / "compiled.txt").read_text() == "True"
    shutil.copytree(first, second, ignore=shutil.ignore_patterns("y.npy"))
    shell(f"export OTHER_MACHINE=1 TVM_NUM_THREADS=1 CXX=absent\n{settings}{run}", second)
    assert (second / "compiled.txt").read_text() == "False"
    assert_agrees([np.load(second / "y.npy")], g.expected())
    execute("chmod", "-R", "u+w", tmp_path)


def spoken(folder, *runner):
    """With no environment, and so with no Python on the path."""
    return np.frombuffer(execute(*runner, "./speak", cwd=folder, env={}, text=False).stdout, "f4")


@pytest.fixture(scope="module")
def hello():
    phonemes = np.array([[1, 0, 20, 0, 59, 0, 24, 0, 120, 0, 27, 0, 100, 0, 2]])
    scales = np.array([0.667, 1, 0.8], np.float32)
    feeds = {"input": phonemes, "input_lengths": np.array([15]), "scales": scales}
    return tvm_ext.compile(published("piper")).run(feeds, seed=7)[0].ravel()


def test_the_c_program_whole_and_streamed(tmp_path, hello):
    (program,), (export, build) = blocks("c-library", "c"), blocks("c-library", "sh")
    (tmp_path / "speak.c").write_text(program)
    build = build.replace("cc ", "cc -fsanitize=address ")
    shell(f"{export.rstrip()} --stream\n{build}", tmp_path)
    np.testing.assert_array_equal(spoken(tmp_path), hello)
    (loop,) = blocks("streaming", "c")
    before, _, after = program.partition("  fwrite(")
    (tmp_path / "speak.c").write_text(before + loop + after.partition("\n")[2])
    shell(build, tmp_path)
    np.testing.assert_allclose(spoken(tmp_path), hello, atol=1e-3)


@pytest.mark.skipif(not shutil.which("qemu-aarch64"), reason="needs qemu-aarch64")
def test_the_c_program_on_aarch64(tmp_path, hello):
    (program,), (export, build) = blocks("c-library", "c"), blocks("c-library", "sh")
    (tmp_path / "speak.c").write_text(program)
    build = build.splitlines()[0].replace("cc ", "aarch64-linux-gnu-gcc ")
    shell(f"{export.rstrip()} --device aarch64-board\n{build}", tmp_path)
    emulator = shutil.which("qemu-aarch64"), "-L", "/usr/aarch64-linux-gnu"
    np.testing.assert_allclose(spoken(tmp_path, *emulator), hello, atol=1e-3)
