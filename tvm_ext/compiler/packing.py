"""Lists the constants that `main` takes, with the kernels that make the deferred ones."""

from collections.abc import Sequence

import tvm_ffi
from tvm import tirx

from tvm_ext.compiler import templates
from tvm_ext.ir.learned import number_of
from tvm_ext.ir.tensors import Expr, dims_of, dtype_of
from tvm_ext.passes.graph import content_name
from tvm_ext.passes.lower.constants import recipe_of
from tvm_ext.runtime.weights import Blob, Entry, Weights


def planned(constants: Sequence[Expr]) -> tuple[Weights, dict[str, tirx.PrimFunc]]:
    """The weights, and by name the kernels that the library must have for loading them."""
    entries, numbers, kernels = list[Entry](), dict[Expr, int](), dict[str, tirx.PrimFunc]()

    names: dict[tvm_ffi.StructuralKey, str] = {}

    def name_of(func: tirx.PrimFunc) -> str:
        if (key := tvm_ffi.StructuralKey(func)) not in names:
            name = content_name("load", func)
            while name in kernels:  # different kernels can get one name
                name += "_"
            names[key], kernels[name] = name, func.with_attr("global_symbol", name)
        return names[key]

    def number(known: Expr) -> int:
        if known not in numbers:
            spec = dtype_of(known), tuple(dims_of(known))
            if recipe := recipe_of(known):
                name, inputs = name_of(recipe.func), tuple(map(number, recipe.operands))
                entries.append(Entry(*spec, kernel=name, inputs=inputs))
            elif (learned := number_of(known)) is not None:
                entries.append(Entry(*spec, templates.absent(learned)))
            else:
                entries.append(Entry(*spec, Blob.of_array(known.value.numpy)))
            numbers[known] = len(entries) - 1
        return numbers[known]

    return Weights(entries, [number(known) for known in constants]), kernels
