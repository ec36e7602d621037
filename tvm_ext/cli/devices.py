"""List the targets that this machine can run, and what the others need."""

import argparse
from typing import Any

from tvm_ext import rpc_configs
from tvm_ext.cli.output import Outcome
from tvm_ext.errors import Error
from tvm_ext.hardware import nvcc
from tvm_ext.runtime_rules.limits import default_threads
from tvm_ext.support.text import table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has none of its own."""


def execute(args: argparse.Namespace) -> Outcome:
    from tvm_ext.hardware import host
    from tvm_ext.runtime import gpus

    cpu = f"{host.cpu_name()}, {default_threads()} threads"
    targets: dict[str, dict[str, Any]] = {"cpu": {"usable": True, "detail": cpu}}
    for kind in gpus.KINDS:
        try:
            found = gpus.describe(kind)
            lacks_half = kind == "opencl" and "cl_khr_fp16" not in found["extensions"]
            targets[kind] = {"usable": True, "detail": found["name"] + ", no float16" * lacks_half}
        except Error as error:
            targets[kind] = {"usable": False, "detail": str(error)}
    try:
        compiler = nvcc.find()
        if not targets["cuda"]["usable"]:
            targets["cuda"]["detail"] += f"; compiling works, with {compiler}"
    except Error as error:
        targets["cuda"]["detail"] += f"; {error}"
    rows = [[name, "usable" if x["usable"] else "no", x["detail"]] for name, x in targets.items()]
    shipped = list(rpc_configs.shipped())
    text = f"{table(rows, left=(0, 1, 2))}\n\ndevice files for --device: {', '.join(shipped)}"
    return Outcome({"targets": targets, "device_files": shipped}, text)
