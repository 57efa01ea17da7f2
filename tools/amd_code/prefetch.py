"""Finds the waits of a main loop that stall this tile's products on a later tile's loads.

A round of the loop runs from barrier to barrier. A load is for this tile if its value flows, through
registers, into one of the round's products, as a descale or a mask does. Every other load is for a later
tile, and should be under way during all the products.
"""

import re

import networkx

from tools.amd_code.operands import Registers, is_mfma, read, written
from tools.amd_code.waits import VECTOR_MEMORY, Paths, is_barrier
from tools.control_flow import main_loop_of
from tools.machine_code import Instruction

_A_PRODUCT = "a product"  # which no instruction writes, so it is needed wherever one lies ahead


def _needed_before(instruction: Instruction, needed: Registers) -> Registers:
    if is_barrier(instruction):
        return frozenset()
    results = written(instruction)
    if is_mfma(instruction):
        return needed - results | read(instruction) | {_A_PRODUCT}
    return needed if needed.isdisjoint(results) else needed - results | read(instruction)


def _needed_after(paths: Paths, loop: set[int]) -> dict[int, Registers]:
    """For each address in `loop`, the registers that the rest of the round's products depend on."""
    after: dict[int, Registers] = {}
    on_entry: dict[int, Registers] = dict.fromkeys(loop, frozenset())
    stale = set(loop)
    while stale:
        stale.remove(start := max(stale))
        needed = frozenset().union(*(on_entry[each] for each in loop & set(paths.graph.successors(start))))
        for instruction in reversed(paths.blocks[start]):
            after[instruction.address] = needed
            needed = _needed_before(instruction, needed)
        if needed != on_entry[start]:
            on_entry[start] = needed
            stale |= loop & set(paths.graph.predecessors(start))
    return after


def stalls(instructions: list[Instruction]) -> list[str]:
    paths = Paths(instructions)
    products = {start for start, block in paths.blocks.items() if any(map(is_mfma, block))}
    if not products:
        return []
    barriers = {start for start, block in paths.blocks.items() if any(map(is_barrier, block))}
    # A pipelined loop has barriers before and after it, and the products of a last tile that loads nothing.
    loops = networkx.strongly_connected_components(paths.graph)
    around = next((each for each in loops if each & products and each & barriers), None)
    if not around or not (loop := main_loop_of(paths.graph, around & (products | barriers))):
        return ["no one loop holds its products and a barrier"]
    needed = _needed_after(paths, loop)
    body = [instruction for start in sorted(loop) for instruction in paths.blocks[start]]
    loads = [each for each in body if re.match(r"(global|buffer|flat)_load", each.opcode)]
    prefetches = [load for load in loads if needed[load.address].isdisjoint(written(load))]
    if not prefetches:
        return ["its main loop loads nothing for a later tile"]
    late = [f"{load} starts only after the products" for load in prefetches if not needed[load.address]]
    # Of the loads that one wait forces, the last is named.
    forced = {end: load for load in prefetches for end in paths.ends_of(load, VECTOR_MEMORY)}
    return late + [
        f"{end} forces {load}, which is for a later tile"
        for end, load in forced.items()
        if not is_barrier(end) and needed.get(end.address)
    ]
