"""A tiled convolution's weights, in the order in which its steps read them."""

from tvm import te, tirx

from tvm_ext.problems import TensorSpec, accumulator_dtype
from tvm_ext.schedules.dsl.index import Expr, ceil_div, dot, row_major_strides
from tvm_ext.schedules.dsl.kernel import Choice
from tvm_ext.schedules.gpu.builder import guarded
from tvm_ext.schedules.gpu.conv_plan import Plan
from tvm_ext.schedules.gpu.cores.tile import WORDS, Tile


class Weights:
    """By group, tap, input channel and row; for tensor cores, as slices of tiles, in words."""

    def __init__(self, plan: Plan, choice: Choice) -> None:
        self._plan, problem, self._size = plan, plan.problem, choice["slice"]
        self.slices = ceil_div(problem.group_inputs, self._size)
        self.tile = tile = Tile.of(choice) if "tensor_cores" in choice else None
        shape = (problem.groups, plan.steps, self.slices * self._size, plan.rows)
        self.spec = TensorSpec(shape, accumulator_dtype(problem.dtype))
        self.is_unsplit = bool(choice.get("unsplit"))
        if tile:
            parts = 1 if self.is_unsplit else tile.format.parts
            outer = (problem.groups, ceil_div(plan.rows, tile.spans[0]), plan.steps, self.slices)
            inner = (len(plan.window), parts, tile.groups, tile.spans[0], WORDS)
            self.spec = TensorSpec((*outer, *inner), "uint32")

    def pack(self, weights: te.Tensor, taps: te.Tensor) -> te.Tensor:
        plan, problem, tile = self._plan, self._plan.problem, self.tile
        strides, folds = row_major_strides(problem.kernel), [x.folded for x in plan.axes]

        def element(group: Expr, tap: Expr, source: Expr, row: Expr, shared: Expr = 0) -> Expr:
            phases = (row // stride % n for stride, n in zip(row_major_strides(folds), folds))
            flat = taps[tap, 0].astype("int64") + dot(phases, strides) + shared * folds[-1]
            place = [flat // stride % size for stride, size in zip(strides, problem.kernel)]
            target = row // (plan.rows // problem.group_outputs)
            pair = (group * problem.group_outputs + target, source)
            if problem.transposed:
                pair = (group * problem.group_inputs + source, target)
            exists = (source < problem.group_inputs) & (row < plan.rows)
            value = weights[(*pair, *place)].astype(accumulator_dtype(problem.dtype))
            return guarded(exists, value)

        if tile is None:
            return te.compute(self.spec.shape, lambda *index: element(*index), name="packed")
        depth, rows = self.slices * self._size, self.spec.shape[1] * tile.spans[0]
        shape = (problem.groups, plan.steps, depth, rows, len(plan.window))
        plain, held_as = te.compute(shape, lambda *x: element(*x), name="plain"), tile.format

        def word(*index: Expr) -> Expr:
            group, number, tap, piece, shared, part, bunch, line, n = index
            source = piece * self._size + bunch * held_as.group + n * held_as.each
            row = number * tile.spans[0] + line
            values = [plain(group, tap, source + m, row, shared) for m in range(held_as.each)]
            if self.is_unsplit:
                return tirx.reinterpret("uint32", values[0])
            high, *low = (held_as.word(values, m) for m in range(held_as.parts))
            return tirx.Select(part > 0, low[0], high) if low else high

        return te.compute(self.spec.shape, word, name="packed")
