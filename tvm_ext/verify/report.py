"""What `check` returns."""

from dataclasses import dataclass

from tvm_ext.verify.locating import Culprit
from tvm_ext.verify.reference.compare import Comparison


@dataclass(frozen=True)
class Report:
    """The result of `check`. It is true if every output agrees with `reference`.

    If `sections` is not 0, that many tensors were compared, each computed from the reference's
    values at the cuts before it. `outputs` then also holds those of them that differ, and each
    error is that of one section alone.
    """

    reference: str
    outputs: tuple[Comparison, ...]
    notes: tuple[str, ...] = ()
    culprit: Culprit | None = None
    sections: int = 0

    @property
    def passed(self) -> bool:
        return not any(output.fault for output in self.outputs)

    def __bool__(self) -> bool:
        return self.passed

    def __str__(self) -> str:
        verdict = f"{'PASSED' if self.passed else 'FAILED'} against the {self.reference} reference"
        verdict += ", section by section" if self.sections else ""
        culprit = [str(self.culprit)] if self.culprit else []
        scope = " in its own section" if self.sections else ""
        compared = (f"{x}{'' if x.fault else scope}" for x in self.outputs)
        return "\n".join([*compared, *self.notes, *culprit, verdict])

    __repr__ = __str__
