"""`ldmatrix`, `stmatrix`, `mma.sync` and `wgmma`.

Their fragments are all made of 8 x 16-byte matrices, one to a register: lane l holds the four bytes l % 4 of
row l // 4. So an array of [register, lane] is an array of [matrix, row, word].
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from tools.ptx.conversions import widened
from tools.ptx.decoding import SHARED, address_reader, instruction, reader, register, vector
from tools.ptx.errors import Fault, UnknownPtx
from tools.ptx.memory import Array
from tools.ptx.parser import Operand
from tools.ptx.warp import ALL_LANES, Effect, Warp

Operands = list[Operand]

_SWIZZLE_BYTES = {1: 128, 2: 64, 3: 32}
_DESCRIPTOR_FIELDS = 0xC000_3FFF_3FFF_3FFF  # all but the base offset and the reserved bits


def _names(operand: Operand) -> list[str]:
    return [register(each).name for each in vector(operand)]


def _require_whole_warp(warp: Warp) -> None:
    if warp.lanes is not ALL_LANES:
        raise Fault("only part of a warp executes a matrix instruction")


def _gather(warp: Warp, names: list[str]) -> Array:
    _require_whole_warp(warp)
    return np.array([warp.registers[name].view(np.uint32) for name in names], np.uint32)


def _transposed(matrices: Array) -> Array:
    return matrices.view(np.uint16).reshape(-1, 8, 8).transpose(0, 2, 1).copy()


@instruction(f"(ld|st)matrix.sync.aligned.m8n8.x[124](.trans)?.{SHARED}.b16")
def _move_matrices(operands: Operands, direction: str, transposes: str | None) -> Effect:
    """Lanes 8 m to 8 m + 7 give the addresses of matrix m's rows."""
    registers, address = operands if direction == "ld" else reversed(operands)
    names, addresses = _names(registers), address_reader(address)
    arranged = _transposed if transposes else np.asarray

    def load(warp: Warp) -> None:
        _require_whole_warp(warp)
        matrices = arranged(warp.block.shared.read(addresses(warp)[: 8 * len(names)], 16))
        warp.registers.update(zip(names, matrices.view(np.uint32).reshape(-1, 32), strict=True))

    def store(warp: Warp) -> None:
        rows = arranged(_gather(warp, names)).view(np.uint8).reshape(-1, 16)
        warp.block.shared.write(addresses(warp)[: len(rows)], rows)

    return load if direction == "ld" else store


def _factor(fragments: Array, format_name: str) -> Array:
    """As [row, k]. The registers go down the rows first, and then to the second half of k."""
    return widened(fragments.reshape(2, -1, 4).transpose(1, 0, 2).reshape(-1, 8), format_name)


def _multiply_add(a: Array, b: Array, c: Array, format_name: str) -> Array:
    """A B^T + C, with C and the result as [register, lane].

    Four registers hold 16 x 8 sums: of rows l // 4 and 8 more, the columns 2 (l % 4) and the next. The manual
    leaves the rounding open, and lets FP8's sums be narrower than fp32. This truncates, to 24 or 14 bits.
    """
    products = (a.astype(float) @ b.T.astype(float)).reshape(2, 8, -1, 4, 2).transpose(2, 0, 4, 1, 3)
    sums = products.reshape(-1, 32) + c.view(np.float32)
    dropped = 53 - (14 if format_name == "e4m3" else 24)
    return (sums.view(np.uint64) >> dropped << dropped).view(float).astype(np.float32)


@instruction(r"mma.sync.aligned.m16n8k16.row.col.f32.(f16|bf16).\1.f32")
@instruction("mma.sync.aligned.m16n8k32.row.col.f32.(e4m3).e4m3.f32")
def _mma(operands: Operands, format_name: str) -> Effect:
    d, a, b = map(_names, operands[:3])
    c = [reader(each, "b32") for each in vector(operands[3])]

    def multiply(warp: Warp) -> None:
        factors = (_factor(_gather(warp, names), format_name) for names in (a, b))
        sums = _multiply_add(next(factors), next(factors), np.array([read(warp) for read in c]), format_name)
        warp.registers.update(zip(d, sums, strict=True))

    return multiply


@dataclass
class _Wgmma:
    """A warp's share of one `wgmma`."""

    addresses: list[Array]  # that it reads
    finished: bool = False


