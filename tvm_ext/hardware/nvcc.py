"""Turns TVM's CUDA source into machine code, with no GPU at hand.

TVM itself stores the source, to be compiled on loading with fast math on.
"""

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

# Turing, Ampere and Hopper. Later GPUs compile the last one's PTX when they load it.
ARCHITECTURES = ("sm_75", "sm_80", "sm_90")
_RUNTIME = "libcudart.so.13"


def find() -> str:
    home = os.environ.get("CUDA_HOME", "/usr/local/cuda")
    found = shutil.which("nvcc") or shutil.which("nvcc", path=f"{home}/bin")
    if found is None:
        raise Error("compiling for CUDA needs nvcc: install the CUDA toolkit, or set CUDA_HOME")
    return found


def runtime_library() -> Path:
    """The toolkit's copy of what TVM's CUDA runtime links to."""
    # nvcc is asked where its toolkit is, since the one on the path may be a script.
    command = [find(), "--dryrun", "-E", "-x", "cu", os.devnull]
    settings = subprocess.run(command, capture_output=True, text=True).stderr
    for top in re.findall(r"^#\$ TOP=(.+)$", settings, re.MULTILINE):
        for path in Path(top).glob(f"lib*/{_RUNTIME}"):
            return path
    raise Error(f"the toolkit of {find()} has no {_RUNTIME}: install CUDA 13")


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
