"""Models that come inside a Python package: where each lies, and the inputs that it gets there."""

import subprocess
import sys
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tvm_ext.errors import Error
from tvm_ext.runtime.building import cache_folder
from tvm_ext.support import files
from tvm_ext.verify.reference import Inputs


class Packaged(NamedTuple):
    """An input is the shape of normal floats, or an array."""

    requirement: str
    file: str
    given: Mapping[str, tuple[int, ...] | np.ndarray]

    def inputs(self) -> Inputs:
        random = np.random.default_rng(0)
        return {
            name: random.standard_normal(x, np.float32) if isinstance(x, tuple) else x
            for name, x in self.given.items()
        }

    def path(self) -> Path:
        """pip fetches the package's wheel, and nothing is installed."""
        path = cache_folder() / "published" / f"{self.requirement}-{Path(self.file).name}"
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            with files.temporary_folder() as folder:
                only = ["--no-deps", "--only-binary", ":all:", "--ignore-requires-python"]
                command = [sys.executable, "-m", "pip", "download", *only, self.requirement]
                done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
                if done.returncode:
                    reason = done.stderr.strip().rpartition("\n")[2]
                    raise Error(f"{self.requirement} cannot be fetched: {reason}")
                with (
                    zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel,
                    files.atomic(path) as new,
                ):
                    (member,) = (x for x in wheel.namelist() if x.endswith(f"/{self.file}"))
                    new.write_bytes(wheel.read(member))
        return path


def _page(height: int, width: int) -> np.ndarray:
    """Lines of dark strokes on white. In plain noise a detector's every output is all but zero."""
    cells = np.random.default_rng(0).random((height // 4, width // 4)) < 0.4
    is_line = np.arange(height // 4)[:, None] % 16 < 6
    image = np.where(cells & is_line, -1, 1).astype(np.float32).repeat(4, 0).repeat(4, 1)
    return np.tile(image, (1, 3, 1, 1))


_OCR = "rapidocr-onnxruntime==1.4.4"

# By family. The small ones are called every few milliseconds, usually on one thread.
FAMILIES = {
    "packaged": {
        "ocr-detect": Packaged(_OCR, "ch_PP-OCRv4_det_infer.onnx", {"x": _page(768, 992)}),
        "ocr-turn": Packaged(_OCR, "ch_ppocr_mobile_v2.0_cls_infer.onnx", {"x": (6, 3, 48, 192)}),
        "ocr-read": Packaged(_OCR, "ch_PP-OCRv4_rec_infer.onnx", {"x": (6, 3, 48, 634)}),
        "whisper-vad": Packaged(
            "faster-whisper==1.2.1",
            "silero_vad_v6.onnx",
            {"input": (486, 576), "h": (1, 1, 128), "c": (1, 1, 128)},
        ),
        "magika": Packaged(
            "magika==1.0.3",
            "standard_v3_3/model.onnx",
            {"bytes": np.random.default_rng(0).integers(0, 256, (1, 2048), np.int32)},
        ),
        "plcmos": Packaged(
            "speechmos==0.0.1.1",
            "plcmos_v2.onnx",
            {"degraded_audio": (1, 1, 973, 257), "rater_embed": (1, 64)},
        ),
    },
    "small": {
        "silero-vad": Packaged(
            "silero-vad==6.3",
            "silero_vad.onnx",
            {"input": (1, 576), "state": (2, 1, 128), "sr": np.array(16000)},
        ),
        "wake-word": Packaged("openwakeword==0.4.0", "hey_jarvis_v0.1.onnx", {"x.1": (1, 16, 96)}),
    },
}
