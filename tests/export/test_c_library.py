"""Exported models, run by a C program under the address and leak sanitizers, without Python."""

import json
import math
import re
import shutil
from pathlib import Path
from typing import NamedTuple

import decoders
import numpy as np
import onnx
import pytest
from graphs import Graph, assert_agrees
from processes import ROOT, command_line, execute

import tvm_ext
from tvm_ext.hardware import host
from tvm_ext.ir.signature import dtype_called

SEED = 5  # the one that drive.c sets
QEMU = "qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"


class Result(NamedTuple):
    outputs: list
    errors: list


class Export:
    def __init__(self, folder, model, *flags, compiler=("cc", "-fsanitize=address"), runner=()):
        self.folder, self.runner, self.root = folder, runner, folder / "out"
        source = model if isinstance(model, Path) else folder / "model.onnx"
        if source is not model:
            onnx.save(model, source)
        command_line("export", source, "-o", self.root, *flags)
        lib = self.root / "lib"
        linking = f"-L{lib}", "-ltvmx", f"-Wl,-rpath,{lib}", "-pthread", "-o", folder / "drive"
        strict = "-std=c99", "-Wall", "-Wextra", "-Wpedantic", "-Werror"
        driver = Path(__file__).with_name("drive.c")
        execute(*compiler, *strict, driver, f"-I{self.root}/include", *linking)

    def drive(self, mode, feeds, model=None):
        words = []
        for n, (name, array) in enumerate(feeds.items() if isinstance(feeds, dict) else feeds):
            (self.folder / f"input{n}").write_bytes(array.tobytes())
            code = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
            words += [name, code, array.ndim, *array.shape, f"input{n}"]
        program = *self.runner, self.folder / "drive", model or self.root / "model", mode
        lines = execute(*program, *words, cwd=self.folder, env={}).stdout.splitlines()
        result, data = Result([], []), (self.folder / "outputs").read_bytes()
        for line in lines:
            if line.startswith("error "):
                result.errors.append(line.removeprefix("error "))
                continue
            _, dtype, *shape = line.split()
            array = np.frombuffer(data, dtype_called(dtype), math.prod(map(int, shape)))
            result.outputs.append(array.reshape([*map(int, shape)]))
            data = data[array.nbytes :]
        return result


def mixed():
    """Packed weights, an index, sorting, a computed size, and an output that is an input."""
    g = Graph()
    x = g.input(g.normal(3, 80), ["rows", 80], "x")
    rows = g.input(np.array([2, 0, -1, 1]), ["count"], "rows")
    y = g.Gather(g.MatMul(x, g.normal(80, 96)), rows, name="pick")
    values, _ = g.TopK(y, np.array([3]), outputs=2)
    return g, (values, g.NonZero(g.Greater(x, np.float32(1))), g.Identity(rows))


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    g, outputs = mixed()
    return Export(tmp_path_factory.mktemp("mixed"), g.model(*outputs))


@pytest.fixture(scope="module")
def voice(tmp_path_factory):
    return Export(tmp_path_factory.mktemp("voice"), decoders.voice().model(), "--stream")


@pytest.mark.parametrize(("rows", "count"), [(3, 4), (17, 1), (2, 0)])
def test_runs_at_any_size(exported, rows, count):
    g, outputs = mixed()
    g.feeds.update(x=g.normal(rows, 80), rows=g.random.integers(-rows, rows, count))
    backwards = dict(reversed(g.feeds.items()))
    assert_agrees(exported.drive("run", backwards).outputs, g.expected(*outputs))


def test_threads_share_a_model_and_outputs_outlive_it(exported):
    g, outputs = mixed()
    assert_agrees(exported.drive("threads", g.feeds).outputs, 3 * [*g.expected(*outputs)])


def test_misuse_is_named_and_the_model_still_works(exported):
    g, outputs = mixed()
    result = exported.drive("misuse", g.feeds)
    assert result.errors[:-1] == [
        "2 the model has no input called 'typo': (known: 'x', 'rows')",
        "2 input 'x' is given twice",
        "2 the input at position 1 has no name",
        "2 input 'rows' is float64, but the model takes int64",
        "2 input 'rows' has 31 bytes, but its shape [4] needs 32",
        "2 input 'rows' has no data",
        "2 input 'rows' has shape [0, 0, 0], but the model takes [count]",
        "2 input 'rows' has the impossible shape [-1]",
        "2 no value was given for the input rows: int64[count]",
        "1 model is null",
        "1 threads must be 0 or more, not -1",
    ]
    assert re.match("4 a run on x: .* over the memory limit", result.errors[-1])
    assert_agrees(result.outputs, g.expected(*outputs))


