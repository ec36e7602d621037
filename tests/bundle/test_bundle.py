"""A bundle checks a machine that has no compiler."""

import os
import re
import sys
import zipfile
from pathlib import Path

import cuda_stand_in
import numpy as np
import pytest
from graphs import skip_unless_usable
from processes import command_line, execute

from tvm_ext.options.records import Records


@pytest.mark.parametrize("target", ["cpu", "opencl"])
def test_a_bundle_runs_with_nothing_but_numpy(target, tmp_path):
    skip_unless_usable(target)
    only = "test_convtranspose_pads,test_einsum_transpose,texture-6"
    command_line("bundle", "--target", target, "--only", only, cwd=tmp_path)
    for package in Path(np.__file__).parent.parent.glob("numpy*"):
        (tmp_path / package.name).symlink_to(package)
    execute(sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare")
    options = {"cwd": tmp_path, "env": {"PYTHONPATH": str(tmp_path), "PATH": os.defpath}}
    report = execute(tmp_path / "bare/bin/python", "gpu-check.zip", **options).stdout
    assert re.search(r"texture-6 +float32 +\d", report) and re.search(
        r"^([3-9]) of \1 passed", report, re.M
    )


@pytest.mark.timeout(1200)
def test_a_cuda_bundle_reports_each_form_and_sweeps_tiles(tmp_path, monkeypatch):
    skip_unless_usable("cuda")
    command_line("bundle", "--only", "test_einsum_transpose,texture-3", cwd=tmp_path)
    held = {Path(name).name for name in zipfile.ZipFile(tmp_path / "gpu-check.zip").namelist()}
    assert {"libtvm_runtime_cuda.so", "libcudart.so.13"} <= held
    cuda_stand_in.for_children(monkeypatch)
    report = execute(sys.executable, "gpu-check.zip", cwd=tmp_path, timeout=900).stdout
    assert all(re.search(rf"texture-3 +{x} +\d", report) for x in ("float32", "tf32", "float16"))
    assert re.search(r"^(\d+) of \1 passed", report, re.M)
    assert len(list(Records(tmp_path / "gpu-records.jsonl"))) == 4
