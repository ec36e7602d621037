"""A run of the whole model on this machine, which shows the layers that are worth tuning.

It also shows the sizes that depend on the data, as the length of a spoken sentence does.
"""

import logging
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tvm_ext.compiler.driver import Job
from tvm_ext.errors import Error
from tvm_ext.hardware import host
from tvm_ext.ir.signature import Signature
from tvm_ext.options import Options
from tvm_ext.passes import notes
from tvm_ext.runtime import kernel_timer
from tvm_ext.runtime.executor import InProcess

_log = logging.getLogger(__name__)

Profile = Mapping[tuple[str, str], list[kernel_timer.Call]]  # by node and operator


def measured(
    model: Any,
    options: Options,
    make_feeds: Callable[[], Mapping[str, np.ndarray]],
    signature: Signature,
) -> Profile:
    """The profile is empty if the model cannot run here."""
    _log.info("profiling the whole model")
    found = defaultdict(list)
    try:
        job, feeds = Job(model, "cpu", options, cached=True), make_feeds()
        lowered = job.lower(signature)
        program, listed = job.build(signature, lowered), notes.listed(lowered)
        shapes, limit = {name: x.shape for name, x in feeds.items()}, host.memory_limit()
        program.admit(shapes, limit, InProcess().footprint)
        inputs = program.with_settings(signature.arrays(feeds), limit, seed=0)
        calls = kernel_timer.calls(program, [note.function for note in listed], inputs, threads=1)
    except Error as error:
        _log.warning("the model could not be profiled: %s", error)
        return {}
    for note, call in zip(listed, calls):
        if call:
            found[note.nodes[0], note.operator].append(call)
    return dict(found)