def test_an_index_out_of_range_names_its_node(exported):
    feeds = mixed()[0].feeds | {"rows": np.array([0, 3])}
    (error,) = exported.drive("run", feeds).errors
    assert re.match("2 .*node 'pick'.* 3", error)


def edited(**changes):
    def edit(folder):
        path = folder / "manifest.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))

    return edit


def cut(pattern):
    def edit(folder):
        path = next(folder.glob(pattern))
        path.write_bytes(path.read_bytes()[:100])

    return edit


def flipped(pattern):
    def edit(folder):
        path = next(folder.glob(pattern))
        content = bytearray(path.read_bytes())
        content[len(content) // 2] ^= 1
        path.write_bytes(content)

    return edit


@pytest.mark.skipif("avx2" not in host.features(), reason="the files hold AVX2 code")
def test_the_export_of_a_released_commit_runs(exported):
    folder = ROOT / "tests/fixtures/released/6fa1dd7"
    inputs, outputs = (dict(np.load(folder / f"{name}.npz")) for name in ("inputs", "outputs"))
    result = exported.drive("run", inputs, folder / "export")
    assert_agrees(result.outputs, list(outputs.values()), rtol=1e-4)


def test_a_model_without_checksums_still_opens(exported, tmp_path):
    manifest = shutil.copytree(exported.root / "model", tmp_path / "model") / "manifest.json"
    manifest.write_text(re.sub(r'"\w*crc32": \d+,', "", manifest.read_text()))
    (error,) = exported.drive("run", {}, tmp_path / "model").errors
    assert "crc32" not in manifest.read_text() and "input" in error


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (shutil.rmtree, "has no manifest.json"),
        (cut("*.json"), "cannot be loaded"),
        (cut("*.so"), r"\.so: is damaged: it has 100 bytes"),
        (cut("*.bin"), r"\.bin: is damaged: it has 100 bytes"),
        (flipped("*.so"), r"\.so: is damaged: its checksum"),
        (flipped("*.bin"), r"\.bin: is damaged: its checksum"),
        (edited(version=2), "has format version 2"),
        (edited(architecture="riscv64"), "was compiled for riscv64"),
        (edited(features=["fma4", "sve"]), "was compiled for a CPU with (fma4|sve)"),
        (edited(programs=7), "cannot be loaded"),
    ],
)
def test_a_damaged_or_foreign_model_is_refused(exported, tmp_path, damage, message):
    damage(shutil.copytree(exported.root / "model", tmp_path / "model"))
    (error,) = exported.drive("run", {}, tmp_path / "model").errors
    assert error.startswith("3 ") and re.search(message, error)


def test_the_header_refuses_a_glibc_that_is_too_old(exported):
    needs = execute("readelf", "--version-info", *exported.root.rglob("*.so")).stdout
    minor = max(map(int, re.findall(r"Name: GLIBC_2\.(\d+)", needs)))
    for older in (0, 1):
        lines = "#include <stdint.h>", "#undef __GLIBC_MINOR__"
        lines += f"#define __GLIBC_MINOR__ {minor - older}", '#include "tvmx.h"'
        command = "cc", "-E", f"-I{exported.root}/include", "-"
        done = execute(*command, input="\n".join(lines), status=older)
    assert f"needs glibc 2.{minor} or newer" in done.stderr


def test_the_library_finds_the_features_that_python_finds(exported, tmp_path):
    folder = shutil.copytree(exported.root / "model", tmp_path / "model")
    edited(features=[*host.FEATURES])(folder)
    (error,) = exported.drive("run", {}, folder).errors
    missing = re.search("a CPU with (.*), which", error)[1].split(", ")
    assert set(host.FEATURES) - set(missing) == host.features()


@pytest.mark.skipif(not shutil.which("cmake"), reason="needs cmake")
def test_cmake_builds_the_example(voice, tmp_path):
    execute("cmake", "-S", voice.root, "-B", tmp_path)
    execute("cmake", "--build", tmp_path)
    lines = execute(tmp_path / "example", voice.root / "model", env={}).stdout.splitlines()
    assert lines[:2] == ["input tokens: int64[1, -1]", "input repeats: int64[3]"]
    assert lines[2].endswith(": float32[1, 4, 128]")


def test_a_seed_draws_what_it_draws_in_python(voice):
    g = decoders.voice()
    (expected,) = g.compile().run(g.feeds, seed=SEED)
    np.testing.assert_array_equal(voice.drive("run", g.feeds).outputs[0], expected)
    first, second = (voice.drive("unseeded", g.feeds).outputs[0] for _ in range(2))
    assert (first != second).any()


def test_a_voice_streams_after_its_front(voice):
    feeds = decoders.voice().feeds
    pieces = voice.drive("pull", feeds).outputs
    assert len(pieces) > 5
    assert_agrees([np.concatenate(pieces, 2)], voice.drive("run", feeds).outputs)
    assert "use tvmx_stream_start" in voice.drive("push", {}).errors[0]


