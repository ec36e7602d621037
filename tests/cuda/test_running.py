"""A model on a CUDA device: its tensors, streams, graphs and errors."""

import ctypes
import gc
import shutil
import time
import weakref
import zipfile
from concurrent.futures import ThreadPoolExecutor

import cuda_stand_in
import numpy as np
import onnx
import onnx.parser
import pytest
import tvm
import tvm_ffi
from cuda_stand_in import count
from graphs import Graph, assert_agrees, skip_unless_usable
from processes import command_line, python

import tvm_ext
from tvm_ext.bench.published import files, table
from tvm_ext.runtime import capture, cuda, replay

TARGET = {"kind": "cuda", "arch": "sm_80"}
TABLE_BYTES = 8 << 20  # more than the scratch of all the graphs in a test
ON_DEVICE = 3  # a kind of copy


@pytest.fixture(autouse=True)
def on_cuda(monkeypatch, caplog):
    skip_unless_usable("cuda")
    monkeypatch.setattr(Graph, "target", "cuda")
    cuda_stand_in.for_children(monkeypatch)
    yield
    assert not [x.message for x in caplog.get_records("call") if x.name == capture.__name__]


def network(shift=0):
    g = Graph()
    x = g.MatMul(g.input(g.normal(20, 32) + np.float32(shift), ["rows", 32]), g.normal(32, 24))
    x = g.LogSoftmax(g.Tanh(g.Concat(x, x, axis=0)), axis=0)
    g.results = (g.Softmax(g.LogSoftmax(g.LogSoftmax(x), axis=0)),)
    return g


def lookup():
    g = Graph()
    rows = g.Gather(g.normal(9, 12), g.input([1, 8, -2], ["n"]), name="lookup")
    g.SoftmaxCrossEntropyLoss(rows, g.input([0, 11, 3], ["n"]), name="loss")
    return g


