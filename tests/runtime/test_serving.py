"""What a server does to a model: threads, forks, narrow limits, and loading and unloading."""

import os
import resource
import textwrap

import numpy as np
import pytest
from graphs import Graph, assert_agrees
from onnx import helper
from processes import python

import tvm_ext
from tvm_ext.hardware import host
from tvm_ext.runtime import pool

needs_two_cpus = pytest.mark.skipif(len(host.cpus()) < 2, reason="there is only one CPU")

PRELUDE = """
import gc, os, signal, threading, time, warnings, numpy as np, tvm_ext
warnings.simplefilter("ignore", DeprecationWarning)  # of forking beside threads
load = lambda: tvm_ext.load(sys.argv[1], threads=2)
tasks = lambda: set(map(int, os.listdir("/proc/self/task")))
resident = lambda: int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
def is_right(model, rows=512):
    x = np.zeros((rows, 512), "f")
    x[range(rows), np.arange(rows) % 512] = 100
    return np.allclose(model.run({"x": x})[0], x / 100, atol=1e-6)
def in_threads(count, action):
    threads = [threading.Thread(target=action) for _ in range(count)]
    for thread in threads: thread.start()
    for thread in threads: thread.join()
def in_child(action, leave=sys.exit):
    if not (pid := os.fork()):
        signal.alarm(60)
        leave(0 if action() else 1)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
def settled_tasks():
    time.sleep(0.2)  # a thread that was joined is listed until the system has removed it
    return tasks()
"""


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    g, folder = Graph(), tmp_path_factory.mktemp("serving")
    g.Softmax(g.input(g.normal(2, 512), ["rows", 512], name="x"))
    g.compile().save(folder / "m.tvmx")
    return folder / "m.tvmx"


def printed(code, path, **settings):
    return python(PRELUDE + textwrap.dedent(code), path, env=os.environ | settings).split()


@needs_two_cpus
def test_callers_share_one_worker_that_sleeps_when_idle(saved):
    code = """
        model, results, before = load(), [], tasks()
        results.append(is_right(model))
        for _ in range(10):
            in_threads(4, lambda: results.append(is_right(model)))
        (worker,) = settled_tasks() - before
        state = lambda: open(f"/proc/self/task/{worker}/stat").read().split()[2]
        deadline = time.monotonic() + 60
        while state() != "S" and time.monotonic() < deadline:
            time.sleep(0.01)
        print(sum(results), state())
    """
    assert printed(code, saved, TVM_NUM_THREADS="2") == ["41", "S"]


def test_children_run_and_exit_normally_whatever_other_threads_do(saved):
    code = """
        model, done = load(), threading.Event()
        is_right(model)
        print(in_child(lambda: is_right(model)), in_child(lambda: True), flush=True)
        def busy():
            while not done.is_set(): is_right(model)
        threading.Thread(target=busy).start()
        print(*{in_child(lambda: is_right(model), os._exit) for _ in range(20)})
        done.set()
    """
    assert printed(code, saved) == ["0", "0", "0"]


@needs_two_cpus
def test_affinity_is_followed_and_never_widened(saved):
    code = """
        model, allowed = load(), os.sched_getaffinity(0)
        os.sched_setaffinity(0, {max(allowed)})
        before = tasks()
        print(is_right(model), model.threads, tasks() == before, len(os.sched_getaffinity(0)) == 1)
        os.sched_setaffinity(0, allowed)
        print(is_right(model), model.threads, len(tasks() - before))
        print(os.sched_getaffinity(0) == allowed)
    """
    assert printed(code, saved) == ["True", "1", "True", "True", "True", "2", "1", "True"]


@needs_two_cpus
def test_a_saved_model_brings_the_pool_where_there_is_no_compiler(saved, tmp_path):
    code = """
        print(is_right(load()), *{open(f"/proc/self/task/{n}/comm").read() for n in tasks()})
    """
    words = printed(code, saved, PATH="", CXX="", TVM_EXT_CACHE=str(tmp_path))
    assert words[0] == "True" and "tvm-ext" in words


def test_a_truncated_pool_in_the_cache_is_built_again(tmp_path):
    pool.install()
    (tmp_path / pool.file_name()).write_bytes(pool.binary()[:4096])
    code = "from tvm_ext.runtime import pool; print(pool.install())"
    assert python(code, env=os.environ | {"TVM_EXT_CACHE": str(tmp_path)}) == "True\n"
    assert (tmp_path / pool.file_name()).stat().st_size > 4096


def test_tvms_pool_stands_in_safely(saved):
    code = """
        from tvm_ext.runtime import pool
        pool.install = lambda carried=None: pool.library.load()
        model, results, allowed = load(), [], os.sched_getaffinity(0)
        is_right(model)
        before = tasks()
        in_threads(4, lambda: results.append(is_right(model)))
        print(sum(results), settled_tasks() == before)
        print(os.sched_getaffinity(0) == allowed, flush=True)
        print(in_child(lambda: is_right(model)), in_child(lambda: True))
    """
    assert printed(code, saved) == ["4", "True", "True", "0", "0"]


