"""Calls each CPU kernel with all its tensors beside unreadable pages, so that a stray access kills.

That covers inputs, outputs, weights and intermediates, and the kernels that pack weights.
"""

import ctypes
import mmap
import re

import numpy as np
import tvm_ffi

from tvm_ext.runtime import arrays, vm

_FENCE_BYTES = 1 << 20  # wide enough for an access that is whole rows away
_GO_ON, _SKIP = 0, 1
_libc = ctypes.CDLL(None)


def beside_a_fence(array, at_end):
    """A copy that ends or starts at unreadable memory."""
    room = array.nbytes + -array.nbytes % mmap.PAGESIZE
    block = np.frombuffer(mmap.mmap(-1, room + 2 * _FENCE_BYTES), np.uint8)
    for start in (0, _FENCE_BYTES + room):
        assert not _libc.mprotect(ctypes.c_void_p(block.ctypes.data + start), _FENCE_BYTES, 0)
    start = _FENCE_BYTES + (room - array.nbytes) * at_end
    copy = block[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def call(kernel, *arguments):
    """Runs it once with each fence, and keeps what it wrote the second time."""
    originals = {
        n: arrays.to_array(x) for n, x in enumerate(arguments) if isinstance(x, tvm_ffi.Tensor)
    }
    for at_end in (False, True):
        copies = {n: beside_a_fence(x, at_end) for n, x in originals.items()}
        kernel(
            *(arrays.to_tensor(copies[n]) if n in copies else x for n, x in enumerate(arguments))
        )
    written = [n for n, x in originals.items() if x.tobytes() != copies[n].tobytes()]
    for n in written:
        ctypes.memmove(originals[n].ctypes.data, copies[n].ctypes.data, copies[n].nbytes)


def _on_call(func, name, before, result, *arguments):
    # TVM's own functions have a dot in their name, or work on its aligned table of sizes.
    is_kernel = isinstance(func, tvm_ffi.Function) and not re.match(r"shape_func|.*\.", name)
    if not (before and is_kernel and arguments and isinstance(arguments[-1], tvm_ffi.Tensor)):
        return _GO_ON
    call(func, *arguments)
    return _SKIP


def install(monkeypatch):
    start, kernel = vm.VirtualMachine.start, vm.kernel

    def watched(compiled, kind, index=0):
        machine = start(compiled, kind, index)
        if kind == "cpu" and not machine.is_remote:
            machine.watch(_on_call)
        return machine

    def packer(module, name):
        func = kernel(module, name)
        return func if module.kind == "rpc" else lambda *arguments: call(func, *arguments)

    monkeypatch.setattr(vm.VirtualMachine, "start", watched)
    monkeypatch.setattr(vm, "kernel", packer)
