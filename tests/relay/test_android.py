"""Libraries as Android needs them. The host's compiler stands in for the NDK's."""

import platform

import numpy as np
import pytest
from graphs import Graph, assert_agrees
from tvm.support import ndk

import tvm_ext
from tvm_ext import relay
from tvm_ext.compiler.entry import CompileRequest
from tvm_ext.options import Options
from tvm_ext.relay import graph_executor, tvm
from tvm_ext.runtime.executor import InProcess

STRICT = "-Wl,--no-undefined"


def test_the_ndks_call_links_and_leaves_nothing_undefined(tmp_path, monkeypatch):
    monkeypatch.setenv("TVM_NDK_CC", "g++")
    built = relay.build(relay.nn.relu(relay.var("x", shape=[2])), "llvm")
    for options in ({}, {"options": ["-shared", "-fPIC", STRICT]}):
        built.export_library(tmp_path / "m.so", fcompile=ndk.create_shared, **options)
        library = tvm.runtime.load_module(tmp_path / "m.so")
        module = graph_executor.GraphModule(library["default"](tvm.cpu()))
        module.run(x=np.array([-1, 2], "f"))
        assert module.get_output(0).numpy().tolist() == [0, 2]


def test_a_model_for_android_leaves_nothing_undefined_and_still_reports_errors():
    g = Graph()
    g.Gather(g.input(g.normal(3, 4)), g.input(np.array([1]), name="index"))
    target = {"kind": "llvm", "mtriple": f"{platform.machine()}-linux-android"}
    order = CompileRequest(g.model(), None, target, Options(), None, ["g++", STRICT], cache=True)
    model = order.model(1, InProcess())
    assert_agrees(model.run(g.feeds), g.expected())
    with pytest.raises(tvm_ext.Error, match="node 'Gather"):
        model.run(g.feeds | {"index": np.array([9])})