def voice(lengths=(1, 0, 1, 1, 0, 1), seed=0):
    """A front, a computed length and a decoder. Both look up indices, and both give an output."""
    g = Graph()
    weights, late = g.normal(TABLE_BYTES // 64, 16), g.normal(5, 16)
    g.random = np.random.default_rng(seed)
    front = g.Gather(
        weights, g.input(g.random.integers(99, size=len(lengths)), ["n"]), name="front"
    )
    front = g.Softmax(g.Softmax(g.Softmax(front, axis=0)), axis=0)
    frames = g.Compress(front, g.input(np.array(lengths, bool), ["n"]), axis=0)
    frames = g.Mul(frames, g.Gather(late, g.input(g.random.integers(5, size=1)), name="decoder"))
    for _ in range(4):
        frames = g.LogSoftmax(g.CumSum(frames, np.int64(0)))
    g.results = (frames, front)
    return g


def branching():
    return onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["": 18]> g (float[4, 8] x) => (float[4, 8] y) {
            a = Softmax<axis=0>(x) b = Softmax(a) c = Softmax<axis=0>(b)
            sum = ReduceSum<keepdims=0>(x)
            zero = Constant<value_float=0.0>() test = Greater(sum, zero)
            y = If(test) <
                then_branch = yes () => (float[4, 8] p) { p = Identity(c) },
                else_branch = no () => (float[4, 8] q) { q = Sub(x, c) }>
        }""")


def branching_by_hand(x):
    y = x.astype(np.float64)
    for axis in (0, 1, 0):
        y = np.exp(y) / np.exp(y).sum(axis, keepdims=True)
    return np.float32(y if x.sum() > 0 else x - y)


def saved_once(model):
    @pytest.fixture(scope="module")
    def fixture(tmp_path_factory):
        skip_unless_usable("cuda")
        path = tmp_path_factory.mktemp("cuda") / "m.tvmx"
        tvm_ext.compile(model(), TARGET).save(path)
        return path

    return fixture


saved = saved_once(lambda: network().model())
saved_voice = saved_once(lambda: voice().model(*voice().results))
saved_branching = saved_once(branching)


@pytest.fixture
def replays(monkeypatch):
    """The graphs that have been launched, with any driver."""
    launched, launch = [], capture.Graph.launch

    def noting(graph, *arguments):
        launched.append(id(graph))
        launch(graph, *arguments)

    monkeypatch.setattr(capture.Graph, "launch", noting)
    return launched


class Stream:
    """A non-blocking one, as PyTorch's are. Its work comes late, on a real GPU too."""

    def __init__(self):
        self.handle = tvm.cuda().create_raw_stream()
        size = 1 if cuda_stand_in.install() else 1 << 27
        self._ballast = [tvm.runtime.empty((size,), "uint8", tvm.cuda()) for _ in range(2)]

    def copy_late(self, source, target):
        for a, b in [self._ballast] * 200 + [(source, target)]:
            size = a.numel() * a.dtype.itemsize
            cuda.call("cudaMemcpyAsync", b.data_ptr(), a.data_ptr(), size, ON_DEVICE, self.handle)

    def read(self, output):
        """Queues a copy of the output and drops it. The function that it gives waits for that."""
        shared = tvm_ffi.from_dlpack(output.__dlpack__(stream=self.handle))
        result = tvm.runtime.empty(shared.shape, shared.dtype, tvm.cuda())
        self.copy_late(shared, result)

        def finish():
            cuda.call("cudaStreamSynchronize", self.handle)
            return result.numpy()

        return finish


class Foreign:
    """Another library's tensor, which offers only DLPack, and which `stream` has yet to write."""

    def __init__(self, array, stream):
        self._source, self.tensor = on_device(array), on_device(np.zeros_like(array))
        self._stream, self.__dlpack_device__ = stream, self.tensor.__dlpack_device__

    def __dlpack__(self, *, stream):
        assert stream > 0
        self._stream.copy_late(self._source, self.tensor)
        tvm.get_global_func("runtime.Device_StreamSyncFromTo")(
            tvm.cuda(), self._stream.handle, stream
        )
        return self.tensor.__dlpack__()


def on_device(array):
    return tvm.runtime.tensor(array, tvm.cuda())


def all_on_device(feeds):
    return {name: on_device(array) for name, array in feeds.items()}


def on_host(tensor):
    return tvm.runtime.from_dlpack(tensor).numpy()


@pytest.mark.parametrize("is_blocking", [False, True])
def test_the_stand_in_lets_a_read_overtake_a_stream_that_it_does_not_follow(is_blocking):
    count("launches")
    stream = cuda.result("cudaStreamCreateWithFlags", int(not is_blocking))
    one, target = on_device(np.ones(1, np.int32)), on_device(np.zeros(1, np.int32))
    cuda.call("cudaMemcpyAsync", target.data_ptr(), one.data_ptr(), 4, ON_DEVICE, stream)
    assert target.numpy() == is_blocking
    del one  # freeing waits for the whole device
    assert target.numpy() == 1


def test_tensors_stay_on_the_device_and_on_the_callers_stream(saved):
    g, model, stream = network(), tvm_ext.load(saved), Stream()
    given = all_on_device(g.feeds)
    with pytest.raises(tvm_ext.Error, match="'x0' is float16, but the model takes float32"):
        model.run({"x0": tvm.runtime.empty((20, 32), "float16", tvm.cuda())})
    for run in range(6):
        before = [count(name) for name in ("uploads", "downloads", "waits", "allocations")]
        model.run(given, stream=stream.handle)
        after = [count(name) for name in ("uploads", "downloads", "waits", "allocations")]
        assert count("stream") == stream.handle
        if run in (1, 4, 5):  # the first run loads the model, and the third captures it
            assert after[:3] == before[:3]
    assert after == before


@pytest.mark.parametrize("is_computed", [False, True])
def test_a_run_comes_between_the_streams_that_write_and_read_its_tensors(
    saved, saved_voice, is_computed
):
    model = tvm_ext.load(saved_voice if is_computed else saved)
    writer, ours, reader = Stream(), Stream(), Stream()
    kept, reads = [], []
    for seed in range(5):
        g = voice(seed=seed) if is_computed else network(seed)
        kept.append({name: Foreign(array, writer) for name, array in g.feeds.items()})
        # Each output is dropped, and its memory wanted by the next run, before it has been read.
        outputs = model.run(kept[-1], stream=ours.handle)
        reads.append((reader.read(outputs[0]), g.expected(*g.results)[0]))
        del outputs
    for finish, expected in reversed(reads):
        assert_agrees([finish()], [expected])


def test_a_condition_is_read_after_the_callers_stream_has_written_it(saved_branching, replays):
    model, stream, results = tvm_ext.load(saved_branching), Stream(), []
    inputs = [Graph(seed=n).normal(4, 8) + x for n, x in enumerate([1, -1, 1, 1, -1, 1])]
    given, *sources = map(on_device, [np.zeros((4, 8), np.float32), *inputs])
    for source in sources:
        stream.copy_late(source, given)  # which must also wait for the last run to read it
        results += model.run({"x": given}, stream=stream.handle)
    assert len(replays) == 4
    for x, y in zip(inputs, results):  # one branch gives back what the graph before it wrote
        assert_agrees([on_host(y)], [branching_by_hand(x)])


def test_a_tensor_of_tvms_is_read_after_tvms_stream_has_written_it(saved):
    g, model, tvms, ours = network(), tvm_ext.load(saved), Stream(), Stream()
    source, given = on_device(g.feeds["x0"]), on_device(np.zeros((20, 32), np.float32))
    model.run({"x0": given})
    tvms.copy_late(source, given)
    with tvm_ffi.use_raw_stream(tvm.cuda(), tvms.handle):
        (result,) = model.run({"x0": given}, stream=ours.handle)
    assert_agrees([on_host(result)], g.expected())


def test_an_input_is_kept_until_its_run_has_read_it(saved):
    g, model, stream = network(), tvm_ext.load(saved), Stream()
    given = all_on_device(network().feeds)
    model.run(given)
    (owner,) = model.run(given)
    g.feeds["x0"] = on_host(owner).reshape(30, 32)
    view, is_alive = tvm.runtime.from_dlpack(owner)._create_view((30, 32)), weakref.ref(owner)
    (result,) = model.run({"x0": view}, stream=stream.handle)
    del owner, view
    assert is_alive()
    assert_agrees([on_host(result)], g.expected())
    cuda.call("cudaStreamSynchronize", stream.handle)
    model.run(given)
    assert not is_alive()


def test_an_output_follows_the_dlpack_protocol(saved):
    g, model = network(), tvm_ext.load(saved)
    (result,) = model.run(all_on_device(g.feeds), stream=Stream().handle)
    assert (result.shape, result.dtype, result.__dlpack_device__()) == ((40, 24), "float32", (2, 0))
    assert "dltensor_versioned" in repr(result.__dlpack__(stream=-1, max_version=(1, 0)))
    assert "versioned" not in repr(result.__dlpack__(stream=-1, max_version=(0, 8)))
    for refused in ({"copy": True}, {"dl_device": (1, 0)}):
        with pytest.raises(BufferError):
            result.__dlpack__(**refused)
    with pytest.raises(ValueError, match="stream must be"):
        result.__dlpack__(stream=-2)
    shared = tvm_ffi.from_dlpack(result.__dlpack__(stream=1, dl_device=(2, 0), copy=False))
    del result, model
    gc.collect()
    assert_agrees([shared.numpy()], g.expected())


def test_a_stream_that_is_being_captured_is_refused(saved):
    model, given, stream = tvm_ext.load(saved), all_on_device(network().feeds), Stream()
    model.run(given)
    gc.collect()  # nothing may be freed in a capture
    graph = ctypes.c_void_p()
    cuda.call("cudaStreamBeginCapture", stream.handle, 1)
    try:
        with pytest.raises(tvm_ext.Error, match="cannot be captured in a CUDA graph"):
            model.run(given, stream=stream.handle)
    finally:
        cuda.call("cudaStreamEndCapture", stream.handle, ctypes.byref(graph))
        cuda.call("cudaGraphDestroy", graph)


def test_pytorchs_tensors_on_its_streams(saved, saved_voice, replays):
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("PyTorch has no GPU")
    writer, ours, reader = (torch.cuda.Stream() for _ in range(3))
    for path, stream in [(saved, None), (saved, ours.cuda_stream), (saved_voice, None)]:
        model, reads = tvm_ext.load(path), []
        for seed in range(6):
            g = network(seed) if path == saved else voice(seed=seed)
            with torch.cuda.stream(writer):
                given = {name: torch.from_numpy(x).cuda() for name, x in g.feeds.items()}
                torch.cuda._sleep(20_000_000)
                y = model.run({name: x.clone() for name, x in given.items()}, stream=stream)[0]
                for x in given.values():  # these take the memory of the clones, if it is free
                    torch.zeros_like(x)
            with torch.cuda.stream(reader):
                y = torch.from_dlpack(y)
                torch.cuda._sleep(40_000_000)
                reads.append((y.clone(), g.expected(*g.results)[0]))
            del y
        torch.cuda.synchronize()
        assert replays
        replays.clear()
        for y, expected in reads:
            assert_agrees([y.cpu().numpy()], [expected])


def test_a_second_gpu_leaves_the_first_closed(saved):
    count("launches")
    code = """
        import ctypes, numpy, tvm_ext
        model = tvm_ext.load(sys.argv[1], gpu=1)
        for _ in range(4):
            model.run({"x0": numpy.ones((2, 32), "float32")})
        model.time({"x0": numpy.ones((2, 32), "float32")}, 0)
        driver, chosen = ctypes.CDLL(None), ctypes.c_int()
        print(driver.stand_in_count(b"open devices"))
        driver.cudaSetDevice(0)
        model.run({"x0": numpy.ones((2, 32), "float32")})
        driver.cudaGetDevice(ctypes.byref(chosen))
        print(chosen.value)
    """
    assert python(code, saved).split() == [str(0b10), "0"]


def test_a_model_runs_on_the_gpu_that_it_is_given(saved):
    if not tvm.cuda(1).exist:
        pytest.skip("there is only one GPU")
    g, model = network(), tvm_ext.load(saved, gpu=1)
    for _ in range(4):
        assert_agrees(model.run(g.feeds), g.expected())
    (result,) = model.run({"x0": tvm.runtime.tensor(g.feeds["x0"], tvm.cuda(1))})
    assert result.device == tvm_ffi.device("cuda", 1)
    with pytest.raises(tvm_ext.Error, match="'x0' is on GPU 0, and the model on GPU 1"):
        model.run({"x0": tvm.runtime.tensor(g.feeds["x0"], tvm.cuda(0))})
    with pytest.raises(tvm_ext.Error, match="no cuda device with the number 99"):
        tvm_ext.load(saved, gpu=99).run(g.feeds)


def test_repeated_runs_replay_a_graph_that_other_runs_leave_alone(saved, replays):
    g, model = network(), tvm_ext.load(saved)
    for rows, total in [(20, 0), (20, 0), (20, 1), (7, 1), (20, 2), (21, 2), (20, 3)]:
        g.feeds["x0"] = g.normal(rows, 32)
        assert_agrees(model.run(g.feeds), g.expected())
        assert len(replays) == total
    launches = count("launches")
    model.run(g.feeds)
    assert count("launches") == launches


def test_tensors_on_the_device_are_replayed_and_their_outputs_stay_valid(saved, replays):
    g, model, kept = network(), tvm_ext.load(saved), []
    for _ in range(6):
        g.feeds["x0"] = g.normal(20, 32)
        kept.append((*model.run(all_on_device(g.feeds)), g.expected()))
        model.run({"x0": g.normal(20, 32)})
    assert len(replays) == 8
    for tensor, expected in kept:
        assert_agrees([on_host(tensor)], expected)


def test_a_graph_is_not_used_where_its_copies_cost_more_than_it_saves(saved, replays, monkeypatch):
    monkeypatch.setattr("tvm_ext.runtime.runner._BYTES_PER_LAUNCH", 64)
    g, model = network(), tvm_ext.load(saved)
    for _ in range(4):
        assert_agrees([*map(on_host, model.run(all_on_device(g.feeds)))], g.expected())
    assert not replays


@pytest.mark.parametrize("stays", [False, True])
def test_the_parts_between_computed_sizes_are_replayed(saved_voice, replays, stays):
    model, kept, counts = tvm_ext.load(saved_voice), [], []
    usual, short, none = (1, 0, 1, 1, 0, 1), (0, 0, 1, 0, 0, 1), (0,) * 6
    longer = (*usual, 0)  # another front, whose decoder has the usual length
    cases = [usual] * 4 + [short] * 3 + [usual, none, longer, usual]
    for seed, lengths in enumerate(cases):
        g = voice(lengths, seed)
        feeds = g.feeds | ({"x0": on_device(g.feeds["x0"])} if stays else {})
        kept.append((model.run(feeds), g.expected(*g.results)))
        counts.append(len(replays))
        replays.clear()
    assert counts == [0, 0, 2, 2, 1, 1, 2, 2, 1, 0, 2]
    for outputs, expected in kept:
        assert_agrees([on_host(x) if stays else x for x in outputs], expected)


def test_a_part_knows_the_sizes_of_an_input_that_only_a_later_part_reads():
    g = Graph()
    late, x = g.input(g.normal(5), ["n"]), g.input(g.normal(3, 1))
    x = g.Expand(x, g.Shape(late))
    for axis in (0, 1, 0):
        x = g.LogSoftmax(g.CumSum(x, np.int64(1)), axis=axis)
    g.Mul(g.Compress(x, g.input([True, False, True]), axis=0), late)
    assert g.verify(target=TARGET)._contents.programs[0].parts


def test_each_replayed_part_reports_its_bad_indices(saved_voice):
    g, model = voice(), tvm_ext.load(saved_voice)
    for _ in range(3):
        with pytest.raises(tvm_ext.Error, match="'front': index -999999 is outside"):
            model.run(g.feeds | {"x0": np.full(6, -999999), "x2": np.array([5])})
        with pytest.raises(tvm_ext.Error, match="'decoder': index 5 is outside an axis of size 5"):
            model.run(g.feeds | {"x2": np.array([5])})
        assert_agrees(model.run(g.feeds), g.expected(*g.results))


def test_threads_share_the_graphs(saved_voice):
    model, cases = tvm_ext.load(saved_voice), [voice(seed=seed) for seed in range(12)]
    with ThreadPoolExecutor(3) as threads:
        for g, outputs in zip(cases, threads.map(lambda g: model.run(g.feeds), cases)):
            assert_agrees(outputs, g.expected(*g.results))


def test_a_replayed_run_draws_new_numbers(replays):
    g = Graph()
    g.RandomUniformLike(g.input(g.normal(64)))
    model, on_cpu = g.compile(target=TARGET), g.compile(target="cpu")
    for seed in range(5):
        assert_agrees(model.run(g.feeds, seed=seed), on_cpu.run(g.feeds, seed=seed))
    assert len(replays) == 3


def test_graphs_share_the_weights_and_go_with_their_model(saved_voice):
    gc.collect()
    tvm.get_global_func("vm.builtin.memory_manager.clear")()
    before, model = count("bytes"), tvm_ext.load(saved_voice)
    for length in (1, 2, 3, 4):
        for _ in range(3):
            on_host(model.run(all_on_device(voice([1] * length).feeds))[0])
    assert TABLE_BYTES < count("bytes") - before < 2 * TABLE_BYTES
    del model
    # Each graph's thread frees its workspaces as it ends, which nothing waits for.
    deadline = time.monotonic() + 30
    while count("bytes") - before >= TABLE_BYTES // 8:
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_sizes_that_keep_coming_displace_an_idle_graph(saved, replays, monkeypatch):
    monkeypatch.setattr(replay, "_MAX_GRAPHS", 2)
    monkeypatch.setattr(replay, "_REPEATS_TO_DISPLACE", 5)
    g, model = network(), tvm_ext.load(saved)

    def is_replayed(rows):
        g.feeds["x0"] = g.normal(rows, 32)
        replays.clear()
        assert_agrees(model.run(g.feeds), g.expected())
        return bool(replays)

    assert [is_replayed(rows) for rows in (1, 2) * 3] == [False] * 4 + [True] * 2
    assert [is_replayed(rows) for rows in (3, 1, 2) * 5] == [False, True, True] * 5
    assert [is_replayed(rows) for rows in (3, 2) * 5] == [False, True] * 4 + [True, True]
    assert not is_replayed(1)


def test_a_run_that_needs_much_memory_is_not_kept_as_a_graph(saved, replays, monkeypatch):
    g, model = network(), tvm_ext.load(saved)
    monkeypatch.setattr(capture, "MAX_BYTES", g.feeds["x0"].nbytes + 1)
    for _ in range(4):
        assert_agrees(model.run(g.feeds), g.expected())
    assert model.time(g.feeds, 0) > 0 and not replays


def test_time_is_the_devices_and_leaves_out_the_hosts(saved, saved_voice, replays, monkeypatch):
    model, feeds = tvm_ext.load(saved), {"x0": network().normal(1, 32)}
    call = cuda.call

    def slow_to_wait(name, *arguments):
        call(name, *arguments)
        if name.endswith("Synchronize"):
            time.sleep(0.1)

    with monkeypatch.context() as patch:
        patch.setattr(cuda, "call", slow_to_wait)
        assert 0 < model.time(feeds, 0) < 100 and len(set(replays)) == 1
    replays.clear()
    assert tvm_ext.load(saved_voice).time(voice().feeds, 0) > 0 and len(set(replays)) == 2


def test_bad_indices_are_reported_when_the_run_has_ended():
    g = lookup()
    model = g.verify()
    downloads = count("downloads")
    model.run(g.feeds)
    assert count("downloads") - downloads == 2  # the faults of both nodes, and the output
    for _ in range(3):
        with pytest.raises(tvm_ext.Error, match="'lookup': index 9 is outside an axis of size 9"):
            model.run({"x0": np.array([1, 9, 0]), "x1": np.array([0, 12, 0])})
        with pytest.raises(tvm_ext.Error, match="'loss': target 12 at flat index 1"):
            model.run(g.feeds | {"x1": tvm.runtime.tensor(np.array([0, 12, 0]), tvm.cuda())})
        assert_agrees(model.run(g.feeds), g.expected())


@pytest.mark.parametrize(
    ("setting", "value", "message"),
    [
        ("STAND_IN_DRIVER", "12040", "the NVIDIA driver supports CUDA 12.4, not 13"),
        ("STAND_IN_DEVICES", "0", "no cuda device was found"),
        ("STAND_IN_CAPABILITY", "75", "the model holds no code for this GPU"),
        ("LD_PRELOAD", "", "install an NVIDIA driver"),
    ],
)
def test_an_unfit_machine_gets_a_clear_error(saved, setting, value, message, monkeypatch):
    count("launches")
    monkeypatch.setenv(setting, value)
    assert message in command_line("run", saved, status=2).stderr


def test_running_out_of_device_memory(saved, monkeypatch):
    g, model = network(), tvm_ext.load(saved, memory_limit=1 << 40)
    with monkeypatch.context() as patch:
        patch.setenv("STAND_IN_MEMORY", str(count("bytes") + (1 << 20)))
        with pytest.raises(tvm_ext.Error, match="the GPU's memory ran out"):
            model.run({"x0": np.zeros((1 << 22, 32), np.float32)})
    assert_agrees(model.run(g.feeds), g.expected())


def test_over_rpc(tmp_path):
    (tmp_path / "gpu.toml").write_text(
        'version = 1\ntarget = "cuda"\n[connection]\nkind = "local"\n'
    )
    g = lookup()
    with tvm_ext.connect(tmp_path / "gpu.toml") as remote:
        model = remote.compile(g.model())
        assert_agrees(model.run(g.feeds), g.expected())
        with pytest.raises(tvm_ext.Error, match="'lookup': index 9 is outside"):
            model.run(g.feeds | {"x0": np.array([1, 9, 0])})


def test_explain_times_each_kernel(tmp_path):
    onnx.save(network().model(), tmp_path / "m.onnx")
    done = command_line("explain", "m.onnx", "--target", "cuda", "--profile", cwd=tmp_path)
    assert "tensor_cores" in done.stdout and "all kernels" in done.stdout


@pytest.mark.timeout(1800)
def test_piper_speaks_a_short_sentence():
    report = tvm_ext.check(files.path("piper"), "cuda", inputs=table.MODELS["piper"].inputs(1))
    assert report, report


@pytest.mark.skipif(not shutil.which("aarch64-linux-gnu-g++"), reason="needs a cross compiler")
def test_a_file_for_an_arm_host_links_without_a_setting_or_a_warning(tmp_path, capfd):
    g = Graph()
    g.Relu(g.input(g.normal(8)))
    target = '{"kind": "cuda", "host": {"kind": "llvm", "mtriple": "aarch64-linux-gnu"}}'
    tvm_ext.compile(g.model(), target).save(tmp_path / "orin.tvmx")
    assert "sm_50" not in capfd.readouterr().err
    with zipfile.ZipFile(tmp_path / "orin.tvmx") as archive:
        assert archive.read("program-0.so")[18] == 183  # ELF's number for aarch64


def test_a_session_moves_to_the_gpu_and_binds_its_memory():
    g = network()
    (expected,), x = g.expected(), g.feeds["x0"]
    session = tvm_ext.InferenceSession(g.model().SerializeToString())
    session.set_providers([("CUDAExecutionProvider", {"device_id": 0})])
    assert session.get_provider_options()["CUDAExecutionProvider"] == {"device_id": "0"}
    there = [tvm.runtime.tensor(array, tvm.cuda()) for array in (x, expected * 0)]
    binding, output = session.io_binding(), session.get_outputs()[0].name
    binding.bind_input("x0", "cuda", 0, np.float32, x.shape, there[0].data_ptr())
    binding.bind_output(output, "cuda", 0, np.float32, expected.shape, there[1].data_ptr())
    session.run_with_iobinding(binding)
    assert_agrees([there[1].numpy(), *binding.copy_outputs_to_cpu()], [expected] * 2)
