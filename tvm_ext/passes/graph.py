"""One dataflow block as a graph, and the rewriting of a module block by block."""

import contextlib
import contextvars
import functools
import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias, cast

import tvm
import tvm_ffi
from tvm import relax

from tvm_ext.ir.tensors import Expr, dims_of, dtype_of, has_shape, is_static, op_name, value_of
from tvm_ext.support import tvm_private

CONVOLUTIONS = [f"nn.conv{rank}d{suffix}" for rank in (1, 2, 3) for suffix in ("", "_transpose")]

Var: TypeAlias = relax.Var
RESHAPES = ("expand_dims", "flatten", "reshape", "squeeze")
_NARROW = {"int64": "int32"}
_GENERATED_NAME = re.compile(r"[lg]v\d*")
_known = contextvars.ContextVar[dict[Expr, Any]]("known")


def inputs_of(value: Expr) -> list[Expr]:
    """The variables and constants that a binding's value reads."""
    if isinstance(value, tvm.ir.Call):
        return [leaf for arg in value.args for leaf in inputs_of(arg)]
    if isinstance(value, relax.Tuple):
        return [leaf for field in value.fields for leaf in inputs_of(field)]
    if isinstance(value, relax.TupleGetItem):
        return inputs_of(value.tuple_value)
    if isinstance(value, tvm.ir.GenericConst):
        return [value]
    return [value] if isinstance(value, relax.Var) else list(relax.analysis.free_vars(value))


def node_names(bindings: Sequence[relax.Binding]) -> dict[Var, str]:
    """Frontends name a node's last binding after it; unnamed ones before that belong to it too."""
    names, current = {}, None
    for binding in reversed(bindings):
        if isinstance(binding, relax.VarBinding) and not _GENERATED_NAME.fullmatch(
            binding.var.name
        ):
            current = str(binding.var.name)
        names[binding.var] = current or str(binding.var.name)
    return names


def _with_aliases_named(func: relax.Function) -> relax.Function:
    """Gives both sides of `a = b` the name that was not generated."""
    names: dict[Var, str] = {}
    bindings: list[relax.Binding] = []
    tvm_ffi.structural_walk(func.body, (relax.Binding, bindings.append))
    for var, value in ((binding.var, binding.value) for binding in bindings):
        for own, other in (
            itertools.permutations([var, value]) if isinstance(value, relax.Var) else ()
        ):
            name = names.get(other, str(other.name))
            if _GENERATED_NAME.fullmatch(own.name) and not _GENERATED_NAME.fullmatch(name):
                names.setdefault(own, name)
    return _Renamer(names).visit_expr(func) if names else func


@relax.expr_functor.mutator
class _Renamer(relax.PyExprMutator):
    def __init__(self, names: dict[Var, str]) -> None:
        super().__init__()
        self._names = names

    def visit_var_def_(self, var: Var) -> Var:
        return type(var)(self._names[var], var.ty) if var in self._names else var

    def visit_dataflow_var_def_(self, var: Var) -> Var:
        return self.visit_var_def_(var)


def canonical(mod: tvm.IRModule) -> tvm.IRModule:
    """The module in dataflow blocks and without aliases, its nodes' names kept."""
    mod = mod.clone()
    for name, func in mod.functions_items():
        if isinstance(func, relax.Function):
            mod[name] = _with_aliases_named(func)
    return relax.transform.ConvertToDataflow(min_size=1)(mod)


def without_unused(mod: tvm.IRModule) -> tvm.IRModule:
    mod = mod.clone()
    for name, func in mod.functions_items():
        if isinstance(func, relax.Function):
            mod[name] = relax.analysis.remove_all_unused(func)
    return mod


def bindings_of(mod: tvm.IRModule) -> list[relax.Binding]:
    """Those in the top-level blocks of every function."""
    functions = (func for _, func in mod.functions_items() if isinstance(func, relax.Function))
    return [x for func in functions for block in func.body.blocks for x in block.bindings]


def _looked_into(value: Expr) -> tuple[str, list[Expr]]:
    known = _known.get({})
    if value not in known:
        known[value] = op_name(value), inputs_of(value)
    return cast(tuple[str, list[Expr]], known[value])


def _pruned(block: relax.DataflowBlock) -> relax.DataflowBlock:
    """Without the tensors that nothing uses. TVM's own analysis takes quadratic time."""
    kept, used = list[relax.Binding](), set[Var]()
    for binding in reversed(list(block.bindings)):
        var = binding.var
        is_local = isinstance(var, relax.DataflowVar) and isinstance(binding, relax.VarBinding)
        if (
            var in used
            or not is_local
            or not isinstance(var.ty, relax.TensorType | relax.TupleType)
        ):
            kept.append(binding)
            used.update(_looked_into(binding.value)[1])
    return relax.DataflowBlock(kept[::-1])


