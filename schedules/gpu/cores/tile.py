"""The shape of a block's work on tensor cores, as a choice of parameters gives it."""

from dataclasses import dataclass

from tvm_ext.schedules.dsl.kernel import Choice
from tvm_ext.schedules.gpu.builder import WARP
from tvm_ext.schedules.gpu.cores.formats import FORMATS, Format

SIDE = 16  # of what one `ldmatrix` loads, and the unit of a choice's rows and columns
WORDS = 4  # in a group, which is 16 bytes


@dataclass(frozen=True)
class Tile:
    format: Format
    spans: tuple[int, int]
    groups: int  # in a slice
    warps: int
    stages: int  # slices that asynchronous copies keep in shared memory
    # Tensor cores round toward zero, which would add up along a sum, and plain additions do not.
    # So a split product is summed apart for this many instructions' depth, and then added.
    batch: int = 1
    has_whole_rows: bool = False  # in each warp

    @classmethod
    def of(cls, choice: Choice) -> "Tile":
        held = FORMATS[choice["tensor_cores"]]
        spans = (SIDE * choice["rows"], SIDE * choice["columns"])
        groups, warps, stages = choice["slice"] // held.group, choice["warps"], choice["stages"]
        return cls(held, spans, groups, warps, stages, choice["batch"])

    @property
    def threads(self) -> int:
        return WARP * self.warps

    @property
    def shares(self) -> tuple[int, int]:
        """The rows and columns of one warp, as square as can be, and else with fewer rows."""
        if self.has_whole_rows:
            return self.spans[0] // self.warps, self.spans[1]
        (rows, columns), downs = self.spans, (n for n in (8, 4, 2, 1) if n <= self.warps)
        cuts = ((rows // down, columns * down // self.warps) for down in downs)
        return min((cut for cut in cuts if min(cut) >= SIDE), key=sum)
