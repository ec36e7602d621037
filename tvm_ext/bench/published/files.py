"""The ONNX file of a published model."""

import hashlib
import subprocess
import sys
from pathlib import Path

from tvm_ext.bench.published.table import MODELS, Downloaded
from tvm_ext.errors import Error, cause
from tvm_ext.runtime.building import cache_folder
from tvm_ext.support import files


def path(name: str) -> Path:
    """Downloads stay in Hugging Face's cache, and exports in ours."""
    model = MODELS[name]
    try:
        if isinstance(model.source, Downloaded):
            from huggingface_hub import hf_hub_download

            return Path(hf_hub_download(model.source.repository, model.source.file))
        exported = cache_folder() / "published" / f"{name}-{_recipes_digest()}.onnx"
        if not exported.exists():
            exported.parent.mkdir(parents=True, exist_ok=True)
            with files.atomic(exported) as temporary:
                _export(name, temporary)
        return exported
    except ImportError as error:
        raise Error(f"{name} needs `pip install 'tvm-ext[models]'`: {cause(error)}") from None
    except OSError as error:
        raise Error(f"{name} cannot be fetched: {cause(error)}") from None


def _export(name: str, path: Path) -> None:
    """In a process of its own, since the command line keeps PyTorch from being imported."""
    command = [sys.executable, "-m", f"{__package__}.exporting", name, str(path)]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        reason = done.stderr.strip().rpartition("\n")[2] or f"status {done.returncode}"
        if reason.startswith("ModuleNotFoundError"):
            raise ImportError(reason)
        raise Error(f"{name} cannot be exported: {reason}")


def _recipes_digest() -> str:
    """A change to this package's source must not leave an older export in use."""
    sources = sorted(Path(__file__).parent.glob("*.py"))
    return hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()[:8]
