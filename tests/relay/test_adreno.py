"""The texture workloads as a Relay test runs them: over RPC, through both executors."""

import json

import numpy as np
import pytest
import torch
from graphs import assert_agrees, skip_unless_usable
from relay_scripts import normal

from tvm_ext import relay
from tvm_ext.bench import workloads
from tvm_ext.relay import graph_executor, rpc, tvm, utils
from tvm_ext.relay.vm import VirtualMachine
from tvm_ext.rpc.local import LocalServer

TARGET, IMAGE, WEIGHTS = "opencl -device=adreno", "global.texture", "global.texture-weight"


@pytest.fixture(scope="module")
def remote():
    skip_unless_usable("adreno")
    server = LocalServer()
    yield rpc.connect(server.connection.host, server.connection.port, server.connection.key)
    server.close()


def layer(case):
    """The function, its parameters, an input and PyTorch's answer."""
    x = relay.var("data", shape=case["x"], dtype="float32")
    y = relay.nn.conv2d_transpose(
        x,
        relay.var("weight"),
        channels=case["out_channels"],
        kernel_size=case["kernel"],
        strides=(case["stride"],) * 2,
        padding=(case["pad"],) * 2,
        kernel_layout="IOHW",
        data_layout="NCHW",
    )
    arrays = {"weight": np.zeros((case["x"][1], case["out_channels"], *case["kernel"]), "float32")}
    np.random.seed(0)
    relay.testing.init.Xavier()("weight", arrays["weight"])
    if case.get("bias"):
        y, arrays["bias"] = relay.nn.bias_add(y, relay.var("bias")), normal(case["out_channels"])
    data = normal(*case["x"])
    expected = torch.nn.functional.conv_transpose2d(
        *map(torch.tensor, (data, *arrays.values())), stride=case["stride"], padding=case["pad"]
    )
    if case.get("relu"):
        y, expected = relay.op.nn.relu(y), expected.relu()
    params = {name: tvm.nd.array(array) for name, array in arrays.items()}
    return relay.Function(relay.analysis.free_vars(y), y), params, data, expected.numpy()


def uploaded(remote, library):
    folder = utils.tempdir()
    library.export_library(folder.relpath("dev_lib_cl.so"))
    remote.upload(folder.relpath("dev_lib_cl.so"))
    return remote.load_module("dev_lib_cl.so")


@pytest.mark.parametrize("name", [f"texture-{n}" for n in range(1, 7)])
def test_workload(remote, name):
    (workload,) = workloads.select("standard", [name])
    function, params, data, expected = layer(workload.entry)
    convert = relay.transform.ConvertLayout({"nn.conv2d_transpose": ["NCHW4c", "IOHW4o"]})
    with relay.transform.LayoutConfig(), tvm.transform.PassContext(opt_level=3):
        mod = tvm.transform.Sequential([convert])(tvm.IRModule.from_expr(function))
        library = relay.build(mod, target=TARGET, target_host="llvm", params=params)
        executable = relay.vm.compile(mod, tvm.target.Target(TARGET, host="llvm"), params=params)

    scopes = json.loads(library.get_graph_json())["attrs"]["storage_scope"][1]
    assert scopes == ["", IMAGE, WEIGHTS, *[""] * ("bias" in params), IMAGE, ""]
    module = graph_executor.GraphModule(uploaded(remote, library)["default"](remote.cl(0)))
    module.set_input("data", data, **params)
    module.run()
    assert_agrees([module.get_output(0).asnumpy()], [expected])

    lines = executable.virtual_devices.splitlines()
    assert [line.partition("mem_scope ")[2] for line in lines] == ["", "", IMAGE, WEIGHTS]
    machine = VirtualMachine(uploaded(remote, executable.mod), remote.cl(0), "naive")
    machine.set_input("main", data=tvm.nd.array(data, remote.cl(0)), **params)
    machine.invoke_stateful("main")
    assert_agrees([machine.get_outputs()[0].asnumpy()], [expected])


@tvm.testing.requires_opencl
@tvm.testing.parametrize_targets(TARGET)
def test_here_and_exported_afterwards(target, dev, tmp_path):
    function, params, data, expected = layer(
        {"x": (1, 3, 5, 4), "out_channels": 5, "kernel": (3, 3), "stride": 2, "pad": 1}
    )
    library = relay.build(function, target, params=params)
    for _ in range(2):
        module = graph_executor.GraphModule(library["default"](dev))
        module.run(data=data)
        assert_agrees([module.get_output(0).numpy()], [expected])
        assert module.benchmark(dev, number=1, repeat=1).mean > 0
        if hasattr(library, "export_library"):
            library.export_library(tmp_path / "m.so")
            library = tvm.runtime.load_module(tmp_path / "m.so")
