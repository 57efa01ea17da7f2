"""Integer, floating-point and logic instructions, and comparisons.

The approximate instructions round as the exact ones do. No product is fused with a sum unless the PTX says
so, although ptxas may do that.
"""

import operator
from collections.abc import Callable
from functools import partial

import numpy as np

from tools.ptx.decoding import BITS, INTEGER, WORD, dtype_of, instruction, lane_by_lane
from tools.ptx.memory import Array
from tools.ptx.parser import Operand
from tools.ptx.warp import Effect

Operands = list[Operand]


def _flushed(x: Array) -> Array:
    """Subnormal numbers become zeros of the same sign."""
    return np.where(np.abs(x) < np.finfo(np.float32).tiny, x * 0, x)


def _divide(a: Array, b: Array) -> Array:
    return (a - np.fmod(a, b)) // b  # toward zero


def _fma(a: Array, b: Array, c: Array) -> Array:
    return (a.astype(float) * b + c).astype(np.float32)  # the product is exact


def _fma_rounding_down(a: Array, b: Array, c: Array) -> Array:
    product = a.astype(float) * b
    total = product + c
    lost = (product - (total - (total - product))) + (c - (total - product))  # Knuth's two-sum
    nearest = total.astype(np.float32)
    too_large = (nearest > total) | (nearest == total) & (lost < 0)
    return np.where(too_large, np.nextafter(nearest, np.float32(-np.inf)), nearest)


# Their results and operands all have the type that the pattern's group gives.
_OF_ONE_TYPE: dict[str, Callable[..., Array]] = {
    f"add.{INTEGER}": np.add,
    f"sub.{INTEGER}": np.subtract,
    f"mul.lo.{INTEGER}": np.multiply,
    f"mad.lo.{INTEGER}": lambda a, b, c: a * b + c,
    f"div.{INTEGER}": _divide,
    f"rem.{INTEGER}": np.fmod,
    f"min.{INTEGER}": np.minimum,
    f"max.{INTEGER}": np.maximum,
    "neg.(s16|s32|s64|f32)": np.negative,
    "abs.(s16|s32|s64|f32)": np.abs,
    "and.(b16|b32|b64|pred)": np.bitwise_and,
    "or.(b16|b32|b64|pred)": np.bitwise_or,
    "xor.(b16|b32|b64|pred)": np.bitwise_xor,
    "not.(b16|b32|b64|pred)": np.invert,
    "add(?:.rn)?.(f32)": np.add,
    "sub(?:.rn)?.(f32)": np.subtract,
    "mul(?:.rn)?.(f32)": np.multiply,
    "div.(?:rn|full).(f32)": np.divide,
    "fma.rn.(f32)": _fma,
    "fma.rm.(f32)": _fma_rounding_down,
    "min.(f32)": np.fmin,  # a NaN gives way to a number
    "max.(f32)": np.fmax,
    "rcp.rn.(f32)": np.reciprocal,
    "rcp.approx.ftz.(f32)": lambda x: _flushed(1 / _flushed(x)),
    "ex2.approx.(f32)": np.exp2,
    "ex2.approx.ftz.(f32)": lambda x: _flushed(np.exp2(x)),
}


def _of_one_type(function: Callable[..., Array], operands: Operands, name: str) -> Effect:
    return lane_by_lane(operands, function, *[name] * len(operands))


for _pattern, _function in _OF_ONE_TYPE.items():
    instruction(_pattern)(partial(_of_one_type, _function))


@instruction("mul(?:.rn)?.f16x2")
def _multiply_pairs(operands: Operands) -> Effect:
    def multiply(a: Array, b: Array) -> Array:
        return (a.view(np.float16) * b.view(np.float16)).view(np.uint32)

    return lane_by_lane(operands, multiply, "b32", "b32", "b32")


@instruction("(mul|mad).(wide|hi).([su])(16|32)")
def _multiply_wide(operands: Operands, opcode: str, part: str, sign: str, bits: str) -> Effect:
    narrow, wide = f"{sign}{bits}", f"{sign}{2 * int(bits)}"
    result, shift = (wide, 0) if part == "wide" else (narrow, int(bits))

    def multiply(a: Array, b: Array, c: Array | int = 0) -> Array:
        return (a.astype(dtype_of(wide)) * b >> shift) + c

    return lane_by_lane(operands, multiply, result, narrow, narrow, *[result] * (opcode == "mad"))


@instruction("sh([lr]).([bsu](?:16|32|64))")
def _shift(operands: Operands, side: str, name: str) -> Effect:
    """numpy, like PTX, takes a count beyond the width to shift all bits out."""
    function = np.left_shift if side == "l" else np.right_shift
    return lane_by_lane(
        operands, lambda a, n: function(a, np.minimum(n, 64).astype(a.dtype)), name, name, "u32"
    )


def _low_bits(count: Array, dtype: np.dtype) -> Array:
    return ~(~np.zeros(32, dtype) << count.astype(dtype))


@instruction("bfe.([su](?:32|64))")
def _extract_field(operands: Operands, name: str) -> Effect:
    def extract(a: Array, position: Array, length: Array) -> Array:
        shifted, length = a >> (position & 255).astype(a.dtype), (length & 255).astype(a.dtype)
        field = _low_bits(length, a.dtype)
        negative = (name[0] == "s") & (length > 0) & (shifted >> (length - 1) & 1 == 1)
        return np.where(negative, shifted | ~field, shifted & field)

    return lane_by_lane(operands, extract, name, name, "u32", "u32")


@instruction(f"bfi.{BITS}")
def _insert_field(operands: Operands, name: str) -> Effect:
    def insert(a: Array, b: Array, position: Array, length: Array) -> Array:
        position = (position & 255).astype(a.dtype)
        field = _low_bits(length & 255, a.dtype) << position
        return b & ~field | a << position & field

    return lane_by_lane(operands, insert, name, name, name, "u32", "u32")


@instruction("prmt.b32")
def _permute_bytes(operands: Operands) -> Effect:
    """A nibble numbers a byte of b:a. Its top bit asks for that byte's sign in all eight bits."""

    def permute(a: Array, b: Array, selector: Array) -> Array:
        nibbles = selector[:, None] >> np.array([0, 4, 8, 12], np.uint32)
        chosen = ((b.astype(np.uint64) << 32 | a)[:, None] >> (nibbles & 7) * 8).astype(np.int8)
        return np.where(nibbles & 8, chosen >> 7, chosen).view(np.uint32)[:, 0]

    return lane_by_lane(operands, permute, "b32", "b32", "b32", "b32")


@instruction(f"setp.(eq|ne|lt|le|gt|ge)(u?).{WORD}")
def _compare(operands: Operands, relation: str, unordered: str, name: str) -> Effect:
    """With a NaN, the comparisons that end in `u` hold and all others fail."""
    holds = getattr(operator, relation)

    def compare_floats(a: Array, b: Array) -> Array:
        return np.where(np.isnan(a) | np.isnan(b), bool(unordered), holds(a, b))

    return lane_by_lane(operands, compare_floats if name == "f32" else holds, "pred", name, name)


@instruction("setp.(num|nan).f32")
def _test_for_nan(operands: Operands, wanted: str) -> Effect:
    def test(a: Array, b: Array) -> Array:
        return (np.isnan(a) | np.isnan(b)) == (wanted == "nan")

    return lane_by_lane(operands, test, "pred", "f32", "f32")


@instruction(f"selp.{WORD}")
def _select(operands: Operands, name: str) -> Effect:
    def select(a: Array, b: Array, first: Array) -> Array:
        return np.where(first, a, b)

    return lane_by_lane(operands, select, name, name, name, "pred")
