"""One step of each decoder, in the files that optimum exports, with its cache passed in and out."""

import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tvm_ext.errors import Error
from tvm_ext.runtime.building import cache_folder
from tvm_ext.support import files
from tvm_ext.verify.reference import Inputs

# They go into a folder of their own, since optimum needs an older transformers than `[models]` has.
# Nothing else is fetched with them, so that the installed PyTorch serves.
_REQUIREMENTS = (
    "optimum-onnx==0.1.0",
    "optimum==2.1.0",
    "transformers==4.57.6",
    "huggingface_hub<1",
    "requests",
    "urllib3",
    "certifi",
    "charset_normalizer",
    "idna",
    "tokenizers>=0.22,<0.23",
)
_SMOL, _WHISPER = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai/whisper-tiny"
_TASKS = {_SMOL: "text-generation", _WHISPER: "automatic-speech-recognition"}
_FRAMES = 1500


class Decoder(NamedTuple):
    repository: str
    file: str
    tokens: int  # before the step

    def inputs(self) -> Inputs:
        random, count = np.random.default_rng(0), self.tokens
        if self.repository == _WHISPER:
            shapes = {"decoder.": (1, 6, count, 64), "encoder.": (1, 6, _FRAMES, 64)}
            heard = random.standard_normal((1, _FRAMES, 384), np.float32)
            layers, own = 4, {"encoder_hidden_states": heard, "use_cache_branch": np.array([True])}
        else:
            layers, shapes = 30, {"": (1, 3, count, 64)}
            mask = np.ones((1, count + 1), np.int64)
            own = {"attention_mask": mask, "position_ids": np.array([[count]])}
        caches = {
            f"past_key_values.{layer}.{side}{role}": random.standard_normal(shape, np.float32)
            for layer in range(layers)
            for side, shape in shapes.items()
            for role in ("key", "value")
        }
        return {"input_ids": np.array([[500]]), **own, **caches}

    def path(self) -> Path:
        folder = cache_folder() / "published" / self.repository.replace("/", "-")
        if not folder.exists():
            folder.parent.mkdir(parents=True, exist_ok=True)
            with files.temporary_folder() as packages, files.staging_folder(folder) as staged:
                self._python("-m", "pip", "install", "--no-deps", "-t", packages, *_REQUIREMENTS)
                script = shutil.copy(Path(__file__).with_name("with_optimum.py"), packages)
                self._python(script, self.repository, _TASKS[self.repository], staged)
                staged.rename(folder)
        return folder / self.file

    def _python(self, *words: object) -> None:
        done = subprocess.run([sys.executable, *map(str, words)], capture_output=True, text=True)
        if done.returncode:
            reason = done.stderr.strip().rpartition("\n")[2]
            raise Error(f"{self.repository} cannot be exported, which needs [models]: {reason}")


DECODERS = {
    "smollm2": Decoder(_SMOL, "model.onnx", 128),
    "smollm2-1000": Decoder(_SMOL, "model.onnx", 1000),
    "smollm2-4bit": Decoder(_SMOL, "model_4bit.onnx", 128),
    "whisper-decoder": Decoder(_WHISPER, "decoder_model_merged.onnx", 20),
}
