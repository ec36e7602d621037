"""Programs without their learned weights, which serve every model with the same graph."""

import dataclasses
import hashlib
from collections.abc import Callable
from pathlib import Path

from tvm_ffi.serialization import to_json_graph_str

from tvm_ext.compiler import cache
from tvm_ext.ir.learned import Learned
from tvm_ext.runtime.artifact import Contents
from tvm_ext.runtime.program import Program
from tvm_ext.runtime.weights import Blob, Weights

_ABSENT = "learned-"  # and the weight's number: the name of a blob that a template lacks


def absent(number: int) -> Blob:
    return Blob(list, f"{_ABSENT}{number}")


def filled(program: Program, learned: Learned) -> Program:
    """The program with these weights in place of the absent ones."""
    entries = list(program.weights.entries)
    for n, entry in enumerate(entries):
        if entry.blob and entry.blob.is_called(_ABSENT):
            tensor = learned.tensors[int(entry.blob.digest.removeprefix(_ABSENT))]
            entries[n] = dataclasses.replace(entry, blob=Blob.of_array(tensor.numpy))
    return dataclasses.replace(program, weights=Weights(entries, program.weights.arguments))


class Template:
    """The cache's entry for one imported graph. `entry` gives the path for a key."""

    def __init__(self, learned: Learned, entry: Callable[[str], Path]) -> None:
        self._learned = learned
        self._path = entry(hashlib.sha256(to_json_graph_str(learned.hidden).encode()).hexdigest())

    def fetch(self) -> Contents | None:
        """It holds only if the weights give the passes the answers that they got before."""
        found = cache.fetch(self._path)
        answers = found.notes.get("answers", ()) if found else ()
        return found if all(self._learned.answer(n, x) == y for n, x, y in answers) else None

    def store(self, contents: Contents) -> None:
        answers = [[*asked, answer] for asked, answer in self._learned.answers.items()]
        notes = contents.notes | {"answers": answers}
        cache.store(self._path, dataclasses.replace(contents, notes=notes))
