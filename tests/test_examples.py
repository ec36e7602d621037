"""The examples, as the README runs them."""

import runpy
import sys
import wave

import numpy as np
import pytest
import pytorch_models
import speak
from graphs import Graph, assert_agrees
from processes import ROOT, execute

import tvm_ext
from tvm_ext.frontend.onnx import registry, support


def test_the_voice_agrees_with_onnx_runtime_at_every_length_and_is_understood(tmp_path):
    try:
        speak.voice_files(speak.VOICE)
    except OSError as error:
        pytest.skip(f"the voice cannot be downloaded: {error}")
    output = tmp_path / "said.wav"
    done = execute(
        sys.executable, ROOT / "examples/speak.py", "Yes. It works very well.", "-o", output
    )
    assert "the waveforms agree" in done.stdout
    assert len({line.split()[0] for line in done.stdout.splitlines() if line.endswith("x")}) == 2
    with wave.open(str(output)) as file:
        samples = np.frombuffer(file.readframes(file.getnframes()), "<i2")
        assert 1 < samples.size / file.getframerate() < 5 and samples.std() > 300
    heard = execute(sys.executable, ROOT / "examples/transcribe.py", output).stdout
    assert "well" in heard.lower()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", pytorch_models.MODELS)
def test_pytorch_model_passes_check(name, tmp_path):
    report = tvm_ext.check(pytorch_models.export(name, tmp_path))
    assert report and report.reference == "onnxruntime", report


@pytest.mark.usefixtures("each_target", "own_tables")
def test_own_operators(monkeypatch):
    monkeypatch.setattr(
        registry, "_OPERATORS", {(x.domain, x.name): x for x in support.operators_known()}
    )
    runpy.run_path(str(ROOT / "examples/own_operator.py"))
    g = Graph()
    x = g.normal(2, 3, 9)
    filtered = g.Emphasis(g.input(x, ["batch", 3, "time"]), factor=0.5, domain="example")
    restored = g.Deemphasis(filtered, factor=0.5, domain="example")
    wanted = x - np.pad(x[..., :-1], [(0, 0), (0, 0), (1, 0)]) / 2
    assert_agrees(g.run(filtered, restored), [wanted, x])


def test_a_u_net_learns_as_it_does_eagerly():
    done = execute(sys.executable, ROOT / "examples/train_unet.py", "--steps", 40)
    first, second = (float(line.split()[1]) for line in done.stdout.splitlines()[1:3])
    assert "the loss follows" in done.stdout and second < first and "leaves" not in done.stderr
