"""Calls to kernels that Relax has no operator for, such as a recurrence or a random generator.

A frontend knows no target, so it only names the operator. The passes then describe the call as a
`problems.Primitive`, and `strategies/primitives.py` has the kernels.
"""

import json
from collections.abc import Sequence
from typing import Any

from tvm import relax

from tvm_ext.ir.tensors import Dim, Expr, as_expr, op_name

_PREFIX = "tvm_ext.primitive:"


def call(
    builder: relax.BlockBuilder,
    operator: str,
    tensors: Sequence[Expr],
    dims: Sequence[Dim],
    dtype: str,
    **parameters: Any,
) -> Expr:
    """The kernel's one result, of the shape `dims`. Parameters are numbers, strings or lists."""
    return _emitted(builder, operator, parameters, tensors, _type(dims, dtype))


def call_for_several(
    builder: relax.BlockBuilder,
    operator: str,
    tensors: Sequence[Expr],
    results: Sequence[tuple[Sequence[Dim], str]],
    **parameters: Any,
) -> list[Expr]:
    """As `call`, for a kernel with several outputs, each given by its shape and type."""
    ty = relax.TupleType([_type(*result) for result in results])
    whole = _emitted(builder, operator, parameters, tensors, ty)
    return [builder.emit(relax.TupleGetItem(whole, n)) for n in range(len(results))]


def _type(dims: Sequence[Dim], dtype: str) -> relax.TensorType:
    return relax.TensorType([as_expr(dim) for dim in dims], dtype)


def _emitted(
    builder: relax.BlockBuilder, operator: str, parameters: Any, tensors: Sequence[Expr], ty: Any
) -> Expr:
    name = _PREFIX + json.dumps([operator, parameters], sort_keys=True)
    return builder.emit(relax.call_pure_packed(name, *tensors, ty_args=ty))


def parse(value: Expr) -> tuple[str, tuple[tuple[str, Any], ...]] | None:
    """The operator and its parameters, if `value` is what `call` emitted."""
    if op_name(value) != "call_pure_packed" or not isinstance(value.args[0], relax.ExternFunc):
        return None
    name = str(value.args[0].global_symbol)
    if not name.startswith(_PREFIX):
        return None
    operator, parameters = json.loads(name.removeprefix(_PREFIX))
    return operator, tuple((key, _frozen(value)) for key, value in parameters.items())


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value
