"""Moves between registers, lanes and memory."""

from collections.abc import Callable

import numpy as np

from tools.ptx.decoding import (
    SHARED,
    WORD,
    address_reader,
    dtype_of,
    instruction,
    lane_by_lane,
    reader,
    register,
    vector,
    writer,
)
from tools.ptx.errors import Fault
from tools.ptx.memory import Array, GlobalMemory, SharedMemory
from tools.ptx.parser import Operand, Register
from tools.ptx.warp import ALL_LANES, LANES, Effect, Warp

Operands = list[Operand]


def _memory(warp: Warp, space: str) -> GlobalMemory | SharedMemory:
    return warp.block.global_memory if space == "global" else warp.block.shared


@instruction("mov.([bsu](?:16|32|64)|f32|pred)")
@instruction("cvta(?:.to)?.global.(u64)")  # global memory has the same addresses in the generic space
def _move(operands: Operands, name: str) -> Effect:
    result, source = operands
    if isinstance(source, list):
        parts = [f"b{int(name[1:]) // len(source)}"] * len(source)
        return lane_by_lane(
            [result, *source], lambda *x: np.stack(x, 1).view(dtype_of(name))[:, 0], name, *parts
        )
    if isinstance(result, list):
        read, scatter = reader(source, name), _scatterer(result, f"b{int(name[1:]) // len(result)}")
        return lambda warp: scatter(warp, read(warp)[:, None])
    copy = lane_by_lane(operands, lambda x: x, name, name)
    if not isinstance(source, Register):
        return copy
    result_name, source_name = register(result).name, source.name

    # Compilers rename the accumulators of a running wgmma in this way, so the value is not looked at.
    def rename(warp: Warp) -> None:
        if warp.lanes is ALL_LANES:
            warp.registers[result_name] = warp.registers[source_name]
        else:
            copy(warp)

    return rename


def _scatterer(results: Operands, name: str) -> Callable[[Warp, Array], None]:
    """Deals out each lane's row of bytes among registers."""
    writers = [writer(each, name) for each in results]

    def scatter(warp: Warp, rows: Array) -> None:
        for write, column in zip(writers, rows.view(dtype_of(name)).T, strict=True):
            write(warp, column)

    return scatter


@instruction(f"ld.(param|global|{SHARED})(?:.nc)?(?:.v[24])?.{WORD}")
def _load(operands: Operands, space: str, name: str) -> Effect:
    results, address = operands
    addresses, scatter = address_reader(address), _scatterer(vector(results), name)
    size = len(vector(results)) * dtype_of(name).itemsize

    def load(warp: Warp) -> None:
        memory = warp.block.parameters if space == "param" else _memory(warp, space)
        rows = np.zeros((32, size), np.uint8)
        rows[warp.lanes] = memory.read(addresses(warp)[warp.lanes], size)
        scatter(warp, rows)

    return load


@instruction(f"st.(global|{SHARED})(?:.v[24])?.{WORD}")
def _store(operands: Operands, space: str, name: str) -> Effect:
    address, values = operands
    addresses, readers = address_reader(address), [reader(each, name) for each in vector(values)]

    def store(warp: Warp) -> None:
        rows = np.stack([read(warp) for read in readers], 1).view(np.uint8)
        _memory(warp, space).write(addresses(warp)[warp.lanes], rows[warp.lanes])

    return store


@instruction("atom.relaxed.gpu.global.add.u32")
def _add_atomically(operands: Operands) -> Effect:
    result, address, value = operands
    write, addresses, values = writer(result, "u32"), address_reader(address), reader(value, "u32")

    def add(warp: Warp) -> None:
        memory, before = warp.block.global_memory, np.zeros(32, np.uint32)
        for lane in np.flatnonzero(warp.lanes)[:, None]:
            before[lane] = memory.read(addresses(warp)[lane], 4).view(np.uint32)[0]
            memory.write(addresses(warp)[lane], (before + values(warp))[lane, None].view(np.uint8))
        write(warp, before)

    return add


def require_members(warp: Warp, members: Array) -> None:
    if warp.uniform(members) != 0xFFFFFFFF or warp.lanes is not ALL_LANES:
        raise Fault("only part of a warp executes a collective instruction")


@instruction("shfl.sync.(idx|bfly|down).b32")
def _shuffle(operands: Operands, mode: str) -> Effect:
    result, in_range = [*vector(operands[0]), None][:2]
    write, write_in_range = writer(result, "b32"), writer(in_range, "pred")
    values, sources, limits, members = (reader(each, "b32") for each in operands[1:])

    def shuffle(warp: Warp) -> None:
        require_members(warp, members(warp))
        source, segment = sources(warp) & 31, limits(warp) >> 8 & 31
        first = LANES & segment
        lane = (
            first | source & ~segment
            if mode == "idx"
            else LANES ^ source
            if mode == "bfly"
            else LANES + source
        )
        valid = lane <= first | limits(warp) & 31 & ~segment
        write(warp, values(warp)[np.where(valid, lane, LANES)])
        write_in_range(warp, valid)

    return shuffle


@instruction("vote.sync.(any|all).pred")
def _vote(operands: Operands, mode: str) -> Effect:
    result, vote, mask = operands
    write, votes, members = writer(result, "pred"), reader(vote, "pred"), reader(mask, "b32")

    def count(warp: Warp) -> None:
        require_members(warp, members(warp))
        write(warp, np.full(32, votes(warp).any() if mode == "any" else votes(warp).all()))

    return count
