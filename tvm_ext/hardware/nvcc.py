"""Turns TVM's CUDA source into machine code, with no GPU at hand.

TVM itself stores the source, to be compiled on loading with fast math on.
"""

import importlib.metadata
import logging
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from tvm_ext.errors import Error, cause

_log = logging.getLogger(__name__)

# Turing, Ampere, Jetson Orin and Hopper. Later GPUs compile the last one's PTX when they load it.
ARCHITECTURES = ("sm_75", "sm_80", "sm_87", "sm_90")
_ADVICE = "run `pip install 'tvm-ext[cuda]'`"
RUNTIME = "libcudart.so.13"


def _installed(package: str, name: str) -> Path | None:
    """A file of one of NVIDIA's wheels."""
    try:
        listed = importlib.metadata.files(package) or []
    except importlib.metadata.PackageNotFoundError:
        return None
    return next((Path(str(file.locate())) for file in listed if file.name == name), None)


def find(tool: str = "nvcc") -> str:
    """The one under CUDA_HOME, else pip's, else the system's."""
    chosen = shutil.which(tool, path=f"{os.environ.get('CUDA_HOME', os.devnull)}/bin")
    found = chosen or _installed(f"nvidia-cuda-{tool}", tool) or shutil.which(tool)
    found = found or shutil.which(tool, path="/usr/local/cuda/bin")
    if found is None:
        purpose = "compiling for CUDA" if tool == "nvcc" else "reading CUDA's machine code"
        raise Error(f"{purpose} needs {tool}: {_ADVICE}, or set CUDA_HOME")
    return str(found)


def runtime_library() -> Path:
    """Pip's or the toolkit's copy of what TVM's CUDA runtime links to."""
    if installed := _installed("nvidia-cuda-runtime", RUNTIME):
        return installed
    try:
        compiler = find()
    except Error:
        raise Error(f"running on CUDA needs {RUNTIME}: {_ADVICE}") from None
    # nvcc is asked where its toolkit is, since the one on the path may be a script.
    command = [compiler, "--dryrun", "-E", "-x", "cu", os.devnull]
    settings = subprocess.run(command, capture_output=True, text=True).stderr
    for top in re.findall(r"^#\$ TOP=(.+)$", settings, re.MULTILINE):
        for path in Path(top).glob(f"lib*/{RUNTIME}"):
            return path
    raise Error(f"the toolkit of {compiler} has no {RUNTIME}: {_ADVICE}")


def fatbin(source: str, architectures: Sequence[str]) -> tuple[bytes, str]:
    """The machine code, and the assembler's report of each kernel's registers and spills."""
    _log.info("running nvcc for %s", ", ".join(architectures))
    if not all(re.fullmatch(r"sm_\d+[a-z]?", name) for name in architectures):
        raise Error(f"a CUDA architecture is like sm_80, not {', '.join(architectures)}")
    virtual = [name.replace("sm", "compute") for name in architectures]
    pairs = [*zip(virtual, architectures), (virtual[-1], virtual[-1])]
    flags = [f"-gencode=arch={arch},code={code}" for arch, code in pairs]
    flags += ["--fatbin", "-O3", "--threads=0", "-Xptxas=-v", "-w"]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernels.cu").write_text(source)
        command = [find(), *flags, "kernels.cu", "-o", "kernels.fatbin"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        if done.returncode:
            raise Error(f"nvcc failed: {cause(Exception(done.stderr or done.stdout))}")
        return Path(folder, "kernels.fatbin").read_bytes(), done.stderr


def disassembled(code: bytes) -> str:
    """The listing of a fatbin's machine code."""
    settings = os.environ | {"NVDISASM_PATH": str(Path(find("nvdisasm")).parent)}
    with tempfile.NamedTemporaryFile(suffix=".fatbin") as file:
        Path(file.name).write_bytes(code)
        command = [find("cuobjdump"), "--dump-sass", file.name]
        done = subprocess.run(command, env=settings, capture_output=True, text=True)
    if done.returncode:
        raise Error(f"cuobjdump failed: {cause(Exception(done.stderr))}")
    return done.stdout
