"""From what a user calls a target to TVM's description of it and to ours."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import tvm
from tvm.target import Target, codegen

from tvm_ext.errors import Error, cause, choices
from tvm_ext.hardware import costs, host, nvcc
from tvm_ext.hardware.machine import DOT_PRODUCTS, GPU_KINDS, ON_CPU, PRECISIONS, Machine
from tvm_ext.rpc_configs import shipped
from tvm_ext.runtime_rules.limits import default_threads

TargetLike: TypeAlias = str | Mapping[str, Any] | Target

# The x86-64 levels, best first. Unlike a CPU's own name, a level runs on Intel and AMD alike.
_X86_V3 = {"avx2", "fma", "f16c", "bmi", "bmi2", "lzcnt", "movbe"}
_X86_LEVELS = {
    "x86-64-v4": {*_X86_V3, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"},
    "x86-64-v3": _X86_V3,
    "x86-64-v2": {"sse4.2", "popcnt"},
    "x86-64": set(),
}
_PORTABLE = "portable"  # marks a CUDA target that names no architecture of its own
_TVMS_GUESS = "sm_50"  # on a machine with no GPU
_GPUS: dict[str, dict[str, Any]] = {
    "opencl": {"kind": "opencl"},
    "adreno": {"kind": "opencl", "device": "adreno", "keys": ["adreno", "opencl", "gpu"]},
    "cuda": {"kind": "cuda", "arch": nvcc.ARCHITECTURES[0], "keys": ["cuda", "gpu", _PORTABLE]},
}


def target(name: TargetLike = "cpu", host: TargetLike | None = None) -> Target:
    """The TVM target that `name` stands for: "cpu" is this host, with its features detected.

    `host` is the CPU that drives a GPU.
    """
    resolved = _resolve(name)
    if resolved.kind.name == "llvm":
        if host is not None:
            raise Error("only a GPU has a host: describe a CPU in the target itself")
        return resolved
    driver = _resolve(host or resolved.host or {"kind": "llvm"})
    if driver.kind.name != "llvm":
        raise Error(f"a GPU's host must be a CPU, not {driver.kind.name!r}")
    return resolved.with_host(driver)


def _resolve(name: TargetLike) -> Target:
    if isinstance(name, str) and name == "cpu":
        return _host_target()
    if isinstance(name, str) and (name in shipped() or name.endswith(".toml")):
        raise Error(f"{name!r} is a device, not a target: pass it as one (--device)")
    if isinstance(name, str) and name.isalnum() and name not in (*_GPUS, "llvm"):
        raise Error(f"no target is called {name!r}: {choices(name, ['cpu', *_GPUS])}")
    try:
        given = _GPUS.get(name, name) if isinstance(name, str) else name
        if isinstance(given, str) and given.lstrip().startswith("{"):
            given = json.loads(given)
        if isinstance(given, Mapping) and given.get("kind") == "cuda" and "arch" not in given:
            given = {**_GPUS["cuda"], **given}  # TVM would ask a GPU, and without one take sm_50
        resolved = given if isinstance(given, Target) else Target(given)
    except (ValueError, TypeError, RuntimeError, tvm.error.InternalError) as error:
        raise Error(f"TVM does not accept the target {name!r}: {cause(error)}") from None
    if resolved.kind.name not in ("llvm", *GPU_KINDS):
        raise Error(f"targets of the kind {resolved.kind.name!r} are not supported")
    cpu = resolved.attrs.get("mcpu") if resolved.kind.name == "llvm" else None
    if cpu and not codegen.llvm_is_valid_cpu(cpu, _triple(resolved)):
        raise Error(f"LLVM knows no CPU called {cpu!r} for {_triple(resolved)}")
    return resolved


def within(resolved: Target, limits: Mapping[str, int]) -> Target:
    """Only what a device cannot meet is changed, since tuning records are kept by target."""
    numbers = {name: value for name, value in limits.items() if name != ON_CPU}
    changed: dict[str, Any] = {x: n for x, n in numbers.items() if n < int(resolved.attrs[x])}
    if limits.get(ON_CPU) and ON_CPU not in resolved.keys:
        changed["keys"] = [*map(str, resolved.keys), ON_CPU]
    return Target(dict(resolved.export()) | changed) if changed else resolved


def cuda_architectures(resolved: Target) -> Sequence[str]:
    named = str(resolved.attrs.get("arch", _TVMS_GUESS))
    return nvcc.ARCHITECTURES if _PORTABLE in resolved.keys or named == _TVMS_GUESS else [named]


def _gpu(resolved: Target) -> Machine:
    kind, limits = resolved.kind.name, resolved.attrs
    threads = int(limits.get("max_num_threads", 256))
    if threads < 64:
        raise Error(f"a GPU must run at least 64 threads in a block, not {threads}")
    # A thread's registers, and about how many blocks it takes to fill such a device.
    if {"adreno", "mali"} & set(resolved.keys):
        registers, blocks = 64, 8
    elif kind == "cuda":
        registers, blocks = 255, 160
    else:
        registers, blocks = 128, 64
    named = cuda_architectures(resolved) if kind == "cuda" else ["0"]
    oldest, newest = (int(re.sub(r"\D", "", name) or 0) for name in (named[0], named[-1]))
    has_images = "adreno" in resolved.keys
    return Machine(
        kind,
        vector_bytes=16,
        registers=registers,
        l2_bytes=0,
        cores=blocks,
        threads=256 if threads >= 256 else 64,
        shared_bytes=int(limits.get("max_shared_memory_per_block", 48 << 10)),
        image_side=int(limits["texture_spatial_limit"]) if has_images else 0,
        image_layers=int(limits["texture_depth_limit"]) if has_images else 0,
        is_on_cpu=ON_CPU in resolved.keys,
        oldest=oldest,
        newest=newest,
        dynamic_bytes=(99 if oldest >= 80 else 64) << 10,
        precision=PRECISIONS[0],
    )


def machine(resolved: Target) -> Machine:
    if resolved.kind.name in GPU_KINDS:
        return _gpu(resolved)
    available = features(resolved)
    if "avx512f" in available:
        vector_bytes, registers, l2_bytes = 64, 32, 1 << 20
    elif "avx" in available:
        vector_bytes, registers, l2_bytes = 32, 16, 512 << 10
    else:
        vector_bytes, l2_bytes = 16, 512 << 10
        registers = 32 if architecture(resolved) == "aarch64" else 16
    is_amd = str(resolved.attrs.get("mcpu")).startswith("znver")
    if _is_host(resolved) and not host.stated_level():
        l2_bytes, is_amd = host.l2_bytes() or l2_bytes, "AMD" in host.cpu_name()
    cores = int(resolved.attrs.get("num-cores", default_threads()))
    fast_gather = vector_bytes == 64 and not is_amd
    sizes = (vector_bytes, registers, l2_bytes, cores)
    core = costs.of(str(resolved.attrs.get("mcpu")))
    return Machine("llvm", *sizes, fast_gather, features=frozenset(available), core=core)


def features(resolved: Target) -> set[str]:
    """The instruction set extensions that code for this target may use, of those we can detect."""
    return set(codegen.llvm_get_cpu_features(resolved.host or resolved)) & set(host.FEATURES)


def architecture(resolved: Target) -> str:
    return host.normal_architecture(_triple(resolved.host or resolved).split("-")[0])


def is_android(resolved: Target) -> bool:
    return "android" in _triple(resolved.host or resolved)


def _triple(resolved: Target) -> str:
    return str(resolved.attrs.get("mtriple") or codegen.llvm_get_system_triple())


def for_floats(resolved: Target) -> Target:
    """The host's target without its dot products, so that a saved model runs on more machines."""
    return _host_target(with_dot_products=False) if _is_host(resolved) else resolved


