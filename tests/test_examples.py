"""The examples, as the README runs them."""

import sys
import wave

import numpy as np
import pytest
import pytorch_models
import speak
from processes import ROOT, execute

import tvm_ext


def test_the_voice_speaks_and_agrees_with_onnx_runtime_at_every_length(tmp_path):
    try:
        speak.voice_files(speak.VOICE)
    except OSError as error:
        pytest.skip(f"the voice cannot be downloaded: {error}")
    output = tmp_path / "said.wav"
    done = execute(sys.executable, ROOT / "examples/speak.py", "Yes. It speaks well.", "-o", output)
    assert "the waveforms agree" in done.stdout
    assert len({line.split()[0] for line in done.stdout.splitlines() if line.endswith("x")}) == 2
    with wave.open(str(output)) as file:
        samples = np.frombuffer(file.readframes(file.getnframes()), "<i2")
        assert 1 < samples.size / file.getframerate() < 5 and samples.std() > 300


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", pytorch_models.MODELS)
def test_pytorch_model_passes_check(name, tmp_path):
    report = tvm_ext.check(pytorch_models.export(name, tmp_path))
    assert report and report.reference == "onnxruntime", report
