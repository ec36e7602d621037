"""From what a user calls a target to TVM's description of it and to ours."""

from collections.abc import Mapping
from typing import Any, TypeAlias

import tvm
from tvm.target import Target, codegen

from tvm_ext.errors import Error, cause, choices
from tvm_ext.machine import Machine
from tvm_ext.rpc import config
from tvm_ext.runtime import host

TargetLike: TypeAlias = str | Mapping[str, Any] | Target

# The x86-64 levels, best first. Unlike a CPU's own name, a level runs on Intel and AMD alike.
_X86_LEVELS = {
    "x86-64-v4": {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"},
    "x86-64-v3": {"avx2", "fma", "f16c"},
    "x86-64-v2": {"sse4.2", "popcnt"},
    "x86-64": set(),
}


def target(name: TargetLike = "cpu", host: TargetLike | None = None) -> Target:
    """The TVM target that `name` stands for: "cpu" is this host, with its features detected.

    `host` is the CPU that drives a GPU.
    """
    resolved = _resolve(name)
    if host is not None:
        raise Error("only a GPU has a host: describe a CPU in the target itself")
    return resolved


def _resolve(name: TargetLike) -> Target:
    if isinstance(name, str) and name == "cpu":
        return _host_target()
    if isinstance(name, str) and (name in config.shipped() or name.endswith(".toml")):
        raise Error(f"{name!r} is a device, not a target: pass it as one (--device)")
    if (
        isinstance(name, str)
        and not name.lstrip().startswith("{")
        and name.isalnum()
        and name != "llvm"
    ):
        raise Error(f"no target is called {name!r}: {choices(name, ['cpu'])}")
    try:
        resolved = name if isinstance(name, Target) else Target(name)
    except (ValueError, TypeError, RuntimeError, tvm.error.InternalError) as error:
        raise Error(f"TVM does not accept the target {name!r}: {cause(error)}") from None
    if resolved.kind.name != "llvm":
        raise Error(f"only CPU targets (kind 'llvm') are supported, not {resolved.kind.name!r}")
    cpu = resolved.attrs.get("mcpu")
    if cpu and not codegen.llvm_is_valid_cpu(cpu, _triple(resolved)):
        raise Error(f"LLVM knows no CPU called {cpu!r} for {_triple(resolved)}")
    return resolved


def machine(resolved: Target) -> Machine:
    available = features(resolved)
    if "avx512f" in available:
        vector_bytes, registers, l2_bytes = 64, 32, 1 << 20
    elif "avx" in available:
        vector_bytes, registers, l2_bytes = 32, 16, 512 << 10
    else:
        vector_bytes, registers, l2_bytes = (
            16,
            32 if architecture(resolved) == "aarch64" else 16,
            512 << 10,
        )
    is_amd = str(resolved.attrs.get("mcpu")).startswith("znver")
    if str(resolved) == str(_host_target()):
        l2_bytes, is_amd = host.l2_bytes() or l2_bytes, "AMD" in host.cpu_name()
    cores = int(resolved.attrs.get("num-cores", host.default_threads()))
    fast_gather = vector_bytes == 64 and not is_amd
    return Machine(resolved.kind.name, vector_bytes, registers, l2_bytes, cores, fast_gather)


def features(resolved: Target) -> set[str]:
    """The instruction set extensions that code for this target may use, of those we can detect."""
    return set(codegen.llvm_get_cpu_features(resolved)) & set(host.FEATURES)


def architecture(resolved: Target) -> str:
    return host.normal_architecture(_triple(resolved).split("-")[0])


def _triple(resolved: Target) -> str:
    return str(resolved.attrs.get("mtriple") or codegen.llvm_get_system_triple())


def _host_target() -> Target:
    options: dict[str, Any] = {"kind": "llvm", "num-cores": host.default_threads()}
    if host.architecture() == "x86_64":
        options["mcpu"] = next(
            cpu for cpu, needs in _X86_LEVELS.items() if needs <= host.features()
        )
        options["mattr"] = ["-prefer-256-bit"]
    return Target(options)
