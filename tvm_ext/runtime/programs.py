"""Which of a model's programs serves a run, and how many of them stay loaded."""

from collections.abc import Callable

from tvm_ext.errors import Error
from tvm_ext.ir.signature import Shapes, Signature
from tvm_ext.runtime.failures import InputsRefused, SizeError
from tvm_ext.runtime.program import Program

# Each holds the weights. One that was dropped comes back from the compile cache.
MAX_KEPT = 8


class Programs:
    """`held` grows by what `specialise` compiles. The caller takes a lock around every use."""

    def __init__(
        self,
        general: Signature,
        held: list[Program],
        specialise: Callable[[Signature], Program] | None,
    ) -> None:
        self._general, self.held, self._specialise = general, held, specialise
        self._compiled: dict[Signature, None] = {}  # by `specialise`, the last used last

    def find(self, shapes: Shapes, exact: bool) -> Program:
        """`exact` passes over the program for any sizes."""
        pinned = self._general.pin(shapes)
        if not exact and pinned not in self._compiled and not self._held(pinned):
            return self._held(self._general) or self.having(pinned)
        return self.having(pinned)

    def having(self, signature: Signature) -> Program:
        program = self._held(signature) or self._made(signature)
        if signature in self._compiled:
            self._compiled[signature] = self._compiled.pop(signature)
        kept = [x for x in map(self._held, self._compiled) if x]
        for dropped in kept[:-MAX_KEPT]:
            self.held.remove(dropped)
        return program

    def everything(self) -> list[Program]:
        """With those that were dropped, for saving."""
        return [*self.held, *(self._new(x) for x in self._compiled if not self._held(x))]

    def describe(self) -> str:
        signatures = [*(program.signature for program in self.held), *self._compiled]
        return "; ".join(dict.fromkeys(x.describe() for x in signatures))

    def _held(self, signature: Signature) -> Program | None:
        return next((x for x in self.held if x.signature == signature), None)

    def _made(self, signature: Signature) -> Program:
        self.held.append(program := self._new(signature))
        self._compiled[signature] = None
        return program

    def _new(self, signature: Signature) -> Program:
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
            return self._specialise(signature)
        except SizeError:
            raise
        except Error as error:
            raise InputsRefused(f"cannot run on {signature.describe()}: {error}") from None