def test_frames_are_pushed_to_a_saved_decoder(tmp_path):
    g = decoders.decoder()
    g.compile().save(tmp_path / "decoder.tvmx")
    first, *rest = np.split(g.feeds["mel"], [1, 3, 12], axis=1)
    pushes = [("mel", x) for x in (first, first[:1], first[:, :0], *rest)]
    result = Export(tmp_path, tmp_path / "decoder.tvmx", "--stream").drive("push", pushes)
    assert_agrees([np.concatenate(result.outputs, 1)], g.expected())
    assert result.errors == [
        "2 input 'mel' has shape [1, 1, 4], "
        "but only its number of frames may change within a stream",
        "2 a push needs at least one frame",
        "1 the stream is finished: open another",
    ]


@pytest.mark.parametrize("in_place", [True, False])
def test_a_state_keeps_a_cache_up_to_its_length(tmp_path, in_place):
    g, model = decoders.language_model(in_place)
    steps = [g.normal(2, count, 32) for count in (3, 1, 3, 2)]
    export = Export(tmp_path, model, "--state")
    result = export.drive("step", [("x", x) for x in steps])
    expected = decoders.stepped_by_peer(model, [*steps[:2], steps[3]])
    assert_agrees(result.outputs, [*expected, *expected, *expected[-1:] * in_place])
    assert re.match("2 .*a length of 7, and was made for 6", result.errors[0])
    assert result.errors[2:4] == ["0 length 6", "2 a state of the length 6 cannot be cut to 7"]
    assert ["does not grow in place" in x for x in result.errors[4:]] == [True] * (not in_place)
    assert_agrees(
        export.drive("run", g.feeds).outputs[:1], decoders.stepped_by_peer(model, [g.feeds["x"]])
    )


def test_a_state_names_a_misfit_as_python_does(tmp_path):
    g, model = decoders.language_model(True)
    first, other = g.normal(2, 3, 32), g.normal(1, 1, 32)
    state = tvm_ext.compile(model).state(length=6)
    state.run({"x": first})
    with pytest.raises(tvm_ext.Error, match="reset it first") as refusal:
        state.run({"x": other})
    result = Export(tmp_path, model, "--state").drive("step", [("x", first), ("x", other)])
    assert result.errors[0] == f"2 {refusal.value}"


def test_a_stream_needs_the_flag(exported):
    assert "export it with --stream" in exported.drive("pull", mixed()[0].feeds).errors[0]


def test_exporting_again_keeps_the_users_files_and_checks_sizes(tmp_path):
    g, outputs = mixed()
    Export(tmp_path, g.model(*outputs))
    earlier = {x.name for x in (tmp_path / "out/model").glob("program-*")}
    (tmp_path / "out/mine.c").write_text("mine")
    g = Graph()
    g.Conv(g.input(g.normal(1, 1, 9), [1, 1, "n"], "x"), g.normal(1, 1, 5))
    again = Export(tmp_path, g.model())
    assert (tmp_path / "out/mine.c").read_text() == "mine"
    assert not earlier & {x.name for x in (tmp_path / "out/model").glob("*-*")}
    assert_agrees(again.drive("run", g.feeds).outputs, g.expected())
    (error,) = again.drive("run", {"x": g.normal(1, 1, 2)}).errors
    assert error.startswith("2 cannot run on x: float32[1, 1, 2]: ")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["-o", "."], "holds other files than an export"),
        (["-o", "new", "--target", "opencl"], "runs models on a CPU"),
        (["-o", "new", "--runtime", "."], "holds no libtvm_ffi.so"),
        (["-o", "new", "--stream"], "cannot stream"),
    ],
)
def test_a_refused_export_writes_nothing(tmp_path, flags, message):
    g = Graph()
    g.Softmax(g.input(g.normal(1, 2, 9), [1, 2, "n"]), axis=2)
    onnx.save(g.model(), tmp_path / "m.onnx")
    assert message in command_line("export", "m.onnx", *flags, cwd=tmp_path, status=2).stderr
    assert [path.name for path in tmp_path.iterdir()] == ["m.onnx"]


@pytest.mark.skipif(not shutil.which(QEMU[0]), reason="needs qemu-aarch64")
def test_aarch64_under_emulation(tmp_path):
    g, outputs = mixed()
    runner = shutil.which(QEMU[0]), *QEMU[1:]
    tools = {"compiler": ["aarch64-linux-gnu-gcc"], "runner": runner}
    board = Export(tmp_path, g.model(*outputs), "--device", "aarch64-board", **tools)
    assert_agrees(board.drive("run", g.feeds).outputs, g.expected(*outputs))
