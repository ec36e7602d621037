"""Scripts for ONNX models as Relay's users wrote them, with only the imports changed."""

import json
import re
import shutil
import socket

import numpy as np
import pytest
import servers
import tvm as real_tvm
from graphs import Graph, assert_agrees
from processes import ROOT
from relay_scripts import normal, upsampler

import tvm_ext
from tvm_ext import relay
from tvm_ext.hardware import nvcc
from tvm_ext.relay import graph_executor, rpc, tvm, utils


@pytest.fixture(scope="module")
def graph():
    g = Graph()
    x = g.input(g.normal(2, 3, 4, 5), ["n", 3, "h", "w"], "input.1")
    y = g.ConvTranspose(x, g.normal(3, 4, 3, 3), g.normal(4), strides=[2, 2])
    g.outputs = g.Relu(y), g.MaxPool(y, kernel_shape=[4, 4])
    return g


@pytest.fixture(scope="module")
def built(graph):
    mod, params = relay.frontend.from_onnx(graph.model(*graph.outputs), {"input.1": (2, 3, 4, 5)})
    with tvm.transform.PassContext(opt_level=3, config={"relay.backend.use_auto_scheduler": True}):
        return relay.build(mod, target="llvm", params=params)


@pytest.fixture(scope="module")
def exported(built, tmp_path_factory):
    path = tmp_path_factory.mktemp("exported") / "deploy.so"
    built.export_library(path)
    return path


def verify(graph, library, device):
    module = graph_executor.GraphModule(library["default"](device))
    assert len(module.benchmark(device, number=1, repeat=2).results) == 2
    module.set_input("input.1", tvm.nd.array(graph.feeds["input.1"]))
    module.run()
    outputs = [module.get_output(n).asnumpy() for n in range(module.get_num_outputs())]
    assert_agrees(outputs, graph.expected(*graph.outputs))
    assert module.module.time_evaluator("run", device, number=1)().mean > 0
    assert module.benchmark(device, number=1, repeat=1, end_to_end=True).mean > 0
    with pytest.raises(tvm_ext.Error, match=r"has shape \[2, 3, 4, 6\], but the model takes"):
        module.set_input("input.1", normal(2, 3, 4, 6))


def test_in_this_process(graph, built, exported, tmp_path, capfd):
    verify(graph, built, tvm.device("llvm", 0))
    built.export_library(tmp_path / "deploy.tar")
    for path in (exported, tmp_path / "deploy.tar"):
        verify(graph, tvm.runtime.load_module(path), tvm.cpu(0))
    verify(graph, real_tvm.runtime.load_module(str(exported)), tvm.cpu(0))
    assert capfd.readouterr().err == ""


def test_through_tvms_own_server_and_session(graph, built, exported):
    with servers.stock_server() as server:
        remote = real_tvm.rpc.connect("127.0.0.1", server.port)
        remote.upload(str(exported))
        library = remote.load_module("deploy.so")
        verify(graph, library, remote.cpu())
        with pytest.raises(real_tvm.error.RPCError, match="compiled for one cpu device"):
            library["default"](remote.cl())
        with pytest.raises(tvm_ext.Error, match="upload it"):
            built["default"](remote.cpu())
        del remote, library


def test_through_a_tracker(graph, exported):
    with (
        servers.serve("--tracker") as tracker,
        servers.serve(f"--join=127.0.0.1:{tracker.port}", "--key=pool"),
    ):
        remote = rpc.connect_tracker("127.0.0.1", tracker.port).request("pool", priority=0)
        remote.upload(exported)
        verify(graph, remote.load_module("deploy.so"), remote.cpu(0))
        del remote


def test_a_silent_server_or_tracker_is_given_up_on():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        for connect in (rpc.connect, rpc.connect_tracker):
            with pytest.raises(tvm_ext.Error, match="did not answer"):
                connect(*silent.getsockname(), connect_timeout=0.2)


def test_a_name_can_be_used_for_a_second_library(exported):
    folder, remote = utils.tempdir(), rpc.LocalSession()
    path, second = (
        folder.relpath("deploy.so"),
        relay.build(relay.nn.relu(relay.var("x", shape=[2])), "llvm"),
    )
    for write, name in (
        (lambda x: shutil.copy(exported, x), "input.1"),
        (second.export_library, "x"),
    ):
        write(path)
        remote.upload(path)
        for library in (remote.load_module("deploy.so"), tvm.runtime.load_module(path)):
            assert json.loads(library.get_graph_json())["nodes"][0]["name"] == name


