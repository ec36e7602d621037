"""Which of a model's programs serves a run, and how many of them stay loaded."""

import enum
from collections.abc import Callable

from tvm_ext.errors import Error, SizeError
from tvm_ext.ir.signature import Shapes, Signature
from tvm_ext.runtime.failures import InputsRefused
from tvm_ext.runtime.program import Program

# Each holds the weights. One that was dropped comes back from the compile cache.
MAX_KEPT = 8


Specialise = Callable[[Signature, Signature | None], Program]


class Fit(enum.Enum):
    """How closely a program is made for a run's sizes. A run tries them in this order."""

    ANY = enum.auto()
    ONES = enum.auto()  # for sizes that were assumed equal, of which one is 1 and broadcasts
    EXACT = enum.auto()


class Programs:
    """`held` grows by what `specialise` compiles. The caller takes a lock around every use."""

    def __init__(
        self,
        general: Signature,
        held: list[Program],
        specialise: Specialise | None,
    ) -> None:
        self._general, self.held, self._specialise = general, held, specialise
        self._compiled: dict[Signature, None] = {}  # by `specialise`, the last used last
        self.dropped = 0

    def find(self, shapes: Shapes, fit: Fit) -> Program:
        if fit is Fit.ANY and len(self.held) == 1 and self._held(self._general):
            return self.held[0]  # soon, since each step of decoding has new sizes
        pinned = self._general.pin(shapes)
        if fit is Fit.EXACT or pinned in self._compiled or self._held(pinned):
            return self.having(pinned)
        if fit is Fit.ANY:
            return self._held(self._general) or self.having(pinned)
        ones = self._general.with_ones(shapes)
        if ones == self._general or not (self._specialise or self._held(ones)):
            raise SizeError("no size is 1")
        return self.having(ones, pinned)

    def having(self, signature: Signature, example: Signature | None = None) -> Program:
        """Nothing is compiled if the model is invalid at the sizes of `example`."""
        if not (program := self._held(signature)):
            self.held.append(program := self._new(signature, example))
            self._compiled[signature] = None
        if signature in self._compiled:
            self._compiled[signature] = self._compiled.pop(signature)
        kept = [x for x in map(self._held, self._compiled) if x]
        for dropped in kept[:-MAX_KEPT]:
            self.held.remove(dropped)
            self.dropped += 1
        return program

    def everything(self) -> list[Program]:
        """With those that were dropped, for saving."""
        return [*self.held, *(self._new(x) for x in self._compiled if not self._held(x))]

    def describe(self) -> str:
        signatures = [*(program.signature for program in self.held), *self._compiled]
        return "; ".join(dict.fromkeys(x.describe() for x in signatures))

    def _held(self, signature: Signature) -> Program | None:
        return next((x for x in self.held if x.signature == signature), None)

    def _new(self, signature: Signature, example: Signature | None = None) -> Program:
        if self._specialise is None:
            if signature.reversed:
                raise InputsRefused(
                    "on these inputs a tensor has a rank that the saved model holds no program "
                    "for: run it on such inputs before saving"
                )
            raise SizeError(
                f"the model holds only these input sizes: {self.describe()}; compile it for others"
            )
        try:
            return self._specialise(signature, example)
        except SizeError:
            raise
        except Error as error:
            raise InputsRefused(
                f"cannot run on {(example or signature).describe()}: {error}"
            ) from None
