"""Reports bad data from a GPU kernel: at the end of the run if it may, else by waiting for it."""

from collections.abc import Sequence

from tvm import tirx

from tvm_ext.ir import faults
from tvm_ext.problems import TensorSpec
from tvm_ext.schedules.dsl import failure
from tvm_ext.schedules.dsl.builder import cast
from tvm_ext.schedules.dsl.index import Expr, Index, as_expr
from tvm_ext.schedules.dsl.kernel import Kernel
from tvm_ext.schedules.gpu.builder import GpuBuilder


class Faults:
    """Make it just before the output's parameter, since it may declare one of its own."""

    def __init__(self, k: GpuBuilder) -> None:
        self._k, self._message = k, ""
        self._record = (
            k.parameter("faults", TensorSpec((faults.SIZE,), "int64"))
            if k.reports_later
            else k.workspace(faults.SIZE, "int64")
        )

    def note(self, is_bad: Expr, parts: Sequence[str | Index]) -> None:
        """For one thread of one block. The numbers are evaluated only if the data is bad."""
        k, record = self._k, self._record
        texts = (failure.shorten(x) if isinstance(x, str) else faults.NUMBER for x in parts)
        self._message = "".join(texts)
        if not k.reports_later:
            record[0] = as_expr(0)
        for _ in k.when(is_bad & (record[0] < 1)):
            record[0] = as_expr(faults.code(self._message))
            for n, number in enumerate(x for x in parts if not isinstance(x, str)):
                record[n + 1] = cast(as_expr(number), "int64")

    def raise_if_noted(self, at_once: Expr = False) -> None:
        """On the host. Under `at_once` it waits even if it could report later."""
        k = self._k
        for _ in k.when(not k.reports_later or at_once):
            copy = k.scratch(faults.SIZE, "int64")
            shape = tirx.call_intrin("handle", "tirx.tvm_stack_make_shape", as_expr(faults.SIZE))
            fields = [self._record.data, shape, 0, 1, tirx.const(0, "int64"), 0]
            tensor = tirx.call_intrin("handle", "tirx.tvm_stack_make_array", *fields)
            read = tirx.call_packed(
                "runtime.TVMTensorCopyToBytes", tensor, copy.data, 8 * faults.SIZE
            )
            k.emit(tirx.Evaluate(read))
            for _ in k.when(copy[0] > 0):
                first, *rest = self._message.split(faults.NUMBER)
                failure.fail(
                    k, [first, *(x for n, text in enumerate(rest) for x in (copy[n + 1], text))]
                )

    def kernel(self) -> Kernel:
        return Kernel(self._k.finish(), fault=self._message if self._k.reports_later else "")
