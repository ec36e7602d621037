"""Device files."""

import codecs

import pytest

import tvm_ext
from tvm_ext import rpc_configs
from tvm_ext.rpc import config

VALID = 'version = 1\ntarget = "cpu"  # café\n[connection]\nkind = "tracker"\nkey = "pool"\n'


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch):
    for name in ("TVM_TRACKER_HOST", "TVM_TRACKER_PORT", "TVM_NDK_CC", "RPC_DEVICE_KEY"):
        monkeypatch.delenv(name, raising=False)


def test_the_shipped_files_are_usable_by_name():
    kinds = {name: tvm_ext.device(name).connection.kind for name in rpc_configs.shipped()}
    assert kinds == {
        "aarch64-board": "server",
        "android-adreno": "tracker",
        "cuda-server": "server",
        "local-adreno": "local",
        "local-cpu": "local",
        "local-opencl": "local",
        "tracker-pool": "tracker",
    }
    with pytest.raises(tvm_ext.Error, match="did you mean 'local-cpu'"):
        tvm_ext.device("local_cpu")


def test_the_environment_overrides_a_file(monkeypatch):
    monkeypatch.setenv("TVM_TRACKER_HOST", "localhost")
    monkeypatch.setenv("TVM_TRACKER_PORT", "7000")
    monkeypatch.setenv("RPC_DEVICE_KEY", "pixel")
    monkeypatch.setenv("TVM_NDK_CC", "/ndk/clang++")
    phone, board = tvm_ext.device("android-adreno"), tvm_ext.device("aarch64-board")
    assert phone.connection == config.Connection("tracker", "localhost", 7000, "pixel")
    assert phone.cross_compiler == ("/ndk/clang++", "-lm")
    assert (board.connection.port, board.cross_compiler) == (9090, ("aarch64-linux-gnu-g++",))
    monkeypatch.setenv("TVM_TRACKER_PORT", "soon")
    with pytest.raises(tvm_ext.Error, match="TVM_TRACKER_PORT must be a number"):
        tvm_ext.device("tracker-pool")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_file_saved_on_windows_reads_the_same(tmp_path, encoding):
    path = tmp_path / "d.toml"
    path.write_text(VALID, encoding="utf-8")
    expected = tvm_ext.device(path)
    path.write_bytes(codecs.encode(VALID.replace("\n", "\r\n"), encoding))
    assert tvm_ext.device(path) == expected


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (VALID.replace("target", "traget"), "unknown key 'traget': did you mean 'target'"),
        (VALID + "prot = 1", "unknown key 'connection.prot': did you mean 'port'"),
        (VALID + "threads = 2", "move it above the first"),
        (VALID + "[timeout]", "did you mean 'timeouts'"),
        (VALID + 'port = "9190"', "connection.port must be a whole number, not '9190'"),
        (VALID + "port = 70000", "from 1 to 65535"),
        (VALID + "[timeouts]\nrun = 0", "timeouts.run must be over 0"),
        (VALID + "[timeouts]\nrun = true", "timeouts.run must be a number"),
        (VALID + "[tolerances]\nfloat16 = nan", "must be finite"),
        (VALID.replace("= 1", "= 2") + "new = 1", "has version 2.*upgrade"),
        (VALID.replace("version = 1", ""), "version = 1"),
        (VALID.replace("tracker", "traker"), "did you mean 'tracker'"),
        (VALID.replace("pool", "my pool"), "no space"),
        (VALID.replace("pool", ""), "a tracker needs a key"),
        ('cross_compiler = "C:\\Users\\gcc"\n' + VALID, "single quotes"),
        ("a = " + "[" * 5000, "not valid TOML"),
    ],
    ids=lambda value: value[-20:],
)
def test_faulty_file(tmp_path, text, cause):
    (tmp_path / "d.toml").write_text(text, encoding="utf-8")
    with pytest.raises(tvm_ext.Error, match=rf"d\.toml: .*{cause}"):
        tvm_ext.device(tmp_path / "d.toml")
