"""The aarch64 device file: cross-compiled NEON kernels, on TVM's own runtime under qemu."""

import dataclasses
import importlib.metadata
import shutil
import sys
import zipfile
from pathlib import Path

import cases
import numpy as np
import pytest
import samples
import servers
from graphs import assert_agrees
from processes import execute

import tvm_ext

TOOLS = ["aarch64-linux-gnu-g++", "qemu-aarch64"]
pytestmark = [
    pytest.mark.skipif(not all(map(shutil.which, TOOLS)), reason=f"needs {' and '.join(TOOLS)}"),
    pytest.mark.filterwarnings("ignore:ConvTranspose with SAME"),
]


def build_server(folder):
    """From the runtime libraries in the aarch64 wheels of the installed versions."""
    pins = [f"{x}=={importlib.metadata.version(x)}" for x in ("apache-tvm", "apache-tvm-ffi")]
    platforms = [f"--platform=manylinux{tag}_aarch64" for tag in ("_2_28", "2014")]
    execute(sys.executable, "-m", "pip", "download", "--no-deps", *platforms, *pins, cwd=folder)
    for wheel in map(zipfile.ZipFile, folder.glob("*.whl")):
        wheel.extractall(folder, [x for x in wheel.namelist() if "libtvm_compiler" not in x])
    paths = [
        f"-{flag}{folder / x}" for x in ("tvm/lib", "tvm_ffi/lib") for flag in ("L", "Wl,-rpath,")
    ]
    libraries = "-Wl,--no-as-needed", "-ltvm_ffi", "-ltvm_runtime", "-ltvm_runtime_extra"
    source = Path(__file__).with_name("board_server.cc")
    flags = "-std=c++17", f"-I{folder}/tvm_ffi/include", "-o", folder / "server"
    execute(TOOLS[0], source, *flags, *paths, *libraries)


def test_neon_kernels_over_rpc(tmp_path):
    build_server(tmp_path)
    emulator = TOOLS[1], "-L", "/usr/aarch64-linux-gnu", "-E", "TVM_NUM_THREADS=2"
    with servers.running(*emulator, tmp_path / "server", cwd=tmp_path) as server:
        board = tvm_ext.device("aarch64-board")
        connection = dataclasses.replace(board.connection, port=server.port)
        with tvm_ext.connect(dataclasses.replace(board, connection=connection)) as remote:
            graphs = [build() for build in samples.OPERATORS.values()]
            for seed in range(4):
                graphs += [cases.convolution(seed, "ConvTranspose"), cases.einsum(seed)]
                graphs += [cases.loss(seed)]
            last = [cases.channels_last(seed) for seed in range(2)]
            for g in graphs + last:
                force = {"conv_last": "panels"} if g in last else {}
                assert_agrees(remote.compile(g.model(), force=force).run(g.feeds), g.expected())
            verify_quantised(remote, range(2))
        with_dot = dataclasses.replace(
            board, connection=connection, target={**board.target, "mattr": ["+neon", "+dotprod"]}
        )
        with tvm_ext.connect(with_dot) as remote:
            verify_quantised(remote, range(2, 2 + cases.scaled(24)))


def verify_quantised(remote, seeds):
    for g in map(cases.quantised_layer, seeds):
        np.testing.assert_array_equal(remote.compile(g.model()).run(g.feeds)[0], g.expected()[0])
