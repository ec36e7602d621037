"""TVM's C++ server, which phones run. Set TVM_EXT_CPP_SERVER to a build of its `apps/cpp_rpc`."""

import json
import os
import sys

import pytest
import samples
import servers

import tvm_ext

PROGRAM = os.environ.get("TVM_EXT_CPP_SERVER")
pytestmark = pytest.mark.skipif(not PROGRAM, reason="TVM_EXT_CPP_SERVER is not set")


@pytest.fixture
def device(tmp_path):
    port = servers.free_port()
    options = f"--host=127.0.0.1 --port={port} --port-end={port + 1} --work-dir={tmp_path}/work"
    code = """
import subprocess, sys
server = subprocess.Popen(sys.argv[2:], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
next(line for line in server.stderr if b"Bind to" in line)
print('{"port": %s}' % sys.argv[1], flush=True)
server.stderr.read()
"""
    with servers.running(sys.executable, "-c", code, port, PROGRAM, "server", *options.split()):
        yield servers.device_file(tmp_path, port, run=30.25)


def test_checking_with_a_fractional_timeout(device):
    with tvm_ext.connect(device) as remote:
        assert remote.check(samples.conv_transpose().model())


def test_tuning(device, tmp_path):
    model, records = samples.conv_transpose().model(), tmp_path / "records.jsonl"
    tvm_ext.tune(model, records=records, device=device, trials=2, search="random", timeout=30.0)
    trials = [json.loads(line) for line in records.read_text().splitlines()]
    assert len(trials) >= 2 and all(trial["ms"] > 0 for trial in trials)