@dataclass(slots=True)
class _Accumulator:
    """What a register holds after a `wgmma`. Until that has been waited for, only another may read it."""

    value: Array
    wgmma: _Wgmma

    def view(self, dtype: Any) -> Array:
        if not self.wgmma.finished:
            raise Fault("the result of a wgmma is used before it has been waited for")
        return self.value.view(dtype)


@lru_cache(maxsize=4096)
def _addresses(descriptor: int, first: int, count: int, transposed: bool) -> Array:
    """Of each 16 bytes of `count` rows of a matrix, by the manual's "Canonical Layouts".

    They come as [row, half of k] or, if the matrix is `transposed`, as [k, eight rows].
    """
    if descriptor & ~_DESCRIPTOR_FIELDS or descriptor >> 62 not in _SWIZZLE_BYTES:
        raise UnknownPtx(f"the descriptor {descriptor:#x} has no swizzle, a base offset, or a reserved bit")
    start, leading, stride = (16 * (descriptor >> shift & 0x3FFF) for shift in (0, 16, 32))
    width = _SWIZZLE_BYTES[descriptor >> 62]
    if transposed:
        k, byte = np.arange(16)[:, None], 2 * np.arange(first, first + count, 8)
        linear = start + k // 8 * stride + k % 8 * width + byte // width * leading + byte % width
    else:
        row = np.arange(first, first + count)[:, None]
        linear = start + row // 8 * stride + row % 8 * width + np.array([0, 16])
    return linear ^ (linear >> 7) % (width // 16) << 4


@instruction(r"wgmma.mma_async.sync.aligned.m64n(\d+)k16.f32.(f16|bf16).\2")
@instruction(r"wgmma.mma_async.sync.aligned.m64n(\d+)k32.f32.(e4m3).e4m3")
def _wgmma(operands: Operands, columns: str, format_name: str) -> Effect:
    """Each warp of the warpgroup has 16 of the 64 rows."""
    d, a, b, accumulates, scale_a, scale_b, *transposes = operands
    if (scale_a, scale_b) != (1, 1):
        raise UnknownPtx("its factors cannot be negated")
    *_, transposes_a, transposes_b = 0, 0, *transposes
    results, adds_d, b_descriptors = _names(d), reader(accumulates, "pred"), reader(b, "b64")
    a_names, a_descriptors = (_names(a), None) if isinstance(a, list) else ([], reader(a, "b64"))

    def start(warp: Warp) -> None:
        if not warp.has_wgmma_fence:
            raise Fault("a group of wgmma does not start with wgmma.fence")
        wgmma, fragments = _Wgmma([]), _gather(warp, a_names)

        def from_shared(descriptors: Array, first: int, count: int, transposed: bool) -> Array:
            wgmma.addresses.append(_addresses(warp.uniform(descriptors), first, count, transposed))
            rows = warp.block.shared.start_wgmma_read(wgmma.addresses[-1])
            matrix = widened(rows.reshape(len(rows), -1), format_name)
            return matrix.T if transposed else matrix

        if a_descriptors:
            left = from_shared(a_descriptors(warp), warp.index % 4 * 16, 16, bool(transposes_a))
        else:
            left = _factor(fragments, format_name)
        right = from_shared(b_descriptors(warp), 0, int(columns), bool(transposes_b))
        before = np.zeros((len(results), 32), np.float32)
        if warp.uniform(adds_d(warp)):
            held = (warp.registers[name] for name in results)
            before = np.array([x.value if isinstance(x, _Accumulator) else x.view(np.float32) for x in held])
        sums = _multiply_add(left, right, before, format_name)
        warp.registers.update(zip(results, (_Accumulator(each, wgmma) for each in sums), strict=True))
        warp.wgmma_groups[-1].append(wgmma)

    return start


@instruction("wgmma.(fence|commit_group).sync.aligned")
def _fence_or_commit(_: Operands, which: str) -> Effect:
    def mark(warp: Warp) -> None:
        warp.has_wgmma_fence = which == "fence"
        if which == "commit_group":
            warp.wgmma_groups.append([])

    return mark


@instruction("wgmma.wait_group.sync.aligned")
def _wait_for_wgmma(operands: Operands) -> Effect:
    [pending_groups] = (reader(each, "u32") for each in operands)

    def wait(warp: Warp) -> None:
        while len(warp.wgmma_groups) - 1 > warp.uniform(pending_groups(warp)):
            for wgmma in warp.wgmma_groups.pop(0):
                wgmma.finished = True
                for addresses in wgmma.addresses:
                    warp.block.shared.finish_wgmma_read(addresses)

    return wait
