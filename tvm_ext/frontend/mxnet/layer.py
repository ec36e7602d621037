"""One MXNet layer as its converter sees it."""

from collections.abc import Callable, Collection, Sequence

from tvm_ext.errors import Error, NeedsStaticSizes
from tvm_ext.frontend.mxnet.attributes import Attributes
from tvm_ext.frontend.mxnet.symbol import Edge, Node
from tvm_ext.frontend.mxnet.writer import Tensor, Writer


class Layer(Attributes):
    """Hands out the inputs in order. A `role` is MXNet's name for an input."""

    def __init__(self, node: Node, writer: Writer, fetch: Callable[[Edge, bool], Tensor]) -> None:
        """`fetch` is also told whether the input is a weight."""
        super().__init__(node.attributes)
        self.op, self.writer, self.emit = node.op, writer, writer.node
        self.taken: list[tuple[str, Edge, Tensor]] = []
        self._pending, self._fetch = list(reversed(node.inputs)), fetch

    def take(self, role: str = "data", ranks: Collection[int] = ()) -> Tensor:
        tensor = self._next(role, False)
        if ranks and tensor.rank not in ranks:
            wanted = " or ".join(map(str, ranks))
            raise Error(f"its {role} is {tensor}, and must have {wanted} axes")
        return tensor

    def floats(self, role: str = "data", ranks: Collection[int] = ()) -> Tensor:
        tensor = self.take(role, ranks)
        if "float" not in tensor.dtype:
            raise Error(f"its {role} is {tensor}, and only floats are supported: cast it first")
        return tensor

    def rest(self) -> list[Tensor]:
        """The inputs of a layer that takes any number."""
        count = len(self._pending)
        if self.integer("num_args", count) != count:
            raise Error(f"its attribute num_args is not the number of its inputs, {count}")
        return [self.take(f"arg{n}") for n in range(max(count, 1))]

    def weight(self, role: str, shape: Sequence[int | None], dtype: str | None = None) -> Tensor:
        """None in `shape` allows any size."""
        tensor = self._next(role, True)
        wanted = Tensor("", dtype or tensor.dtype, tuple(shape))
        if tensor.dtype != wanted.dtype or not fits(tensor.shape, shape):
            raise Error(f"its {role} {tensor.name!r} is {tensor}, where {wanted} is needed")
        return tensor

    def skip(self) -> None:
        """Passes over an input that has no effect."""
        del self._pending[-1:]

    def refuse_unread(self) -> None:
        super().refuse_unread()
        if self._pending:
            raise Error(f"it has {len(self._pending)} more inputs than its attributes call for")

    def _next(self, role: str, is_weight: bool) -> Tensor:
        if not self._pending:
            raise Error(f"its input {role!r} is missing")
        edge = self._pending.pop()
        tensor = self._fetch(edge, is_weight)
        self.taken.append((role, edge, tensor))
        return tensor


Converter = Callable[[Layer], Tensor | list[Tensor]]


def fits(a: Sequence[int | None], b: Sequence[int | None]) -> bool:
    """Whether two shapes can be equal at run time."""
    return len(a) == len(b) and all(x == y or None in (x, y) for x, y in zip(a, b))


def axis_of(tensor: Tensor, axis: int) -> int:
    if not -tensor.rank <= axis < tensor.rank:
        raise Error(f"{tensor} has no axis {axis}")
    return axis % tensor.rank


def static_size(tensor: Tensor, axis: int) -> int:
    if (size := tensor.shape[axis]) is None:
        raise NeedsStaticSizes(
            f"it needs the size of axis {axis} of {tensor}: give the shapes of the model's inputs"
        )
    return size