def test_a_deleted_model_and_its_outputs_give_their_memory_back(saved):
    code = """
        gc.disable()
        is_right(load())
        before = resident()
        for rows in (30_000, 50_000):
            model = load()
            outputs = model.run({"x": np.zeros((rows, 512), "f")})
            del model
            assert outputs[0].flags.writeable and outputs[0][-1, -1] == 1 / 512
            del outputs
        print(resident() - before)
    """
    assert int(*printed(code, saved)) < 20 << 20


def test_a_full_disk_is_reported_as_that(saved):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    code = f"""
        import resource
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, {limits[1]}))
        try:
            load()
        except tvm_ext.Error as error:
            print(error)
    """
    message = " ".join(printed(code, saved))
    assert "the temporary folder" in message and "is full" in message and "damaged" not in message


def test_an_empty_constant_is_cached_saved_and_loaded(tmp_path):
    g = Graph()
    g.Concat(np.zeros((1, 0, 4), "f"), g.input(g.normal(1, 3, 4)), axis=1)
    g.verify().save(tmp_path / "m.tvmx")
    assert_agrees(tvm_ext.load(tmp_path / "m.tvmx").run(g.feeds), g.expected())


def test_twenty_thousand_runs_with_forks_and_loads_leave_nothing_behind(saved):
    code = """
        import random
        models, results = [load()], []
        def requests():
            for _ in range(10):
                rows = random.choice([1, 7, 60, 200, random.randint(1, 600)])
                results.append(is_right(models[0], rows))
        def state_after(rounds):
            for number in range(rounds):
                callers = threading.Thread(target=in_threads, args=(4, requests))
                callers.start()
                if number % 10 == 0:
                    assert in_child(lambda: is_right(models[0]), os._exit) == 0
                if number % 10 == 5:
                    models[0] = load()
                callers.join()
            models[0] = load()
            results.append(is_right(models[0]))
            gc.collect()
            return len(settled_tasks()), len(os.listdir("/proc/self/fd")), resident()
        print(*state_after(50), *state_after(500), len(results), results.count(False))
    """
    threads, files, memory, *end, runs, wrong = map(int, printed(code, saved, TVM_NUM_THREADS="2"))
    assert runs > 22_000 and not wrong
    assert end[:2] == [threads, files] and end[2] < 1.1 * memory


@needs_two_cpus
def test_tvms_own_pool_does_not_change_the_thread_count(saved, monkeypatch):
    monkeypatch.delenv("TVM_BIND_THREADS")
    script = """
    import tvm_ext, tvm
    before = tvm_ext.load(sys.argv[1]).threads
    tvm.runtime.num_threads()
    assert tvm_ext.load(sys.argv[1]).threads == before
    """
    python(textwrap.dedent(script), saved)


def test_a_deleted_model_waits_for_no_collector_and_forks_can_save_it(tmp_path):
    g = Graph()
    g.MatMul(g.input(g.normal(2, 2048)), g.normal(2048, 4096))
    g.compile().save(tmp_path / "m.tvmx")
    (tmp_path / "copy0").touch(0o600)
    script = """
    gc.disable()
    load()
    before, files = resident(), len(os.listdir("/proc/self/fd"))
    for _ in range(4):
        load()
    assert resident() - before < 40 << 20 and len(os.listdir("/proc/self/fd")) == files
    model, children = load(), []
    for n in range(2):
        if not (pid := os.fork()):
            os._exit(model.save(f"copy{n}") or 0)
        children.append(pid)
    assert [os.waitpid(pid, 0)[1] for pid in children] == [0, 0]
    assert os.stat("copy0").st_mode & 0o777 == 0o600
    open(sys.argv[1], "wb").close()
    try:
        model.save("copy2")
    except tvm_ext.Error as error:
        print(error)
    """
    printed = python(PRELUDE + textwrap.dedent(script), tmp_path / "m.tvmx", cwd=tmp_path)
    assert "copy2: cannot be written" in printed


def test_an_interrupt_ends_an_endless_loop_and_the_model_runs_on(tmp_path):
    info = helper.make_tensor_value_info
    steps = [helper.make_node("Neg", ["s"], ["t"]), helper.make_node("Identity", ["go"], ["on"])]
    taken = [info("i", 7, []), info("go", 9, []), info("s", 1, [1])]
    body = helper.make_graph(steps, "body", taken, [info("on", 9, []), info("t", 1, [1])])
    g = Graph()
    g.Loop(g.input(np.int64(1), name="turns"), True, g.input(g.normal(1), name="x"), body=body)
    g.compile().save(tmp_path / "loop.tvmx")
    code = """
        model, x = load(), np.float32([2])
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT]).start()
        signal.alarm(30)
        try:
            model.run({"turns": np.int64(2**62), "x": x})
        except KeyboardInterrupt:
            print(*model.run({"turns": np.int64(3), "x": x})[0])
    """
    assert printed(code, tmp_path / "loop.tvmx") == ["-2.0"]
