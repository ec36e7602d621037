"""What NVIDIA's tools say of a CUDA kernel, with no GPU: its resources and its main loop."""

import collections
import re
from dataclasses import dataclass

import tvm
from tvm.target import Target

from tvm_ext.compiler.codegen import Build
from tvm_ext.hardware import nvcc, targets
from tvm_ext.passes.lower import storage

_TENSOR, _ARITHMETIC = "HMMA", ("FFMA", "DFMA")


@dataclass(frozen=True)
class Launch:
    """`resident` blocks fit one multiprocessor. `main_loop` counts instructions by name."""

    architecture: str
    threads: int
    registers: int
    spilled_bytes: int
    shared_bytes: int
    resident: int
    occupancy: float
    main_loop: dict[str, int]


def launches(lowered: tvm.IRModule, target: Target) -> dict[str, list[Launch]]:
    """Those of each function, for the newest architecture that the target has."""
    architecture = targets.cuda_architectures(target)[-1]
    generation = targets.machine(target).generation
    found = collections.defaultdict(list)
    for module in Build(storage.to_virtual_machine(lowered, True), target, ()).device_modules():
        code, report = nvcc.fatbin(source := module.inspect_source(), [architecture])
        usages = _sections(report, r"Compiling entry function '(\w+)'")
        listings = _sections(nvcc.disassembled(code), r"Function : (\w+)")
        texts = _sections(source, r'extern "C" __global__ (?=.* (\w+)\(.*\) \{)')
        for name in sorted(texts):
            usage, text = usages[name], texts[name]
            threads = _number(r"__launch_bounds__\((\d+)", text) or 1
            registers = _number(r"Used (\d+) registers", usage)
            shared = _number(r"(\d+) bytes smem", usage) + _number(r"reserve\(.*, (\d+)\)", text)
            resident = generation.resident(threads, registers, shared)
            spilled = _number(r"(\d+) bytes spill stores", usage)
            occupancy, loop = resident * threads / generation.threads, _main_loop(listings[name])
            found[name.rpartition("_kernel")[0]].append(
                Launch(architecture, threads, registers, spilled, shared, resident, occupancy, loop)
            )
    return found


def tensor_share(main_loop: dict[str, int]) -> float:
    return main_loop.get(_TENSOR, 0) / max(sum(main_loop.values()), 1)


def _sections(text: str, heading: str) -> dict[str, str]:
    """By the name that each heading captures."""
    _, *parts = re.split(heading, text)
    return dict(zip(parts[::2], parts[1::2]))


def _number(pattern: str, text: str) -> int:
    return int(match[1]) if (match := re.search(pattern, text)) else 0


def _main_loop(listing: str) -> dict[str, int]:
    """The shortest loop with the most arithmetic, or else loads. A loop ends in a branch back."""
    lines = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(?:@\S+ )?(\w+)([^;]*);", listing)
    code = [(int(address, 16), name, operands) for address, name, operands in lines]
    loops = [collections.Counter[str]()]
    for end, name, operands in code:
        if name == "BRA" and (start := int(operands.rpartition("0x")[2], 16)) < end:
            loops.append(collections.Counter(x for at, x, _ in code if start <= at <= end))

    def weight(loop: collections.Counter[str]) -> tuple[int, ...]:
        arithmetic = loop[_TENSOR], sum(loop[x] for x in _ARITHMETIC)
        return *arithmetic, 0 if any(arithmetic) else loop["LDG"], -loop.total()

    return dict(max(loops, key=weight).most_common())
