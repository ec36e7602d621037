"""The parameters of an attention's kernel, with the stride of each label in them."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tvm_ext.hardware.machine import Machine
from tvm_ext.problems import Attention
from tvm_ext.schedules.common.attention import Labels
from tvm_ext.schedules.common.elementwise import Epilogue
from tvm_ext.schedules.cpu.micro import instructions
from tvm_ext.schedules.cpu.micro.product import Tile
from tvm_ext.schedules.cpu.sinks.output import Output, Strided
from tvm_ext.schedules.dsl.builder import Builder, Memory
from tvm_ext.schedules.dsl.index import Index, dot, row_major_strides
from tvm_ext.schedules.dsl.kernel import Choice

Place = Mapping[str, Index]  # by label; one that is left out is at 0


class Labelled(NamedTuple):
    memory: Memory
    strides: Mapping[str, Index]

    def offset(self, place: Place) -> Index:
        return dot(place.values(), [self.strides[label] for label in place])

    def grid(self, k: Builder, place: Place, labels: str) -> Strided:
        return Strided(self.memory, k.let(self.offset(place)), [self.strides[x] for x in labels])


class Operands:
    def __init__(self, k: Builder, problem: Attention, machine: Machine, choice: Choice) -> None:
        self.k, self.problem, self.labels, self.choice = k, problem, Labels(problem), choice
        self.dtype, scores, mixing = problem.output.dtype, problem.scores, problem.mixing
        self.width = machine.lanes(self.dtype)
        self.tile = Tile(instructions.plain(self.dtype), self.width, choice.get("unroll", 4))
        specs = [*problem.inputs[:2], problem.inputs[2 + len(scores.epilogue.operands)]]
        factors = [k.parameter("input", spec) for spec in specs[:2]]
        self.masking = Epilogue(k, scores.epilogue)
        factors.append(k.parameter("values", specs[2]))
        for token in problem.inputs[3 + len(scores.epilogue.operands) :]:
            k.parameter("token", token)
        epilogue = Epilogue(k, problem.epilogue)
        strides = row_major_strides(k.sizes(problem.output.shape))
        self._output = Output.of(epilogue, k.parameter("output", problem.output), strides)
        self.size = {label: k.size(size) for label, size in self.labels.sizes.items()}
        terms = (*scores.terms, mixing.terms[1])
        self.queries, self.keys, self.values = (
            self._labelled(memory, term, row_major_strides(k.sizes(spec.shape)))
            for memory, term, spec in zip(factors, terms, specs)
        )
        pairs = zip(self.masking.operands, self.masking.strides)
        self.masks = [self._labelled(memory, scores.result, x) for memory, x in pairs]

    def _labelled(self, memory: Memory, term: str, strides: Sequence[Index]) -> Labelled:
        return Labelled(memory, dict.fromkeys(self.size, 0) | dict(zip(term, strides)))

    def output(self, place: Place, labels: str) -> Output:
        result = self.problem.mixing.result
        corner = self._output.at(self.k, [place.get(label, 0) for label in result])
        return corner.along(*((result.index(label), 1) for label in labels))
