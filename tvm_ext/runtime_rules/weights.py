"""How a program's weights are made on loading, from the stored ones."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from tvm_ext.runtime_rules.basic_tensors import Tensor, Tensors
from tvm_ext.runtime_rules.inputs import Sizes, listed

CACHE_LINE = 64


class Recipe(NamedTuple):
    """A tensor that is `stored` under a name, or that the library's `kernel` makes of others."""

    dtype: str
    shape: Sizes
    stored: str
    kernel: str
    inputs: Sizes


def require_order(recipes: Sequence[Recipe]) -> None:
    for number, recipe in enumerate(recipes):
        for source in recipe.inputs:
            if source < 0 or source >= number:
                raise ValueError("a tensor is made from one that does not come before it")


def identity(recipes: Sequence[Recipe], number: int) -> str:
    """Equal for tensors of any programs that have the same contents, which are then made once."""
    recipe = recipes[number]
    sources = ", ".join([identity(recipes, source) for source in recipe.inputs])
    return f"{recipe.dtype}{listed(recipe.shape)} {recipe.stored}{recipe.kernel}({sources})"


def block_places(sizes: Sizes) -> list[int]:
    """Where tensors of so many bytes start in one block, and last where it ends.

    Each starts on a cache line, and a large block can have huge pages.
    """
    places: list[int] = [0]
    for size in sizes:
        places.append(places[-1] + (size // CACHE_LINE + 1) * CACHE_LINE)
    return places


def made(
    recipes: Sequence[Recipe],
    number: int,
    read: Callable[[int], Tensor],
    pack: Callable[[int, Tensors], Tensor],
) -> Tensor:
    """Depth first, so that a tensor's sources are gone before the next one's are read."""
    if recipes[number].stored:
        return read(number)
    return pack(number, [made(recipes, source, read, pack) for source in recipes[number].inputs])
