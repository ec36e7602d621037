"""One dataflow block as a graph, and the rewriting of a module block by block."""

import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import TypeAlias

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


@relax.expr_functor.mutator
class _AliasNamer(relax.PyExprMutator):
    """Gives both sides of `a = b` the name that was not generated."""

    def __init__(self) -> None:
        super().__init__()
        self._names: dict[Var, str] = {}

    def visit_seq_expr_(self, body: relax.SeqExpr) -> Expr:
        for binding in (binding for block in body.blocks for binding in block.bindings):
            if isinstance(binding.value, relax.Var):
                for var, other in itertools.permutations([binding.var, binding.value]):
                    name = self._names.get(other, str(other.name))
                    if _GENERATED_NAME.fullmatch(var.name) and not _GENERATED_NAME.fullmatch(name):
                        self._names.setdefault(var, name)
        return super().visit_seq_expr_(body)

    def visit_var_def_(self, var: Var) -> Var:
        return type(var)(self._names[var], var.ty) if var in self._names else var

    def visit_dataflow_var_def_(self, var: Var) -> Var:
        return self.visit_var_def_(var)


def canonical(mod: tvm.IRModule) -> tvm.IRModule:
    """The module in dataflow blocks and without aliases, its nodes' names kept."""
    mod = mod.clone()
    for name, func in mod.functions_items():
        if isinstance(func, relax.Function):
            mod[name] = _AliasNamer().visit_expr(func)
    return relax.transform.ConvertToDataflow(min_size=1)(mod)


def bindings_of(mod: tvm.IRModule) -> list[relax.Binding]:
    """Those in the top-level blocks of every function."""
    functions = (func for _, func in mod.functions_items() if isinstance(func, relax.Function))
    return [x for func in functions for block in func.body.blocks for x in block.bindings]


class Graph:
    def __init__(self, block: relax.DataflowBlock) -> None:
        self.bindings = list(block.bindings)
        self.names = node_names(self.bindings)
        self.position = {binding.var: n for n, binding in enumerate(self.bindings)}
        self._values = {b.var: b.value for b in self.bindings if isinstance(b, relax.VarBinding)}
        self.users: dict[Var, list[Var]] = defaultdict(list)
        self._constants: set[Var] = set()
        for binding in self.bindings:
            leaves = inputs_of(binding.value)
            for leaf in leaves:
                self.users[leaf].append(binding.var)
            is_sized = not has_shape(binding.var) or is_static(*dims_of(binding.var))
            if leaves and is_sized and all(map(self.is_constant, leaves)):
                self._constants.add(binding.var)

    def value(self, expr: Expr) -> Expr:
        """What `expr` is bound to in this block, or None."""
        return self._values.get(expr)

    def op(self, expr: Expr) -> str:
        return op_name(self.value(expr))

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
        self._start = start

    def visit_dataflow_block_(self, block: relax.DataflowBlock) -> relax.DataflowBlock:
        builder = self.builder_
        rewriter = self._start(graph := Graph(block), builder)
        tvm_private.begin_block(builder)
        try:
            for binding in graph.bindings:
                value = rewriter(binding.var) if isinstance(binding, relax.VarBinding) else None
                if value is not None:
                    binding = relax.VarBinding(binding.var, builder.normalize(value))
                builder.emit_normalized(binding)
        finally:
            rewritten = tvm_private.end_block(builder)  # TVM prints a warning if one is left open
        return rewritten


def rewrite(
    mod: tvm.IRModule, start: Callable[[Graph, relax.BlockBuilder], Rewriter]
) -> tvm.IRModule:
    """Gives variables new values of the same type, then drops what is no longer used.

    `start` may put the graph's bindings in another order.
    """
    mutator = _BlockMutator(mod, start)
    for name, func in mod.functions_items():
        if isinstance(func, relax.Function):
            mutator.builder_.update_func(
                name, relax.analysis.remove_all_unused(mutator.visit_expr(func))
            )
    return mutator.builder_.get()


def content_name(kind: str, func: Expr) -> str:
    """A name that the function has in any model, so that its machine code can be shared."""
    return f"{kind}{tvm_ffi.structural_hash(func) % 10**10:010d}"
