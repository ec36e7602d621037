"""The examples, as the README runs them."""

import sys

import huggingface_hub
import pytest
import pytorch_models
import vocoder
from processes import ROOT, execute

import tvm_ext


def test_the_vocoder_agrees_with_onnx_runtime_at_every_length(tmp_path):
    try:
        huggingface_hub.hf_hub_download(vocoder.REPOSITORY, vocoder.VOICE)
    except OSError as error:
        pytest.skip(f"the voice cannot be downloaded: {error}")
    done = execute(sys.executable, ROOT / "examples/vocoder.py", "--keep", tmp_path)
    assert "the waveforms agree" in done.stdout
    assert len({line.split()[0] for line in done.stdout.splitlines() if line.endswith("x")}) == 3
    assert (tmp_path / "speech.wav").stat().st_size > 100_000


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", pytorch_models.MODELS)
def test_pytorch_model_passes_check(name, tmp_path):
    report = tvm_ext.check(pytorch_models.export(name, tmp_path))
    assert report and report.reference == "onnxruntime", report
