"""The vendors' lane maps, written apart from both the kernels and the emulator.

Each takes a thread and the number of an element in its operand, as integers or tensors. The AMD maps
are those of AMD's matrix instruction calculator; a test holds the NVIDIA ones to CuTe's layouts.
"""

from typing import Any

Position = tuple[Any, Any]


def mfma_operand(lane: Any, element: Any, depth: int, side: int = 32) -> Position:
    """(row of A or column of B, k)"""
    return lane % side, depth * side // 64 * (lane // side) + element


def mfma_result(lane: Any, register: Any, side: int = 32) -> Position:
    return 8 * (register // 4) + 4 * (lane // side) + register % 4, lane % side


def transposing_read(lane: Any, element: Any) -> Position:
    """ds_read_b64_tr_b16: (the lane that addressed the element, its place among that lane's four)"""
    return lane // 16 * 16 + 4 * element + lane % 16 // 4, lane % 4


def mma_a_or_result(thread: Any, element: Any) -> Position:
    """(row, k or column), for mma.sync and, with 128 threads, for wgmma"""
    row = 16 * (thread // 32) + thread % 32 // 4 + 8 * (element // 2 % 2)
    return row, 8 * (element // 4) + 2 * (thread % 4) + element % 2


def mma_b(lane: Any, element: Any) -> Position:
    """(column, k)"""
    return lane // 4, 8 * (element // 2) + 2 * (lane % 4) + element % 2


def ldmatrix_transposed(lane: Any, element: Any) -> Position:
    """(the lane that addressed the element, its place among that lane's eight)"""
    return 8 * (element // 2) + 2 * (lane % 4) + element % 2, lane // 4


def stmatrix(lane: Any, element: Any) -> Position:
    """(the lane that addresses the element, its place among that lane's eight)"""
    return 8 * (element // 2) + lane // 4, 2 * (lane % 4) + element % 2


def swizzled_panels(row: Any, channel: Any, rows: int) -> Any:
    """Which 16-bit element holds (row, channel), in panels of 64 channels under the 128-byte swizzle."""
    return channel // 64 * rows * 64 + row * 64 + (channel % 64 ^ row % 8 * 8)