def test_weights_as_parameters_and_symbolic_sizes(graph):
    mod, params = relay.frontend.from_onnx(graph.model(*graph.outputs), freeze_params=False)
    assert sorted(params) == ["c0", "c1"]
    built = relay.vm.compile(mod, "cpu", params={"c0": params["c0"]})
    machine = tvm.runtime.vm.VirtualMachine(built, tvm.cpu())
    outputs = machine.invoke("main", graph.feeds["input.1"], **params)
    assert_agrees([y.numpy() for y in outputs], graph.expected(*graph.outputs))
    assert machine.run(normal(1, 3, 2, 2), params["c1"])[0].shape == (1, 4, 5, 5)
    with pytest.raises(tvm_ext.Error, match="the inputs are too small"):
        machine.run(normal(1, 3, 0, 2), params["c1"])


def test_a_given_shape_replaces_a_static_one():
    g = Graph()
    g.Neg(g.input(g.normal(1, 3)))
    mod, params = relay.frontend.from_onnx(g.model(), {"x0": (2, 3)})
    run = relay.build_module.create_executor("graph", mod, tvm.cpu(0), "llvm", params).evaluate()
    assert_agrees([run(tvm.nd.array(normal(2, 3))).numpy()], [-normal(2, 3)])
    with pytest.raises(tvm_ext.Error, match="did you mean 'x0'"):
        relay.frontend.from_onnx(g.model(), {"x00": (2, 3)})


def test_inputs_and_outputs(graph, built):
    graph_json, library, params = built
    module = tvm.contrib.graph_runtime.create(graph_json, library, tvm.cpu())
    module.benchmark(tvm.cpu(), number=1, repeat=1)
    for misuse, cause in [
        (module.run, "no value was given for the input input.1"),
        (lambda: module.get_output(0), "until the model has run"),
        (lambda: module.get_output(2), "the model has 2"),
        (lambda: module.set_input(input1=1), "did you mean 'input.1'"),
        (lambda: module.set_input(0, tvm.nd.array(np.zeros((2, 3, 4, 5)))), "is float64"),
        (lambda: built["default"](tvm.cl()), "compiled for cpu"),
        (lambda: graph_executor.create("{}", library, tvm.cpu()), "not the one"),
    ]:
        with pytest.raises(tvm_ext.Error, match=cause):
            misuse()
    module.set_input(**params)
    module.get_input(0).copyfrom(graph.feeds["input.1"].astype("float64"))
    module.run()
    kept, copy = module.get_output(0), module.get_output(1, tvm.nd.empty((2, 4, 6, 8)))
    module.run(**{"input.1": normal(2, 3, 4, 5)})
    assert_agrees([kept.numpy(), copy.numpy()], graph.expected(*graph.outputs))


def test_graph_json_describes_each_tensor(built):
    graph = json.loads(built.get_graph_json())
    heads = [graph["node_row_ptr"][node] + index for node, index, _ in graph["heads"]]
    assert [graph["attrs"]["shape"][1][n] for n in heads] == [[2, 4, 9, 11], [2, 4, 6, 8]]
    assert graph["attrs"]["storage_scope"][1] == [""] * graph["node_row_ptr"][-1]


