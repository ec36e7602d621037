"""Random numbers from Philox 4x32-10, a counter-based generator.

An element's counter is its flat index and its node's stream, and the key is the run's seed. So the
numbers do not depend on which thread draws them.
"""

import math
from collections.abc import Callable

from tvm import tirx

from tvm_ext.hardware.machine import Machine
from tvm_ext.problems import Primitive
from tvm_ext.schedules.dsl import vector_math
from tvm_ext.schedules.dsl.builder import Builder, cast, like
from tvm_ext.schedules.dsl.index import Expr, ceil_div, product
from tvm_ext.schedules.dsl.kernel import Choice
from tvm_ext.schedules.gpu.builder import builder_for

# The generator's constants, from Salmon et al., "Parallel random numbers: as easy as 1, 2, 3".
_MULTIPLIERS, _KEY_STEPS, _ROUNDS = (0xD2511F53, 0xCD9E8D57), (0x9E3779B9, 0xBB67AE85), 10
_CHUNK = 1024


def build(problem: Primitive, machine: Machine, choice: Choice) -> tirx.PrimFunc:
    """From a seed and a stream to float32 or float64 numbers: standard normal, or in [0, 1)."""
    k = builder_for(machine)
    seed, stream = (k.parameter("input", spec) for spec in problem.inputs)
    output = k.parameter("output", problem.output)
    count, chunk = k.let(product(k.sizes(problem.output.shape))), 1 if machine.is_gpu else _CHUNK
    for part in k.each(ceil_div(count, chunk)):
        draw = drawing(k, problem, seed[0], stream[0])
        for step in k.loop(k.piece(count, chunk, part * chunk) if chunk > 1 else 1):
            at = k.index(part * chunk + step)
            output[at] = draw(at)
    return k.finish()


def drawing(k: Builder, problem: Primitive, seed: Expr, stream: Expr) -> Callable[[Expr], Expr]:
    """A function that gives the number at a flat position."""
    key, high, dtype = _halves(k, seed), _halves(k, stream), problem.output.dtype

    def draw(at: Expr) -> Expr:
        words = _philox(k, [*_halves(k, at), *high], key)
        is_normal = problem["distribution"] == "normal"
        return _normal(k, words, dtype) if is_normal else _uniform(words[:2], dtype)

    return draw


def _halves(k: Builder, value: Expr) -> list[Expr]:
    """The low and the high 32 bits."""
    wide = k.let(cast(value, "uint64"))
    return [k.let(cast(x, "uint32")) for x in (wide, wide >> like(wide, 32))]


def _philox(k: Builder, words: list[Expr], key: list[Expr]) -> list[Expr]:
    for _ in range(_ROUNDS):
        (low0, high0), (low1, high1) = (
            _halves(k, cast(word, "uint64") * tirx.const(factor, "uint64"))
            for word, factor in zip(words[::2], _MULTIPLIERS)
        )
        words = [k.let(high1 ^ words[1] ^ key[0]), low1, k.let(high0 ^ words[3] ^ key[1]), low0]
        key = [k.let(x + like(x, step)) for x, step in zip(key, _KEY_STEPS)]
    return words


def _uniform(words: list[Expr], dtype: str) -> Expr:
    """As many bits as the type holds, so that the result never rounds up to 1."""

    def leading(word: Expr, bits: int) -> Expr:
        return cast(cast(word >> like(word, 32 - bits), "int32"), dtype)

    result = leading(words[0], 24) * tirx.const(2.0**-24, dtype)
    if dtype == "float64":
        result += leading(words[1], 29) * tirx.const(2.0**-53, dtype)
    return result


def _normal(k: Builder, words: list[Expr], dtype: str) -> Expr:
    """Box and Muller's transform."""
    above_zero = k.let(tirx.const(1, dtype) - _uniform(words[:2], dtype))
    angle = k.let(_uniform(words[2:], dtype) * tirx.const(2 * math.pi, dtype))
    if k.has_math_library or dtype == "float64":
        logarithm, sine = tirx.log(above_zero), tirx.sin(angle)
    else:
        logarithm, sine = vector_math.log(above_zero), vector_math.sine(angle)
    return tirx.sqrt(k.let(k.unnested(logarithm)) * like(angle, -2)) * k.unnested(sine)
