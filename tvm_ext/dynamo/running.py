"""Calls the compiled part of a graph with PyTorch's tensors.

Packing a convolution's weights can take as long as the convolution. So they are first compiled in
as constants, and each call hashes them: PyTorch's own counter misses writes through `.data`. Once
they have changed, the graph is compiled again with them as inputs, which it packs in each call.
"""

import ctypes
import logging
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import torch
import xxhash
from torch import fx
from torch.utils._python_dispatch import _disable_current_modes

from tvm_ext.compiler import entry
from tvm_ext.dynamo import tensors
from tvm_ext.dynamo.operators.indexing import NEGATIVE
from tvm_ext.dynamo.translating import Translation
from tvm_ext.errors import Error
from tvm_ext.frontend.onnx import onnx_file
from tvm_ext.runtime import pool
from tvm_ext.runtime.model import Model

_log = logging.getLogger(__name__)
_TEAM = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)  # PyTorch's own threads


class DataRefused(Error, IndexError, RuntimeError):
    """For a bad index or divisor. PyTorch raises one of the last two, which a program may catch."""


class Runner:
    """`weights` has the present values of the sources that are worth packing once."""

    def __init__(
        self,
        translation: Translation,
        results: Sequence[fx.Node],
        weights: Mapping[fx.Node, Any],
        options: Mapping[str, Any],
    ) -> None:
        self._proto, self._options, self._lock = translation.model, options, threading.Lock()
        self._readers = {node.name: _reader(node.meta["val"]) for node in translation.sources}
        self._orders = [tensors.inverse(tensors.memory_order(x.meta["val"])) for x in results]
        self._is_random = any(map(onnx_file.is_random, self._proto.graph.node))
        with _disable_current_modes():
            known = {x.name: self._readers[x.name](value) for x, value in weights.items()}
        self._current, self._threads = self._compiled(known), 0

    def _compiled(self, known: Mapping[str, np.ndarray]) -> tuple[Model, dict[str, int]]:
        """The model with these inputs as constants, and their hashes."""
        proto = onnx.ModelProto()
        proto.CopyFrom(self._proto)
        del proto.graph.input[:]
        proto.graph.input.extend(x for x in self._proto.graph.input if x.name not in known)
        proto.graph.initializer.extend(onnx.numpy_helper.from_array(known[x], x) for x in known)
        model = entry.compile(proto, **self._options)
        return model, {name: _hash(array) for name, array in known.items()}

    def run(self, arguments: Sequence[Any]) -> list[Any]:
        feeds = {name: read(value) for (name, read), value in zip(self._readers.items(), arguments)}
        model, hashes = self._current
        if any(_hash(feeds[name]) != value for name, value in hashes.items()):
            model, hashes = self._with_weights_as_inputs()
        if self._threads != torch.get_num_threads():
            model.threads = self._threads = torch.get_num_threads()
        # Drawn from PyTorch's generator, so that `torch.manual_seed` repeats a run.
        seed = int(torch.randint(2**62, ())) if self._is_random else None
        try:
            with pool.borrowing(_TEAM):
                outputs = model.run({x: feeds[x] for x in feeds if x not in hashes}, seed=seed)
        except Error as error:
            raise DataRefused(str(error).replace(f"index {NEGATIVE}", "a negative index")) from None
        return [tensors.to_tensor(x.transpose(order)) for x, order in zip(outputs, self._orders)]

    def _with_weights_as_inputs(self) -> tuple[Model, dict[str, int]]:
        with self._lock:
            if self._current[1]:
                _log.warning(
                    "tvm-ext compiles a graph once more, since its convolutions have other "
                    "weights. From now on it packs them in each call."
                )
                self._current, self._threads = self._compiled({}), 0
            return self._current


def _hash(array: np.ndarray) -> int:
    return xxhash.xxh3_128_intdigest(array.ravel().view(np.uint8).data)


def _reader(fake: Any) -> Callable[[Any], Any]:
    if not torch.is_tensor(fake):
        return np.int64
    order = tensors.memory_order(fake)
    if order == sorted(order):
        return tensors.to_array
    return lambda tensor: tensors.to_array(tensor).transpose(order)