def _is_host(resolved: Target) -> bool:
    return any(str(resolved) == str(_host_target(x)) for x in (True, False))


def _stated_target(level: str, options: dict[str, Any]) -> Target:
    """`level` is LLVM's name for a CPU, perhaps with features, as in "x86-64-v4+avx512vnni"."""
    name, *extras = level.split("+")
    if not codegen.llvm_is_valid_cpu(name, codegen.llvm_get_system_triple()):
        known = choices(name, _X86_LEVELS if host.architecture() == "x86_64" else ["generic"])
        raise Error(f"TVM_EXT_CPU names no CPU that LLVM knows: {name!r}: {known}")
    for extra in (x for x in extras if x not in host.FEATURES):
        raise Error(f"TVM_EXT_CPU names no feature: {extra!r}: {choices(extra, host.FEATURES)}")
    wide = ["-prefer-256-bit"] * (host.architecture() == "x86_64")
    return Target(options | {"mcpu": name, "mattr": [*wide, *(f"+{x}" for x in extras)]})


def _host_target(with_dot_products: bool = True) -> Target:
    options: dict[str, Any] = {"kind": "llvm", "num-cores": default_threads()}
    if level := host.stated_level():
        return _stated_target(level, options)
    if host.architecture() == "x86_64":
        options["mcpu"] = next(
            cpu for cpu, needs in _X86_LEVELS.items() if needs <= host.features()
        )
        options["mattr"] = ["-prefer-256-bit"]
    dot = next((x for x in DOT_PRODUCTS if x in host.features()), None)
    if dot and with_dot_products:
        options["mattr"] = [*options.get("mattr", ()), f"+{dot}"]
    return Target(options)