def test_unusable_libraries(exported, tmp_path):
    binary, path = exported.read_bytes(), tmp_path / "bad.so"
    for contents, cause in [
        (binary[: len(binary) // 2], "cut short"),
        (binary[:30], "cut short"),
        (binary[:18] + bytes([62 + 183 - binary[18]]) + binary[19:], "and this machine is"),
        (b"text", "cannot be loaded"),
        (binary.replace(b'{"version": 1,', b'{"version": 9,'), "format version 9"),
    ]:
        path.write_bytes(contents)
        with pytest.raises(tvm_ext.Error, match=cause):
            tvm.runtime.load_module(path)


def test_a_failed_export_leaves_the_old_file(tmp_path):
    (path := tmp_path / "m.so").write_bytes(b"old")
    mod, params = upsampler()
    built = relay.build(mod, "llvm -mtriple=aarch64-linux-gnu -mattr=+neon", params=params)
    with pytest.raises(tvm_ext.Error, match="linking failed"):
        built.export_library(path, cc="false")
    assert [x.read_bytes() for x in tmp_path.iterdir()] == [b"old"]


def test_cuda_is_exported_as_machine_code(tmp_path):
    try:
        nvcc.find()
    except tvm_ext.Error as error:
        pytest.skip(str(error))
    built = relay.build(relay.nn.relu(relay.var("x", shape=[4])), "cuda -arch=sm_80")
    for name in ("first.so", "second.so"):
        built.export_library(tmp_path / name)
        assert b"fatbin" in (tmp_path / name).read_bytes()


def test_old_target_strings():
    arm = "llvm -device=arm_cpu -mtriple arm64-linux-android -mattr=+neon,+fullfp16 --system-lib"
    target = tvm.target.Target("opencl -device=adreno -max_num_threads=128", host=arm)
    assert isinstance(target, real_tvm.target.Target) and "adreno" in target.keys
    assert target.attrs["max_num_threads"] == 128
    assert list(target.host.attrs["mattr"]) == ["+neon", "+fullfp16"]
    assert tvm.device(str(target)) == tvm.device("cl") == tvm.cl()
    assert tvm.target.Target("cuda -libs=cudnn").keys == tvm_ext.target("cuda").keys
    assert tvm.target.cuda(arch="sm_86").attrs["arch"] == "sm_86"
    x86 = tvm.target.Target("llvm -mtriple=x86_64-linux-gnu -mcpu=core-avx2")
    assert x86.attrs["mcpu"] == "core-avx2"
    for text, cause in [
        ("llvm -mcpu=z80", "no CPU called"),
        ("llvm -mpcu=a", "mpcu"),
        (None, "no target"),
    ]:
        with pytest.raises(tvm_ext.Error, match=cause):
            tvm.target.Target(text)


@pytest.mark.parametrize(
    ("use", "advice"),
    [
        (lambda: relay.nn.dense, "relay.nn.dense: use relay.einsum"),
        (lambda: relay.nn.conv2d_tranpose, "did you mean relay.nn.conv2d_transpose"),
        (lambda: relay.frontend.from_pytorch, "export the model to ONNX"),
        (lambda: relay.reshape, "export the model to ONNX"),
        (lambda: __import__("tvm_ext.relay", fromlist=["autotvm"]), "without tuning logs"),
        (lambda: tvm.auto_scheduler, "without tuning logs"),
        (lambda: relay.build(upsampler()[0], "llvm", executor="aot"), "only the graph executor"),
    ],
)
def test_what_is_not_offered_says_what_to_use(use, advice):
    with pytest.raises(tvm_ext.Error, match=advice):
        use()


def test_tvm_itself_is_not_changed():
    assert tvm.te.compute is real_tvm.te.compute and tvm.runtime.Device is real_tvm.runtime.Device
    assert not {"cl", "nd", "relay"} & set(dir(real_tvm))
    assert not hasattr(real_tvm.runtime.Tensor, "asnumpy")
    assert not hasattr(relay.nn, "dense")


def test_every_offered_name_is_documented():
    manual = (ROOT / "docs/relay.md").read_text()
    modules = (
        relay,
        relay.nn,
        relay.testing,
        relay.transform,
        rpc,
        tvm,
        tvm.nd,
        tvm.target,
        tvm.testing,
    )
    for module in modules:
        assert [x for x in module.__all__ if not re.search(rf"`[^`\n]*\b{x}\b", manual)] == []
        assert all(hasattr(module, name) for name in module.__all__)


def test_a_pass_context_holds_for_a_scripts_own_relax_passes():
    seen = []

    @real_tvm.transform.module_pass(opt_level=3)
    def note(mod, context):
        seen.append(context.opt_level)
        return mod

    for level in (2, 3):
        with tvm.transform.PassContext(level, config={"relay.FuseOps.max_depth": 1}):
            tvm.transform.Sequential([note])(real_tvm.IRModule())
            assert tvm.transform.PassContext.current().opt_level == level
    assert seen == [3]


def test_other_values_for_built_in_weights_are_refused():
    x, weights = relay.var("x", shape=(3,)), np.float32([1, 2, 3])
    with tvm.transform.PassContext(opt_level=0, disabled_pass=["FoldConstant", "FuseOps"]):
        lib = relay.build(x + relay.var("w", shape=(3,)), "llvm", params={"w": weights})
    module = graph_executor.GraphModule(lib["default"](tvm.cpu()))
    module.run(x=weights, w=weights.astype("float64"))
    assert module.get_output(0).numpy().tolist() == [2, 4, 6]
    with pytest.raises(tvm_ext.Error, match="'w' differs from the value given in params"):
        module.set_input(w=weights * 2)


@pytest.mark.parametrize(
    ("call", "advice"),
    [
        (lambda lib: tvm.te.size_var, "use relay.Any"),
        (lambda lib: tvm.context, "use tvm.device"),
        (lambda lib: relay.var("x") * relay.const(2), "export the model to ONNX"),
        (lambda lib: lib.save, "export_library"),
        (lambda lib: lib["default"](tvm.cpu())["run"], "GraphModule"),
    ],
)
def test_an_old_call_is_answered_with_what_to_use(built, call, advice):
    with pytest.raises(tvm_ext.Error, match=advice):
        call(built)
