"""`cvt`, and the narrow floating-point formats."""

import numpy as np

from tools.ptx.decoding import dtype_of, instruction, lane_by_lane
from tools.ptx.memory import Array
from tools.ptx.parser import Operand
from tools.ptx.warp import Effect

Operands = list[Operand]

_ANY_INTEGER = "([su](?:8|16|32|64))"
_TO_INTEGER = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}

# E4M3 has a bias of 7, no infinities, and a NaN where all seven bits are set.
_E4M3_MAGNITUDES = np.array([(n % 8 + 8 * (n >= 8)) * 2.0 ** (max(n // 8, 1) - 10) for n in range(127)])
_E4M3 = np.concatenate([_E4M3_MAGNITUDES, [np.nan], -_E4M3_MAGNITUDES, [np.nan]]).astype(np.float32)


def widened(data: Array, format_name: str) -> Array:
    """The numbers that lie along the last axis of `data`, whatever its dtype, as fp32."""
    if format_name == "bf16":
        return (data.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    return data.view(np.float16).astype(np.float32) if format_name == "f16" else _E4M3[data.view(np.uint8)]


def _rounded(x: Array, format_name: str) -> Array:
    """The bits of the nearest number; a tie goes to the even one. E4M3 saturates."""
    bits = x.view(np.uint32)
    if format_name == "e4m3":
        midpoints = (_E4M3_MAGNITUDES[1:] + _E4M3_MAGNITUDES[:-1]) / 2
        down, up = (np.searchsorted(midpoints, np.abs(x), side) for side in ("left", "right"))
        return np.where(np.isnan(x), 0x7F, np.where(down % 2, up, down) | bits >> 31 << 7).astype(np.uint16)
    nearest = (
        x.astype(np.float16).view(np.uint16)
        if format_name == "f16"
        else bits + 0x7FFF + (bits >> 16 & 1) >> 16
    )
    return np.where(np.isnan(x), 0x7FFF, nearest).astype(np.uint32)


@instruction(f"cvt.{_ANY_INTEGER}.{_ANY_INTEGER}")
@instruction(f"cvt.rn.(f32).{_ANY_INTEGER}")
def _from_integer(operands: Operands, result: str, source: str) -> Effect:
    return lane_by_lane(operands, lambda x: x.astype(dtype_of(result)), result, source)


@instruction("cvt.(r[nzmp]i).(f32|[su]32).f32")
def _to_whole_number(operands: Operands, rounding: str, result: str) -> Effect:
    """An integer result saturates, and is 0 for a NaN."""

    def convert(x: Array) -> Array:
        whole = _TO_INTEGER[rounding](x)
        if result == "f32":
            return whole
        limits = np.iinfo(dtype_of(result))
        return np.nan_to_num(whole.astype(float)).clip(limits.min, limits.max)

    return lane_by_lane(operands, convert, result, "f32")


@instruction("cvt.sat.f32.f32")
def _saturate(operands: Operands) -> Effect:
    return lane_by_lane(operands, lambda x: np.fmin(np.fmax(x, 0), 1), "f32", "f32")


@instruction("cvt.f32.(f16|bf16)")
def _widen(operands: Operands, source: str) -> Effect:
    return lane_by_lane(operands, lambda x: widened(x, source), "f32", "b16")


@instruction("cvt.rn.f16x2.e4m3x2")
def _widen_pair(operands: Operands) -> Effect:
    return lane_by_lane(
        operands, lambda x: widened(x, "e4m3").astype(np.float16).view(np.uint32), "b32", "b16"
    )


@instruction("cvt.rn.(f16|bf16).f32")
def _round(operands: Operands, result: str) -> Effect:
    return lane_by_lane(operands, lambda x: _rounded(x, result), "b16", "f32")


@instruction("cvt.rn.(f16|bf16)x2.f32")
@instruction("cvt.rn.satfinite.(e4m3)x2.f32")
def _round_pair(operands: Operands, result: str) -> Effect:
    """The first source becomes the upper half."""
    bits = 8 if result == "e4m3" else 16

    def convert(upper: Array, lower: Array) -> Array:
        return _rounded(upper, result) << bits | _rounded(lower, result)

    return lane_by_lane(operands, convert, f"b{2 * bits}", "f32", "f32")
