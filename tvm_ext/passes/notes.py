"""What `explain` says about each kernel. A note rides on its PrimFunc until the module lists it."""

import dataclasses
import json
import re
from dataclasses import dataclass, field

import tvm
from tvm import tirx

NOTE = "tvm_ext.note"
NOTES = "tvm_ext.kernels"


@dataclass(frozen=True)
class Note:
    """`work` lists factors of the operation count: numbers, or [argument, axis] for a size."""

    nodes: list[str]
    operator: str
    implementation: str
    reason: str
    passed_over: dict[str, str] = field(default_factory=dict)
    parameters: dict[str, int] = field(default_factory=dict)
    fused: list[str] = field(default_factory=list)
    work: list[int | list[int]] = field(default_factory=list)
    work_share: float = 1  # see `Kernel.work_share`
    spare: list[int] = field(default_factory=list)  # arguments that it seldom reads
    fault: str = ""  # see `Kernel.fault`
    function: str = ""
    scopes: list[str] = field(default_factory=list)


def attach(func: tirx.PrimFunc, note: Note) -> tirx.PrimFunc:
    return func.with_attr(NOTE, json.dumps(dataclasses.asdict(note)))


def attached(func: tirx.PrimFunc) -> Note | None:
    text = func.attrs.get(NOTE)
    return None if text is None else Note(**json.loads(str(text)))


def of_call(mod: tvm.IRModule, call: tvm.ir.Call, node: str) -> Note:
    name = call.args[0].name_hint
    return attached(mod[name]) or default(name, node)


def default(function: str, node: str) -> Note:
    """For a kernel that TVM wrote from a formula."""
    reason, step = "no table of implementations", re.sub(r"\d+$", "", function)
    return Note([node], "other", "default", reason, fused=[step])


def listed(mod: tvm.IRModule) -> list[Note]:
    """The notes of a module that went through the pipeline, in the order of the calls."""
    return [Note(**entry) for entry in json.loads(str(mod.attrs[NOTES]))]