class Graph:
    def __init__(self, block: relax.DataflowBlock) -> None:
        self.bindings = list(block.bindings)
        self.position: dict[Var, int] = {}
        self.users: dict[Var, list[Var]] = defaultdict(list)
        self._values: dict[Var, Expr] = {}
        self._ops: dict[Var, str] = {}
        self._constants: set[Var] = set()
        for n, binding in enumerate(self.bindings):
            var, value = binding.var, binding.value
            op, leaves = _looked_into(value)
            self.position[var] = n
            if isinstance(binding, relax.VarBinding):
                self._values[var], self._ops[var] = value, op
            for leaf in leaves:
                self.users[leaf].append(var)
            is_known = leaves and all(map(self.is_constant, leaves))
            if is_known and (not has_shape(var) or is_static(*dims_of(var))):
                self._constants.add(var)

    @functools.cached_property
    def names(self) -> dict[Var, str]:
        return node_names(self.bindings)

    def value(self, expr: Expr) -> Expr:
        """What `expr` is bound to in this block, or None."""
        return self._values.get(expr)

    def op(self, expr: Expr) -> str:
        return self._ops.get(expr, "")

    def origin(self, expr: Expr) -> Expr:
        """The tensor whose elements `expr` holds in the same order, reshaped or widened."""
        while self.op(expr):
            source = self.value(expr).args[0] if self.op(expr) in (*RESHAPES, "astype") else None
            if source is None or dtype_of(source) not in (
                dtype_of(expr),
                _NARROW.get(dtype_of(expr)),
            ):
                break
            expr = source
        return expr

    def unwrapped(self, indices: Expr) -> Expr:
        """`i`, if `indices` is `where(i < 0, i + size, i)`, as ONNX importers write them."""
        if self.op(indices) != "where":
            return indices
        test, wrapped, plain = self.value(indices).args
        if (self.op(test), self.op(wrapped)) != ("less", "add"):
            return indices
        (left, zero), (shifted, _) = self.value(test).args, self.value(wrapped).args
        is_zero = (value := value_of(zero)) is not None and not value.any()
        # If these are nodes of the model's own, what they add need not be the axis's size.
        nodes = {self.names[var] for var in (test, wrapped, indices, *self.users[indices])}
        same = left.same_as(plain) and shifted.same_as(plain)
        return plain if is_zero and same and len(nodes) == 1 else indices

    def is_constant(self, expr: Expr) -> bool:
        """Whether constant folding will make a constant of `expr`."""
        return isinstance(expr, tvm.ir.GenericConst) or expr in self._constants

    def escapes(self, var: Var) -> bool:
        return not isinstance(var, relax.DataflowVar)

    def has_one_user(self, var: Var) -> bool:
        return not self.escapes(var) and len(set(self.users[var])) == 1


# Emits what it likes through the builder, and returns the variable's new value or None.
Rewriter = Callable[[Var], Expr | None]


@relax.expr_functor.mutator
class _BlockMutator(relax.PyExprMutator):
    def __init__(
        self, mod: tvm.IRModule, start: Callable[[Graph, relax.BlockBuilder], Rewriter]
    ) -> None:
        super().__init__(mod)
        self._start, self.has_changed = start, False

    def visit_dataflow_block_(self, block: relax.DataflowBlock) -> relax.DataflowBlock:
        builder, known = self.builder_, _known.get({})
        graph = known.pop(block, None) or Graph(block)
        order = graph.bindings
        rewriter, is_same = self._start(graph, builder), graph.bindings is order
        tvm_private.begin_block(builder)
        try:
            for binding in graph.bindings:
                value = rewriter(binding.var) if isinstance(binding, relax.VarBinding) else None
                if value is not None:
                    binding, is_same = (
                        relax.VarBinding(binding.var, builder.normalize(value)),
                        False,
                    )
                builder.emit_normalized(binding)
        finally:
            rewritten = tvm_private.end_block(builder)  # TVM prints a warning if one is left open
        if is_same:
            known[block] = graph
        self.has_changed |= not is_same
        return block if is_same else _pruned(rewritten)


def rewrite(
    mod: tvm.IRModule, start: Callable[[Graph, relax.BlockBuilder], Rewriter]
) -> tvm.IRModule:
    """Gives variables new values of the same type, then drops what is no longer used.

    `start` may put the graph's bindings in another order. If nothing changes, this gives `mod`.
    """
    mutator = _BlockMutator(mod, start)
    functions = {x: y for x, y in mod.functions_items() if isinstance(y, relax.Function)}
    visited = {name: mutator.visit_expr(func) for name, func in functions.items()}
    if not mutator.has_changed:
        return mod
    result = mutator.builder_.get()
    for name, func in visited.items():
        result[name] = func
    return result


def rewrite_plainly(
    mod: tvm.IRModule, start: Callable[[Graph, relax.BlockBuilder], Rewriter]
) -> tvm.IRModule:
    """As `rewrite`, leaving no aliases, which would hide an operator's neighbours."""
    rewritten = rewrite(mod, start)
    return mod if rewritten is mod else canonical(rewritten)


@contextlib.contextmanager
def remembering() -> Iterator[None]:
    """Within, a block or a call that passes leave as it is gets looked into only once."""
    token = _known.set({})
    try:
        yield
    finally:
        _known.reset(token)


def add_function(builder: relax.BlockBuilder, func: Expr, kind: str) -> tvm.ir.GlobalVar:
    """The builder's own `add_func` hashes the function, and at first the whole module too."""
    name = kind
    while name in builder.get():
        name = builder.get_unique_name(kind)
    tvm_private.set_type(added := tvm.ir.GlobalVar(name), func.ty)
    builder.update_func(added, func)
    return added


def content_name(kind: str, func: Expr) -> str:
    """A name that the function has in any model, so that its machine code can be shared."""
    return f"{kind}{tvm_ffi.structural_hash(func) % 10**10:010d}"
